"""Opens TCP connections, and turns them into links."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any

import trio

from nexus_trio import Config, ConfigError, Traits, TransportUnavailable
from nexus_trio._internal import StreamLink
from nexus_trio.lowlevel import Link, close_on_fork, join_address, split_address

try:
    from ._link import TcpLink
except ModuleNotFoundError:  # It is built only where there is a compiler.
    _HAS_SOCKET_LINK = False
else:
    _HAS_SOCKET_LINK = True


class TcpTransport:
    """Every stream starts out fit to be a lifeline; `open_link` turns one into a data link."""

    api_version = 1
    traits = Traits(lifeline=True)

    def __init__(self, config: Config) -> None:
        self._config = config

    @asynccontextmanager
    async def listen(self, host: str) -> AsyncIterator[tuple[str, trio.abc.Listener[Any]]]:
        config = self._config
        port = split_address(config.listen)[1] if config.listen else 0
        try:
            listener, *others = await trio.open_tcp_listeners(port, host=host)
        except OSError as error:
            raise (ConfigError if config.listen else TransportUnavailable)(
                f"tcp cannot listen on {join_address(host, port)}: {error.strerror or error}"
            ) from error
        for other in others:
            other.socket.close()
        with listener.socket as sock:
            yield join_address(*sock.getsockname()[:2]), listener

    @asynccontextmanager
    async def connect(self, address: str) -> AsyncIterator[trio.abc.Stream]:
        async with await trio.open_tcp_stream(*split_address(address)) as stream:
            yield stream

    @asynccontextmanager
    async def open_link(self, stream: trio.SocketStream, *, dialed: bool) -> AsyncIterator[Link]:
        """As `Transport` describes it."""
        # trio keeps the send buffer short for latency's sake, which here only costs wake-ups.
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 0)
        if not _HAS_SOCKET_LINK:
            yield StreamLink(stream)
            return
        with socket.socket(fileno=stream.socket.detach()) as sock:
            sock.setblocking(False)
            close_on_fork(sock)
            with closing(TcpLink(sock)) as link:
                yield link
