"""Times nexus-trio beside Gloo, Open MPI and Intel MPI, and prints medians and ratios in Markdown.

Each round starts every library afresh, one after another and each time in another order, so that
whatever else the machine does falls on all alike. Run it with nothing else running: make bench

\b
The tables:
  one-host   Each --collective at each of --sizes, on each number of --ranks.
  two-hosts  The same on 2 hosts of 2 ranks, in network namespaces. It needs root.
  latency    A barrier, and a broadcast and a round trip of 8 bytes, on 2 ranks.
  step       An elastic step around an all-reduce of 1 MiB, on each number of --ranks.
"""

import json
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import libraries
from jobs import Job, run_job
from libraries import Place, Work
from namespaces import open_hosts, why_unavailable
from tables import MPIS, Rows, print_table

from nexus_collectives._bench.command import DTYPES, parse_sizes
from nexus_collectives._bench.loop import COLLECTIVES, cases, format_size

SIZES = (8, 64 * 2**10, 2**20, 16 * 2**20, 128 * 2**20)
TABLES = ("one-host", "two-hosts", "latency", "step")

ON_ONE_HOST = (
    "nexus-trio shm",
    "nexus-trio shared_zeros",
    "nexus-trio tcp",
    "nexus-trio encrypted tcp",
    "Gloo",
    *MPIS,
    "Open MPI tcp",
)
# These choose their transports: shared memory within a host, if they have it, and TCP between.
ON_TWO_HOSTS = ("nexus-trio", "Gloo", "Open MPI")
FOR_LATENCY = ("nexus-trio shm", *MPIS)
LIBRARIES = tuple(dict.fromkeys(ON_ONE_HOST + ON_TWO_HOSTS))


def note(text: str) -> None:
    click.echo(text, err=True)  # So that the standard output holds only the tables.


def in_rounds(
    title: str, names: Sequence[str], rounds: int, measure: Callable[[str], list[float]]
) -> Rows:
    """For each name, the median of each figure that `measure` gives."""
    samples: dict[str, list[list[float]]] = {name: [] for name in names}
    for index in range(rounds):
        note(f"{title}: round {index + 1} of {rounds}")
        first = index % len(names)
        for name in [*names[first:], *names[:first]]:
            samples[name].append(measure(name))
    return {name: [*map(statistics.median, zip(*samples[name], strict=True))] for name in names}


def time_libraries(title: str, names: Sequence[str], rounds: int, work: Work, place: Place) -> Rows:
    """The columns are the `cases` of the work."""

    def measure(library: str) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            output = run_job(library, libraries.job(library, work, place, Path(folder)))
        results = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        return [each["seconds"] for each in results]

    return in_rounds(title, names, rounds, measure)


def show_sizes(title: str, names: Sequence[str], rounds: int, work: Work, place: Place) -> None:
    rows = time_libraries(title, names, rounds, work, place)
    columns = list(cases(work.collectives, work.sizes))
    for collective in work.collectives:
        own = [index for index, (name, _) in enumerate(columns) if name == collective]
        print_table(
            f"{collective}, {work.dtype}, {title}",
            [format_size(columns[index][1]) for index in own],
            {name: [times[index] for index in own] for name, times in rows.items()},
        )


def show_latency(names: Sequence[str], rounds: int, work: Work) -> None:
    work = work._replace(collectives=("barrier", "broadcast", "round_trip"), sizes=(8,))
    rows = time_libraries("small calls", names, rounds, work, Place(2, []))
    print_table("Small calls, 2 ranks", ["barrier", "broadcast, 8 B", "round trip, 8 B"], rows)


def show_step(ranks: Sequence[int], rounds: int) -> None:
    script = str(Path(__file__).with_name("step_rank.py"))
    places = {f"{count} ranks": Place(count, []) for count in ranks}

    def measure(name: str) -> list[float]:
        job = Job(places[name].launch(script), {"NEXUS_TRIO_TRANSPORTS": "shm"})
        return [*map(float, run_job("the elastic step", job).split())]

    bare, stepped = zip(*in_rounds("steps", [*places], rounds, measure).values(), strict=True)
    print_table("All-reduce of 1 MiB", [*places], {"bare": [*bare], "in a step": [*stepped]})


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--table", "tables", type=click.Choice(TABLES), multiple=True, default=TABLES)
@click.option(
    "--library",
    "chosen",
    type=click.Choice(LIBRARIES),
    multiple=True,
    help="A row's name. Tables that have no such row are left out.  [default: all]",
)
@click.option("--collective", type=click.Choice(COLLECTIVES), multiple=True, default=["all_reduce"])
@click.option("--ranks", type=click.IntRange(min=2), multiple=True, default=(2, 4))
@click.option("--sizes", default=",".join(map(format_size, SIZES)), callback=parse_sizes)
@click.option("--dtype", type=click.Choice(DTYPES), default="float32")
@click.option("--rounds", type=click.IntRange(min=1), default=7)
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, min_open=True),
    default=0.1,
    help="For each size in each round.",
)
def main(
    tables: tuple[str, ...],
    chosen: tuple[str, ...],
    collective: tuple[str, ...],
    ranks: tuple[int, ...],
    sizes: list[int],
    dtype: str,
    rounds: int,
    seconds: float,
) -> None:
    work = Work(tuple(dict.fromkeys(collective)), tuple(sizes), dtype, seconds)
    usable = set()
    for library in chosen or LIBRARIES:
        if reason := libraries.why_left_out(library, dtype):
            note(f"{library} is left out: {reason}.")
        else:
            usable.add(library)

    def rows_of(table: str, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in usable and table in tables]

    if names := rows_of("one-host", ON_ONE_HOST):
        for count in ranks:
            show_sizes(f"{count} ranks", names, rounds, work, Place(count, []))
    if names := rows_of("two-hosts", ON_TWO_HOSTS):
        if reason := why_unavailable():
            note(f"The table for two hosts is left out: {reason}.")
        else:
            with open_hosts(2) as hosts:
                show_sizes("2 hosts of 2 ranks", names, rounds, work, Place(4, hosts))
    if names := rows_of("latency", FOR_LATENCY):
        show_latency(names, rounds, work)
    if rows_of("step", ["nexus-trio shm"]):
        show_step(ranks, rounds)


if __name__ == "__main__":
    main()
