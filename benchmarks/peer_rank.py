"""One rank of another library, timed by the loop of `nexus-trio bench`. compare.py starts these."""

import json
import os
import sys
from collections.abc import Awaitable, Callable

import numpy as np
import trio

from nexus_collectives._bench.loop import Prepare, time_all_reduce
from nexus_trio.lowlevel import Array


def gloo(store_path: str) -> tuple[Prepare, int, int]:
    import torch
    import torch.distributed as dist

    rank, size = int(os.environ["NEXUS_TRIO_RANK"]), int(os.environ["NEXUS_TRIO_SIZE"])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=size)

    def prepare(x: Array) -> Callable[[], Awaitable[None]]:
        tensor = torch.from_numpy(x)

        async def all_reduce() -> None:
            dist.all_reduce(tensor)

        return all_reduce

    return prepare, rank, size


def mpi(store_path: str) -> tuple[Prepare, int, int]:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD

    def prepare(x: Array) -> Callable[[], Awaitable[None]]:
        async def all_reduce() -> None:
            comm.Allreduce(MPI.IN_PLACE, x)

        return all_reduce

    return prepare, comm.rank, comm.size


async def main(library: str, store_path: str, sizes: str, seconds: str) -> None:
    prepare, rank, size = {"gloo": gloo, "mpi": mpi}[library](store_path)
    for nbytes in map(int, sizes.split(",")):
        latency = await time_all_reduce(
            prepare, rank, size, nbytes, np.dtype(np.float32), float(seconds)
        )
        if rank == 0:
            print(json.dumps({"bytes": nbytes, "seconds": latency}), flush=True)
    if library == "gloo":
        sys.modules["torch.distributed"].destroy_process_group()


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
