"""Times `all_reduce_many` on 200 small arrays beside 200 calls of `all_reduce`.

nexus-trio run -n 2 benchmarks/fusion.py
"""

import statistics
import time

import numpy as np
import trio

from nexus_collectives import all_reduce, all_reduce_many, barrier
from nexus_trio import open_world

ROUNDS = 51


async def main() -> None:
    async with open_world() as comm:
        arrays = [np.empty(256, np.float32) for _ in range(200)]

        async def one_by_one() -> None:
            for x in arrays:
                await all_reduce(comm, x)

        async def fused() -> None:
            await all_reduce_many(comm, arrays)

        times: dict[object, list[float]] = {one_by_one: [], fused: []}
        for way in [one_by_one, fused] * ROUNDS:
            for x in arrays:
                x[:] = 1
            await barrier(comm)
            start = time.perf_counter()
            await way()
            times[way].append(await all_reduce(comm, time.perf_counter() - start, "max"))
            assert all((x == comm.size).all() for x in arrays)
    if comm.rank == 0:
        slow, fast = (statistics.median(each) * 1e6 for each in times.values())
        print(
            f"200 calls: {slow:,.0f} µs; one call: {fast:,.0f} µs; {slow / fast:.1f} times faster"
        )


if __name__ == "__main__":
    trio.run(main)
