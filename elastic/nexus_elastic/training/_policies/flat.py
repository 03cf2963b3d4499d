"""Many arrays in one buffer, which one all-reduce sums."""

import math
from collections.abc import Mapping

import numpy as np

from nexus_collectives import all_reduce
from nexus_trio import Communicator
from nexus_trio._internal import shared_scratch
from nexus_trio.lowlevel import Array, named_dtype


class Flat:
    """Zeros in the shapes of `arrays`. It is float32, unless one of them is wider.

    With a `comm`, the buffer is in memory that its ranks on this host can read where it lies.
    """

    def __init__(self, arrays: Mapping[str, Array], comm: Communicator | None = None) -> None:
        wide = any(each.itemsize > 4 for each in arrays.values())
        layout = sum(each.size for each in arrays.values()), "f8" if wide else "f4"
        self.array = np.zeros(*layout) if comm is None else shared_scratch(comm, *layout)
        self.parts: dict[str, Array] = {}
        start = 0
        for name, each in arrays.items():
            self.parts[name] = self.array[start : start + each.size].reshape(each.shape)
            start += each.size

    def fill(self, arrays: Mapping[str, Array]) -> "Flat":
        for name, part in self.parts.items():
            part[...] = arrays[name]
        return self


async def add_up(comm: Communicator, array: Array, *, bf16: bool = False) -> None:
    """In place. With `bf16`, the terms and the total are rounded, and the additions are not."""
    if comm.size == 1:
        return
    if not bf16:
        await all_reduce(comm, array)
        return
    with np.errstate(over="ignore", invalid="ignore"):
        wire = array.astype(named_dtype("bfloat16"))
    # The other algorithms would send partial sums, in float32.
    array[:] = await all_reduce(comm, wire, algorithm="direct")


def is_finite(array: Array) -> bool:
    flat = array.reshape(-1)
    with np.errstate(over="ignore", invalid="ignore"):
        # A dot product reads the array once, and allocates nothing.
        is_quick = flat.dtype.char in "fd" and math.isfinite(flat @ flat)
        return is_quick or bool(np.isfinite(flat).all())
