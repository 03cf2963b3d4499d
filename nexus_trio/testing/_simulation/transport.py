"""The simulated network as a transport plugin."""

import itertools
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import trio

from ..._addresses import join_address, split_address
from ..._config.settings import Config
from ..._errors import ConfigError
from ..._transport import Link, Traits
from .network import End, Kernel, Network, Port

SCHEME = "sim"

_WINDOW = 2 * 2**20
_FRAME_COST = 64

Frame = tuple[bytes, memoryview]
Tap = Callable[[End, Frame], None]


def transport_for(network: Network, kernel: Kernel, tap: Tap) -> type:
    """The class that one process finds in its `Config.transports`. `tap` transmits its frames."""
    return type(
        SCHEME, (_Transport,), {"network": network, "kernel": kernel, "tap": staticmethod(tap)}
    )


class _Transport:
    api_version = 1
    traits = Traits(encrypted=True, lifeline=True)  # Nobody is there to listen in.
    network: Network
    kernel: Kernel
    tap: Tap

    def __init__(self, config: Config) -> None:
        self._config = config

    @asynccontextmanager
    async def listen(self, host: str) -> AsyncIterator[tuple[str, trio.abc.Listener[Any]]]:
        network, kernel = self.network, self.kernel
        address = _bind(network, kernel, self._config.listen)
        backlog, arrivals = trio.open_memory_channel[End](math.inf)
        port = network.ports[address] = Port(kernel, self._config.unreachable_timeout, backlog)
        network.owners[address] = kernel
        try:
            yield address, _Listener(arrivals)
        finally:
            if network.ports[address] is port:
                del network.ports[address]
            while arrivals.statistics().current_buffer_used:
                arrivals.receive_nowait().close()

    @asynccontextmanager
    async def connect(self, address: str) -> AsyncIterator[trio.abc.Stream]:
        end = self.network.open(self.kernel, address, self._config.unreachable_timeout)
        try:
            while not end.accepted:
                if end.ending is not None:
                    raise ConnectionRefusedError(f"nothing listens on {address}")
                await end.changed.park()
            yield _Stream(end)
        finally:
            end.close()

    @asynccontextmanager
    async def open_link(self, stream: "_Stream", *, dialed: bool) -> AsyncIterator[Link]:
        stream.end.is_link = True
        yield _Link(stream.end, self.tap)


def _bind(network: Network, kernel: Kernel, listen: str | None) -> str:
    if port := split_address(listen)[1] if listen else 0:
        address = join_address(kernel.ip, port)
        if address in network.ports and not network.ports[address].kernel.dead:
            raise ConfigError(f"{SCHEME} cannot listen on {address}: it is in use")
        return address
    addresses = (join_address(kernel.ip, port) for port in itertools.count(40000))
    return next(address for address in addresses if address not in network.owners)


class _Stream(trio.abc.Stream):
    """Carries only handshakes and close notices, so it takes whatever it is given.

    It yields only when it has to wait. That saves a quarter of a small job's task switches.
    """

    def __init__(self, end: End) -> None:
        self.end = end

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self.end.closed:
            raise self._error()
        if data:
            self.end.transmit(bytes(data))

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        end = self.end
        if end.received:
            await trio.lowlevel.checkpoint_if_cancelled()
        elif end.ending is not None:
            await trio.lowlevel.checkpoint()
        while not end.received:
            if isinstance(end.ending, EOFError):
                return b""
            if end.ending is not None:
                raise self._error()
            await end.changed.park()
        data: bytes = end.received.popleft()
        if max_bytes is not None and len(data) > max_bytes:
            end.received.appendleft(data[max_bytes:])
        return data[:max_bytes]

    async def aclose(self) -> None:
        self.end.close()
        await trio.lowlevel.checkpoint()

    def _error(self) -> Exception:
        if isinstance(self.end.ending, trio.ClosedResourceError):
            return trio.ClosedResourceError("the stream was closed")
        error = trio.BrokenResourceError(f"the connection broke: {self.end.ending}")
        error.__cause__ = self.end.ending
        return error


class _Listener(trio.abc.Listener[_Stream]):
    def __init__(self, arrivals: trio.MemoryReceiveChannel[End]) -> None:
        self._arrivals = arrivals

    async def accept(self) -> _Stream:
        return _Stream(await self._arrivals.receive())

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


class _Link:
    polled = False
    backlog = False

    def __init__(self, end: End, tap: Tap) -> None:
        self._end = end
        self._tap = tap

    def send(self, head: bytes, payload: memoryview) -> bool:
        if not self.writable():
            return False
        self._end.other.unread += len(payload) + _FRAME_COST
        self._tap(self._end, (head, memoryview(bytes(payload))))
        return True

    def writable(self) -> bool:
        if self._end.closed or self._end.ending is not None:
            raise BrokenPipeError("the link has ended")
        return self._end.other.unread < _WINDOW

    async def wait_writable(self) -> None:
        await self._wait_unless(self.writable())

    def peek(self) -> Frame | None:
        if self._end.received:
            frame: Frame = self._end.received[0]
            return frame
        if self._end.ending is not None:
            raise self._end.ending
        return None

    def release(self) -> None:
        end = self._end
        if end.received:  # Or else it was closed meanwhile.
            was_full = end.unread >= _WINDOW
            end.unread -= len(end.received.popleft()[1]) + _FRAME_COST
            if was_full:
                end.other.changed.unpark_all()

    async def wait_readable(self) -> None:
        await self._wait_unless(self.peek() is not None)

    async def _wait_unless(self, ready: bool) -> None:
        if ready:
            await trio.lowlevel.checkpoint()
        else:
            await self._end.changed.park()
