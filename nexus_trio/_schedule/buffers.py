"""Presents regions of arrays of any layout to the interpreter as flat arrays of a native dtype."""

from collections.abc import Sequence

import numpy as np

from .._arrays.host import Array, read_elements, write_elements
from .steps import Region


def is_plain(array: Array) -> bool:
    """Whether its elements lie in order, and in native byte order."""
    return array.flags.c_contiguous and array.dtype.isnative


class Buffers:
    """A region of a plain array is a view. One of any other array goes through a copy."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        self._flat = [each.reshape(-1) if is_plain(each) else None for each in arrays]

    def read(self, region: Region) -> Array:
        values = self.room(region)
        if region.length and self._flat[region.buffer] is None:
            read_elements(self._arrays[region.buffer], region.start, values)
        return values

    def room(self, region: Region) -> Array:
        """Where to put the region's new values. Then `keep` them."""
        buffer, start, length, dtype = region
        if not length:
            return np.empty(0, dtype)
        if (flat := self._flat[buffer]) is None:
            return np.empty(length, dtype, like=self._arrays[buffer])
        return flat if length == len(flat) else flat[start : start + length]

    def keep(self, region: Region, values: Array) -> None:
        if region.length and self._flat[region.buffer] is None:
            write_elements(self._arrays[region.buffer], region.start, values)
