"""Prints times and their ratios as tables in Markdown."""

from collections.abc import Iterator, Sequence

Rows = dict[str, list[float]]  # By name, with seconds in each column.

# "MPI" in a ratio is the faster of these, column by column.
MPIS = ("Open MPI shm", "Intel MPI shm")

RATIOS = (
    ("nexus-trio shm", "MPI"),
    ("nexus-trio shm", "Gloo"),
    ("nexus-trio shared_zeros", "MPI"),
    ("nexus-trio tcp", "Open MPI tcp"),
    ("nexus-trio tcp", "Gloo"),
    ("nexus-trio encrypted tcp", "Gloo"),
    ("nexus-trio", "Gloo"),
    ("nexus-trio", "Open MPI"),
    ("in a step", "bare"),
)


def print_table(title: str, columns: Sequence[str], rows: Rows) -> None:
    _print_row(f"{title}, µs", *columns)
    _print_row("---", *["---:"] * len(columns))
    for name, times in rows.items():
        _print_row(name, *map(_microseconds, times))
    for name, ratios in _ratios(rows):
        _print_row(name, *(f"{each:.{2 if each >= 0.01 else 3}f}" for each in ratios))
    print(flush=True)


def _ratios(rows: Rows) -> Iterator[tuple[str, list[float]]]:
    for ours, theirs in RATIOS:
        peers = [name for name in (MPIS if theirs == "MPI" else [theirs]) if name in rows]
        if ours in rows and peers:
            columns = zip(rows[ours], *(rows[name] for name in peers), strict=True)
            ratios = [time / min(others) for time, *others in columns]
            yield f"{ours} ÷ {theirs if len(peers) > 1 else peers[0]}", ratios


def _microseconds(seconds: float) -> str:
    micros = seconds * 1e6
    return f"{micros:,.{2 if micros < 1 else 1 if micros < 10 else 0}f}"


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")
