"""Notices a change to an array that is too costly to copy at every step."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from nexus_trio.lowlevel import Array, GpuArray, is_tensor

_SAMPLES = 61
_COLUMNS = 509  # Each has a sum of its own, so that it shows when elements swap places.
_ROOM = 2**30  # For the arrays that are read in full.


class Guard:
    """It compares PyTorch's count of writes, a sample of the elements, and perhaps a checksum."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self._has_changed = False
        self._sums_left = 0
        self._fingerprint: tuple[int, bytes] | None = None  # None while it is not watching.
        self._sum: bytes | None = None

    def __str__(self) -> str:
        return f"an array of {self.array.dtype}{tuple(self.array.shape)}"

    def start(self) -> None:
        """Watch for changes from now on."""
        elements = _elements(self.array)
        self._fingerprint = self._take_fingerprint(elements)
        self._sum = _checksum(elements) if self._sums_left > 0 else None
        self._sums_left -= 1

    def stop(self) -> bool:
        """Return whether the array has ever changed between a `start` and a `stop`."""
        if self._fingerprint is not None and not self._has_changed:
            elements = _elements(self.array)
            self._has_changed = self._take_fingerprint(elements) != self._fingerprint or (
                self._sum is not None and _checksum(elements) != self._sum
            )
        self._fingerprint = None
        return self._has_changed

    def may_overlap(self, array: Array) -> bool:
        """With another array in the same allocation."""
        elements = None if isinstance(array, GpuArray) else _elements(self.array)
        return elements is None or np.may_share_memory(elements, array)

    def _take_fingerprint(self, elements: Array | None) -> tuple[int, bytes]:
        array = self.array
        version = array._version if is_tensor(array) and not array.is_inference() else 0
        if elements is None:
            return version, b""
        # An odd step does not stay in one column of a matrix whose width is a power of two.
        return version, elements.flat[:: elements.size // _SAMPLES | 1].tobytes()


def make_exact(guards: list[Guard]) -> None:
    """Have those that fit take checksums. The smaller they are, the more often they can `start`."""
    chosen, total = [], 0
    for guard in guards:
        if total + guard.array.nbytes <= _ROOM:
            chosen.append(guard)
            total += guard.array.nbytes
    for guard in chosen:
        guard._sums_left = _ROOM // max(total, 2**20)


def is_on_host(array: Any) -> bool:
    """To read any other would wait for the kernels of its GPU."""
    return isinstance(array, np.ndarray) or (is_tensor(array) and array.is_cpu)


def _elements(array: Any) -> Array | None:
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    if is_on_host(array) and not array.is_quantized:
        # After `Tensor.numpy` it could never be resized. Integers, since numpy lacks some floats.
        kind = getattr(sys.modules["torch"], f"int{8 * array.itemsize}", array.dtype)
        with suppress(RuntimeError, BufferError):
            return np.from_dlpack(array.detach().view(kind))
    return None


def _checksum(elements: Array | None) -> bytes | None:
    if elements is None or elements.dtype.hasobject:
        return None
    if elements.flags.forc:
        raw = elements.ravel("K").view(np.uint8)
        rows, rest = np.split(raw, [raw.size - raw.size % (8 * _COLUMNS)])
        return bytes(rows.view(np.uint64).reshape(-1, _COLUMNS).sum(0)) + bytes(rest)
    words = elements[..., None].view(f"u{np.gcd(elements.itemsize, 8)}")
    return bytes(words.sum(dtype=np.uint64).tobytes())
