"""One rank's way into a world: from its settings to a connection with each neighbour."""

import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

import attrs
import trio

from .._addresses import split_address
from .._channel import CHANNEL_ERRORS, Channel
from .._config import Config
from .._engine.connection import Connection, Profile
from .._engine.watchdog import WARN_AFTER
from .._errors import AuthError, ConfigError, TransportUnavailable, summarize, ungrouped
from .._member import name_rank, name_ranks
from .._registry import DEFAULT_TRANSPORTS, load_transports
from .auth import authenticate
from .key import cluster_key
from .mesh import Mesh, profile_of
from .messages import Blame, Card, Connected, Go, Refusal, Roster, Waiting
from .rendezvous import Rendezvous, open_rendezvous

T = TypeVar("T", Roster, Go)

_GRACE = 2.0  # For a rendezvous on this host to answer, and for last words.

logger = logging.getLogger("nexus_trio")


@attrs.frozen
class Place:
    """A rank's place in a world that has formed."""

    me: Profile
    profiles: list[Profile]  # Of all ranks.
    connections: list[Connection]  # To its neighbours.
    _rendezvous: Channel | None = None

    async def blame(self, rank: int) -> None:
        """Tell the launcher, if there is one, where a failure began."""
        if self._rendezvous is not None:
            with trio.move_on_after(_GRACE), suppress(*CHANNEL_ERRORS):
                await self._rendezvous.send(Blame(rank))


@asynccontextmanager
async def join_world(config: Config) -> AsyncIterator[Place]:
    if _is_alone(config):
        if config.transports != DEFAULT_TRANSPORTS:
            load_transports(config)  # A mistake should not wait for the first real run to show.
        me = profile_of(0, _card(config, {}))
        yield Place(me, [me], [])
        return
    async with trio.open_nursery() as nursery, AsyncExitStack() as stack:
        visit = _Visit(config, cluster_key(config), stack)
        mesh = Mesh(nursery, config, visit.key)
        yield await visit.run(mesh)
        await mesh.close()


def _is_alone(config: Config) -> bool:
    if config.rendezvous is not None:
        return config.size == 1
    if (config.size or 1) > 1 or config.rank:
        raise ConfigError(
            "a world of more than one rank needs a place to meet: set NEXUS_TRIO_RENDEZVOUS to "
            "host:port, or start the job with `nexus-trio run`"
        )
    return True


def _card(config: Config, addresses: dict[str, str]) -> Card:
    host = socket.gethostname()
    machine = [host]
    with suppress(OSError):  # Containers share a kernel but not its local sockets.
        machine.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        machine.append(os.readlink("/proc/self/ns/net"))
    return Card(
        config.rank,
        config.size,
        host,
        os.getpid(),
        " ".join(machine),
        config.max_unread,
        config.stall_timeout,
        config.topology,
        addresses,
    )


