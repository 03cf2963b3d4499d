"""Takes the place of `nexus_transports.cuda_ipc._driver`, and enforces what NVIDIA documents.

Exported memory and events are memfds. An importer holds a lock on each, which ends with it.
"""

import fcntl
import itertools
import mmap
import os
import struct
import threading
from contextlib import contextmanager

import numpy as np
import stand_in_gpu as gpu
import trio
from stand_in_gpu import require

_HANDLE = struct.Struct("<qqq40x")
_thread = threading.local()
_memory, _events = {}, {}
_ids = itertools.count(1000)


class _Shared:
    def __init__(self, descriptor, *, imported):
        self.descriptor, self.imported, self.device = descriptor, imported, _device()
        self.data = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)

    @classmethod
    def create(cls, size):
        descriptor = os.memfd_create("stand-in GPU")
        os.ftruncate(descriptor, size)
        return cls(descriptor, imported=False)

    @classmethod
    def open(cls, handle):
        pid, descriptor, device = _HANDLE.unpack(handle)
        require(pid != os.getpid(), "a process opens its own handle")
        if device != _device() and os.environ.get("STAND_IN_NO_PEER_ACCESS"):
            raise OSError("cuIpcOpenMemHandle failed with CUDA_ERROR_PEER_ACCESS_UNSUPPORTED")
        descriptor = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        gpu.counts["opened"] += 1
        return cls(descriptor, imported=True)

    def export(self):
        require(not self.imported, "what was imported is exported")
        return _HANDLE.pack(os.getpid(), self.descriptor, self.device)

    def close(self):
        try:
            fcntl.flock(
                self.descriptor, fcntl.LOCK_UN if self.imported else fcntl.LOCK_EX | fcntl.LOCK_NB
            )
        except BlockingIOError:
            require(False, "memory or an event is freed while another process has it open")
        os.close(self.descriptor)


def _device():
    require(getattr(_thread, "devices", None), "no context is current")
    return _thread.devices[-1]


def _may_wait():
    require(not trio.lowlevel.in_trio_task(), "a call that may wait blocks the event loop")


def why_unavailable():
    return None


@contextmanager
def using(device):
    if not 0 <= device < gpu.DEVICES:
        raise OSError("cuInit failed with CUDA_ERROR_NO_DEVICE")
    gpu.contexts.add(device)
    devices = vars(_thread).setdefault("devices", [])
    devices.append(device)
    try:
        yield
    finally:
        devices.pop()


def _map(shared):
    block = gpu.Block(shared.data, shared.device)
    _memory[block.address] = shared, block
    return block.address


def _unmap(address, *, imported):
    _may_wait()
    require(address in _memory, "memory is freed twice")
    shared, block = _memory.pop(address)
    require((shared.imported, shared.device) == (imported, _device()), "it is the wrong call")
    block.closed = True
    shared.close()


def allocate(size):
    _may_wait()
    if os.environ.get("STAND_IN_FULL"):
        raise OSError("cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY")
    gpu.counts["allocated"] += 1
    return _map(_Shared.create(size))


def free(address):
    _unmap(address, imported=False)


def export_memory(address):
    require(address in _memory, "only the base of a cuMemAlloc can be exported")
    return _memory[address][0].export()


def open_memory(handle):
    _may_wait()
    return _map(_Shared.open(handle))


def close_memory(address):
    _unmap(address, imported=True)


def copy(target, source, size, stream):
    (first, to), (second, data) = gpu.find(target, size), gpu.find(source, size)

    def run():
        require(not (first.closed or second.closed), "memory is freed under a queued copy")
        to[:] = data

    gpu.queue_for(_device(), stream).put(run)


# An event counts how often it has been recorded, and which of those has been passed.


def _register(shared, interprocess):
    _events[event := next(_ids)] = shared, interprocess
    return event


def _event(event):
    _device()
    require(event in _events, "an event is used after it was destroyed")
    return _events[event][0]


def create_event(*, interprocess):
    return _register(_Shared.create(16), interprocess)


def destroy_event(event):
    _event(event).close()
    del _events[event]


def export_event(event):
    require(_events[event][1], "only an interprocess event can be exported")
    return _event(event).export()


def open_event(handle):
    return _register(_Shared.open(handle), False)


def record(event, stream):
    shared = _event(event)
    require(shared.device == _device(), "an event is recorded in another context than its own")
    counts = shared.data.view(np.int64)
    counts[0] = number = counts[0] + 1

    def run():
        counts[1] = max(counts[1], number)

    gpu.queue_for(_device(), stream).put(run, late=False)


def is_done(event):
    recorded, passed = _event(event).data.view(np.int64)
    return bool(recorded == passed)
