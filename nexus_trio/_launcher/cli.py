"""The command line. Subcommands other than ``run`` come from entry points, when they are used."""

import math
import os
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import click
import trio

from .._config import Config
from .._errors import NexusError, ungrouped
from .._registry import load_transports
from .job import Job, signals_to_forward

_GROUP = "nexus_trio.commands"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *entry_points(group=_GROUP).names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:
            for entry in entry_points(group=_GROUP, name=cmd_name):
                self.add_command(entry.load(), cmd_name)
        return self.commands.get(cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with ungrouped():
                return super().invoke(ctx)
        except NexusError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nexus-trio")
def main() -> None:
    """Run and measure nexus-trio jobs."""
    # If a standard stream is closed, the next socket would take its number and get its output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


@main.command(context_settings={"allow_interspersed_args": False})
@click.option("-n", "size", type=click.IntRange(min=1), required=True, help="The number of ranks.")
@click.option(
    "--min",
    "minimum",
    type=click.IntRange(min=1),
    help="Let ranks die while this many remain.  [default: all]",
)
@click.option("--transports", metavar="LIST", help="Transports, in order of preference.")
@click.option(
    "--grace",
    type=click.FloatRange(min=0),
    default=3.0,
    show_default=True,
    help="Seconds that ranks get to end, after a signal or a failure, before they are killed.",
)
@click.option("--no-prefix", is_flag=True, help="Do not put the rank before each line of output.")
@click.option("-m", "module", is_flag=True, help="Run a module, as python -m does.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    size: int,
    minimum: int | None,
    transports: str | None,
    grace: float,
    no_prefix: bool,
    module: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT on several ranks of this host. Everything after SCRIPT goes to it."""
    if minimum is not None and minimum > size:
        raise click.BadParameter(f"{minimum} is more than the {size} ranks", param_hint="--min")
    if math.isnan(grace):
        raise click.BadParameter("nan is not a time", param_hint="--grace")
    if not module and not Path(script).exists():
        raise click.BadParameter(f"there is no file {script!r}", param_hint="SCRIPT")
    # A bad setting is reported once, here, and not by every rank.
    config = Config(size=size, rank=0, transports=transports)  # type: ignore[arg-type]
    load_transports(config)
    command = [sys.executable, "-m" if module else "--", script, *args]
    job = Job(command, config, minimum=minimum or size, grace=grace, prefix=not no_prefix)
    trio.run(_run_with_signals, job)
    if job.signal is not None:
        sys.exit(128 + job.signal)
    if job.failure is not None:
        sys.exit(job.failure.code if job.failure.code > 0 else 128 - job.failure.code)


async def _run_with_signals(job: Job) -> None:
    with trio.open_signal_receiver(*signals_to_forward()) as signals:
        await job.run(signals)
