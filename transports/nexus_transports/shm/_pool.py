"""The file through which one rank's large payloads go. All its peers on the host map it.

It holds slots, and behind them the arena of the rank's shared arrays, once there are any. One pool
for all links, in place of a large ring for each, lets a payload for several peers be copied once.
"""

import mmap
import os
import struct

from nexus_trio.lowlevel import MAX_PAYLOAD, Array

from ._arena import Arena, arena_size
from ._memory import create_memory, map_memory
from ._rings import FIRST_SLOT, SLOTS_PER_LINK, Slots


class Pool:
    """Slots that are never used cost address space, but no memory."""

    def __init__(self, links: int) -> None:
        self._unpromised = links * SLOTS_PER_LINK
        self.descriptor = create_memory(FIRST_SLOT + self._unpromised * MAX_PAYLOAD)
        try:
            self._memory = map_memory(self.descriptor, writable=True)
        except OSError:
            os.close(self.descriptor)
            raise
        self.slots = Slots(self._memory)
        self._arena: Arena | None = None

    def close(self) -> None:
        """Its arrays keep their memory for as long as they live."""
        os.close(self.descriptor)
        del self.slots, self._memory, self._arena

    def promise(self, slots: int) -> None:
        """Set slots aside for a new link or, with a negative number, take them back."""
        if slots > self._unpromised:
            raise OSError("this rank has too many shared-memory links")
        self._unpromised -= slots

    def allocate(self, nbytes: int, is_inherited: bool) -> Array | None:
        """Zeroed bytes that peers can read where they lie, or None if there is no room for them."""
        if self._arena is None and (size := arena_size()):
            offset = len(self._memory) + -len(self._memory) % mmap.PAGESIZE
            try:
                os.ftruncate(self.descriptor, offset + size)
                self._arena = Arena(self.descriptor, offset)
            except OSError:
                os.ftruncate(self.descriptor, len(self._memory))
                return None
            struct.pack_into("=Q", self._memory, 0, offset + size)
            self.slots.set_arena(self._arena.memory, offset)
        return None if self._arena is None else self._arena.allocate(nbytes, is_inherited)
