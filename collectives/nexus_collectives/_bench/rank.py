"""What each rank of the benchmark runs. Rank 0 prints the results."""

import json
import sys
from functools import partial

import trio

import nexus_collectives
from nexus_trio import open_world
from nexus_trio.lowlevel import Array, named_dtype

from .loop import Run, bus_bandwidth, format_size, time_collective


async def run(
    collectives: list[str],
    sizes: list[int],
    dtype: str,
    algorithm: str,
    seconds: float,
    as_json: bool,
) -> None:
    async with open_world() as comm:

        def prepare(collective: str, x: Array, out: Array) -> Run:
            call = partial(getattr(nexus_collectives, collective), comm, x)
            if collective == "all_reduce":
                return partial(call, algorithm=algorithm)
            return call if out is x else partial(call, out=out)

        def show(line: str) -> None:
            if comm.rank == 0:
                print(line, flush=True)

        transports = ", ".join(sorted({peer.transport for peer in comm.stats().values()}))
        for name in collectives:
            if not as_json:
                show(f"{name} of {dtype} on {comm.size} ranks over {transports or 'no transport'}")
                show(f"{'size':>10} {'latency, µs':>14} {'bus bandwidth, GB/s':>21}  result")
            for nbytes in sizes:
                latency = await time_collective(
                    prepare, name, comm.rank, comm.size, nbytes, named_dtype(dtype), seconds
                )
                bandwidth = bus_bandwidth(name, nbytes, comm.size, latency)
                if as_json:
                    row = {"collective": name, "bytes": nbytes, "seconds": latency}
                    show(json.dumps(row | {"bus_bandwidth": bandwidth}))
                else:
                    size = format_size(nbytes)
                    show(f"{size:>10} {latency * 1e6:14,.1f} {bandwidth / 1e9:21.3f}  correct")


if __name__ == "__main__":
    trio.run(run, *json.loads(sys.argv[1]))
