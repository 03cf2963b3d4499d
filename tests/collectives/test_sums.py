"""The C module beside numpy, whose bits it must give."""

import attrs
import ml_dtypes
import numpy as np
import pytest

from nexus_collectives._reduction import resolve_reduction

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


@pytest.fixture
def add(c_module):
    return c_module("nexus_collectives._sums").add


def by_numpy(terms, divisor):
    with np.errstate(all="ignore"):
        total = terms[0].astype(np.float32)
        for term in terms[1:]:
            total += term.astype(np.float32)
        return (total / np.float32(divisor)).astype(terms[0].dtype)


def assert_same_bits(found, expected):
    """Which of two NaNs wins is not defined, in numpy either."""
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(expected)
        assert (np.isnan(found) == is_nan).all()
    assert found[~is_nan].tobytes() == expected[~is_nan].tobytes()


@pytest.mark.parametrize("portable", [False, True], ids=["vector", "portable"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_pattern_beside_many_others(add, dtype, portable):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    rng, total = np.random.default_rng(0), np.empty_like(every)
    edges = every[[0, 1, 0x3FF, 0x400, 0x3C00, 0x7BFF, 0x7C00, 0x7F7F, 0x7F80, 0x8000, 0xFFFF]]
    others = [np.full_like(every, edge) for edge in edges]
    others += [np.roll(every, shift) for shift in (0, 1, 128, 1024, 11 * 1024, 2**15, 2**15 + 1)]
    others += [rng.permutation(every) for _ in range(8)]
    cases = [[every], *([every, other] for other in others), [every, *others[-3:]]]
    for terms in cases:
        for divisor in (1, 2, 3):
            add(terms, total, divisor, portable)
            assert_same_bits(total, by_numpy(terms, divisor))


@pytest.mark.parametrize("portable", [False, True], ids=["vector", "portable"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_length_and_alignment_in_place_and_nothing_beyond(add, dtype, portable):
    rng, itemsize = np.random.default_rng(0), np.dtype(dtype).itemsize
    for length in [*range(70), 255, 256, 257, 20_001]:
        terms = [rng.normal(0, 100, length).astype(dtype) for _ in range(1 + length % 5)]
        expected, place = by_numpy(terms, 3), length % len(terms)
        memory = np.full(length * itemsize + 65, 0xAB, np.uint8)
        (total := memory[1:-64].view(dtype))[...] = terms[place]
        terms[place] = total
        add(terms, total, 3, portable)
        assert_same_bits(total, expected)
        assert memory[0] == 0xAB and (memory[-64:] == 0xAB).all()


def test_arrays_that_do_not_fit_are_refused(add):
    x = np.zeros(4, np.float32)
    read_only = np.frombuffer(bytes(16), np.float32)
    for terms, total in [([x, x[:3]], x), ([], x), ([x[::2]], x[:2]), ([x], read_only)]:
        with pytest.raises(ValueError):
            add(terms, total, 1)


@pytest.mark.parametrize(
    ("term", "total"),
    [("f2", "f4"), ("f4", "f2"), ("f2", ml_dtypes.bfloat16), (">f4", ">f4"), ("i4", "i4")],
)
def test_no_bytes_are_taken_for_another_dtype(add, term, total):
    memory = np.zeros(16, np.uint8)
    with pytest.raises(TypeError):
        add([memory.view(term)], memory.view(total), 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("place", range(4))
def test_a_rank_without_the_module_gets_the_same_bits(dtype, place):
    reduction = resolve_reduction("mean", np.dtype(dtype), 4)
    for each in (reduction, attrs.evolve(reduction, in_c=False)):
        terms = list(np.random.default_rng(0).normal(0, 100, (4, 999)).astype(dtype))
        expected = by_numpy(terms, 4)
        each.combine(terms, terms[place][:])
        assert_same_bits(terms[place], expected)
