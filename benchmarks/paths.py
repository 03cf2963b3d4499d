"""Times an all-reduce between two hosts that are joined by two cables, on one and on both.

    .venv/bin/python benchmarks/paths.py

It needs root. The hosts are network namespaces, `tc` limits each cable with `tbf`, and the links
are encrypted. Each round starts every job afresh, and the table has the medians of the rounds.
"""

import statistics
import sys
import time

import click
import numpy as np
import trio
from jobs import Job, run_job
from libraries import LAUNCHER
from namespaces import launchers, open_hosts

SLOWER = 4

# Each row's settings. eth1 and eth2 have the same rate, and eth3 is slower.
ROWS = {
    "One cable, without `paths`": {},
    "Two cables": {"NEXUS_TRIO_PATHS": "eth1,eth2"},
    f"Two cables, one {SLOWER} times slower": {"NEXUS_TRIO_PATHS": "eth3,eth1"},
}


async def rank(sizes: list[int]) -> None:
    """Rank 0 prints the seconds of the first call, and the median of the next for each size."""
    from nexus_collectives import all_reduce, barrier
    from nexus_trio import open_world

    async def timed(size: int) -> float:
        x = np.ones(size // 4, np.float32)
        await barrier(comm)
        began = time.perf_counter()
        await all_reduce(comm, x)
        await barrier(comm)
        seconds = time.perf_counter() - began
        assert (x == 2).all()
        return seconds

    async with open_world() as comm:
        times = [await timed(sizes[0])]
        for size in sizes:
            times.append(
                statistics.median([await timed(size) for _ in range(3 if size > 2**23 else 21)])
            )
        if comm.rank == 0:
            print(*times)


@click.command(help=__doc__)
@click.option("--rounds", default=5, show_default=True)
@click.option("--rate", default=1000, show_default=True, help="Of a fast cable, in Mbit/s.")
def main(rounds: int, rate: int) -> None:
    sizes = [64 * 2**20, 2**20, 8]
    times: dict[str, list[list[float]]] = {name: [] for name in ROWS}
    with open_hosts(2, [rate, rate, rate // SLOWER]) as hosts:
        program = ["-n1", "--no-prefix", __file__, "rank", *map(str, sizes)]
        commands = launchers(hosts, LAUNCHER, program)
        on_eth1 = [[x.replace(hosts[0].address, "198.18.1.1") for x in each] for each in commands]
        for _ in range(rounds):
            for name, settings in ROWS.items():
                output = run_job(name, Job(on_eth1, settings))
                times[name].append(list(map(float, output.split())))
    print("| ms | 64 MiB, first call | 64 MiB | 1 MiB | 8 B | Speed at 64 MiB |")
    print("|---|---:|---:|---:|---:|---:|")
    rows = {name: [*map(statistics.median, zip(*x, strict=True))] for name, x in times.items()}
    for name, row in rows.items():
        speed = next(iter(rows.values()))[1] / row[1]
        print(f"| {name} |", *(f"{1000 * each:.3g} |" for each in row), f"{speed:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        trio.run(rank, list(map(int, sys.argv[2:])))
    else:
        main()
