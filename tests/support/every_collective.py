"""Runs every collective on a communicator, and compares the results with plain numpy."""

import numpy as np
import trio

import nexus_collectives as nc

SMALL, LARGE = 5, 70_001  # Within one chunk, and across two.


def values(rank, length, salt=0):
    """Distinct by rank and place, and not contiguous on odd ranks."""
    x = (np.arange(2 * length) * (rank + 2) + salt).reshape(length, 2)
    return np.asfortranarray(x) if rank % 2 else x


def ragged(rank, length, salt=0):
    return values(rank, length * (rank + salt) % (2 * length + 1), salt)


def several(rank, length):
    """Arrays of several dtypes and shapes, among them a 0-d one and an empty one."""
    floats = values(rank, length).astype("f")
    return [values(rank, 3), floats, np.array(rank), values(rank, 0), values(rank, 2)]


def assert_same(got, expected):
    if isinstance(expected, list):
        assert isinstance(got, list)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert got is None
    else:
        assert got.dtype == expected.dtype
        assert np.array_equal(got, expected)


async def check_everything(comm, length):
    rank, ranks = comm.rank, range(comm.size)
    roots = ranks if length <= SMALL else [comm.size // 2]
    every = [values(r, length) for r in ranks]
    mine = every[rank].copy("K")
    for op, ufunc in [("sum", np.add), (np.subtract, np.subtract)]:
        partials = list(ufunc.accumulate(every))
        assert_same(await nc.all_reduce(comm, mine.copy("K"), op), partials[-1])
        assert_same(await nc.scan(comm, mine, op), partials[rank])
        part = np.array_split(partials[-1], comm.size)[rank]
        assert_same(await nc.reduce_scatter(comm, mine, op), part)
        for root in roots:
            assert_same(
                await nc.reduce(comm, mine, op, root), partials[-1] if rank == root else None
            )
    assert_same(await nc.exclusive_scan(comm, mine), sum(every[:rank], np.zeros_like(mine)))
    assert_same(await nc.all_reduce(comm, mine / 1, "mean"), sum(every) / comm.size)
    assert_same(mine, every[rank])

    uneven = [ragged(r, length) for r in ranks]
    assert_same(await nc.all_gather(comm, uneven[rank]), uneven)
    got = await nc.all_to_all(comm, [ragged(rank, length, salt) for salt in ranks])
    assert_same(got, [ragged(r, length, rank) for r in ranks])
    for root in roots:
        assert_same(await nc.broadcast(comm, mine.copy("K"), root), every[root])
        assert_same(await nc.gather(comm, uneven[rank], root), uneven if rank == root else None)
        assert_same(await nc.scatter(comm, uneven if rank == root else None, root), uneven[rank])
        value = await nc.broadcast_value(comm, {"rank": rank, "x": mine}, root)
        assert value["rank"] == root
        assert_same(value["x"], every[root])
    assert await nc.all_gather_values(comm, "x" * rank) == ["x" * r for r in ranks]

    lists = [several(r, length) for r in ranks]
    totals = [np.array(sum(each)) for each in zip(*lists, strict=True)]
    assert_same(await nc.all_reduce_many(comm, lists[rank]), totals)
    assert_same(await nc.all_reduce_compressed(comm, mine / 1, nc.TopK(1)), sum(every) / 1)

    half = await nc.split(comm, rank % 2, key=-rank)
    assert await nc.all_gather_values(half, rank) == [r for r in ranks if r % 2 == rank % 2][::-1]
    async with trio.open_nursery() as nursery:
        handles = [nc.start(nursery, nc.all_reduce, comm, rank + index) for index in range(4)]
        await nc.barrier(comm)
        assert [await each.wait() for each in handles] == [
            sum(ranks) + index * comm.size for index in range(4)
        ]


async def check(comm):
    for length in (SMALL, LARGE):
        await check_everything(comm, length)
