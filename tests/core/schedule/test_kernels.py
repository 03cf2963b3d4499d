"""The arithmetic in C beside numpy, whose bits it must give."""

import functools

import attrs
import ml_dtypes
import numpy as np
import pytest

from nexus_collectives._operators import resolve_reduction
from nexus_trio._schedule import reduction

HALVES = ["float16", "bfloat16"]
FLOATS = [*HALVES, "float32", "float64"]
INTEGERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
KERNELS = [(op, name) for name in FLOATS for op in UFUNCS]
KERNELS += [(op, name) for name in INTEGERS for op in UFUNCS | BITWISE]

each_instruction_set = pytest.mark.parametrize(
    "portable", [False, True], ids=["vector", "portable"]
)


@pytest.fixture
def native(c_module):
    return c_module("nexus_trio._native")


def dtype_of(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def by_numpy(op, terms, divisor=1):
    dtype = terms[0].dtype
    with np.errstate(all="ignore"):
        wide = [each.astype("f4") if dtype.name in HALVES else each for each in terms]
        total = functools.reduce((UFUNCS | BITWISE)[op], wide)
        if dtype.name not in FLOATS:
            return total.copy()
        total = total / total.dtype.type(divisor)
        return np.where(np.isnan(total), np.nan, total).astype(dtype)


def noise(rng, dtype, length):
    """Any bits, so that there are NaNs, infinities, subnormal numbers and overflows."""
    if dtype.kind == "b":
        return rng.random(length) < 0.5
    return np.frombuffer(rng.bytes(length * dtype.itemsize), dtype).copy()


@each_instruction_set
@pytest.mark.parametrize("name", HALVES)
def test_every_16_bit_pattern_beside_many_others(native, name, portable):
    every = np.arange(2**16, dtype=np.uint16).view(dtype_of(name))
    rng, total = np.random.default_rng(0), np.empty_like(every)
    edges = every[[0, 1, 0x3FF, 0x400, 0x3C00, 0x7BFF, 0x7C00, 0x7F7F, 0x7F80, 0x8000, 0xFFFF]]
    others = [np.full_like(every, edge) for edge in edges]
    others += [np.roll(every, shift) for shift in (0, 1, 128, 1024, 11 * 1024, 2**15, 2**15 + 1)]
    others += [rng.permutation(every) for _ in range(8)]
    for terms in [[every], *([every, other] for other in others), [every, *others[-3:]]]:
        for divisor in (1, 2, 3):
            native.combine(native.find_kernel("sum", name), divisor, terms, total, portable)
            is_same = total.tobytes() == by_numpy("sum", terms, divisor).tobytes()
            assert is_same


@each_instruction_set
def test_every_kernel_at_any_length_and_alignment_in_place_and_nothing_beyond(native, portable):
    rng = np.random.default_rng(0)
    for op, name in KERNELS:
        dtype, divisor = dtype_of(name), 3 if op == "sum" and name in FLOATS else 1
        for length in [0, 1, 7, 31, 32, 33, 69, 255, 256, 257, 2001]:
            terms = [noise(rng, dtype, length) for _ in range(1 + length % 5)]
            expected, place = by_numpy(op, terms, divisor), length % len(terms)
            memory = np.full(length * dtype.itemsize + 65, 0xAB, np.uint8)
            (total := memory[1:-64].view(dtype))[...] = terms[place]
            terms[place] = total
            native.combine(native.find_kernel(op, name), divisor, terms, total, portable)
            is_same = total.tobytes() == expected.tobytes()
            assert is_same, (op, name, length)
            assert memory[0] == 0xAB and (memory[-64:] == 0xAB).all()


def test_arrays_that_do_not_fit_are_refused(native):
    x, kernel = np.zeros(4, np.float32), native.find_kernel("sum", "float32")
    read_only = np.frombuffer(bytes(16), np.float32)
    for terms, total in [([x, x[:3]], x), ([], x), ([x[::2]], x[:2]), ([x], read_only)]:
        with pytest.raises(ValueError):
            native.combine(kernel, 1, terms, total)
    for kernel in (-1, 1000):
        with pytest.raises(ValueError):
            native.combine(kernel, 1, [x], x)
    assert native.find_kernel("xor", "float32") is native.find_kernel("sum", "float128") is None


@pytest.mark.parametrize("place", range(4))
def test_a_rank_without_the_module_gets_the_same_bits(native, monkeypatch, place):
    """Even where numpy's own depend on the processor: in NaNs, and in the sign of a tie's zero."""
    rng = np.random.default_rng(place)
    cases = [*KERNELS, *(("mean", name) for name in FLOATS), ("sum", "complex64")]
    for op, name in cases:
        dtype = dtype_of(name)
        terms = [noise(rng, dtype, 999) for _ in range(4)]
        for each in terms if name in FLOATS else ():
            each[:200] = rng.choice(
                [0.0, -0.0, np.nan, -np.nan, np.inf], 200, p=[0.4, 0.45, *[0.05] * 3]
            )
        results = []
        for module in (native, None):
            monkeypatch.setattr(reduction, "native", module)
            operator = attrs.evolve(resolve_reduction(op, dtype, 4))
            assert (operator.kernel(dtype) is None) == (module is None)
            copies = [each.copy() for each in terms]
            operator.combine(copies, copies[place][:])
            results.append(copies[place].tobytes())
        is_same = results[0] == results[1]
        assert is_same, (op, name)
