"""The ``unix`` transport: sockets in a folder that only their user can enter."""

import os
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from nexus_trio import Config, ConfigError, Traits, TransportUnavailable

_VARIABLE = "NEXUS_TRIO_UNIX_FOLDER"  # Variables that begin with a transport's name are its own.


class UnixTransport:
    api_version = 1
    traits = Traits(same_host=True, lifeline=True)

    def __init__(self, config: Config) -> None:
        if not hasattr(socket, "AF_UNIX"):
            raise TransportUnavailable("this system has no Unix sockets")
        self._parent = os.path.abspath(os.environ.get(_VARIABLE) or tempfile.gettempdir())
        if not os.path.isdir(self._parent):
            raise ConfigError(f"{_VARIABLE} must name a folder, and {self._parent} is none")

    @asynccontextmanager
    async def listen(self, host: str) -> AsyncIterator[tuple[str, trio.SocketListener]]:
        with (
            tempfile.TemporaryDirectory(prefix="nexus-trio-", dir=self._parent) as folder,
            trio.socket.socket(socket.AF_UNIX) as sock,
        ):
            address = os.path.join(folder, "socket")
            await sock.bind(address)
            sock.listen(socket.SOMAXCONN)
            yield address, trio.SocketListener(sock)

    @asynccontextmanager
    async def connect(self, address: str) -> AsyncIterator[trio.SocketStream]:
        async with await trio.open_unix_socket(address) as stream:
            yield stream
