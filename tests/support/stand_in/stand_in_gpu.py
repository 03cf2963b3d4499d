"""The GPU of one process: memory that only queued work can reach, and streams that run late.

A broken rule ends the process, so that no handler in the code under test can hide it.
"""

import os
import queue
import sys
import threading
import time
import traceback
import weakref
from collections import Counter

import numpy as np

DEVICES = int(os.environ.get("STAND_IN_GPUS", "2"))
LATENESS = 0.0002

contexts = set()  # The devices that this process has touched.
counts = Counter()


def require(condition, rule):
    if not condition:
        traceback.print_stack()
        print(f"a rule of the driver is broken: {rule}", file=sys.stderr, flush=True)
        os._exit(70)


class Block:
    """An allocation, or a mapping of one."""

    def __init__(self, data, device, *, pinned=False):
        self.data, self.device, self.pinned = data, device, pinned
        self.address = data.ctypes.data
        self.closed = False
        with _lock:
            _blocks.add(self)

    @classmethod
    def new(cls, size, device, **options):
        return cls(np.full(size + 1, 0xA5, np.uint8)[:size], device, **options)


_blocks = weakref.WeakSet()
_lock = threading.Lock()


def live_blocks():
    with _lock:
        return [block for block in _blocks if not block.closed]


def find(address, size, *, pinned=False):
    """The block that holds these bytes, and a view of them."""
    for block in live_blocks():
        offset = address - block.address
        if 0 <= offset <= len(block.data) - size and block.pinned == pinned:
            return block, block.data[offset : offset + size]
    return require(False, f"{size} bytes are not in {'pinned' if pinned else 'GPU'} memory")


class Queue:
    """A stream. Not even the default one is ordered with any other."""

    def __init__(self, device):
        self.device = device
        self._work = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def put(self, work, *, late=True):
        self._work.put((work, late))

    def mark(self):
        passed = threading.Event()
        self.put(passed.set, late=False)
        return passed

    def _run(self):
        while True:
            work, late = self._work.get()
            if late:
                time.sleep(LATENESS)
            try:
                with np.errstate(all="ignore"):
                    work()
            except Exception as error:
                require(False, f"a kernel has failed: {error!r}")
            del work


_queues = {}


def queue_for(device, handle):
    contexts.add(device)
    key = ("default", device) if handle in (0, 1) else handle
    with _lock:
        if key not in _queues:
            _queues[key] = Queue(device)
    require(_queues[key].device == device, "a stream is used on another device than its own")
    return _queues[key]
