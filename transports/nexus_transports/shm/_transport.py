"""Sets up shared memory over a Unix socket.

The memory comes from ``memfd_create`` and the socket's address is abstract. So neither has a name
in any file system: nothing is left behind by a killed rank, and the size of /dev/shm is no limit.

Once a link is open, that socket is the only descriptor that it keeps.
"""

import array
import errno
import functools
import logging
import mmap
import os
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

import trio

from nexus_trio import Config, Traits, TransportUnavailable
from nexus_trio._internal import StreamLink, UnixSockets
from nexus_trio.lowlevel import Link, close_on_fork

try:
    from ._link import ShmLink
    from ._memory import create_memory, map_memory
    from ._pool import Pool
    from ._rings import SEGMENT_SIZE
except ModuleNotFoundError:  # The rings are built only on Linux, and where there is a compiler.
    _HAS_RINGS = False
else:
    _HAS_RINGS = True

_MEMORY, _STREAM = b"m", b"s"  # What each end offers.

logger = logging.getLogger("nexus_trio")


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
            if not _HAS_RINGS:
                _warn_of_missing_rings()
                await _decline_memory(sock, dialed)
            elif link := await _share_memory(
                sock, resources.enter_context(self._use_pool()), dialed
            ):
                resources.callback(link.close)
                yield link
                return
            async with trio.SocketStream(trio.socket.socket(fileno=sock.detach())) as plain:
                close_on_fork(plain)
                yield StreamLink(plain)

    @contextmanager
    def _use_pool(self) -> Iterator["Pool"]:
        """The pool lasts for as long as there are links."""
        pool = self._pool = self._pool or Pool(self._max_links)
        pool.slots.links += 1
        try:
            yield pool
        finally:
            pool.slots.links -= 1
            if not pool.slots.links:
                self._pool = None
                pool.close()


@functools.cache
def _warn_of_missing_rings() -> None:
    logger.warning(
        "nexus-trio was installed without a C compiler, so ranks on one host use a socket in place "
        "of shared memory, which is several times slower. Install a compiler, and then nexus-trio."
    )


async def _decline_memory(sock: socket.socket, dialed: bool) -> None:
    if dialed:
        sock.send(_STREAM)
    await trio.lowlevel.wait_readable(sock)
    sock.recv(1)  # The kernel closes any descriptors that come with it.
    if not dialed:
        sock.send(_STREAM)


async def _share_memory(sock: socket.socket, pool: "Pool", dialed: bool) -> "ShmLink | None":
    """The dialer makes the rings, and each end sends its pool. None if the peer declines.

    No descriptor of memory is held across a wait, so a rank that opens many links at once needs no
    more of them.
    """
    if dialed:
        rings = _send_new_rings(sock, pool)
        theirs = await _receive(sock, writable=[False])
        return ShmLink(rings, 1, pool, theirs[0], sock) if theirs else None
    theirs = await _receive(sock, writable=[False, True])
    _send(sock, pool.descriptor)
    return ShmLink(theirs[1], 0, pool, theirs[0], sock) if theirs else None


def _send_new_rings(sock: socket.socket, pool: "Pool") -> mmap.mmap:
    descriptor = create_memory(SEGMENT_SIZE)
    try:
        _send(sock, pool.descriptor, descriptor)
        return map_memory(descriptor, writable=True)
    finally:
        os.close(descriptor)


def _send(sock: socket.socket, *descriptors: int) -> None:
    """It need not wait: nothing but the handshake has gone before."""
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
    sock.sendmsg([_MEMORY], [rights], socket.MSG_NOSIGNAL)


async def _receive(sock: socket.socket, writable: list[bool]) -> list[mmap.mmap]:
    """Map the files that the peer sends, one for each entry of `writable`, unless it declines."""
    await trio.lowlevel.wait_readable(sock)
    descriptors = array.array("i")
    space = socket.CMSG_LEN(len(writable) * descriptors.itemsize)
    offer, ancillary, flags, _ = sock.recvmsg(1, space, socket.MSG_CMSG_CLOEXEC)
    for *_, data in ancillary:
        descriptors.frombytes(data)
    try:
        if len(descriptors) == len(writable):
            pairs = zip(descriptors, writable, strict=True)
            return [map_memory(descriptor, writable=each) for descriptor, each in pairs]
        if offer == _STREAM:
            return []
        if flags & socket.MSG_CTRUNC:  # The kernel drops those for which there is no free number.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        raise ConnectionError("the peer did not send its shared memory")
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
