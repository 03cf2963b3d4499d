"""Where the bytes of an incoming message go."""

import bisect
import io
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._arrays.gpu.array import GpuArray
from ..._arrays.host import Array, write_bytes
from ..._arrays.values import Packed, on_host, unpack


class MessageBuffer:
    """Collects a message in memory of its own or, while diverted, in the caller's buffer."""

    def __init__(self, data_size: int, envelope_size: int) -> None:
        self.size = data_size + envelope_size
        self.received = 0
        self.target: Packed | None = None
        self.on_gpu: dict[int, GpuArray] = {}  # The pieces that came in GPU memory, by offset.
        self.data_size = data_size
        self._envelope = bytearray()
        self._data: memoryview | None = None
        # A BytesIO is the one way to fill a `bytes` object in place.
        self._bytes = None if envelope_size else io.BytesIO()

    def allocate(self) -> memoryview:
        if self._data is None:
            if self._bytes is None:
                self._data = np.empty(self.data_size, np.uint8).data
            else:
                self._bytes = io.BytesIO(bytes(self.data_size))
                self._data = self._bytes.getbuffer()
        return self._data

    def write(self, piece: memoryview | GpuArray) -> None:
        start = self.received
        self.received += len(piece)
        if isinstance(piece, GpuArray):
            self.on_gpu[start] = piece
            return
        if self.received > self.data_size:
            count = max(self.data_size - start, 0)
            self._envelope += piece[count:]
            piece = piece[:count]
        if self.target is not None:
            _scatter(self.target, start, piece)
        elif piece:
            self.allocate()[start : start + len(piece)] = piece

    def divert(self, target: Packed) -> None:
        """Put the data in `target`, which has the same layout: what has come, and what will."""
        if self._data is not None:
            _scatter(target, 0, self._data[: self.received])
        self.target = target

    def reclaim(self) -> None:
        """Undo `divert`, by copying back what has come."""
        assert self.target is not None
        written, self.target = self.target._replace(envelope=b""), None
        position = 0
        for piece in written.pieces():
            if position >= self.received or not piece:
                break
            assert isinstance(piece, memoryview)
            self.allocate()[position : position + len(piece)] = piece
            position += len(piece)

    def value(self, for_gpu: Callable[[str, Array], Any] = on_host) -> Any:
        data = self.allocate()
        if self._bytes is None:
            return unpack(self._envelope, data, for_gpu)
        data.release()  # Or else `getvalue` would copy.
        value = self._bytes.getvalue()
        self._data = memoryview(value)
        return value


def _scatter(target: Packed, start: int, data: memoryview) -> None:
    """Store the bytes of a body from `start` on in the arrays that they belong to."""
    stop = start + len(data)
    for index in range(max(bisect.bisect(target.offsets, start) - 1, 0), len(target.arrays)):
        array, offset = target.arrays[index], target.offsets[index]
        if offset >= stop:
            break
        low, high = max(offset, start), min(offset + array.nbytes, stop)
        if low < high:
            part = np.frombuffer(data[low - start : high - start], np.uint8)
            write_bytes(array, array.dtype, low - offset, part)
