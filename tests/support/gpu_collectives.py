"""Runs every collective on arrays that `put` makes, and compares the results with plain numpy."""

import numpy as np
import trio

import nexus_collectives as nc
from nexus_collectives._algorithms.table import ALGORITHMS
from support.every_collective import assert_same, ragged, several, values


async def check_collectives(comm, put, get, length, *, scattered=None):
    """`get` asserts that a result is where `put` puts things. `scattered` gets a scatter's."""
    rank, ranks, last = comm.rank, range(comm.size), comm.size - 1

    def strided(array):  # Not contiguous on odd ranks.
        return put(array.T).T if rank % 2 else put(array)

    def expect(result, expected):
        if isinstance(expected, list):
            assert_same(list(map(get, result)), expected)
        else:
            assert_same(None if result is None else get(result), expected)

    every = [values(r, length) for r in ranks]
    mine, total = strided(every[rank]), sum(every)
    for algorithm in ["auto", *ALGORITHMS]:
        x = strided(every[rank])
        assert await nc.all_reduce(comm, x, algorithm=algorithm) is x
        expect(x, total)
    expect(await nc.all_reduce(comm, mine, "max", out=strided(total * 0)), np.maximum.reduce(every))
    expect(await nc.all_reduce(comm, put(every[rank] / 1), "mean"), total / comm.size)
    halves = [(each % 500).astype(np.float16) for each in every]
    expect(await nc.all_reduce(comm, put(halves[rank])), np.sum(halves, 0, "f").astype(np.float16))

    for op, ufunc in [("sum", np.add), (np.subtract, np.subtract)]:
        partials = list(ufunc.accumulate(every))
        expect(await nc.scan(comm, mine, op), partials[rank])
        expect(
            await nc.reduce_scatter(comm, mine, op), np.array_split(partials[-1], comm.size)[rank]
        )
        expect(await nc.reduce(comm, mine, op, last), partials[-1] if rank == last else None)
    expect(await nc.exclusive_scan(comm, mine), sum(every[:rank], total * 0))
    expect(await nc.broadcast(comm, strided(every[rank]), last), every[last])
    expect(mine, every[rank])

    uneven = [ragged(r, length) for r in ranks]
    expect(await nc.all_gather(comm, put(uneven[rank])), uneven)
    rows = put(np.stack(every) * (np.arange(comm.size) == rank)[:, None, None])
    expect(await nc.all_gather(comm, rows[rank], out=rows), np.stack(every))
    expect(await nc.gather(comm, put(uneven[rank]), last), uneven if rank == last else None)
    got = await nc.all_to_all(comm, [put(ragged(rank, length, salt)) for salt in ranks])
    expect(got, [ragged(r, length, rank) for r in ranks])
    # Packed together, the wider of these are not aligned.
    parts = [np.arange(length + r).astype("bd"[r % 2]) for r in ranks]
    given = list(map(put, parts)) if rank == 0 else None
    assert_same((scattered or get)(await nc.scatter(comm, given)), parts[rank])
    expect(await nc.scatter(comm, given, out=put(parts[rank] * 0)), parts[rank])

    lists = [several(r, length) for r in ranks]
    totals = [np.array(sum(each)) for each in zip(*lists, strict=True)]
    expect(await nc.all_reduce_many(comm, list(map(put, lists[rank]))), totals)
    expect(await nc.all_reduce_compressed(comm, put(every[rank] / 1), nc.TopK(1)), total / 1)
    async with trio.open_nursery() as nursery:
        handle = nc.start(nursery, nc.all_reduce, comm, put(every[rank]))
        expect(await handle.wait(), total)
