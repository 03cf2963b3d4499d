"""Leads a restarted founder to survivors whose beacons cannot call.

A member that is stopped, or in a call that holds the GIL, runs no thread. But its kernel still
accepts connections. So a rank that hosts the home keeps the other members' infos in a file, the
*trail*, and calls them if it finds that file when it starts. Those that are dead refuse at once.
"""

import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from math import inf
from pathlib import Path

import msgspec
import trio

from .._channel import CHANNEL_ERRORS
from .._config.settings import Config
from .._errors import NexusError
from .._security.auth import Credentials
from .._security.key import runtime_folder
from .._site import SITE, is_simulated
from .._transport import Traits
from .endpoints import connect_to
from .local import LOCAL, LocalSockets
from .messages import RankInfo

_CONNECT_TIME = 0.4


class Trail:
    """If the file cannot be read or written, the home relies on beacons alone."""

    def __init__(self, home: str, config: Config, credentials: Credentials) -> None:
        self._config = config
        self._credentials = credentials
        self._path: Path | None = None
        self._written: list[RankInfo] | None = None
        self.found: list[RankInfo] = []  # What an earlier process at this home has left.
        if not is_simulated() and (folder := runtime_folder()):
            job = ascii(("trail", home, config.job)).encode()
            name = hmac.digest(os.fsencode(credentials.key), job, "sha256")
            self._path = folder / f"members-{name[:16].hex()}"
            with suppress(OSError, ValueError, msgspec.DecodeError):
                self.found = msgspec.msgpack.decode(self._path.read_bytes(), type=list[RankInfo])

    def write(self, members: list[RankInfo]) -> None:
        """With no member but this process, there is no file."""
        others = [info for info in members if info.token != self._credentials.token]
        if self._path is None or others == self._written:
            return
        self._written = others
        with suppress(OSError):
            if not others:
                self._path.unlink()
                return
            draft = self._path.with_suffix(".new")
            draft.write_bytes(msgspec.msgpack.encode(others))
            draft.replace(self._path)

    async def follow(self) -> None:
        """Return once one of those `found` answers, or none is left that may."""

        async def call(info: RankInfo, address: str, is_local: bool) -> None:
            with suppress(NexusError, *CHANNEL_ERRORS), trio.move_on_after(_CONNECT_TIME) as scope:
                async with self._connect(address, is_local) as (stream, traits):
                    scope.deadline = inf
                    await self._credentials.authenticate(
                        stream, traits, dialed=True, wanted=info.token
                    )
                    nursery.cancel_scope.cancel()

        with trio.move_on_after(self._config.stall_timeout):
            async with trio.open_nursery() as nursery:
                for info in self.found:
                    # A port may have passed to another process, but a local socket's name has not.
                    is_local = info.machine == SITE.get().machine
                    for address in info.addresses.get(LOCAL if is_local else "tcp", []):
                        nursery.start_soon(call, info, address, is_local)

    @asynccontextmanager
    async def _connect(
        self, address: str, is_local: bool
    ) -> AsyncIterator[tuple[trio.abc.Stream, Traits]]:
        if is_local:
            async with LocalSockets(self._config).connect(address) as stream:
                yield stream, LocalSockets.traits
        else:
            async with connect_to(address, self._config) as connection:
                yield connection
