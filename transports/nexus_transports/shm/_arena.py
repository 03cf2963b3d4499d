"""The memory of a rank's shared arrays: one large, sparse mapping that is handed out in pages."""

import bisect
import mmap
import os
import resource
import threading
import weakref
from collections import deque

import numpy as np

from nexus_trio.lowlevel import Array

from ._memory import Snapshot, map_memory

_LARGEST = 64 * 2**30  # Its addresses are reserved all at once.


def arena_size() -> int:
    """0 where address space is rationed, since the arena would use it up."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return 0
    return min(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, _LARGEST)


class Arena:
    """The part of a file from `offset` on. It lasts for as long as any of its arrays does."""

    def __init__(self, descriptor: int, offset: int) -> None:
        self.memory = map_memory(descriptor, writable=True, offset=offset)
        self._descriptor, self._offset = os.dup(descriptor), offset
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._free = [(0, len(self.memory))]  # The start and the stop of each gap, in order.
        # A finalizer may run in any thread, and in the middle of `allocate`. So it only adds here.
        self._freed: deque[tuple[int, int]] = deque()
        self._inherited: dict[int, int] = {}  # The stop of each such array, by its start.
        self._lock = threading.Lock()
        _arenas.add(self)

    def allocate(self, nbytes: int, is_inherited: bool) -> Array | None:
        """Zeros, whose memory goes back to the kernel when they and all their views are freed.

        A forked child gets a copy if the array `is_inherited`, and otherwise zeros.
        """
        size = nbytes + -nbytes % mmap.PAGESIZE
        with self._lock:
            while self._freed:
                self._merge(*self._freed.popleft())
            for index, (start, stop) in enumerate(self._free):
                if size <= stop - start:
                    self._free[index] = (start + size, stop)
                    break
            else:
                return None
        if is_inherited:
            self._inherited[start] = start + size
        array = np.frombuffer(self.memory, np.uint8, nbytes, start)
        weakref.finalize(array, self._give_back, start, size).atexit = False
        return array

    def take_snapshot(self) -> Snapshot:
        return Snapshot(self.memory, self._descriptor, self._offset, dict(self._inherited))

    def _give_back(self, start: int, size: int) -> None:
        if self in _arenas:  # In a forked child it is no longer the file's memory.
            self._inherited.pop(start, None)
            self.memory.madvise(mmap.MADV_REMOVE, start, size)
            self._freed.append((start, start + size))

    def _merge(self, start: int, stop: int) -> None:
        first = last = bisect.bisect(self._free, (start, stop))
        while first and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        while last < len(self._free) and self._free[last][0] == stop:
            stop = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, stop)]


# A forked child must see an array as it was at the fork, and keep its own writes, as with any other
# array. The kernel does not copy shared memory, so the parent copies it just before each fork.

_arenas = weakref.WeakSet[Arena]()
_snapshots: dict[int, list[tuple[Arena, Snapshot]]] = {}  # By the thread that forks.


def _before_fork() -> None:
    arenas = list(_arenas)
    _snapshots[threading.get_ident()] = [(arena, arena.take_snapshot()) for arena in arenas]


def _after_fork_in_parent() -> None:
    for _, snapshot in _snapshots.pop(threading.get_ident(), ()):
        snapshot.discard()


def _after_fork_in_child() -> None:
    _arenas.clear()
    for _, snapshot in _snapshots.pop(threading.get_ident(), ()):
        snapshot.replace_original()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
