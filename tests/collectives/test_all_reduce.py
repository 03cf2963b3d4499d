import array
import functools

import ml_dtypes
import numpy as np
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from nexus_collectives import all_reduce
from nexus_trio import CollectiveAborted, Config, open_world, run_local
from support import MiB
from support.lazy import torch
from support.transports import SHM_AND_TCP, config_for

ALGORITHMS = ["auto", "recursive_doubling", "halving_doubling", "ring", "direct", "ordered"]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [*map(np.dtype, "?bBhHiIqQefdgFDG"), BFLOAT16]
UFUNCS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    np.fmax: np.fmax,
}
LAYOUTS = ["c", "fortran", "reversed", "spaced", "swapped", "unaligned"]


def lay_out(values, layout):
    """An array that equals `values`, and lies in memory as `layout` says."""
    if layout == "fortran":
        result = np.zeros(values.shape, values.dtype, order="F")
    elif layout == "swapped":
        result = np.zeros(values.shape, values.dtype.newbyteorder())
    elif layout == "unaligned":
        result = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    else:
        step = {"c": 1, "reversed": -1, "spaced": 2}[layout]
        roomy = np.zeros([extent * abs(step) for extent in values.shape], values.dtype)
        result = roomy[(*[slice(None, None, step)] * values.ndim, ...)]
    result[...] = values
    return result


async def reduce_all(inputs, *args, config=None, **options):
    return await run_local(
        len(inputs),
        lambda comm: all_reduce(comm, inputs[comm.rank], *args, **options),
        config=config,
    )


async def reduce_in_every_way(inputs, *args, config=None):
    """Every rank's result, by algorithm. They share one world, which costs more than the calls."""

    async def main(comm):
        x = inputs[comm.rank]
        return [await all_reduce(comm, x.copy(), *args, algorithm=each) for each in ALGORITHMS]

    by_rank = await run_local(len(inputs), main, config=config)
    return dict(zip(ALGORITHMS, zip(*by_rank, strict=True), strict=True))


@st.composite
def cases(draw):
    dtype = draw(st.sampled_from(DTYPES))
    unfit = ["mean"] if dtype.kind in "biu" else ["and", "or", "xor"]
    op = draw(st.sampled_from([op for op in UFUNCS if op not in unfit]))
    large = st.sampled_from([(70_001,), (3, 50_003), (129, 2, 521)])
    shape = draw(st.one_of(*[array_shapes(min_dims=0, min_side=0, max_dims=4)] * 3, large))
    layouts = draw(st.lists(st.sampled_from(LAYOUTS), min_size=1, max_size=7))
    return dtype, op, shape, layouts


@settings(max_examples=40)
@given(case=cases(), out_layout=st.none() | st.sampled_from(LAYOUTS), seed=st.integers(0, 2**32))
def test_equals_numpy(case, out_layout, seed):
    dtype, op, shape, layouts = case
    random = np.random.default_rng(seed)
    # Integers wrap and small whole floats are exact, so the order of operations changes nothing.
    limit = 2**62 if dtype.kind in "iu" else 3 if op == "prod" else 100

    def draw():
        values = random.integers(-limit, limit, shape) + np.zeros(shape, int)
        if dtype.kind == "c":
            values = values + 1j * random.integers(-limit, limit, shape)
        return np.array(values % 2 if dtype.kind == "b" else values).astype(dtype)

    values = [draw() for _ in layouts]
    wide = np.dtype(np.float32) if dtype in (np.float16, BFLOAT16) else dtype
    expected = np.array(functools.reduce(UFUNCS[op], [each.astype(wide) for each in values]))
    if op == "mean":
        expected /= len(values)
    expected = expected.astype(dtype)

    async def main(comm):
        for algorithm in ALGORITHMS:
            x = lay_out(values[comm.rank], layouts[comm.rank])
            out = out_layout and lay_out(np.zeros(shape, dtype), out_layout)
            result = await all_reduce(comm, x, op, out=out, algorithm=algorithm)
            assert result is (x if out is None else out)
            assert np.array_equal(result.astype(dtype), expected), algorithm
            assert out is None or np.array_equal(x.astype(dtype), values[comm.rank]), algorithm

    trio.run(functools.partial(run_local, config=Config(timeout=10)), len(layouts), main)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("transport", SHM_AND_TCP)
