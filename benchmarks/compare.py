"""Times collectives on nexus-trio, Gloo and Open MPI, and prints medians and ratios.

Each round starts every library afresh, one after another and each time in another order, so that
whatever else the machine does falls on all alike. Run it with nothing else running: make bench
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import click

from nexus_collectives._bench.loop import COLLECTIVES, format_size

Names = tuple[str, ...]

SIZES = (8, 64 * 2**10, 2**20, 16 * 2**20, 128 * 2**20)
LIBRARIES = ("nexus-trio shm", "nexus-trio tcp", "Gloo", "Open MPI shm", "Open MPI tcp")
RATIOS = (
    ("nexus-trio shm", "Gloo"),
    ("nexus-trio shm", "Open MPI shm"),
    ("nexus-trio tcp", "Gloo"),
    ("nexus-trio tcp", "Open MPI tcp"),
)


def command(
    library: str, collectives: Names, ranks: int, dtype: str, seconds: float, folder: str
) -> list[str]:
    sizes = ",".join(map(str, SIZES))
    nexus = [sys.executable, "-m", "nexus_trio"]
    peer = str(Path(__file__).with_name("peer_rank.py"))
    options = [f"{folder}/store", ",".join(collectives), sizes, dtype, str(seconds)]
    if library == "Gloo":
        return [*nexus, "run", "--no-prefix", f"-n{ranks}", peer, "gloo", *options]
    transport = library.split()[-1]
    if library.startswith("nexus-trio"):
        settings = [f"--transports={transport}", f"--sizes={sizes}", f"--seconds={seconds}"]
        settings += [f"--dtype={dtype}", *(f"--collective={name}" for name in collectives)]
        return [*nexus, "bench", "--json", f"-n{ranks}", *settings]
    mca = {"pml": "ob1", "btl": "self,sm" if transport == "shm" else "self,tcp"}
    mca["btl_tcp_if_include"] = "lo"
    if ranks > len(os.sched_getaffinity(0)):
        mca["mpi_yield_when_idle"] = "1"  # Spinning on a shared core would be unfair to it.
    mpiexec = [str(Path(sys.executable).with_name("mpiexec")), "-n", str(ranks)]
    mpiexec += ["--oversubscribe", "--allow-run-as-root"]
    mpiexec += [word for setting in mca.items() for word in ("--mca", *setting)]
    return [*mpiexec, sys.executable, peer, "mpi", *options]


def measure(library: str, collectives: Names, ranks: int, dtype: str, seconds: float) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        job = subprocess.run(
            command(library, collectives, ranks, dtype, seconds, folder),
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=600,
        )
    if job.returncode:
        raise click.ClickException(f"{library} failed:\n{job.stdout}{job.stderr}")
    return list(map(json.loads, job.stdout.splitlines()))


def print_row(*cells: str) -> None:
    print(f"| {cells[0]:<30} | {' | '.join(f'{cell:>9}' for cell in cells[1:])} |")


def print_table(title: str, libraries: Names, samples: dict[tuple[str, int], list[float]]) -> None:
    median = {key: statistics.median(values) for key, values in samples.items()}
    print_row(title, *map(format_size, SIZES))
    print_row("---", *["---:"] * len(SIZES))
    for library in libraries:
        micros = [median[library, nbytes] * 1e6 for nbytes in SIZES]
        print_row(library, *(f"{each:,.{1 if each < 10 else 0}f}" for each in micros))
    for ours, theirs in RATIOS:
        if ours in libraries and theirs in libraries:
            ratios = [median[ours, nbytes] / median[theirs, nbytes] for nbytes in SIZES]
            print_row(f"{ours} ÷ {theirs}", *(f"{ratio:.2f}" for ratio in ratios))
    print(flush=True)


@click.command(help=__doc__)
@click.option("--collective", type=click.Choice(COLLECTIVES), multiple=True, default=["all_reduce"])
@click.option("--library", type=click.Choice(LIBRARIES), multiple=True, default=LIBRARIES)
@click.option("--ranks", type=click.IntRange(min=2), multiple=True, default=(2, 4))
@click.option("--dtype", default="float32", show_default=True, help="Open MPI has no half floats.")
@click.option("--rounds", type=click.IntRange(min=1), default=7, show_default=True)
@click.option("--seconds", default=0.2, show_default=True, help="For each size in each round.")
def main(
    collective: Names,
    library: Names,
    ranks: tuple[int, ...],
    dtype: str,
    rounds: int,
    seconds: float,
) -> None:
    for count in ranks:
        samples: dict[str, dict[tuple[str, int], list[float]]]
        samples = {name: defaultdict(list) for name in collective}
        for index in range(rounds):
            print(f"{count} ranks, round {index + 1} of {rounds}", file=sys.stderr)
            first = index % len(library)
            for each in library[first:] + library[:first]:
                for row in measure(each, collective, count, dtype, seconds):
                    samples[row["collective"]][each, row["bytes"]].append(row["seconds"])
        for name in collective:
            print_table(f"{name}, {dtype}, {count} ranks, µs", library, samples[name])


if __name__ == "__main__":
    main()
