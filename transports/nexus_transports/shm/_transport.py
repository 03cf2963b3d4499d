"""Sets up shared memory over a Unix socket.

The memory comes from ``memfd_create`` and the socket's address is abstract. So neither has a name
in any file system: nothing is left behind by a killed rank, and the size of /dev/shm is no limit.

Once a link is open, that socket is the only descriptor that it keeps.
"""

import array
import errno
import mmap
import os
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

import trio

from nexus_trio import Config, Traits, TransportUnavailable
from nexus_trio._internal import UnixSockets
from nexus_trio.lowlevel import Link, close_on_fork

from ._bell import Bell
from ._link import ShmLink
from ._memory import create_memory, map_memory
from ._pool import Pool
from ._rings import SEGMENT_SIZE


class ShmTransport(UnixSockets):
    """Carries frames through shared memory, between the ranks of one host."""

    api_version = 1
    traits = Traits(same_host=True, lifeline=True)

    def __init__(self, config: Config) -> None:
        if sys.platform != "linux":
            raise TransportUnavailable("it needs Linux")
        self._pool: Pool | None = None
        self._max_links = max(config.size or 0, 128)

    @asynccontextmanager
    async def open_link(self, stream: trio.SocketStream, *, dialed: bool) -> AsyncIterator[Link]:
        """As `Transport` describes it."""
        with ExitStack() as resources:
            sock = resources.enter_context(socket.socket(fileno=stream.socket.detach()))
            sock.setblocking(False)
            close_on_fork(sock)
            pool = resources.enter_context(self._use_pool())
            # The dialer makes the rings, and each end sends its pool. No descriptor of memory is
            # held across a wait, so a rank that opens many links at once needs no more of them.
            if dialed:
                rings = _send_new_rings(sock, pool)
                (their_pool,) = await _receive(sock, writable=[False])
            else:
                their_pool, rings = await _receive(sock, writable=[False, True])
                _send(sock, pool.descriptor)
            link = ShmLink(rings, int(dialed), pool, their_pool, Bell(sock))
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


def _send_new_rings(sock: socket.socket, pool: Pool) -> mmap.mmap:
    descriptor = create_memory(SEGMENT_SIZE)
    try:
        _send(sock, pool.descriptor, descriptor)
        return map_memory(descriptor, writable=True)
    finally:
        os.close(descriptor)


def _send(sock: socket.socket, *descriptors: int) -> None:
    """It need not wait: nothing but the handshake has gone before."""
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
    sock.sendmsg([b"m"], [rights], socket.MSG_NOSIGNAL)


async def _receive(sock: socket.socket, writable: list[bool]) -> list[mmap.mmap]:
    """Map the files that the peer sends, one for each entry of `writable`."""
    await trio.lowlevel.wait_readable(sock)
    descriptors = array.array("i")
    space = socket.CMSG_LEN(len(writable) * descriptors.itemsize)
    _, ancillary, flags, _ = sock.recvmsg(1, space, socket.MSG_CMSG_CLOEXEC)
    for *_, data in ancillary:
        descriptors.frombytes(data)
    try:
        if len(descriptors) == len(writable):
            pairs = zip(descriptors, writable, strict=True)
            return [map_memory(descriptor, writable=each) for descriptor, each in pairs]
        if flags & socket.MSG_CTRUNC:  # The kernel drops those for which there is no free number.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        raise ConnectionError("the peer did not send its shared memory")
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
