"""A link made of rings in shared memory, and of the two sockets on which its ends sleep."""

import mmap
import socket
from contextlib import suppress
from functools import partial

import trio

from ._pool import FIRST_SLOT, SLOTS_PER_LINK, Pool

try:
    from ._fast_rings import Rings
except ImportError:  # It is built only where there is a compiler.
    from ._rings import Rings


class ShmLink:
    polled = True
    backlog = False

    def __init__(
        self,
        memory: mmap.mmap,
        side: int,
        pool: Pool,
        their_pool: mmap.mmap,
        data_bell: socket.socket,
        room_bell: socket.socket,
    ) -> None:
        pool.promise(SLOTS_PER_LINK)
        self._pool = pool
        self._mappings = (memory, their_pool)
        self._their_slots = memoryview(their_pool)[FIRST_SLOT:]
        self._data_bell = data_bell
        self._room_bell = room_bell
        self._peer_closed = False
        bells = (partial(_ring, data_bell), partial(_ring, room_bell))
        rings = self._rings = Rings(memory, side, pool, self._their_slots, *bells)
        self.send, self.writable = rings.send, rings.writable
        self.peek, self.release = rings.peek, rings.release

    def close(self) -> None:
        lost = self._rings.close(self._peer_closed)
        self._pool.promise(lost - SLOTS_PER_LINK)
        self._their_slots.release()
        for memory in self._mappings:
            with suppress(BufferError):  # A traceback may hold a lent view, and so the mapping.
                memory.close()

    async def wait_writable(self) -> None:
        if self._rings.ask_for_room():
            await trio.lowlevel.checkpoint()
        elif not await _wait_for(self._room_bell):
            raise BrokenPipeError("the peer has closed the link")

    async def wait_readable(self) -> None:
        if self._rings.ask_for_data():
            await trio.lowlevel.checkpoint()
        elif self._peer_closed:
            raise EOFError
        elif not await _wait_for(self._data_bell):
            self._peer_closed = True  # But first its last frames are read.


def _ring(bell: socket.socket) -> None:
    # A full bell is ringing already, and a dead peer is for the reader to find.
    with suppress(OSError):
        bell.send(b"!", socket.MSG_NOSIGNAL)


async def _wait_for(bell: socket.socket) -> bool:
    """Return False if the peer has closed its end."""
    await trio.lowlevel.wait_readable(bell)
    try:
        return bool(bell.recv(4096))
    except BlockingIOError:
        return True
    except ConnectionResetError:
        return False
