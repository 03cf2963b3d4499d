"""One rank of a job that recovery.py starts."""

import os
import statistics
import sys
import time

import numpy as np
import trio

from nexus_collectives import all_reduce, barrier
from nexus_elastic import open_elastic_world

ROUNDS, CALLS = 41, 50


def report(rank: int) -> None:
    os.write(1, f"{rank} {os.getpid()} {time.monotonic()}\n".encode())


async def loop_on_nexus_trio() -> None:
    async with open_elastic_world() as world:
        size = None
        while True:
            total = await world.step(all_reduce, 1.0)
            assert total == world.comm.size
            if total != size:
                size = total
                report(world.comm.rank)


def loop_on_gloo(folder: str) -> None:
    import torch
    import torch.distributed as dist

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = f"file://{folder}/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
    dist.all_reduce(torch.ones(1))
    report(rank)
    while True:
        dist.all_reduce(torch.ones(1))


async def time_overhead() -> None:
    x, out = np.ones((2, 2**18), np.float32)

    async def add(comm) -> None:
        await all_reduce(comm, x, out=out)  # A step may run again, so it keeps its input.

    async with open_elastic_world() as world:
        comm = world.comm
        times: dict[object, list[float]] = {lambda: add(comm): [], lambda: world.step(add): []}
        for way in [*times] * ROUNDS:
            out[:] = 0
            await barrier(comm)
            began = time.perf_counter()
            for _ in range(CALLS):
                await way()
            times[way].append(await all_reduce(comm, time.perf_counter() - began, "max") / CALLS)
            assert (out == comm.size).all()
    if comm.rank == 0:
        print(*map(statistics.median, times.values()))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["nexus-trio"]:
            trio.run(loop_on_nexus_trio)
        case ["gloo", folder]:
            loop_on_gloo(folder)
        case ["overhead"]:
            trio.run(time_overhead)
