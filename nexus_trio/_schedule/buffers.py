"""Presents regions of arrays of any layout to the interpreter as flat arrays of a native dtype."""

from collections.abc import Sequence

import numpy as np

from .._arrays.dtypes import BYTE, has_gaps, native
from .._arrays.host import Array, read_bytes, read_elements, write_bytes, write_elements
from .steps import Region


def is_plain(array: Array) -> bool:
    """Whether its elements lie in order, in native byte order, and with no gaps between fields."""
    dtype = array.dtype
    if dtype.names is not None and (has_gaps(dtype) or native(dtype) != dtype):
        return False
    return array.flags.c_contiguous and dtype.isnative


class Buffers:
    """A region of a plain array is a view. One of any other array goes through a copy."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        self._flat = [each.reshape(-1) if is_plain(each) else None for each in arrays]

    def read(self, region: Region) -> Array:
        if not region.length or self._flat[region.buffer] is not None:
            return self.room(region)
        array = self._arrays[region.buffer]
        if _counts_bytes(region, array):
            return read_bytes(array, native(array.dtype), region.start, region.length)
        read_elements(array, region.start, values := self.room(region))
        return values

    def room(self, region: Region) -> Array:
        """Where to put the region's new values. Then `keep` them."""
        buffer, start, length, dtype = region
        if not length:
            return np.empty(0, dtype)
        if (flat := self._flat[buffer]) is None:
            return np.empty(length, dtype, like=self._arrays[buffer])
        if _counts_bytes(region, flat):
            flat = flat.view(BYTE)
        return flat if length == len(flat) else flat[start : start + length]

    def keep(self, region: Region, values: Array) -> None:
        if not region.length or self._flat[region.buffer] is not None:
            return
        array = self._arrays[region.buffer]
        if _counts_bytes(region, array):
            write_bytes(array, native(array.dtype), region.start, values)
        else:
            write_elements(array, region.start, values)


def _counts_bytes(region: Region, array: Array) -> bool:
    """As it does where an array of an opaque dtype is only moved."""
    return region.dtype == BYTE != array.dtype
