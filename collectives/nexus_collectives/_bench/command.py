"""The command line of the benchmark."""

import json
import math
import os
import re
import sys

import click
import trio

from nexus_trio import Config
from nexus_trio.lowlevel import named_dtype

from .._algorithms.table import ALGORITHMS
from . import rank
from .loop import COLLECTIVES

DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")

_UNITS = {"": 0, "k": 10, "m": 20, "g": 30}


def parse_sizes(context: click.Context, parameter: click.Parameter, text: str) -> list[int]:
    sizes = []
    for word in text.split(","):
        match = re.fullmatch(r"0*([1-9][0-9]*) *(?:([kmg])(?:ib)?|b)?", word.strip().lower())
        if match is None:
            raise click.BadParameter(f"{word!r} is not a size, such as 8, 64KiB or 16MiB")
        sizes.append(int(match[1]) << _UNITS[match[2] or ""])
    return sizes


@click.command()
@click.option(
    "-n",
    "ranks",
    type=click.IntRange(min=1),
    help="Start this many ranks here.  [default: 2, or be one rank under a launcher]",
)
@click.option("--transports", metavar="LIST", help="Transports, in order of preference.")
@click.option(
    "--collective",
    "collectives",
    type=click.Choice(COLLECTIVES),
    multiple=True,
    default=COLLECTIVES[:1],
    show_default=True,
    help="May be given several times. A round trip sends a message round all the ranks.",
)
@click.option(
    "--sizes",
    metavar="LIST",
    default="8,1KiB,64KiB,1MiB,16MiB,128MiB",
    show_default=True,
    callback=parse_sizes,
    help="Array sizes, in bytes or in powers of 1024.",
)
@click.option("--dtype", type=click.Choice(DTYPES), default="float32", show_default=True)
@click.option(
    "--algorithm", type=click.Choice(["auto", *ALGORITHMS]), default="auto", show_default=True
)
@click.option("--shared", is_flag=True, help="Use arrays from `shared_zeros`.")
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, max=3600, min_open=True),
    default=0.5,
    show_default=True,
    help="Time to spend on each size.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each size.")
def bench(
    ranks: int | None,
    transports: str | None,
    collectives: list[str],
    sizes: list[int],
    dtype: str,
    algorithm: str,
    shared: bool,
    seconds: float,
    as_json: bool,
) -> None:
    """Measure the latency and bus bandwidth of collectives, and check their results."""
    itemsize = named_dtype(dtype).itemsize
    if any(size % itemsize for size in sizes):
        raise click.BadParameter(f"each must be a multiple of {itemsize}", param_hint="--sizes")
    if max(sizes) * (ranks or 2) > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise click.BadParameter("that is more memory than this host has", param_hint="--sizes")
    if math.isnan(seconds):
        raise click.BadParameter("nan is not a time", param_hint="--seconds")
    if transports is not None:
        os.environ["NEXUS_TRIO_TRANSPORTS"] = transports
    arguments = (collectives, sizes, dtype, algorithm, shared, seconds, as_json)
    if ranks is None and Config().rendezvous is not None:
        trio.run(rank.run, *arguments)
        return
    os.environ["PYTHONSAFEPATH"] = "1"  # Or -m would import from the current folder.
    launcher = [sys.executable, "-m", "nexus_trio", "run", "--no-prefix", "-n", str(ranks or 2)]
    os.execv(sys.executable, [*launcher, "-m", rank.__name__, json.dumps(arguments)])
