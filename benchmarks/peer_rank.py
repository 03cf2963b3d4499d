"""One rank of another library, timed by the loop of `nexus-trio bench`. compare.py starts these."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import trio

from nexus_collectives._bench.loop import Prepare, Repeat, cases, time_collective
from nexus_trio.lowlevel import Array, named_dtype, to_tensor


def prepare_torch(group: Any, collective: str, x: Array, out: Array) -> Repeat:
    import torch.distributed as dist

    source, result = (to_tensor(each).flatten() for each in (x, out))
    rank, size = group.rank(), group.size()
    right, left = (rank + 1) % size, (rank - 1) % size

    async def repeat(calls: range) -> None:
        match collective:
            case "all_reduce":
                for _ in calls:
                    dist.all_reduce(source, group=group)
            case "broadcast":
                for _ in calls:
                    dist.broadcast(source, 0, group)
            case "all_gather":
                for _ in calls:
                    dist.all_gather_into_tensor(result, source, group)
            case "reduce_scatter":
                for _ in calls:
                    dist.reduce_scatter_tensor(result, source, group=group)
            case "all_to_all":
                for _ in calls:
                    dist.all_to_all_single(result, source, group=group)
            case "barrier":
                for _ in calls:
                    dist.barrier(group)
            case "round_trip" if rank == 0:
                for _ in calls:
                    dist.send(source, right, group)
                    dist.recv(result, left, group)
            case "round_trip":
                for _ in calls:
                    dist.recv(result, left, group)
                    dist.send(result, right, group)

    return repeat


def prepare_mpi(comm: Any, collective: str, x: Array, out: Array) -> Repeat:
    from mpi4py import MPI

    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size

    async def repeat(calls: range) -> None:
        match collective:
            case "all_reduce":
                for _ in calls:
                    comm.Allreduce(MPI.IN_PLACE, x)
            case "broadcast":
                for _ in calls:
                    comm.Bcast(x)
            case "all_gather":
                for _ in calls:
                    comm.Allgather(x, out)
            case "reduce_scatter":
                for _ in calls:
                    comm.Reduce_scatter_block(x, out)
            case "all_to_all":
                for _ in calls:
                    comm.Alltoall(x, out)
            case "barrier":
                for _ in calls:
                    comm.Barrier()
            case "round_trip" if comm.rank == 0:
                for _ in calls:
                    comm.Send(x, right)
                    comm.Recv(out, left)
            case "round_trip":
                for _ in calls:
                    comm.Recv(out, left)
                    comm.Send(out, right)

    return repeat


@contextmanager
def open_gloo(store_path: str) -> Iterator[tuple[Prepare, int, int]]:
    import torch.distributed as dist

    rank, size = int(os.environ["NEXUS_TRIO_RANK"]), int(os.environ["NEXUS_TRIO_SIZE"])
    dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=size)
    yield partial(prepare_torch, dist.group.WORLD), rank, size
    dist.destroy_process_group()


@contextmanager
def open_mpi(vendor: str) -> Iterator[tuple[Prepare, int, int]]:
    from mpi4py import MPI

    # One mpi4py serves both MPIs. With the wrong one, each rank would time a world of its own.
    if (loaded := MPI.get_vendor()[0]) != vendor:
        sys.exit(f"mpi4py has loaded {loaded}, and not {vendor}")
    yield partial(prepare_mpi, MPI.COMM_WORLD), MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size


async def main(
    library: str, argument: str, collectives: str, sizes: str, dtype: str, seconds: str
) -> None:
    with {"gloo": open_gloo, "mpi": open_mpi}[library](argument) as (prepare, rank, size):
        for name, nbytes in cases(collectives.split(","), [*map(int, sizes.split(","))]):
            latency = await time_collective(
                prepare, name, rank, size, nbytes, named_dtype(dtype), float(seconds)
            )
            if rank == 0:
                print(json.dumps({"collective": name, "bytes": nbytes, "seconds": latency}))


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
