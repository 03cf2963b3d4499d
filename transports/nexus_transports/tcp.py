"""The ``tcp`` transport."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio

from nexus_trio import Config, ConfigError, Traits, TransportUnavailable
from nexus_trio.lowlevel import Framer, Link, close_on_fork, join_address, split_address

__all__ = ["TcpTransport"]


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
        with socket.socket(fileno=stream.socket.detach()) as sock:
            sock.setblocking(False)
            close_on_fork(sock)
            yield _TcpLink(sock)


class _TcpLink:
    """Sends from the caller's memory, and copies only what the kernel has no room for."""

    polled = True

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._unsent = memoryview(b"")
        self._framer = Framer()
        self._sleep: trio.CancelScope | None = None
        self.release = self._framer.release
        self.backlog = False

    def send(self, head: bytes, payload: memoryview) -> bool:
        if self.backlog and not self.writable():
            return False
        prefix = Framer.prefix(head, payload)
        try:
            sent = self._socket.sendmsg((prefix, payload))
        except BlockingIOError:
            sent = 0
        if sent < len(prefix) + len(payload):
            self._unsent = memoryview(prefix[sent:] + payload[max(sent - len(prefix), 0) :])
            self.backlog = True
        return True

    def writable(self) -> bool:
        if self.backlog:
            try:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
            except BlockingIOError:
                return False
            self.backlog = bool(self._unsent)
        return not self.backlog

    async def wait_writable(self) -> None:
        await trio.lowlevel.wait_writable(self._socket)

    def peek(self) -> tuple[bytes, memoryview] | None:
        framer = self._framer
        while (frame := framer.peek()) is None:
            try:
                framer.fill(self._socket.recv_into(framer.space()))
            except BlockingIOError:
                return None
        if self._sleep is not None:
            self._sleep.cancel()  # What has left the socket would never wake it.
        return frame

    async def wait_readable(self) -> None:
        if self._framer.peek() is not None:
            await trio.lowlevel.checkpoint()
            return
        try:
            with trio.CancelScope() as self._sleep:
                await trio.lowlevel.wait_readable(self._socket)
        finally:
            self._sleep = None
