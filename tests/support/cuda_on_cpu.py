"""Makes every tensor pass for a CUDA tensor, and replaces the streams and events of `torch.cuda`.

The arithmetic is done at once. But the streams keep account of whom they wait for, so that an event
does not pass while a `Stream.block` comes before it.
"""

import itertools
import threading
from contextlib import contextmanager

import torch

from nexus_trio._arrays.gpu.torch import TorchStream

strays = set()  # The threads that used the GPU without selecting it, which costs a context.

_handles = itertools.count(2, 2)


class Stream:
    device = torch.device("cpu")

    def __init__(self, device=None):
        self.cuda_stream = next(_handles)
        self.kernels = frozenset()  # That its next work must wait for.

    def block(self):
        """Queue a kernel that runs until the event that is returned is set."""
        self.kernels |= {kernel := threading.Event()}
        return kernel

    def record_event(self):
        return Event(self.kernels)

    def wait_event(self, event):
        self.kernels |= event.kernels

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Event:
    def __init__(self, kernels):
        self.kernels = kernels

    def query(self):
        _check_selected()
        return all(kernel.is_set() for kernel in self.kernels)


class Future(torch.futures.Future):
    made = ()  # The `devices` of each.

    def __class_getitem__(cls, item):
        return cls

    def __init__(self, *, devices=None):
        super().__init__()
        Future.made += (devices,)

    def set_result(self, result):
        _check_selected()
        super().set_result(result)


class _Current(threading.local):
    selected = False
    stream = Stream()


_current = _Current()


def _check_selected():
    if not _current.selected:
        strays.add(threading.current_thread().name)


@contextmanager
def _using(name, value):
    before = getattr(_current, name)
    setattr(_current, name, value)
    try:
        yield
    finally:
        setattr(_current, name, before)


def install():
    _current.selected = True
    torch.Tensor.is_cuda = True
    torch.futures.Future = Future
    TorchStream._pinned = lambda self, size: torch.empty(size, dtype=torch.uint8)
    vars(torch.cuda).update(
        is_available=lambda: True,
        get_device_capability=lambda device: (9, 0),
        Stream=Stream,
        default_stream=lambda device: _Current.stream,
        current_stream=lambda device=None: _current.stream,
        set_stream=lambda stream: setattr(_current, "stream", stream),
        stream=lambda stream: _using("stream", stream),
        set_device=lambda device: setattr(_current, "selected", True),
        device=lambda device: _using("selected", True),
    )
