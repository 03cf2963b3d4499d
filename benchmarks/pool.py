"""Times a map over empty tasks on three processes, beside mpi4py's MPIPoolExecutor and Ray.

    .venv/bin/python benchmarks/pool.py

One process submits. Each round starts every library afresh, and takes the median of several maps
that follow a first one. The table has the medians of the rounds.
"""

import json
import statistics
import sys
from pathlib import Path

import click
from jobs import Job, run_job
from libraries import LAUNCHER

RANK = str(Path(__file__).with_name("pool_rank.py"))
MPIEXEC = [str(Path(sys.executable).with_name("mpiexec")), "-n", "3", "--oversubscribe"]
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

# Each row's way of starting, and its mode in pool_rank.py.
ROWS = {
    "nexus-trio `pool.map`": ("nexus-trio", "map"),
    "nexus-trio `pool.map`, async handler": ("nexus-trio", "async map"),
    "nexus-trio, a `submit` for each": ("nexus-trio", "submit"),
    "MPIPoolExecutor `map`": ("mpi", "1"),
    "MPIPoolExecutor `map`, in chunks of a tenth": ("mpi", "chunks"),
    "Ray, tasks": ("ray", "tasks"),
    "Ray, two actors": ("ray", "actors"),
}
AT_SCALE = ("map", "async map", "chunks")  # The others would take minutes.


def job(library: str, mode: str, counts: list[int]) -> Job:
    arguments = [RANK, library, mode, *map(str, counts)]
    if library == "nexus-trio":
        return Job([[*LAUNCHER, "-n3", *arguments]], {})
    if library == "mpi":
        command = [*MPIEXEC, sys.executable, "-m", "mpi4py.futures", *arguments]
        return Job([command], AS_ROOT | {"OMPI_MCA_mpi_yield_when_idle": "1"})
    return Job([[sys.executable, *arguments]], {})


@click.command(help=__doc__)
@click.option("--rounds", default=5, show_default=True)
@click.option("--tasks", default=10_000, show_default=True)
@click.option("--only", default="", help="The rows whose names have this text.")
def main(rounds: int, tasks: int, only: str) -> None:
    times: dict[str, list[list[float]]] = {name: [] for name in ROWS if only in name}
    for _ in range(rounds):
        for name in times:
            library, mode = ROWS[name]
            counts = [tasks, 10 * tasks] if mode in AT_SCALE else [tasks]
            output = run_job(name, job(library, mode, counts))
            times[name].append(json.loads(output.splitlines()[-1]))
    print(f"| | {tasks:,} tasks, ms | {10 * tasks:,} tasks, ms | Ratio |\n|---|---:|---:|---:|")
    for name, each in times.items():
        few, *many = (1000 * statistics.median(column) for column in zip(*each, strict=True))
        scaled = f"{many[0]:,.0f} | {many[0] / few:.1f}" if many else " | "
        print(f"| {name} | {few:,.1f} | {scaled} |")


if __name__ == "__main__":
    main()
