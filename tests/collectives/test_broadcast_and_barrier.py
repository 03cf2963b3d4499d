import itertools

import numpy as np
import pytest
import trio
import trio.testing

from nexus_collectives import barrier, broadcast
from nexus_trio import run_local
from support.lazy import torch


@pytest.mark.parametrize(
    ("size", "transport"), [(1, "shm"), (2, "shm"), (3, "shm"), (5, "tcp"), (8, "shm")]
)
async def test_broadcast_from_every_root(config, size):
    async def main(comm):
        for length, root in itertools.product([0, 3, 70_000, 600_000], range(size)):
            x = np.arange(length) + comm.rank
            assert await broadcast(comm, x, root) is x
            assert np.array_equal(x, np.arange(length) + root)

    await run_local(size, main, config=config)


async def test_broadcast_between_layouts():
    values = np.arange(400_000.0).reshape(800, 500)
    values.flags.writeable = False
    spaced = np.zeros((800, 1000))
    arrays = [
        np.zeros((800, 500), ">f8"),
        values,
        spaced[:, ::2],
        torch.zeros(500, 800, dtype=torch.float64).T,
    ]
    for result in await run_local(4, lambda comm: broadcast(comm, arrays[comm.rank], root=1)):
        assert np.array_equal(result, values)
    assert not spaced[:, 1::2].any()


@pytest.mark.parametrize(
    ("x", "root", "error"),
    [(np.ones(1), 2, ValueError), (np.ones(1), -1, ValueError), (np.ones(1), 0.0, TypeError)]
    + [(value, 0, TypeError) for value in (1.0, np.float32(1), "text", None)],
)
async def test_broadcast_refuses(x, root, error):
    async def main(comm):
        with pytest.raises(error):
            await broadcast(comm, x, root)

    await run_local(2, main)


@pytest.mark.parametrize("size", [2, 3, 6])
async def test_nobody_leaves_a_barrier_before_the_last_has_come(size):
    passed = []

    async def main(comm):
        for last in range(size):
            if comm.rank == last:
                await trio.testing.wait_all_tasks_blocked()
                assert last not in passed
            await barrier(comm)
            passed.append(last)

    await run_local(size, main)
    assert len(passed) == size * size
