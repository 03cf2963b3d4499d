"""How processes on one host meet."""

import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio


class UnixSockets:
    """`listen` and `connect` on abstract addresses, which leave no file behind."""

    @asynccontextmanager
    async def listen(self, host: str) -> AsyncIterator[tuple[str, trio.abc.Listener[Any]]]:
        address = f"nexus-trio-{secrets.token_hex(16)}"
        with trio.socket.socket(socket.AF_UNIX) as sock:
            await sock.bind(f"\0{address}".encode())  # As a str it would cost trio a thread.
            sock.listen(socket.SOMAXCONN)
            yield address, trio.SocketListener(sock)

    @asynccontextmanager
    async def connect(self, address: str) -> AsyncIterator[trio.abc.Stream]:
        with trio.socket.socket(socket.AF_UNIX) as sock:
            await sock.connect(f"\0{address}")
            yield trio.SocketStream(sock)
