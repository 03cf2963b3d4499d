"""What all these commands take: which job, and how long to wait for its ranks."""

import functools
from collections.abc import Callable
from typing import Any

import click

from ..._config.settings import Config
from ..._operator.observer import PATIENCE, Observer
from ..options import Time

EPILOG = (
    "ADDRESS is the job's rendezvous, an address that `status` shows, or the id or name of a job "
    "on this host. Without one, it is this user's only job on this host."
)

address_argument = click.argument("address", required=False)
timeout_option = click.option(
    "--timeout",
    type=Time(),
    default=PATIENCE,
    show_default=True,
    help="How long a rank may take to answer.",
)


def open_observer(address: str | None, timeout: float) -> Observer:
    return Observer(address and address.strip(), Config(detect=False), timeout)


def with_observer(command: Callable[..., None]) -> Callable[..., None]:
    """The command is given an `observer` in place of ADDRESS and ``--timeout``."""

    @functools.wraps(command)
    def wrapper(address: str | None, timeout: float, **options: Any) -> None:
        command(observer=open_observer(address, timeout), **options)

    return address_argument(timeout_option(wrapper))
