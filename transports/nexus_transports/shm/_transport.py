"""Sets up shared memory over a Unix socket.

The memory comes from ``memfd_create`` and the socket's address is abstract. So neither has a name
in any file system: nothing is left behind by a killed rank, and the size of /dev/shm is no limit.
"""

import array
import mmap
import os
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

import trio

from nexus_trio import Config, Traits, TransportUnavailable
from nexus_trio.lowlevel import Link, close_on_fork

from .._unix import UnixSockets
from ._link import ShmLink
from ._pool import Pool, create_memory
from ._rings import SEGMENT_SIZE


class ShmTransport(UnixSockets):
    """Carries frames through shared memory, between the ranks of one host."""

    api_version = 1
    traits = Traits(same_host=True, lifeline=True)

    def __init__(self, config: Config) -> None:
        if sys.platform != "linux" or not hasattr(os, "memfd_create"):
            raise TransportUnavailable("it needs Linux, and a Python with os.memfd_create")
        self._pool: Pool | None = None
        self._max_links = max(config.size or 0, 128)

    @asynccontextmanager
    async def open_link(self, stream: trio.SocketStream, *, dialed: bool) -> AsyncIterator[Link]:
        """As `Transport` describes it."""
        with ExitStack() as resources:
            pool = resources.enter_context(self._use_pool())
            with ExitStack() as descriptors:
                # The dialer makes the rings and the second bell. Each end sends its pool.
                if dialed:
                    rings = create_memory(SEGMENT_SIZE)
                    descriptors.callback(os.close, rings)
                    room_bell, their_bell = socket.socketpair()
                    resources.enter_context(room_bell)
                    descriptors.enter_context(their_bell)
                    await _send(stream, pool.descriptor, rings, their_bell.fileno())
                    (their_pool,) = await _receive(stream, 1, descriptors)
                else:
                    their_pool, rings, bell = await _receive(stream, 3, descriptors)
                    room_bell = resources.enter_context(socket.socket(fileno=os.dup(bell)))
                    await _send(stream, pool.descriptor)
                ring_memory = mmap.mmap(rings, SEGMENT_SIZE)
                pool_memory = mmap.mmap(their_pool, 0, access=mmap.ACCESS_READ)
            data_bell = resources.enter_context(socket.socket(fileno=stream.socket.detach()))
            for each in (data_bell, room_bell):
                each.setblocking(False)
                close_on_fork(each)
            link = ShmLink(ring_memory, int(dialed), pool, pool_memory, data_bell, room_bell)
            resources.callback(link.close)
            yield link

    @contextmanager
    def _use_pool(self) -> Iterator[Pool]:
        """The pool lasts for as long as there are links."""
        pool = self._pool = self._pool or Pool(self._max_links)
        pool.links += 1
        try:
            yield pool
        finally:
            pool.links -= 1
            if not pool.links:
                self._pool = None
                pool.close()


async def _send(stream: trio.SocketStream, *descriptors: int) -> None:
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
    await stream.socket.sendmsg([b"m"], [rights])


async def _receive(stream: trio.SocketStream, count: int, closer: ExitStack) -> list[int]:
    descriptors = array.array("i")
    space = socket.CMSG_LEN(count * descriptors.itemsize)
    _, ancillary, *_ = await stream.socket.recvmsg(1, space, socket.MSG_CMSG_CLOEXEC)
    for *_, data in ancillary:
        descriptors.frombytes(data)
    for descriptor in descriptors:
        closer.callback(os.close, descriptor)
    if len(descriptors) != count:
        raise ConnectionError("the shared memory did not arrive: are too many files open?")
    return list(descriptors)
