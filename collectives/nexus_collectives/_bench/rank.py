"""What each rank of the benchmark runs. Rank 0 prints the results."""

import json
import sys
from functools import partial
from typing import Any

import numpy as np
import trio

from nexus_trio import open_world

from .. import all_reduce
from .loop import format_size, time_all_reduce


def named_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  It teaches numpy the name, and is slow to import.
    return np.dtype(name)


async def run(sizes: list[int], dtype: str, algorithm: str, seconds: float, as_json: bool) -> None:
    async with open_world() as comm:

        def prepare(x: Any) -> Any:
            return partial(all_reduce, comm, x, algorithm=algorithm)

        def show(line: str) -> None:
            if comm.rank == 0:
                print(line, flush=True)

        transports = ", ".join(sorted({peer.transport for peer in comm.stats().values()}))
        if not as_json:
            show(f"all_reduce of {dtype} on {comm.size} ranks over {transports or 'no transport'}")
            show(f"{'size':>10} {'latency, µs':>14} {'bus bandwidth, GB/s':>21}  result")
        for nbytes in sizes:
            latency = await time_all_reduce(
                prepare, comm.rank, comm.size, nbytes, named_dtype(dtype), seconds
            )
            # What each rank has to send at the least, so that figures compare across rank counts.
            bandwidth = nbytes * 2 * (comm.size - 1) / comm.size / latency
            if as_json:
                show(json.dumps({"bytes": nbytes, "seconds": latency, "bus_bandwidth": bandwidth}))
            else:
                size = format_size(nbytes)
                show(f"{size:>10} {latency * 1e6:14,.1f} {bandwidth / 1e9:21.3f}  correct")


if __name__ == "__main__":
    trio.run(run, *json.loads(sys.argv[1]))
