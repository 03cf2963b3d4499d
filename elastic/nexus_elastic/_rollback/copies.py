"""Copies of arrays, in memory that is used again.

A step makes the same copies each time. The allocator would give their memory back to the kernel
in between, and to fault it in again takes ten times as long as the copying.
"""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nexus_trio.lowlevel import Array, is_tensor

from .._memory import assign, is_writable

_SMALLEST = 64 * 2**10
_ROOM = 64 * 2**20  # For all spare blocks together.

_spares: dict[int, Array] = {}  # By their ids, the oldest first.


def save(array: Any) -> Callable[[], None]:
    """Copy an array, and return a function that puts the copy back."""
    return partial(_put_back, array, duplicate(array))


def duplicate(array: Any) -> Any:
    is_worth_it = _SMALLEST <= array.nbytes <= _ROOM
    if is_worth_it and type(array) is np.ndarray and not array.dtype.hasobject:
        copy = _borrow(array.nbytes, array.shape, array.dtype)
    elif is_worth_it and is_tensor(array) and array.is_cpu and not array.is_quantized:
        raw = _borrow(array.nbytes, (array.nbytes,), np.dtype(np.uint8))
        copy = sys.modules["torch"].from_numpy(raw).view(array.dtype).view(array.shape)
    else:
        return array.detach().clone() if is_tensor(array) else array.copy()
    assign(copy, array)
    return copy


def _put_back(array: Any, copy: Any) -> None:
    if is_writable(array):
        assign(array, copy)


def _borrow(size: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array whose memory becomes a spare block when it is freed."""
    fitting = [key for key, block in list(_spares.items()) if block.size == size]
    block = _spares.pop(fitting[-1], None) if fitting else None
    if block is None:
        block = np.empty(size, np.uint8)
    array: Array = np.ndarray(shape, dtype, block)
    weakref.finalize(array, _give_back, block)
    return array


def _give_back(block: Array) -> None:
    _spares[id(block)] = block
    total = 0
    for key, each in reversed(list(_spares.items())):
        if (total := total + each.size) > _ROOM:
            _spares.pop(key, None)