class _Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class _Visit:
    """The conversation with the rendezvous."""

    def __init__(self, config: Config, key: str, stack: AsyncExitStack) -> None:
        assert config.rendezvous is not None
        self.key = key
        self._config = config
        self._addresses = config.rendezvous.split(",")
        self._stack = stack
        self._missing = [0]
        self._trouble = "no answer yet"  # Why the rendezvous has not been reached, until it is.
        self._progress = trio.CancelScope()
        host, pid = socket.gethostname(), os.getpid()
        self._name = (
            f"a process without a rank (host {host}, pid {pid})"
            if config.rank is None
            else name_rank(config.rank, host, pid)
        )

    async def run(self, mesh: Mesh) -> Place:
        """Rank 0 hosts the rendezvous, unless one is there already."""
        if self._config.rank != 0:
            return await self._meet(mesh)
        host, port = split_address(self._addresses[0])
        try:
            listeners = await trio.open_tcp_listeners(port, host=host)
        except OSError as error:
            channel = await self._dial_in_place_of_hosting(error)
        else:
            return await self._host(mesh, listeners)
        return await self._meet(mesh, channel)

    async def _host(self, mesh: Mesh, listeners: list[trio.SocketListener]) -> Place:
        if self._config.size is None:
            for listener in listeners:
                listener.socket.close()
            raise ConfigError("rank 0 founds the world, so it needs NEXUS_TRIO_SIZE")
        async with open_rendezvous(listeners, self._config.size, self.key) as hosted:
            try:
                return await self._meet(mesh, hosted=hosted)
            finally:
                with trio.move_on_after(_GRACE):
                    await hosted.uninformed.wait_for_none()

    async def _dial_in_place_of_hosting(self, error: OSError) -> Channel:
        with trio.move_on_after(_GRACE):
            if (channel := await self._dial_any()) is not None:
                return channel
        raise ConfigError(
            f"{self._name} cannot listen on {self._addresses[0]} ({error.strerror or error}), and "
            "no rendezvous answers there. Set NEXUS_TRIO_RENDEZVOUS to a free port on its host."
        ) from error

    async def _meet(
        self, mesh: Mesh, channel: Channel | None = None, hosted: Rendezvous | None = None
    ) -> Place:
        self._note_progress()
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._warn_while_waiting)
                    with self._progress:
                        place = await self._converse(mesh, channel or await self._dial())
                        nursery.cancel_scope.cancel()
                        return place
                    text = f"no progress for {self._config.timeout:g} s: {self._status()}"
                    raise _Refused(Refusal("timeout", text, self._missing))
        except _Refused as refused:
            if hosted is not None:
                hosted.refuse_all(refused.refusal)
            raise refused.refusal.as_error(self._name) from None

    async def _converse(self, mesh: Mesh, channel: Channel) -> Place:
        assert isinstance(channel.stream, trio.SocketStream)
        # Peers can reach the address that reached the rendezvous. A host name may mislead.
        host = channel.stream.socket.getsockname()[0]
        if self._config.listen is not None:
            host = split_address(self._config.listen)[0]
        card = _card(self._config, await mesh.listen(host))
        connections: list[Connection] = []

        async def connect(roster: Roster) -> None:
            try:
                connections.extend(await mesh.connect(roster))
            except TransportUnavailable as error:
                await trio.sleep(0.1)  # If the peer has died, the rendezvous is about to say so.
                await self._say(channel, Refusal("transport", str(error)))
            else:
                await self._say(channel, Connected())

        await self._say(channel, card)
        roster = await self._hear(channel, Roster)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(connect, roster)
            await self._hear(channel, Go)
        profiles = [profile_of(rank, each) for rank, each in enumerate(roster.cards)]
        return Place(profiles[roster.rank], profiles, connections, channel)

    async def _say(self, channel: Channel, message: Card | Connected | Refusal) -> None:
        with suppress(*CHANNEL_ERRORS):  # `_hear` finds out too.
            await channel.send(message)

    async def _hear(self, channel: Channel, expected: type[T]) -> T:
        while True:
            try:
                news: Waiting | Refusal | T = await channel.receive(Waiting | Refusal | expected)
            except CHANNEL_ERRORS as error:
                text = f"the rendezvous ended before the world had formed ({summarize(error)})"
                raise _Refused(Refusal("exited", text)) from error
            if isinstance(news, Refusal):
                raise _Refused(news)
            self._note_progress()
            if not isinstance(news, Waiting):
                return news
            self._missing = news.missing

    async def _dial(self) -> Channel:
        """Ranks start in any order, so the rendezvous may not be there yet."""
        pause = 0.005
        while (channel := await self._dial_any()) is None:
            await trio.sleep(pause)
            pause = min(2 * pause, 0.5)
        return channel

    async def _dial_any(self) -> Channel | None:
        for address in self._addresses:
            async with AsyncExitStack() as attempt:
                try:
                    with trio.fail_after(self._config.unreachable_timeout):
                        stream = await trio.open_tcp_stream(*split_address(address))
                        attempt.enter_context(stream.socket)
                        channel = await authenticate(stream, self.key, dialed=True)
                except AuthError as error:
                    raise AuthError(
                        f"{self._name} cannot join at the rendezvous {address}: {error}"
                    ) from None
                except (*CHANNEL_ERRORS, trio.TooSlowError) as error:
                    self._trouble = summarize(error.__cause__ or error)
                else:
                    self._trouble = ""
                    self._stack.push_async_exit(attempt.pop_all())
                    return channel
        return None

    def _note_progress(self) -> None:
        self._progress.deadline = trio.current_time() + self._config.timeout

    def _status(self) -> str:
        where = f"the rendezvous at {self._config.rendezvous}"
        if self._trouble:
            return (
                f"{where} cannot be reached ({self._trouble}). Rank 0 or a launcher must listen "
                "there."
            )
        return f"{where} is waiting for {name_ranks(self._missing)}"

    async def _warn_while_waiting(self) -> None:
        waited, pause = 0.0, WARN_AFTER
        while True:
            await trio.sleep(pause)
            waited = pause = waited + pause
            logger.warning("%s has waited %d s to start: %s", self._name, waited, self._status())
