"""``nexus-trio rendezvous``."""

import signal

import click
import trio

from .._config.settings import PREFIX, Config
from .._security.key import cluster_key
from .._startup.endpoints import listen_at
from .._startup.rendezvous import open_rendezvous


@click.command()
@click.option("-n", "size", type=click.IntRange(min=1), help=f"Ranks.  [default: {PREFIX}SIZE]")
@click.argument("address", required=False)
def rendezvous(size: int | None, address: str | None) -> None:
    """Introduce the ranks that call at ADDRESS to each other, until this is stopped.

    ADDRESS is host:port or quic://host:port, by default from NEXUS_TRIO_RENDEZVOUS. It forms one
    world after another, and sends joiners on to an elastic world's members.
    """
    config = Config(rendezvous=address, size=size, rank=0)
    if config.rendezvous is None:
        raise click.UsageError(f"give an ADDRESS, or set {PREFIX}RENDEZVOUS")
    if config.size is None:
        raise click.UsageError(f"give the number of ranks with -n, or set {PREFIX}SIZE")
    trio.run(_serve, config, config.size)


async def _serve(config: Config, size: int) -> None:
    key = cluster_key(config)
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with (
            listen_at(config) as bound,
            open_rendezvous(bound, size, key, config.job, config.encrypt, beacons=True),
        ):
            click.echo(f"listening at {bound.address} for worlds of size {size}")
            await anext(signals)
