"""One rank of a job that recovery.py starts."""

import os
import sys
import time

import trio

from nexus_collectives import all_reduce
from nexus_elastic import open_elastic_world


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


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["nexus-trio"]:
            trio.run(loop_on_nexus_trio)
        case ["gloo", folder]:
            loop_on_gloo(folder)
