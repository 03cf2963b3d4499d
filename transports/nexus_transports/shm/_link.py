"""A link made of rings in shared memory, and of the socket on which its ends sleep."""

import mmap
from contextlib import suppress

import trio

from ._bell import Bell
from ._pool import FIRST_SLOT, SLOTS_PER_LINK, Pool

try:
    from ._fast_rings import Rings
except ImportError:  # It is built only where there is a compiler.
    from ._rings import Rings


class ShmLink:
    polled = True
    backlog = False

    def __init__(
        self, memory: mmap.mmap, side: int, pool: Pool, their_pool: mmap.mmap, bell: Bell
    ) -> None:
        pool.promise(SLOTS_PER_LINK)
        self._pool = pool
        self._mappings = (memory, their_pool)
        self._their_slots = memoryview(their_pool)[FIRST_SLOT:]
        self._bell = bell
        rings = self._rings = Rings(memory, side, pool, self._their_slots, bell.ring, bell.ring)
        self.send, self.writable = rings.send, rings.writable
        self.peek, self.release = rings.peek, rings.release

    def close(self) -> None:
        lost = self._rings.close(self._bell.peer_closed)
        self._pool.promise(lost - SLOTS_PER_LINK)
        self._their_slots.release()
        for memory in self._mappings:
            with suppress(BufferError):  # A traceback may hold a lent view, and so the mapping.
                memory.close()

    async def wait_writable(self) -> None:
        if self._rings.ask_for_room():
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
