"""Puts one question to one rank's monitor, within a time limit."""

import errno
import math
import os
import socket
import struct
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import attrs
import msgspec
import trio

from .._channel import CHANNEL_ERRORS, Channel
from .._config.settings import Config
from .._errors import AuthError, NexusError
from .._monitor.door import local_name, local_tokens
from .._monitor.monitor import is_stopped
from .._security.auth import ANYONE, Credentials
from .._security.key import cluster_key
from .._startup.descriptors import raise_limit
from .._startup.dialing import explain, first_to_open
from .._startup.endpoints import connect_to
from .._startup.messages import MONITOR, Heard, Locate, Located, RankInfo
from .._transport import Traits
from .._unix import UnixSockets
from .answers import STOPPED, NoJob, Silence

T = TypeVar("T")
OnHeard = Callable[[], object] | None

_AT_ONCE = 128
_CREDENTIALS = struct.Struct("iII")  # The pid, uid and gid that SO_PEERCRED gives.


class Caller:
    """
    Attributes:
        rosters: By world, its latest epoch and that one's members. They have the addresses that
            work from other hosts, which a rank's own report may lack.
        pids: Of the ranks on this host that it has called, by token.
    """

    def __init__(self, config: Config, patience: float) -> None:
        raise_limit()
        self.rosters: dict[bytes, tuple[int, list[RankInfo]]] = {}
        self.pids: dict[bytes, int] = {}
        self._config = config
        self._patience = patience
        self._credentials = Credentials(cluster_key(config), None, config.encrypt)
        self._limiter = trio.CapacityLimiter(_AT_ONCE)

    def local_tokens(self) -> tuple[list[bytes], int]:
        return local_tokens(self._credentials.key)

    async def ask(
        self, rank: RankInfo, request: msgspec.Struct, kind: type[T], on_heard: OnHeard = None
    ) -> T | Silence:
        """With `on_heard` the rank first says that it has heard, and may then take any time."""
        if rank.machine == self._credentials.machine:
            return await self.ask_here(rank.token, request, kind, on_heard)
        known = (each for _, roster in self.rosters.values() for each in roster)
        rank = next((each for each in known if each.token == rank.token), rank)
        if not (addresses := rank.addresses.get(MONITOR)):
            return Silence("unreachable", "cannot be asked, since it has no port for that")
        connected: list[str] = []
        async with self._limiter:
            try:
                with trio.move_on_after(self._patience) as limit:
                    async with first_to_open(
                        addresses, lambda each: self._call(each, rank.token, connected)
                    ) as channel:
                        return await _exchange(channel, request, kind, on_heard, limit)
            except (AuthError, *CHANNEL_ERRORS) as error:
                if connected or os.strerror(errno.ECONNREFUSED) in str(error):
                    return Silence("ended", f"has ended, or a firewall refuses calls ({error})")
                return Silence("unreachable", f"cannot be reached ({error})")
        if connected:
            return Silence(
                "silent", "does not answer: it is stopped, or in a call that holds the GIL"
            )
        return Silence(
            "unreachable",
            f"cannot be reached at {addresses[0]}: its host is down, or has a firewall",
        )

    async def ask_here(
        self,
        token: bytes,
        request: msgspec.Struct,
        kind: type[T],
        on_heard: OnHeard = None,
        *,
        only_own: bool = False,
    ) -> T | Silence:
        name, pid = local_name(self._credentials.key, token), None
        async with self._limiter:
            try:
                with trio.move_on_after(self._patience) as limit:
                    async with UnixSockets().connect(name) as stream:
                        pid, user = _owner_of(stream)
                        self.pids[token] = pid
                        if only_own and user != os.geteuid():
                            return Silence("ended", "is another user's")
                        if is_stopped(pid):
                            return attrs.evolve(STOPPED, pid=pid)
                        channel = await self._credentials.authenticate(
                            stream, Traits(same_host=True), dialed=True, wanted=token
                        )
                        return await _exchange(channel, request, kind, on_heard, limit)
            except (AuthError, *CHANNEL_ERRORS):
                return Silence("ended", "has ended, or has no monitor")
        text = "does not answer: it is in a call that holds the GIL, or its host is overloaded"
        return Silence("silent", text, pid)

    async def locate(self, address: str) -> Located:
        """Raises `NoJob`."""
        try:
            with trio.fail_after(self._patience):
                async with self._call(address, ANYONE, []) as channel:
                    await channel.send(Locate())
                    return await channel.receive(Located)
        except trio.TooSlowError:
            raise NoJob(f"{address} does not answer") from None
        except (NexusError, *CHANNEL_ERRORS) as error:
            raise NoJob(f"at {address}, {explain(error)}") from error

    @asynccontextmanager
    async def _call(
        self, address: str, token: bytes, connected: list[str]
    ) -> AsyncIterator[Channel]:
        async with connect_to(address, self._config) as (stream, traits):
            connected.append(address)
            yield await self._credentials.authenticate(stream, traits, dialed=True, wanted=token)


async def _exchange(
    channel: Channel,
    request: msgspec.Struct,
    kind: type[T],
    on_heard: OnHeard,
    limit: trio.CancelScope,
) -> T:
    await channel.send(request)
    if on_heard is not None:
        await channel.receive(Heard)
        limit.deadline = math.inf
        on_heard()
    return await channel.receive(kind)


def _owner_of(stream: Any) -> tuple[int, int]:
    """The pid and the user of the process that listens, even if that cannot run."""
    data = stream.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(data)[:2]
