"""Presents arrays of any layout to the algorithms as flat, contiguous blocks of a native dtype."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nexus_trio.lowlevel import MAX_PAYLOAD, Array, read_elements, write_elements

NOTHING = np.empty(0, np.uint8)  # The chunk that only says "I am here".


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder()


def blocks(
    array: Array, dtype: np.dtype[Any], length: int, *, load: bool, store: bool
) -> Iterator[Array]:
    """Go through `array` in blocks of `length` elements. An empty array has one, empty, block.

    A block is a view where it can be. Otherwise it is a buffer, which is filled before it is
    yielded if `load`, and written back before the next step if `store`. Either way the cuts are
    the same, so ranks need not agree on layout.
    """
    starts = range(0, array.size or 1, length)
    if array.flags.c_contiguous and array.dtype == dtype:
        flat = array.reshape(-1)
        for start in starts:
            yield flat[start : start + length]
        return
    buffer = np.empty(min(length, array.size), dtype, like=array)
    for start in starts:
        block = buffer[: array.size - start]
        if load:
            read_elements(array, start, block)
        yield block
        if store:
            write_elements(array, start, block)


def chunks(array: Array, *, load: bool, store: bool) -> Iterator[Array]:
    """`blocks` that each fit a frame."""
    length = MAX_PAYLOAD // array.itemsize
    return blocks(array, native(array.dtype), length, load=load, store=store)
