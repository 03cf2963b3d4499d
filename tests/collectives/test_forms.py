"""What the collectives take and give back: `out`, tensors, scalars, dtypes, handles."""

import ml_dtypes
import numpy as np
import pytest
import trio

import nexus_collectives as nc
from nexus_trio import CollectiveAborted, CollectiveMismatch, run_local
from support.lazy import torch


async def test_out_is_filled_and_returned():
    async def main(comm):
        x, rank = np.arange(4.0).reshape(2, 2) + comm.rank, comm.rank
        both = np.stack([x - rank, x - rank + 1])
        for collective, arguments, expected in [
            (nc.reduce, (x,), both.sum(0) if rank == 0 else None),
            (nc.scan, (x,), both[: rank + 1].sum(0)),
            (nc.exclusive_scan, (x,), both[:rank].sum(0)),
            (nc.reduce_scatter, (x,), both.sum(0)[rank : rank + 1]),
            (nc.all_gather, (x,), both),
            (nc.gather, (x,), both if rank == 0 else None),
            (nc.scatter, (both,), both[rank]),
            (nc.all_to_all, (x,), both[:, rank]),
        ]:
            out = None if expected is None else np.zeros(expected.shape, ">f8", order="F")
            assert await collective(comm, *arguments, out=out) is out
            assert np.array_equal(out, expected), collective

    await run_local(2, main)


async def test_out_may_overlap_the_input():
    async def main(comm):
        def fresh():
            return np.arange(300_000).reshape(3, -1) + 10**6 * comm.rank

        for collective in (nc.scan, nc.exclusive_scan, nc.all_to_all):
            x = fresh()
            await collective(comm, x, out=x[::-1, ::-1])
            assert np.array_equal(x[::-1, ::-1], await collective(comm, fresh()))

    await run_local(3, main)


async def test_results_have_the_form_of_the_input():
    async def main(comm):
        x = torch.full((2, 1), comm.rank + 1, dtype=torch.bfloat16)
        results = [
            await nc.scan(comm, x),
            await nc.reduce_scatter(comm, x),
            await nc.scatter(comm, x),
            *await nc.all_gather(comm, x),
            *await nc.all_to_all(comm, x),
        ]
        assert {(type(each), each.dtype) for each in results} == {(torch.Tensor, torch.bfloat16)}
        return repr([await nc.all_gather(comm, comm.rank), await nc.scan(comm, np.int8(2))])

    assert await run_local(2, main) == ["[[0, 1], np.int8(2)]", "[[0, 1], np.int8(4)]"]


async def test_parts_may_differ_in_dtype_and_dimensions():
    parts = [np.ones(3, "i1"), np.array(2.5), np.zeros((2, 0, 1), "c8"), np.ones((2, 2), ">f4")]

    async def main(comm):
        return [await nc.scatter(comm, parts, 1), *await nc.all_to_all(comm, parts)]

    for part, results in zip(parts, await run_local(4, main), strict=True):
        for each in results:
            assert (each.dtype.name, each.tolist()) == (part.dtype.name, part.tolist())


@pytest.mark.parametrize(
    ("op", "dtype", "identity"),
    [
        ("prod", "f", 1),
        ("mean", "d", 0),
        ("min", "i1", 127),
        ("max", "i2", -32768),
        ("min", "e", np.inf),
        ("max", "?", False),
        ("and", "u1", 255),
        ("and", "?", True),
    ],
)
async def test_exclusive_scan_gives_rank_0_the_identity(op, dtype, identity):
    first, second = await run_local(2, nc.exclusive_scan, np.ones(1, dtype), op)
    assert (first.dtype, first.tolist(), second.tolist()) == (dtype, [identity], [1])


async def test_halves_round_once_and_means_count_their_ranks():
    async def main(comm):
        x = np.full(3, 1 if comm.rank else 256, ml_dtypes.bfloat16)
        sums = [await nc.reduce(comm, x, root=2), await nc.scan(comm, x)]
        sums.append(await nc.reduce_scatter(comm, x))
        mean = await nc.scan(comm, 2.0 * comm.rank, "mean")
        return [float(each[0]) for each in sums if each is not None], mean

    assert (await run_local(3, main))[2] == ([258, 258, 258], 2)


