"""``nexus-trio drain``, ``save`` and ``stop``."""

from functools import partial

import click
import trio

from ..._operator import commands
from ..._operator.observer import Observer
from .target import EPILOG, with_observer

_say = partial(click.echo, err=True)


@click.command(epilog=EPILOG)
@click.argument("rank", type=click.IntRange(min=0))
@with_observer
def drain(observer: Observer, rank: int) -> None:
    """Have RANK leave its elastic world at its next step, or its pool, and wait until it has."""
    click.echo(trio.run(commands.drain, observer, rank, _say))


@click.command(epilog=EPILOG)
@with_observer
def save(observer: Observer) -> None:
    """Have training write a checkpoint, and wait until it has."""
    click.echo(trio.run(commands.save, observer, _say))


@click.command(epilog=EPILOG)
@with_observer
def stop(observer: Observer) -> None:
    """Have training save and end after its next step, or a pool shut down, and wait for that."""
    click.echo(trio.run(commands.stop, observer, _say))
