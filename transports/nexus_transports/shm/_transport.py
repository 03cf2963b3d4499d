"""Sets up shared memory over a Unix socket.

The memory comes from ``memfd_create`` and the socket's address is abstract. So neither has a name
in any file system: nothing is left behind by a killed rank, and the size of /dev/shm is no limit.
"""

import array
import mmap
import os
import secrets
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from typing import Any

import trio

from nexus_trio import Config, Traits, TransportUnavailable
from nexus_trio.lowlevel import Link, close_on_fork

from ._link import SEGMENT_SIZE, ShmLink


class ShmTransport:
    api_version = 1
    traits = Traits(same_host=True, lifeline=True)

    def __init__(self, config: Config) -> None:
        if sys.platform != "linux" or not hasattr(os, "memfd_create"):
            raise TransportUnavailable("it needs Linux, and a Python with os.memfd_create")

    @asynccontextmanager
    async def listen(self, host: str) -> AsyncIterator[tuple[str, trio.abc.Listener[Any]]]:
        address = f"nexus-trio-{secrets.token_hex(16)}"
        with trio.socket.socket(socket.AF_UNIX) as sock:
            await sock.bind(f"\0{address}")
            sock.listen(socket.SOMAXCONN)
            yield address, trio.SocketListener(sock)

    @asynccontextmanager
    async def connect(self, address: str) -> AsyncIterator[trio.abc.Stream]:
        with trio.socket.socket(socket.AF_UNIX) as sock:
            await sock.connect(f"\0{address}")
            yield trio.SocketStream(sock)

    @asynccontextmanager
    async def open_link(self, stream: trio.SocketStream, *, dialed: bool) -> AsyncIterator[Link]:
        with ExitStack() as stack:
            memory, room_bell = await (_give if dialed else _take)(stream.socket, stack)
            data_bell = stack.enter_context(socket.socket(fileno=stream.socket.detach()))
            for bell in (data_bell, room_bell):
                bell.setblocking(False)
                close_on_fork(bell)
            with closing(ShmLink(memory, data_bell, room_bell, side=int(dialed))) as link:
                yield link


async def _give(sock: trio.socket.SocketType, stack: ExitStack) -> tuple[mmap.mmap, socket.socket]:
    """Make the segment and the second bell, and pass them to the peer."""
    bell, their_bell = socket.socketpair()
    stack.enter_context(bell)
    with their_bell, open(os.memfd_create("nexus-trio"), "r+b", buffering=0) as segment:  # noqa: ASYNC230
        segment.truncate(SEGMENT_SIZE)
        descriptors = array.array("i", [segment.fileno(), their_bell.fileno()])
        await sock.sendmsg([b"m"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)])
        if not await sock.recv(1):
            raise ConnectionError("the peer could not map the shared memory")
        return mmap.mmap(segment.fileno(), SEGMENT_SIZE), bell


async def _take(sock: trio.socket.SocketType, stack: ExitStack) -> tuple[mmap.mmap, socket.socket]:
    descriptors = array.array("i")
    space = socket.CMSG_LEN(2 * descriptors.itemsize)
    _, ancillary, *_ = await sock.recvmsg(1, space, socket.MSG_CMSG_CLOEXEC)
    for *_, data in ancillary:
        descriptors.frombytes(data)
    try:
        if len(descriptors) != 2:
            raise ConnectionError("the shared memory did not arrive: too many open files?")
        bell = stack.enter_context(socket.socket(fileno=descriptors.pop()))
        memory = mmap.mmap(descriptors[0], SEGMENT_SIZE)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    await sock.send(b"k")
    return memory, bell
