"""Opens a transport's streams and links as the core does, but with no engine above them.

The self-test and `TransportTests` share this.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from math import inf
from typing import Any, TypeVar

import trio

from ..._addresses import LOOPBACK
from ..._config.plugin import Transport
from ..._engine.links.streams import StreamLink
from ..._rank import CLOSING_TIME
from ..._sockets import limit_silence
from ..._transport import Link

T = TypeVar("T")

GREETING = b"?"


class Side:
    """One rank's use of a transport. Each block that it enters has a task to itself."""

    def __init__(self, transport: Transport) -> None:
        self.gone = trio.Event()
        # Shielded, so that a cancelled test has stopped using a link before that is closed.
        self.scope = trio.CancelScope(shield=True)
        self._transport = transport
        self._leaving = trio.Event()
        self._streams_closed = trio.Event()

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        with self.scope:
            async with trio.open_nursery() as self._listeners:
                async with trio.open_nursery() as self._streams:
                    task_status.started()
                    await self._leaving.wait()
                self._streams_closed.set()
        self.gone.set()

    def leave(self) -> None:
        """Begin to leave every block: those of streams and links, and then those of `listen`."""
        self._leaving.set()

    async def listen(self) -> tuple[str, trio.abc.Listener[Any]]:
        return await _hold(self._listeners, self._transport.listen(LOOPBACK), self._streams_closed)

    async def dial(self, address: str) -> trio.abc.Stream:
        return await _hold(self._streams, self._dial(address), self._leaving)

    async def accept(self, listener: trio.abc.Listener[Any]) -> trio.abc.Stream:
        return await _hold(self._streams, self._accept(listener), self._leaving)

    async def dial_link(self, address: str) -> Link:
        return await _hold(self._streams, self._link(self._dial(address), True), self._leaving)

    async def accept_link(self, listener: trio.abc.Listener[Any]) -> Link:
        return await _hold(self._streams, self._link(self._accept(listener), False), self._leaving)

    # As in the core's handshake the dialer speaks first, so `accept` may wait for its first bytes.

    @asynccontextmanager
    async def _dial(self, address: str) -> AsyncIterator[trio.abc.Stream]:
        async with self._transport.connect(address) as stream, stream:
            await stream.send_all(GREETING)
            assert await stream.receive_some(1) == GREETING, "the first byte back was lost"
            yield stream

    @asynccontextmanager
    async def _accept(self, listener: trio.abc.Listener[Any]) -> AsyncIterator[trio.abc.Stream]:
        async with await listener.accept() as stream:
            assert await stream.receive_some(1) == GREETING, "the first byte was lost"
            await stream.send_all(GREETING)
            yield stream

    @asynccontextmanager
    async def _link(
        self, opening: AbstractAsyncContextManager[trio.abc.Stream], dialed: bool
    ) -> AsyncIterator[Link]:
        async with opening as stream:
            limit_silence(stream, inf)
            if hasattr(self._transport, "open_link"):
                async with self._transport.open_link(stream, dialed=dialed) as link:
                    yield link
            else:
                yield StreamLink(stream)


async def _hold(
    nursery: trio.Nursery, opening: AbstractAsyncContextManager[T], released: trio.Event
) -> T:
    async def hold(task_status: trio.TaskStatus[T]) -> None:
        async with opening as opened:
            task_status.started(opened)
            await released.wait()

    opened: T = await nursery.start(hold)
    return opened


@asynccontextmanager
async def open_side(transport: Transport) -> AsyncIterator[Side]:
    side = Side(transport)
    async with trio.open_nursery() as nursery:
        await nursery.start(side.run)
        try:
            yield side
        except BaseException:
            side.scope.cancel()
            raise
        side.leave()
        side.scope.relative_deadline = CLOSING_TIME


class Pair:
    """Two ranks, of which one listens."""

    def __init__(
        self, dialer: Side, acceptor: Side, address: str, listener: trio.abc.Listener[Any]
    ) -> None:
        self.sides = dialer, acceptor
        self.address = address
        self.listener = listener

    async def streams(self) -> list[trio.abc.Stream]:
        """The dialer's end of a new stream, and then the acceptor's."""
        return await self._both(self.sides[0].dial, self.sides[1].accept)

    async def links(self) -> list[Link]:
        """The same for a link: the transport's own, or else the one that the core would use."""
        return await self._both(self.sides[0].dial_link, self.sides[1].accept_link)

    async def _both(
        self, dial: Callable[[str], Awaitable[T]], accept: Callable[[Any], Awaitable[T]]
    ) -> list[T]:
        ends: dict[int, T] = {}

        async def open_end(index: int, opening: Callable[[Any], Awaitable[T]], at: object) -> None:
            ends[index] = await opening(at)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(open_end, 0, dial, self.address)
            nursery.start_soon(open_end, 1, accept, self.listener)
        return [ends[0], ends[1]]


@asynccontextmanager
async def open_pair(listening: Transport, dialing: Transport) -> AsyncIterator[Pair]:
    async with open_side(listening) as acceptor, open_side(dialing) as dialer:
        yield Pair(dialer, acceptor, *await acceptor.listen())
        acceptor.leave()  # Along with the dialer, whose clean-up may wait for it.
