"""The options with which `run` and `doctor` reach other hosts."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import trio

from .._config.settings import PREFIX, Config
from .._launcher.remote.driver import Driver
from .._launcher.remote.hostfile import Host
from .._launcher.remote.messages import Task
from .._security.key import cluster_key

F = TypeVar("F", bound=Callable[..., Any])

# These differ from host to host, or are given in other ways.
_NOT_PASSED_ON = {PREFIX + name for name in ("KEY", "RANK", "SIZE", "RENDEZVOUS", "ADVERTISE")}


def hostfile_options(command: F) -> F:
    options = [
        click.option(
            "--hostfile",
            type=click.Path(dir_okay=False, path_type=Path),
            help="The hosts, which are reached by ssh: a line `host slots=N` for each.",
        ),
        click.option("--ssh", metavar="COMMAND", help="With any options.  [default: ssh]"),
        click.option("--python", metavar="PATH", help="On those hosts.  [default: as here]"),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def shared_settings() -> dict[str, str]:
    ours = (name for name in os.environ if name.startswith(PREFIX))
    return {name: os.environ[name] for name in ours if name not in _NOT_PASSED_ON}


def run_on_hosts(
    hosts: Sequence[Host], task: Task, ssh: str | None, python: str | None, rendezvous: str | None
) -> int:
    try:
        words = shlex.split(ssh or "") or ["ssh"]
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--ssh") from None
    config = Config(rendezvous=rendezvous or None, detect=False)
    driver = Driver(
        hosts,
        task,
        cluster_key(config),
        ssh=words,
        python=python or sys.executable,
        rendezvous=config.rendezvous if rendezvous else None,
    )
    return trio.run(driver.run)
