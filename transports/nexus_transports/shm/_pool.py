"""The slots through which one rank's large payloads go. All its peers on the host map them.

One pool for all links, in place of a large ring for each, has two gains. A payload for several
peers is copied once. And the slot that was freed last is used next, so few are ever touched, and
those stay in the cache.
"""

import mmap
import os
import weakref

from nexus_trio.lowlevel import MAX_PAYLOAD

from ._memory import create_memory

# Each link has a fixed allowance, so a peer that stops reading takes nothing from the others.
SLOTS_PER_LINK = 3

# Slots begin in the middle of a page, since large arrays begin at or just past the start of one.
# AMD processors copy up to ten times more slowly when source and target differ by only 1 to 31
# bytes in their place in the page.
FIRST_SLOT = 2048


class Pool:
    """Slots that are never used cost address space, but no memory."""

    def __init__(self, links: int) -> None:
        slots = links * SLOTS_PER_LINK
        self.links = 0  # That use it.
        self.descriptor = create_memory(FIRST_SLOT + slots * MAX_PAYLOAD)
        try:
            self._memory = mmap.mmap(self.descriptor, 0)
        except OSError:
            os.close(self.descriptor)
            raise
        self._free = list(reversed(range(slots)))
        self._readers = [0] * slots
        self._unpromised = slots
        self._last_slot = 0
        self._last_payload: weakref.ref[memoryview] | None = None

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)

    def promise(self, slots: int) -> None:
        """Set slots aside for a new link or, with a negative number, take them back."""
        if slots > self._unpromised:
            raise OSError("this rank has too many shared-memory links")
        self._unpromised -= slots

    def put(self, payload: memoryview) -> int:
        """Return a slot that holds `payload` until `drop` is called for it."""
        if self._last_payload is None or self._last_payload() is not payload:
            slot = self._last_slot = self._free.pop()
            self._last_payload = weakref.ref(payload)
            start = FIRST_SLOT + slot * MAX_PAYLOAD
            self._memory[start : start + len(payload)] = payload
        self._readers[self._last_slot] += 1
        return self._last_slot

    def drop(self, slot: int) -> None:
        self._readers[slot] -= 1
        if not self._readers[slot]:
            self._free.append(slot)
            if slot == self._last_slot:
                self._last_payload = None
