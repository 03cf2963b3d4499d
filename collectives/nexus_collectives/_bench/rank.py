"""What each rank of the benchmark runs. Rank 0 prints the results."""

import json
import sys
from functools import partial

import numpy as np
import trio
from rich.console import Console
from rich.table import Table

from nexus_collectives import all_gather, all_reduce, all_to_all, barrier, broadcast, reduce_scatter
from nexus_trio import Communicator, open_world, shared_zeros
from nexus_trio.lowlevel import Array, named_dtype

from .loop import Allocate, Repeat, bus_bandwidth, cases, format_size, time_collective


def prepare(comm: Communicator, algorithm: str, collective: str, x: Array, out: Array) -> Repeat:
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size

    async def repeat(calls: range) -> None:
        match collective:
            case "all_reduce" if algorithm == "auto":
                for _ in calls:
                    await all_reduce(comm, x)
            case "all_reduce":
                for _ in calls:
                    await all_reduce(comm, x, algorithm=algorithm)
            case "broadcast":
                for _ in calls:
                    await broadcast(comm, x)
            case "all_gather":
                for _ in calls:
                    await all_gather(comm, x, out=out)
            case "reduce_scatter":
                for _ in calls:
                    await reduce_scatter(comm, x, out=out)
            case "all_to_all":
                for _ in calls:
                    await all_to_all(comm, x, out=out)
            case "barrier":
                for _ in calls:
                    await barrier(comm)
            case "round_trip" if comm.rank == 0:
                for _ in calls:
                    await comm.send(x, right)
                    await comm.recv_into(out, left)
            case "round_trip":
                for _ in calls:
                    await comm.recv_into(out, left)
                    await comm.send(out, right)

    return repeat


async def run(
    collectives: list[str],
    sizes: list[int],
    dtype: str,
    algorithm: str,
    shared: bool,
    seconds: float,
    as_json: bool,
) -> None:
    async with open_world() as comm:
        ours = partial(prepare, comm, algorithm)
        allocate: Allocate = partial(shared_zeros, comm) if shared else np.empty
        arrays = f"shared {dtype}" if shared else dtype
        transports = ", ".join(sorted({peer.transport for peer in comm.stats().values()}))
        for name in collectives:
            table = Table(box=None, pad_edge=False)
            for header in ("size", "latency, µs", "bus bandwidth, GB/s", "result"):
                table.add_column(header, justify="right")
            for _, nbytes in cases([name], sizes):
                latency = await time_collective(
                    ours, name, comm.rank, comm.size, nbytes, named_dtype(dtype), seconds, allocate
                )
                bandwidth = bus_bandwidth(name, nbytes, comm.size, latency)
                result = "none" if name == "barrier" else "correct"
                figures = f"{latency * 1e6:,.1f}", f"{bandwidth / 1e9:.3f}"
                table.add_row(format_size(nbytes), *figures, result)
                if as_json and comm.rank == 0:
                    row = {"collective": name, "bytes": nbytes, "seconds": latency}
                    print(json.dumps(row | {"bus_bandwidth": bandwidth}), flush=True)
            if not as_json and comm.rank == 0:
                way = transports or "no transport"
                print(f"{name} of {arrays} on {comm.size} ranks over {way}")
                Console().print(table)


if __name__ == "__main__":
    trio.run(run, *json.loads(sys.argv[1]))
