"""Collectives on any dtype, with any operator, and on any value."""

import functools
from collections import Counter

import numpy as np
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import nexus_collectives as nc
from nexus_trio import (
    CollectiveAborted,
    CollectiveMismatch,
    Config,
    open_world,
    run_local,
    shared_zeros,
)
from support import MiB
from support.lazy import torch
from support.simulated import simulate
from support.values import Box, dtypes, filled, is_same, same_elements, values


async def on_simulated_hosts(size, rank_main, topology="full_mesh"):
    async def main():
        async with open_world(Config(topology=topology)) as comm:
            return await rank_main(comm)

    results = (await simulate(size, main, hosts=list("aabbccddee"[:size])))[1]
    for each in results:
        if isinstance(each, BaseException):
            raise each
    return results


@settings(max_examples=25)
@given(dtypes, dtypes, st.sampled_from([0, 40, MiB]), st.sampled_from([2, 5]), st.booleans())
def test_every_call_that_moves_data_takes_any_dtype(dtype, other, nbytes, size, is_real):
    size = 2 if nbytes == MiB else size
    length = -(-nbytes // max(dtype.itemsize, other.itemsize))

    @functools.cache
    def own(rank):
        return filled(dtype, 2 * length + rank, rank)[:: 1 + rank % 2]

    @functools.cache
    def part(source, dest):  # Only some pairs of ranks have a record to describe.
        return filled([dtype, other, "f4"][(source + dest) % 3], length + dest, source)

    async def main(comm):
        rank, ranks = comm.rank, range(size)
        x = own(1) if rank == 1 else filled(dtype, own(1).shape, 9)[::-1]
        pairs = [(await nc.broadcast(comm, x, 1), own(1))]
        pairs += zip(await nc.all_gather(comm, own(rank)), map(own, ranks), strict=True)
        pairs += zip(await nc.gather(comm, own(rank), 1) or [], map(own, ranks), strict=rank == 1)
        pairs.append((await nc.scatter(comm, [part(1, r) for r in ranks], 1), part(1, rank)))
        got = await nc.all_to_all(comm, [part(rank, r) for r in ranks])
        pairs += zip(got, (part(r, rank) for r in ranks), strict=True)
        return [same_elements(*pair) for pair in pairs]

    assert all(map(all, trio.run(run_local if is_real else on_simulated_hosts, size, main)))


async def test_the_other_fields_of_a_table_survive_a_collective_into_a_view():
    async def main(comm):
        table = shared_zeros(comm, 70_000, [("x", "f8"), ("own", "i4"), ("day", "M8[D]")])
        table["x"], table["own"], table["day"] = comm.rank, comm.rank, comm.rank
        for _ in range(4):
            await nc.broadcast(comm, table[["x", "day"]], 1)
        return np.unique(table).astype("i8,i8,i8").tolist()

    assert await run_local(2, main) == [[(1, 0, 1)], [(1, 1, 1)]]


async def test_ranks_gather_text_of_different_widths_but_not_different_records():
    async def main(comm):
        with pytest.raises(CollectiveMismatch, match=r"\{[ab]: int32\}"):
            await nc.all_gather(comm, np.zeros(1, [("ab"[comm.rank % 2], "i4")]))
        return np.concatenate(await nc.all_gather(comm, np.array(["ab" * comm.rank]))).tolist()

    assert await run_local(3, main) == [["", "ab", "abab"]] * 3


@pytest.mark.parametrize("length", [3, 200_000])
@pytest.mark.parametrize("unit", ["M8[s]", ">m8[ns]"])
async def test_min_and_max_work_on_dates_and_durations(length, unit):
    rows = np.random.default_rng(0).integers(-(10**9), 10**9, (3, length)).astype(unit)
    rows[1, 0] = "NaT"

    async def main(comm):
        mine = rows[comm.rank]
        for _ in range(4):
            assert same_elements(await nc.all_reduce(comm, mine.copy(), "max"), rows.max(0))
        assert await nc.all_reduce(comm, mine[1], "min") == rows[:, 1].min()
        before = await nc.exclusive_scan(comm, mine, "min")
        assert same_elements(np.minimum(before, mine), rows[: comm.rank + 1].min(0))

    await run_local(3, main)


async def test_the_named_operators_refuse_what_they_would_get_wrong():
    async def main(comm):
        for x, op in [
            (["ab"], "sum"),
            (np.zeros(1, "i4,i4"), "max"),
            (np.zeros(1, "M8[D]"), "sum"),
        ]:
            with pytest.raises(TypeError, match=op):
                await nc.all_reduce(comm, np.array(x), op)
        with pytest.raises(TypeError, match="real floats"):
            await nc.all_reduce_compressed(comm, np.zeros(1, "m8[s]"), nc.TopK(0.5))

    await run_local(1, main)


# Functions


def twist(a, b):
    """It is not elementwise, and neither commutes nor associates. It spoils its arguments too."""
    result = a[::-1] * 3 - b
    a[...] = b[...] = 0
    return result


@pytest.mark.parametrize(("size", "topology"), [(1, "full_mesh"), (5, "k_regular:2"), (3, None)])
@pytest.mark.parametrize("rows", [0, 4, 90_000])
async def test_a_function_is_applied_to_whole_arrays_in_rank_order(size, topology, rows):
    def own(rank):
        return np.random.default_rng(rank).integers(100, size=(2, rows)).T

    def through(rank):
        return functools.reduce(twist, map(own, range(rank + 1)))

    async def main(comm):
        rank, x, total = comm.rank, own(comm.rank), through(size - 1)
        assert np.array_equal(await nc.all_reduce(comm, x, twist, out=x.copy()), total)
        for root in {0, size - 1}:
            reduced = await nc.reduce(comm, x, twist, root)
            assert np.array_equal(reduced, total) if rank == root else reduced is None
        part = await nc.reduce_scatter(comm, x, twist)
        assert np.array_equal(part, np.array_split(total, size)[rank])
        assert np.array_equal(await nc.scan(comm, x, twist), through(rank))
        before = await nc.exclusive_scan(comm, x, twist)
        assert np.array_equal(before, through(rank - 1)) if rank else before is None
        assert np.array_equal(x, own(rank))
        many = await nc.all_reduce_many(comm, [x, own(rank)], twist)
        assert all(np.array_equal(each, total) for each in many)

    await (on_simulated_hosts(size, main, topology) if topology else run_local(size, main))


async def test_a_function_gets_scalars_tensors_and_records_as_they_were_given():
    def larger(a, b):
        return np.where(b["value"] > a["value"], b, a)

    async def main(comm):
        located = np.array([(comm.rank % 2, comm.rank)], [("value", "f8"), ("rank", "i2")])
        matrix = torch.tensor([[1.0, comm.rank], [1, 0]])
        return (
            await nc.all_reduce(comm, comm.rank + 1, lambda a, b: a * 10 + b),
            (await nc.all_reduce(comm, located, larger)).tolist(),
            (await nc.scan(comm, matrix, torch.mm)).tolist(),
            (await nc.all_reduce(comm, matrix.numpy(), np.matmul)).tolist(),
        )

    assert (await run_local(3, main))[2] == (123, [(1, 1)], [[2, 2], [2, 2]], [[2, 2], [2, 2]])


@pytest.mark.parametrize(
    ("x", "fn", "error"),
    [
        (np.ones(2), lambda a, b: np.append(a, b), ValueError),
        (np.ones(2, int), lambda a, b: a / b, TypeError),
        (np.array(["ab"]), lambda a, b: a + b, TypeError),
        (np.ones(2), lambda a, b: None, TypeError),
        (np.ones(2), lambda a, b: 1 / 0, ZeroDivisionError),
    ],
)
async def test_a_function_that_fails_fails_the_call_everywhere_and_the_next_works(x, fn, error):
    async def main(comm):
        with pytest.raises(error if comm.rank == 1 else CollectiveAborted):
            await nc.all_reduce(comm, x.copy(), fn)
        return await nc.all_reduce(comm, 1)

    assert await run_local(3, main) == [3] * 3


# Values


@settings(max_examples=15)
@given(st.lists(values, min_size=4, max_size=4))
def test_the_value_forms_carry_any_value(sent):
    async def main(comm):
        rank = comm.rank
        assert is_same(await nc.gather_values(comm, sent[rank], 2), sent if rank == 2 else None)
        assert is_same(await nc.scatter_values(comm, sent if rank == 1 else None, 1), sent[rank])
        got = await nc.all_to_all_values(comm, [(rank, each) for each in sent])
        assert is_same(got, [(source, sent[rank]) for source in range(4)])
        assert is_same(await nc.all_reduce_value(comm, [sent[rank]], list.__add__), sent)

    trio.run(on_simulated_hosts, 4, main)


async def test_all_reduce_value_serves_for_maxloc_and_gives_all_ranks_one_result():
    async def main(comm):
        mine = Counter("ab" * comm.rank)
        return (
            await nc.all_reduce_value(comm, ([3.0, 7.0, 5.0][comm.rank], comm.rank), max),
            await nc.all_reduce_value(comm, mine, Counter.__iadd__),
            await nc.all_reduce_value(comm, Box(0), lambda a, b: Box(a.label + comm.rank + 1)),
            sum(mine.values()) - 2 * comm.rank,
        )

    assert await run_local(3, main) == [((7.0, 1), Counter(a=3, b=3), Box(2), 0)] * 3


async def test_the_value_forms_refuse_bad_arguments_on_all_ranks():
    async def main(comm):
        for bad, error in [([1], ValueError), ("ab", TypeError), ([1, object()], TypeError)]:
            with pytest.raises(CollectiveAborted if comm.rank else error):
                await nc.all_to_all_values(comm, [1, 2] if comm.rank else bad)
        with pytest.raises(TypeError, match="plain function"):
            await nc.all_reduce_value(comm, 1, "sum")

    await run_local(2, main)


@pytest.mark.parametrize(
    ("x", "op", "error", "text"),
    [
        (np.ones(3), sum, TypeError, "reduces one array"),
        (np.ones(3, int), np.max, TypeError, "reduces one array"),
        (np.full(3, 100, "i1"), lambda a, b: a.astype(int) + b, OverflowError, "do not fit"),
        ((1.0, 0), "max", TypeError, "end in _value"),
    ],
)
async def test_a_slip_with_an_operator_gives_no_wrong_number(x, op, error, text):
    async def main(comm):
        with pytest.raises((error, CollectiveAborted), match=text):
            await nc.all_reduce(comm, x, op)

    await run_local(2, main)
