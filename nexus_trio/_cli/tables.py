"""The commands' output on a terminal."""

import sys

import click
from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table

_UNBOUNDED = 10_000


def open_console() -> Console:
    """No text is taken for markup. In a pipe or a file no line is wrapped."""
    width = None if sys.stdout.isatty() else _UNBOUNDED
    return Console(markup=False, emoji=False, highlight=False, width=width)


def show(*parts: RenderableType) -> None:
    """Without the spaces with which rich fills a table's lines."""
    with (console := open_console()).capture() as capture:
        for part in parts:
            console.print(part)
    click.echo("\n".join(line.rstrip(" ") for line in capture.get().splitlines()), color=True)


def new_table(*headers: str, numeric: tuple[str, ...] = ()) -> Table:
    columns = (
        Column(each, justify="right" if each in numeric else "left", overflow="fold")
        for each in headers
    )
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
