"""One rank that times an elastic step around an all-reduce of 1 MiB, and the bare call.

The two take turns in short batches. compare.py starts these, and rank 0 prints the two medians.
"""

import statistics
import time

import numpy as np
import trio

from nexus_collectives import all_reduce, barrier
from nexus_elastic import open_elastic_world
from nexus_trio import Communicator

BATCHES, CALLS = 11, 30


async def main() -> None:
    x, out = np.ones((2, 2**18), np.float32)

    async def add(comm: Communicator) -> None:
        await all_reduce(comm, x, out=out)  # A step may run again, so it keeps its input.

    async with open_elastic_world() as world:
        comm = world.comm

        async def bare() -> None:
            for _ in range(CALLS):
                await all_reduce(comm, x, out=out)

        async def in_steps() -> None:
            for _ in range(CALLS):
                await world.step(add)

        times: dict[object, list[float]] = {bare: [], in_steps: []}
        for way in [bare, in_steps] * BATCHES:
            out[:] = 0
            await barrier(comm)
            began = time.perf_counter()
            await way()
            times[way].append(await all_reduce(comm, time.perf_counter() - began, "max") / CALLS)
            assert (out == comm.size).all()
    if comm.rank == 0:
        print(*map(statistics.median, times.values()))


if __name__ == "__main__":
    trio.run(main)
