"""One rank of another library, timed by the loop of `nexus-trio bench`. compare.py starts these."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial

import trio

from nexus_collectives._bench.loop import Prepare, Run, time_collective
from nexus_trio.lowlevel import Array, named_dtype, to_tensor


def awaitable(blocking: Callable[[], object]) -> Run:
    async def run() -> None:
        blocking()

    return run


def gloo(store_path: str) -> tuple[Prepare, int, int]:
    import torch.distributed as dist

    rank, size = int(os.environ["NEXUS_TRIO_RANK"]), int(os.environ["NEXUS_TRIO_SIZE"])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=size)

    def prepare(collective: str, x: Array, out: Array) -> Run:
        source, result = (to_tensor(each).flatten() for each in (x, out))
        calls = {
            "all_reduce": partial(dist.all_reduce, source),
            "broadcast": partial(dist.broadcast, source, 0),
            "all_gather": partial(dist.all_gather_into_tensor, result, source),
            "reduce_scatter": partial(dist.reduce_scatter_tensor, result, source),
            "all_to_all": partial(dist.all_to_all_single, result, source),
        }
        return awaitable(calls[collective])

    return prepare, rank, size


def mpi(store_path: str) -> tuple[Prepare, int, int]:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD

    def prepare(collective: str, x: Array, out: Array) -> Run:
        calls = {
            "all_reduce": partial(comm.Allreduce, MPI.IN_PLACE, x),
            "broadcast": partial(comm.Bcast, x),
            "all_gather": partial(comm.Allgather, x, out),
            "reduce_scatter": partial(comm.Reduce_scatter_block, x, out),
            "all_to_all": partial(comm.Alltoall, x, out),
        }
        return awaitable(calls[collective])

    return prepare, comm.rank, comm.size


async def main(
    library: str, store_path: str, collectives: str, sizes: str, dtype: str, seconds: str
) -> None:
    prepare, rank, size = {"gloo": gloo, "mpi": mpi}[library](store_path)
    for name in collectives.split(","):
        for nbytes in map(int, sizes.split(",")):
            latency = await time_collective(
                prepare, name, rank, size, nbytes, named_dtype(dtype), float(seconds)
            )
            if rank == 0:
                print(json.dumps({"collective": name, "bytes": nbytes, "seconds": latency}))
    if library == "gloo":
        sys.modules["torch.distributed"].destroy_process_group()


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
