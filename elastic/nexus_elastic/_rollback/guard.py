"""Makes it an error to change an array that is too large to copy at every step."""

from contextlib import suppress
from typing import Any

import numpy as np

from nexus_trio.lowlevel import Array, as_array, is_tensor

ADVICE = (
    "A step may have to run again, and the large arrays in its arguments and in the state are not "
    "copied for that. So it may change one only after a collective has put a result in it. Compute "
    "into a new array, and store that after the step. Set a large gradient to None before backward."
)

_SAMPLES = 61


class Guard:
    """Three means, none of which reads the whole array.

    numpy refuses to write to a locked array, and PyTorch counts the writes to a tensor. Neither
    knows of those that go through an older view, or through ``tensor.data``. A sample of the
    elements shows those, unless they change only a few.
    """

    def __init__(self, array: Any) -> None:
        self.array = array
        self.is_locked = False
        self._elements: Array | None = array if isinstance(array, np.ndarray) else None
        if is_tensor(array) and array.is_cpu:  # To read from a GPU would wait for its kernels.
            with suppress(TypeError):
                self._elements = as_array(array)
        self._fingerprint = self._take_fingerprint()

    def lock(self) -> None:
        # numpy never unlocks a view of foreign memory, such as `tensor.numpy()`. So try that first.
        if isinstance(self.array, np.ndarray) and make_writable(self.array):
            self.array.flags.writeable = False
            self.is_locked = True

    def unlock(self) -> None:
        if self.is_locked:
            make_writable(self.array)

    def check(self) -> None:
        if self._take_fingerprint() != self._fingerprint:
            what = f"{self.array.dtype}{tuple(self.array.shape)}"
            raise ValueError(f"this step has changed an array of {what} in place. {ADVICE}")

    def _take_fingerprint(self) -> tuple[int, bytes]:
        array, elements = self.array, self._elements
        version = array._version if is_tensor(array) and not array.is_inference() else 0
        if elements is None:
            return version, b""
        # An odd step does not stay in one column of a matrix whose width is a power of two.
        return version, np.asarray(elements).flat[:: elements.size // _SAMPLES | 1].tobytes()


def make_writable(array: Array) -> bool:
    """Return whether numpy allows it. A view can be made writable only while its base is."""
    base: Any = array.base
    is_locked = isinstance(base, np.ndarray) and not base.flags.writeable
    if is_locked and not make_writable(base):
        return False
    try:
        array.flags.writeable = True
    except ValueError:
        return False
    finally:
        if is_locked:
            base.flags.writeable = False
    return True
