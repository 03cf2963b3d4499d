"""The ``quic`` transport. Each stream that the core asks for is a connection of its own."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import trio

from nexus_trio import Config, ConfigError, Traits, TransportUnavailable
from nexus_trio.lowlevel import LaneLink, Link, join_address, split_address

from ._connection import QuicConnection, QuicOptions
from ._endpoints import QuicListener, connect, listen
from ._libraries import LIBRARIES, Configuration, machine_on, obstacle
from ._stream import QuicStream
from ._udp import LARGEST, SMALLEST

_LIBRARY = "NEXUS_TRIO_QUIC_LIBRARY"
_MAX_DATAGRAM = "NEXUS_TRIO_QUIC_MAX_DATAGRAM"
_WINDOW = 2 * 2**20
_LANES = 3

# The engine judges silence, and counts only the time in which it was listening. QUIC would count
# all of it, and end the connections of ranks that compute side by side.
_IDLE_TIMEOUT = 10 * 365 * 86_400.0


class QuicTransport:
    """TLS here only encrypts. The core's key proof covers each stream's `channel_binding`, and
    that is what shows who is at the other end."""

    api_version = 1
    traits = Traits(encrypted=True)

    def __init__(self, config: Config) -> None:
        if sys.platform != "linux":
            raise TransportUnavailable("it needs Linux")
        self._library = _choose_library()
        self._config = config
        self._options = QuicOptions(
            max_datagram=_max_datagram(),
            max_streams=_LANES,
            connect_timeout=max(config.unreachable_timeout, 10),  # It takes the peer's own time.
            keepalive=config.unreachable_timeout / 10,
            linger=1.0,
        )

    @asynccontextmanager
    async def listen(self, host: str) -> AsyncIterator[tuple[str, trio.abc.Listener[Any]]]:
        fixed = self._config.listen
        port = split_address(fixed)[1] if fixed else 0
        async with AsyncExitStack() as stack:
            try:
                listener = await stack.enter_async_context(
                    listen(host, port, lambda: self._configure(is_client=False), self._options)
                )
            except OSError as error:
                raise (ConfigError if fixed else TransportUnavailable)(
                    f"quic cannot listen on {join_address(host, port)}: {error.strerror or error}"
                ) from error
            yield join_address(*listener.socket.getsockname()[:2]), _Listener(listener)

    @asynccontextmanager
    async def connect(self, address: str) -> AsyncIterator[trio.abc.Stream]:
        host, port = split_address(address)
        connecting = connect(host, port, self._configure(is_client=True), self._options)
        async with AsyncExitStack() as stack:
            try:
                connection = await stack.enter_async_context(connecting)
                first = await connection.open_stream()
            except trio.BrokenResourceError as error:
                raise ConnectionResetError(str(error)) from error
            except ConnectionRefusedError as error:
                if error.errno is None:  # By a crowded listener, which is worth another call.
                    raise ConnectionResetError(str(error)) from error
                raise
            yield _Stream(connection, first)

    @asynccontextmanager
    async def open_link(self, stream: "_Stream", *, dialed: bool) -> AsyncIterator[Link]:
        """As `Transport` describes it."""
        connection = stream.connection
        async with stream:
            small, bulk = [
                await connection.open_stream() if dialed else connection._expect_stream()
                for _ in range(_LANES - 1)
            ]
            yield LaneLink(stream.first, small, bulk, connection._wait_for_change)

    def _configure(self, *, is_client: bool) -> Configuration:
        return machine_on(self._library).anonymous_configuration(
            is_client=is_client,
            alpn_protocols=["nexus-trio"],
            idle_timeout=_IDLE_TIMEOUT,
            max_stream_data=_WINDOW,
            max_data=2 * _LANES * _WINDOW,  # So that no lane can use up the others' share.
        )


def _max_datagram() -> int:
    text = os.environ.get(_MAX_DATAGRAM, "").strip() or str(LARGEST)
    if not (text.isdecimal() and SMALLEST <= int(text) <= LARGEST):
        raise ConfigError(
            f"{_MAX_DATAGRAM} = {text!r} is not valid: expected bytes from {SMALLEST} to {LARGEST}"
        )
    return int(text)


def _choose_library() -> str:
    if not (library := os.environ.get(_LIBRARY, "").strip()):
        for library in LIBRARIES:
            if not (problem := obstacle(library)):
                return library
        raise TransportUnavailable(problem)
    if problem := obstacle(library) if library in LIBRARIES else "expected aioquic or qh3":
        raise ConfigError(f"{_LIBRARY} = {library!r} is not valid: {problem}")
    return library


class _Stream(trio.abc.HalfCloseableStream):
    """The first stream of a connection. Closing it closes the connection."""

    def __init__(self, connection: QuicConnection, first: QuicStream) -> None:
        self.connection = connection
        self.first = first
        self.socket = connection.socket
        self.channel_binding = connection.channel_binding

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self.first.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self.first.wait_send_all_might_not_block()

    async def send_eof(self) -> None:
        await self.first.send_eof()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return await self.first.receive_some(max_bytes)

    async def aclose(self) -> None:
        await self.connection.aclose()


class _Listener(trio.abc.Listener[_Stream]):
    def __init__(self, listener: QuicListener) -> None:
        self.socket = listener.socket
        self._listener = listener

    async def accept(self) -> _Stream:
        connection = await self._listener.accept()
        return _Stream(connection, connection._expect_stream())

    async def aclose(self) -> None:
        await self._listener.aclose()
