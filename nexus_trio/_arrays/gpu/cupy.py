"""CuPy's arrays."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from .stream import Event, Stream

_SUCCESS, _NOT_READY = 0, 600  # Of cudaError_t.

# CuPy's pool would hand out pinned memory again while a copy that uses it is still queued.
_in_flight: deque[tuple[Event, object]] = deque()
_in_flight_lock = threading.Lock()


class CupyStream(Stream):
    library = "cupy"

    def __init__(self, device: int | None = None) -> None:
        self.device = cupy.cuda.Device(device).id
        with _selected(self.device):
            self._stream = cupy.cuda.get_current_stream()
        self.handle = self._stream.ptr

    @staticmethod
    def has_gpu() -> bool:
        try:
            return bool(cupy.cuda.runtime.getDeviceCount())
        except cupy.cuda.runtime.CUDARuntimeError:
            return False

    @staticmethod
    def current_gpu() -> int | None:
        return int(cupy.cuda.runtime.getDevice())

    @staticmethod
    def select_gpu(device: int) -> None:
        cupy.cuda.Device(device).use()

    @classmethod
    def take(cls, value: Any) -> tuple[Stream, Any]:
        if not isinstance(value, cupy.ndarray):
            is_interface = hasattr(value, "__cuda_array_interface__")
            value = cupy.asarray(value) if is_interface else cupy.from_dlpack(value)
        return cls(value.device.id), value

    @contextmanager
    def _active(self) -> Iterator[None]:
        with cupy.cuda.Device(self.device):
            # Leaving a stream's own `with` would undo the program's `use` of another.
            previous = cupy.cuda.get_current_stream()
            self._stream.use()
            try:
                yield
            finally:
                previous.use()

    def make_current(self) -> None:
        with _selected(self.device):
            self._stream.use()

    def record(self) -> Event:
        with cupy.cuda.Device(self.device):
            return partial(_is_done, self._stream.record(cupy.cuda.Event(disable_timing=True)))

    def follow(self, handle: int) -> None:
        with cupy.cuda.Device(self.device):
            event = cupy.cuda.Event(disable_timing=True)
            cupy.cuda.runtime.eventRecord(event.ptr, handle)
            self._stream.wait_event(event)

    def locate(self, native: Any) -> tuple[int, tuple[int, ...]]:
        return native.data.ptr, native.strides

    def dtype_of(self, native: Any) -> np.dtype[Any]:
        dtype: np.dtype[Any] = native.dtype
        return dtype

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        with self._active():
            return cupy.empty(shape, dtype)

    def reinterpret(self, native: Any, dtype: np.dtype[Any]) -> Any:
        return native.view(dtype)

    def assign(self, target: Any, source: Any) -> None:
        with self._active():
            cupy.copyto(target, source, casting="unsafe")

    def apply(self, ufunc: np.ufunc, operands: Sequence[Any], out: Any) -> None:
        function = getattr(cupy, ufunc.__name__, None)
        if not isinstance(function, cupy.ufunc):
            raise TypeError(f"CuPy has no {ufunc.__name__}: reduce these on the host")
        with self._active():
            function(*operands, out=out)

    def upload(self, data: NDArray[np.uint8]) -> Any:
        with self._active():
            pinned, native = _pinned(len(data)), cupy.empty(data.shape, np.uint8)
            pinned[:] = data
            native.data.copy_from_host_async(pinned.ctypes.data, len(data), self._stream)
        self._hold(pinned)
        return native

    def download(self, native: Any) -> NDArray[np.uint8]:
        with self._active():
            pinned = _pinned(native.size)
            native.data.copy_to_host_async(pinned.ctypes.data, native.size, self._stream)
        self._hold(pinned)
        return pinned

    def _hold(self, pinned: object) -> None:
        with _in_flight_lock:
            _in_flight.append((self.record(), pinned))
            while _in_flight and _in_flight[0][0]():
                _in_flight.popleft()


def _selected(device: int) -> AbstractContextManager[object]:
    """Selecting a GPU makes a context on it, which a job on host arrays must not pay for."""
    return nullcontext() if cupy.cuda.runtime.getDevice() == device else cupy.cuda.Device(device)


def _pinned(size: int) -> NDArray[np.uint8]:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)


def _is_done(event: Any) -> bool:
    """`Event.done` would stay false for ever after a kernel has crashed."""
    status = cupy.cuda.runtime.eventQuery(event.ptr)
    if status not in (_SUCCESS, _NOT_READY):
        raise cupy.cuda.runtime.CUDARuntimeError(status)
    return bool(status == _SUCCESS)