async def test_arrays_of_many_chunks_and_blocks(config, size):
    base = np.arange(2 * MiB + 12_345, dtype=np.int64)
    expected = base * (size * (size + 1) // 2)

    async def main(comm):
        x = np.empty_like(base)
        for algorithm in ALGORITHMS:
            await all_reduce(comm, np.multiply(base, comm.rank + 1, out=x), algorithm=algorithm)
            assert np.array_equal(x, expected), algorithm

    await run_local(size, main, config=config)


async def test_each_choice_of_algorithm_for_many_ranks():
    async def main(comm):
        for base in map(np.arange, [10, 100_000, 700_000]):
            assert np.array_equal(await all_reduce(comm, base + comm.rank), 9 * base + 36)

    await run_local(9, main)


@pytest.mark.parametrize(
    "view",
    [lambda a: a[:, 1], lambda a: a.T, lambda a: a[::-1, ::-1], lambda a: a[1::2, ::3]],
    ids=["column", "transposed", "reversed", "sparse"],
)
async def test_a_view_is_reduced_in_place_and_its_gaps_are_untouched(view):
    wholes = [np.arange(30.0).reshape(5, 6) * 10**rank for rank in range(3)]
    expected = [whole.copy() for whole in wholes]
    for whole in expected:
        view(whole)[...] = view(sum(wholes))
    await reduce_all([view(whole) for whole in wholes])
    assert np.array_equal(wholes, expected)


async def test_elements_pair_up_by_index_whatever_the_order_in_memory():
    x = np.arange(6.0).reshape(2, 3)
    for result in await reduce_all([x.copy(), np.asfortranarray(10 * x)]):
        assert np.array_equal(result, 11 * x)


async def test_byte_orders_may_differ():
    for result in await reduce_all([np.array([1.5, 2], ">f8"), np.array([10, 20], "<f8")]):
        assert result.tolist() == [11.5, 22]


async def test_a_read_only_array_is_fine_as_input():
    async def main(comm):
        return await all_reduce(comm, np.broadcast_to(comm.rank + 1, 3), out=np.zeros(3, int))

    assert np.array_equal(await run_local(2, main), [[3, 3, 3]] * 2)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("shape", [(1, 0, 2), (), (2,)])
async def test_degenerate_shapes(shape, size):
    for algorithm, results in (await reduce_in_every_way([np.ones(shape)] * size)).items():
        assert all(x.shape == shape and (x == size).all() for x in results), algorithm


@pytest.mark.parametrize("length", [1, 45, 200_001])
async def test_two_ranks_agree_on_which_nan_wins(length):
    async def main(comm):
        x = np.full(length + comm.rank, 0x7FC00001 + comm.rank, "u4").view("f4")[comm.rank :]
        return (await all_reduce(comm, x)).tobytes()

    first, second = await run_local(2, main)
    assert first == second


async def test_bool_and_complex():
    def flags():
        return [np.array([True, True, False, False]), np.array([True, False, True, False])]

    assert (await reduce_all(flags(), "and"))[1].tolist() == [True, False, False, False]
    assert (await reduce_all(flags(), "or"))[1].tolist() == [True, True, True, False]
    assert await reduce_all([1 + 2j, 3 + 4j], "prod") == [-5 + 10j] * 2


@pytest.mark.parametrize(("dtype", "big"), [(BFLOAT16, 256), (np.float16, 2048)])
async def test_halves_add_up_in_float32_and_round_once(dtype, big):
    # Each rank in turn holds the big value, in every segment.
    inputs = [np.tile(np.roll([big, 1, 1], rank), 3).astype(dtype) for rank in range(3)]
    for algorithm, results in (await reduce_in_every_way(inputs)).items():
        assert [x.astype(float).tolist() for x in results] == [[big + 2] * 9] * 3, algorithm


async def test_a_half_mean_does_not_overflow_on_the_way():
    assert await reduce_all([np.float16(60_000)] * 3, "mean") == [60_000] * 3


async def test_nan_spreads_from_whichever_rank_holds_it():
    inputs = [np.tile(np.roll([1, np.nan, 3, 4], rank), 4) for rank in range(4)]
    for algorithm, results in (await reduce_in_every_way(inputs, "min")).items():
        assert np.isnan(results).all(), algorithm


@pytest.mark.parametrize("length", [1, 3, 1001])
@pytest.mark.parametrize(
    ("dtype", "op"), [("f", "sum"), ("d", "max"), ("e", "mean"), ("F", "prod"), ("g", "sum")]
)
async def test_every_rank_gets_the_same_bytes(dtype, op, length):
    random = np.random.default_rng(0)
    inputs = [random.normal(size=length).astype(dtype) for _ in range(5)]
    for rank, x in enumerate(inputs):
        if dtype == "F":
            x.imag = random.normal(size=length)
        elif dtype == "g":
            x.view(np.uint8)[-1] = rank  # Padding, on x86.
        else:
            x[0] = np.copysign(np.nan, (-1) ** rank)
            x[1:2] = np.copysign(0, (-1) ** rank)
    for algorithm, results in (await reduce_in_every_way(inputs, op)).items():
        significant = [x.astype(float) if dtype == "g" else x for x in results]
        assert len({x.tobytes() for x in significant}) == 1, algorithm


@pytest.mark.parametrize("length", [7, 600_001])
@pytest.mark.parametrize("transport", SHM_AND_TCP)
async def test_ordered_adds_in_rank_order(config, length):
    random = np.random.default_rng(1)
    inputs = [(random.normal(size=length) * 10**rank).astype("f") for rank in range(4)]
    expected = ((inputs[0] + inputs[1]) + inputs[2]) + inputs[3]
    for result in await reduce_all(inputs, algorithm="ordered", config=config):
        assert result.tobytes() == expected.tobytes()


async def test_a_ufunc_that_does_not_commute_is_applied_in_rank_order():
    inputs = [np.full(8, value) for value in (100, 20, 3, 1)]
    for algorithm, results in (await reduce_in_every_way(inputs, np.subtract)).items():
        assert np.array_equal(results, np.full((4, 8), 76)), algorithm


@pytest.mark.parametrize("value", [3, 1.5, 1j, np.float32(2), np.int8(5)], ids=repr)
async def test_a_scalar_gives_a_scalar_of_its_type(value):
    for result in await reduce_all([value] * 2):
        assert (type(result), result) == (type(value), 2 * value)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64"])
async def test_tensors_are_reduced_in_place(dtype):
    inputs = [torch.arange(6).reshape(2, 3).to(getattr(torch, dtype)).T for _ in range(3)]
    results = await reduce_all(inputs)
    for x, result in zip(inputs, results, strict=True):
        assert result is x
        assert x.tolist() == [[0, 9], [3, 12], [6, 15]]


async def test_autograd_is_not_involved():
    for x in await reduce_all([torch.ones(2, requires_grad=True) for _ in range(2)]):
        assert (x.tolist(), x.requires_grad, x.grad_fn) == ([2, 2], True, None)


async def test_buffer_and_dlpack_objects_mix_with_arrays():
    class Foreign:
        def __init__(self):
            self.data = np.ones(2)
            self.__dlpack__ = self.data.__dlpack__
            self.__dlpack_device__ = self.data.__dlpack_device__

    buffer, foreign, _ = await reduce_all([array.array("d", [1, 2]), Foreign(), np.ones(2)])
    assert list(buffer) == foreign.data.tolist() == [3, 4]


async def test_out_may_be_x_itself():
    async def main(comm):
        x = np.ones(3)
        return await all_reduce(comm, x, out=x[:])

    assert np.array_equal(await run_local(2, main), [[2, 2, 2]] * 2)


def read_only():
    x = np.ones(4)
    x.flags.writeable = False
    return x


SHARED = np.ones(5)
REFUSED = {
    "read-only": (ValueError, "read-only", {"x": read_only()}),
    "read-only out": (ValueError, "read-only", {"out": read_only()}),
    "object": (TypeError, "dtype object", {"x": np.array([None])}),
    "string": (TypeError, "combine <U1", {"x": np.array(["a"])}),
    "time": (TypeError, "datetime", {"x": np.zeros(4, "M8[s]")}),
    "float8": (TypeError, "float8", {"x": np.zeros(4, ml_dtypes.float8_e5m2)}),
    "masked": (TypeError, "mask", {"x": np.ma.ones(4)}),
    "list": (TypeError, "not list", {"x": [1.0]}),
    "huge int": (ValueError, "int64", {"x": 2**70, "op": np.fmod}),
    "integer mean": (TypeError, "mean of int64", {"x": np.ones(4, int), "op": "mean"}),
    "float xor": (TypeError, "'xor'.*float64", {"op": "xor"}),
    "integer divide": (TypeError, "'divide'.*int64", {"x": np.ones(4, int), "op": np.divide}),
    "unknown op": (ValueError, "'avg'", {"op": "avg"}),
    "unary op": (TypeError, "two arrays", {"op": np.sin}),
    "async op": (TypeError, "plain function", {"op": all_reduce}),
    "unhashable op": (TypeError, "function of two arrays", {"op": []}),
    "algorithm": (ValueError, "'tree'", {"algorithm": "tree"}),
    "out shape": (ValueError, "shape", {"out": np.ones(3)}),
    "out dtype": (TypeError, "dtype", {"out": np.ones(4, "f")}),
    "out overlap": (ValueError, "overlaps", {"x": SHARED[1:], "out": SHARED[:-1]}),
}


async def check_refusal(error, text, arguments):
    async def main(comm):
        if comm.rank == 1:
            with pytest.raises(error, match=text):
                await all_reduce(comm, **{"x": np.ones(4)} | arguments)
        else:
            with pytest.raises(CollectiveAborted, match=f"rank 1 .* gave up the call.*{text}"):
                await all_reduce(comm, np.ones(4))
        return await all_reduce(comm, 1)

    assert await run_local(3, main) == [3, 3, 3]


@pytest.mark.parametrize(("error", "text", "arguments"), REFUSED.values(), ids=REFUSED)
async def test_a_refused_argument_leaves_nobody_waiting(error, text, arguments):
    await check_refusal(error, text, arguments)


async def test_a_refused_tensor_leaves_nobody_waiting():
    await check_refusal(ValueError, "expanded", {"x": torch.ones(1).expand(4)})
    await check_refusal(TypeError, "dense CPU", {"x": torch.ones(4).to_sparse()})


@pytest.mark.parametrize("transport", SHM_AND_TCP)
def test_real_processes_agree_at_every_size(processes, transport):
    async def main(transport, algorithms):
        async with open_world(config_for(transport)) as comm:
            for length in (0, 1, 4097, 131_073, 400_001):
                base = np.arange(length)
                for repeat, algorithm in enumerate(algorithms * 2):
                    x = base * (comm.rank + 1) + repeat
                    await all_reduce(comm, x, algorithm=algorithm)
                    assert np.array_equal(x, 6 * base + 3 * repeat), (length, algorithm)

    processes.check(3, main, transport, ALGORITHMS)


async def test_the_bits_of_ordered_do_not_depend_on_the_length():
    inputs = np.random.default_rng(2).normal(size=(4, 40, 2)).view(complex)[..., 0]

    async def main(comm):
        x = inputs[comm.rank]
        alone = [await all_reduce(comm, each, "prod", algorithm="ordered") for each in x]
        assert np.array_equal(alone, await all_reduce(comm, x.copy(), "prod", algorithm="ordered"))

    await run_local(4, main)
