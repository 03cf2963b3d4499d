"""The transport under test, and how a test of it is run."""

import contextvars
import functools
import json
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import pytest
import trio

from ..._addresses import LOOPBACK
from ..._cli.doctor.sides import Pair, open_pair
from ..._config.installed import transport_name
from ..._config.plugin import Transport
from ..._config.registry import load_transports
from ..._config.settings import Config
from ..._security.key import new_key

HOST = LOOPBACK
MiB = 2**20

MAX_BUFFERED = 128 * MiB
"""A transport that takes this much for a peer that does not read has no backpressure."""

QUIET = 0.3
"""The seconds after which a thing that has not happened is taken to be waiting. On a slow machine
that can make a test miss a fault, but never fail a sound transport."""

LATE = 2.0
"""The seconds for which a peer reads nothing, where `unreachable_timeout` is 1."""

_CANCELLING_TIME = 5.0


class Subject:
    def __init__(self, wanted: str | type, in_process: bool, time_limit: float) -> None:
        if not isinstance(wanted, str | type):
            raise TypeError(
                "the fixture `transport` must give a class or the name of an entry point, and "
                f"not {wanted!r}"
            )
        self.name = transport_name(wanted)
        self.in_process = in_process
        self.time_limit = time_limit
        self._wanted = wanted
        self._processes: list[subprocess.Popen[bytes]] = []
        self._settings: dict[str, Any] = {
            "size": 2,
            "key": new_key(),
            "listen": HOST,
            "advertise": HOST,
            "topology": "full_mesh",
            "unreachable_timeout": time_limit,
            "stall_timeout": 2 * time_limit,
        }
        self.traits = self.create(0).traits

    def config(self, rank: int = 0, **settings: Any) -> Config:
        return Config(transports=(self._wanted,), rank=rank, **self._settings | settings)

    def create(self, rank: int, **settings: Any) -> Transport:
        """The transport as one rank has it."""
        return load_transports(self.config(rank, **settings))[self.name]

    def open_pair(self, **settings: Any) -> AbstractAsyncContextManager[Pair]:
        return open_pair(self.create(0, **settings), self.create(1, **settings))

    def start_peer(self, role: str, rank: int, **settings: Any) -> "subprocess.Popen[bytes]":
        """Start a process that plays one of the roles in `peer.py`, until the test is over."""
        if self.in_process:
            pytest.skip("it only connects ranks of one process")
        request = {
            "path": sys.path,
            "transport": _locate(self._wanted),
            "role": role,
            "settings": self._settings | settings | {"rank": rank},
        }
        command = [sys.executable, "-P", str(Path(__file__).with_name("peer.py"))]
        process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._processes.append(process)
        assert process.stdin is not None
        process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
        return process

    def close(self) -> None:
        for process in self._processes:
            with process:
                process.kill()


def _locate(wanted: str | type) -> str | tuple[str, str, str]:
    if isinstance(wanted, str):
        return wanted
    module = sys.modules.get(wanted.__module__)
    found: object = functools.reduce(
        lambda owner, name: getattr(owner, name, None), wanted.__qualname__.split("."), module
    )
    if found is not wanted or not (file := getattr(module, "__file__", None)):
        raise TypeError(
            f"another process cannot import {wanted.__qualname__}. Define it at the top level of "
            "a module or, if it only connects ranks of one process, set `in_process = True`."
        )
    return wanted.__module__, file, wanted.__qualname__


def timed(test: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Make a plain function of an async test, with the time limit of its `subject`.

    The event loop has a thread of its own, so that the limit holds for a transport that blocks the
    loop or ignores cancellation.
    """

    @functools.wraps(test)
    def run(self: object, subject: Subject, **parameters: object) -> None:
        result: Future[None] = Future()

        async def main() -> None:
            try:
                with trio.fail_after(subject.time_limit):
                    await _first_failure(test(self, subject, **parameters))
            except trio.TooSlowError as error:
                raise AssertionError(f"it still waits after {subject.time_limit:g} s") from error

        def work() -> None:
            try:
                result.set_result(trio.run(main))
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
        finished, _ = wait([result], subject.time_limit + _CANCELLING_TIME)
        assert finished, "it blocks the event loop, or it cannot be cancelled"
        result.result()

    return run


async def _first_failure(test: Awaitable[None]) -> None:
    """Several tasks often trip over one fault. The first says enough."""
    try:
        await test
    except BaseExceptionGroup as group:
        first: BaseException | None = group.split(trio.Cancelled)[1]
        if first is None:
            raise
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__


def require_same(received: object, sent: object, message: str) -> None:
    """Compare payloads. For an `assert`, pytest would work out their difference, which takes
    minutes where it shows all of it: with `-v`, or with the variable `CI` set."""
    if received != sent:
        raise AssertionError(message)


async def until_full(taken: Callable[[], int]) -> None:
    """Wait until a sender whose peer does not read is held up. `taken` counts its bytes."""
    before = None
    while before != (before := taken()):
        assert before < MAX_BUFFERED, (
            f"it took {MAX_BUFFERED // MiB} MiB for a peer that reads nothing. A sender must wait "
            "when its peer falls behind."
        )
        await trio.sleep(QUIET)
