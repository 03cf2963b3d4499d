"""A host's end of `nexus-trio run --hostfile`. It checks the host, and becomes its launcher."""

import importlib.util
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import BinaryIO

import msgspec
import trio

from ..._config.registry import load_transports
from ..._config.settings import PREFIX, Config
from ..._errors import NexusError
from ..._printable import printable
from ..._ungrouped import ungrouped
from ..environment import reserved_port
from ..job import Job, python_command, signals_to_forward
from ..layout import Layout
from .messages import (
    MARK,
    NOT_BEGUN,
    PULSE,
    SILENCE,
    Hello,
    Plan,
    Ready,
    Signal,
    Start,
    Task,
    decode,
    encode,
    release,
)


def main() -> int:
    orders = os.fdopen(os.dup(0), "rb", buffering=0)  # It must not read ahead.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    caller, _, own, _ = os.environ.get("SSH_CONNECTION", "").split() or ["", "", "", ""]
    _say(Hello(release(), socket.gethostname(), own or None, caller or None))
    if not (line := orders.readline()):
        return 1
    plan = decode(line, Plan)
    with reserved_port() as port:
        _say(Ready(_prepare(plan), port))
        if not (line := orders.readline()):  # Some host was not ready.
            return 1
        job = _job(plan, decode(line, Start).rendezvous)
        try:
            with ungrouped():
                trio.run(_run, job, orders)
        except NexusError as error:
            print(printable(f"nexus-trio: on {socket.gethostname()}, {error}"), file=sys.stderr)
            return NOT_BEGUN
    return min(job.exit_code, NOT_BEGUN - 1)  # Those above it, and ssh's own, mean something else.


def _say(message: msgspec.Struct) -> None:
    os.write(1, b"\n" + MARK + encode(message))


def _prepare(plan: Plan) -> str | None:
    """Return what keeps this host from taking part."""
    task = plan.task
    for name in ("RANK", "SIZE", "RENDEZVOUS"):
        os.environ.pop(PREFIX + name, None)
    os.environ.update(task.environment | {f"{PREFIX}KEY": plan.key, f"{PREFIX}DETECT": "0"})
    try:
        os.chdir(task.folder or ".")
    except OSError as error:
        return f"cannot enter the folder {task.folder} ({error.strerror})"
    if not _has_script(task):
        return f"has no {'module' if task.is_module else 'file'} {task.script} in {os.getcwd()}"
    try:
        load_transports(Config())
    except NexusError as error:
        return f"cannot use these settings: {error}"
    return None


def _has_script(task: Task) -> bool:
    """Of a module it finds only the package, since to look inside would run that."""
    if not task.is_module:
        return Path(task.script).exists()
    sys.path[:0] = [os.getcwd(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    with suppress(ImportError, ValueError):
        return importlib.util.find_spec(task.script.partition(".")[0]) is not None
    return False


def _job(plan: Plan, rendezvous: str | None) -> Job:
    task, layout = plan.task, Layout(tuple(plan.counts), plan.host)
    return Job(
        python_command(task.script, task.args, is_module=task.is_module),
        Config(size=len(plan.counts), rank=plan.host, rendezvous=rendezvous),
        layout,
        minimum=task.minimum or layout.size,
        restarts=task.restarts,
        on_loopback=rendezvous is None,
        grace=task.grace,
        prefix=task.prefix,
        shares_console=True,
    )


async def _run(job: Job, orders: BinaryIO) -> None:
    sender, signals = trio.open_memory_channel[int](inf)

    async def pass_on() -> None:
        async for number in own:
            sender.send_nowait(number)

    with trio.open_signal_receiver(*signals_to_forward()) as own:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pass_on)
            nursery.start_soon(_hear, orders, sender.send_nowait)
            await job.run(signals)
            nursery.cancel_scope.cancel()


async def _hear(orders: BinaryIO, on_signal: Callable[[int], None]) -> None:
    """The last signal is SIGTERM, when the command or the way to it is gone."""
    while await _has_word(orders) and (line := orders.readline()).endswith(b"\n"):
        if number := decode(line, Signal).number:
            on_signal(number)
    on_signal(signal.SIGTERM)


async def _has_word(orders: BinaryIO) -> bool:
    """It waits in steps, so that time in which this host was suspended does not count."""
    for _ in range(round(SILENCE / PULSE)):
        with trio.move_on_after(PULSE):
            await trio.lowlevel.wait_readable(orders)  # ssh passes each line on whole.
            return True
    return False


if __name__ == "__main__":
    sys.exit(main())
