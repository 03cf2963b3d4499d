"""Shows how time and memory grow with the number of processes, and with the size of the array.

Start-up is the time in `open_world`, which the ranks enter together once Python has loaded. Memory
is a rank's proportional share of what it maps, after the call and less the array itself.

Run it with nothing else running.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import psutil
import trio

from nexus_collectives import all_reduce, barrier
from nexus_trio import open_world

MiB = 2**20
CASES = [(ranks, MiB) for ranks in (2, 4, 8, 16, 32)] + [(2, 100 * MiB), (2, 1024 * MiB)]
CALLS = 5


async def rank(nbytes: int, gate: str) -> None:
    x = np.ones(nbytes // 4, np.float32)
    with open(gate, "a") as file:  # noqa: ASYNC230
        file.write(".")
    while os.path.getsize(gate) < int(os.environ["NEXUS_TRIO_SIZE"]):  # noqa: ASYNC110, ASYNC240
        await trio.sleep(0.005)
    began = time.perf_counter()
    async with open_world() as comm:
        figures = [time.perf_counter() - began]
        for array in (np.zeros(2, np.float32), x):
            times = []
            for _ in range(CALLS + 1):
                await barrier(comm)
                began = time.perf_counter()
                await all_reduce(comm, array)
                times.append(await all_reduce(comm, time.perf_counter() - began, "max"))
            figures.append(statistics.median(times[1:]))
        assert x.min() == x.max() == comm.size ** (CALLS + 1)
        figures.append(psutil.Process().memory_full_info().pss - nbytes)
        worst = await all_reduce(comm, np.array(figures), "max")
    if comm.rank == 0:
        print(json.dumps(worst.tolist()))


def measure(ranks: int, nbytes: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", "nexus_trio", "run", "--no-prefix", f"-n{ranks}"]
        job = [__file__, "--rank", str(nbytes), str(Path(folder, "gate"))]
        return json.loads(subprocess.check_output([*launcher, *job]))


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def main(rounds: int) -> None:
    runs = [[measure(*case) for case in CASES] for _ in range(rounds)]
    print("| Processes | Array | Start-up, ms | 8 B, ms | The array, ms | Memory, MiB |")
    print("|---:" * 6 + "|")
    for (ranks, nbytes), (start, small, large, memory) in zip(
        CASES, np.median(runs, 0), strict=True
    ):
        times = f"{start * 1e3:,.0f} | {small * 1e3:.2f} | {large * 1e3:,.2f}"
        print(f"| {ranks} | {nbytes // MiB:,} MiB | {times} | {memory / MiB:.0f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        trio.run(rank, int(sys.argv[2]), sys.argv[3])
    else:
        main()
