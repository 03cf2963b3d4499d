"""A link made of rings in shared memory, and of the socket on which its ends sleep."""

import mmap
import socket
from typing import Any

import trio

from ._arena import arena_size
from ._bell import Bell
from ._pool import Pool
from ._rings import SLOTS_PER_LINK, Rings


class ShmLink:
    """A `NativeLink`. Its backlog is the loans that the peer has yet to read."""

    polled = True

    def __init__(
        self, memory: mmap.mmap, side: int, pool: Pool, their_pool: mmap.mmap, sock: socket.socket
    ) -> None:
        rings = self._rings = Rings(memory, side, pool.slots, their_pool, sock.fileno())
        pool.promise(SLOTS_PER_LINK)
        self._pool = pool
        self._bell = Bell(sock)
        self.send, self.writable, self.peek = rings.send, rings.writable, rings.peek
        self.release: Any = rings.release
        self.has_lent, self.revoke = rings.has_lent, rings.revoke
        self.allocate_shared = pool.allocate

    @property
    def backlog(self) -> bool:
        return self._rings.backlog

    def native_capsule(self) -> object:
        if arena_size():  # Or else there may be no room to map the peer's.
            self._rings.take_loans()
        return self._rings.capsule()

    def close(self) -> None:
        lost = self._rings.close(self._bell.peer_closed)
        self._pool.promise(lost - SLOTS_PER_LINK)

    async def wait_writable(self) -> None:
        if self._rings.ask_for_room() and not self.backlog:
            await trio.lowlevel.checkpoint()
        elif self._bell.peer_closed:
            raise BrokenPipeError("the peer has closed the link")
        else:
            await self._bell.wait()

    async def wait_readable(self) -> None:
        if self._rings.ask_for_data():
            await trio.lowlevel.checkpoint()
        elif self._bell.peer_closed:  # Only now that its last frames have been read.
            raise EOFError
        else:
            await self._bell.wait()