BIG = np.ones(200_000)
REFUSED = {
    "no identity": (ValueError, lambda comm: nc.exclusive_scan(comm, 1, np.subtract)),
    "no axis": (ValueError, lambda comm: nc.reduce_scatter(comm, np.array(1))),
    "too few parts": (ValueError, lambda comm: nc.all_to_all(comm, [np.ones(1)])),
    "no parts": (TypeError, lambda comm: nc.scatter(comm, None)),
    "root": (ValueError, lambda comm: nc.gather(comm, 1, 2)),
    "value": (TypeError, lambda comm: nc.all_gather_values(comm, object())),
    "color": (TypeError, lambda comm: nc.split(comm, 0.5)),
    "twice": (ValueError, lambda comm: nc.all_reduce_many(comm, [BIG, np.ones(1), BIG[5:]])),
    "integers": (
        TypeError,
        lambda comm: nc.all_reduce_compressed(comm, np.ones(1, int), nc.TopK(1)),
    ),
    "a class": (TypeError, lambda comm: nc.all_reduce_compressed(comm, np.ones(1), nc.Quantize8)),
}


@pytest.mark.parametrize(("error", "collective"), REFUSED.values(), ids=REFUSED)
async def test_a_refused_argument_leaves_nobody_waiting(error, collective):
    async def main(comm):
        with pytest.raises(CollectiveAborted if comm.rank else error):
            await (nc.barrier if comm.rank else collective)(comm)
        return await nc.all_reduce(comm, 1)

    assert await run_local(2, main) == [2, 2]


async def test_split_gives_new_communicators_each_time_and_none_for_no_color():
    async def main(comm):
        color = ["a", None, "a"][comm.rank]
        first, second = await nc.split(comm, color), await nc.split(comm, color)
        return first and (first.rank, first.size, first is second)

    assert await run_local(3, main) == [(0, 2, False), None, (1, 2, False)]


async def test_many_arrays_across_buckets():
    def arrays(rank):
        lengths = [100_000, 7, 100_000, 300_000, 9] * 2
        return [np.arange(n, dtype=">i8" if rank else "<i8")[::-1] + np.array(0) for n in lengths]

    async def main(comm):
        assert await nc.all_reduce_many(comm, []) == []
        return await nc.all_reduce_many(comm, iter(arrays(comm.rank)))

    for results in await run_local(2, main):
        assert all(np.array_equal(a, 2 * b) for a, b in zip(results, arrays(0), strict=True))


async def test_started_calls_pair_in_the_order_of_starting():
    async def main(comm):
        async with trio.open_nursery() as nursery:
            arrays = [np.full(3, index) for index in range(50)]
            handles = [nc.start(nursery, nc.all_reduce, comm, x, op="sum") for x in arrays]
            assert not handles[0].done
        assert all(handle.done for handle in handles)
        assert await handles[7].wait() is arrays[7]
        return [x[0] for x in arrays]

    assert await run_local(3, main) == [list(range(0, 150, 3))] * 3


async def test_a_started_calls_error_goes_to_its_waiter_or_else_to_the_nursery():
    async def main(comm):
        x = np.ones(1 + comm.rank)
        async with trio.open_nursery() as nursery:
            with pytest.raises(CollectiveMismatch):
                await nc.start(nursery, nc.all_reduce, comm, x).wait()
            typo = {"rot": 1} if comm.rank else {}
            with pytest.raises(TypeError if comm.rank else CollectiveAborted):
                await nc.start(nursery, nc.broadcast, comm, x, **typo).wait()
        with pytest.RaisesGroup(CollectiveMismatch):
            async with trio.open_nursery() as nursery:
                nc.start(nursery, nc.all_reduce, comm, x)
        return await nc.all_reduce(comm, 1)

    assert await run_local(2, main) == [2, 2]


async def test_every_call_on_a_tag_waits_its_turn_before_it_reads_its_input():
    async def main(comm):
        x = np.ones(1)
        async with trio.open_nursery() as nursery:
            nc.start(nursery, nc.all_reduce, comm, x)
            seen = nc.start(nursery, nc.broadcast_value, comm, x)
            await nc.all_reduce(comm, x)
        return (await seen.wait())[0], x[0]

    assert await run_local(2, main) == [(2, 4)] * 2


async def test_a_start_that_is_refused_holds_up_nothing():
    async def main(comm):
        async with trio.open_nursery() as nursery:
            with pytest.raises(TypeError, match="tag"):
                await nc.start(nursery, nc.barrier, comm, tag="a").wait()
        with pytest.raises(RuntimeError, match="closed"):
            nc.start(nursery, nc.barrier, comm)
        await nc.barrier(comm)

    await run_local(2, main)
