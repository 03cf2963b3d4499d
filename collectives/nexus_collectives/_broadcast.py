"""`broadcast`."""

from typing import TypeVar

import numpy as np
import trio

from nexus_trio import Communicator
from nexus_trio._internal import Schedule, persist, repeat, run_schedule
from nexus_trio.lowlevel import Array, Call, as_array, describe_array

from ._algorithms.broadcast import broadcast_schedule
from ._arguments import check_root, extent
from ._layout import check_announced

T = TypeVar("T")


@trio.lowlevel.enable_ki_protection
async def broadcast(comm: Communicator, x: T, root: int = 0, *, tag: int = 0) -> T:
    """Copy the root's `x` into `x` on every other rank, and return `x`.

    If the call fails or is cancelled, `x` is undefined except at the root.

    Ranks report up a tree that they are there, and chunks stream down it. For p ranks and n bytes,
    a binomial tree takes 2 log p steps and its root sends n log p bytes. An array of p chunks or
    more goes down a chain instead: 2(p - 1) steps until the first chunk is through, and n bytes.
    The tree enters each host once, and on a sparse topology it keeps to direct links.
    """
    if repeated := repeat(comm, x, None, tag, "broadcast", root):
        await repeated
        return x
    async with comm.open_call(tag) as call:
        root = check_root(root, call.size)
        array = as_array(x, writable=call.rank != root)
        await call.begin(f"broadcast({describe_array(array)}, root={root})")
        schedule = schedule_for(call, array, root, roll_call=True)
        await run_schedule(call, schedule, array)
        if array is x:
            persist(call, schedule, array, "broadcast", root)
    return x


def schedule_for(call: Call, array: Array, root: int, *, roll_call: bool) -> Schedule:
    length, dtype = extent(array.size, array.dtype)
    return broadcast_schedule(call.network, call.rank, root, length, dtype, roll_call)


async def broadcast_bytes(call: Call, data: Array | None, root: int, *, roll_call: bool) -> Array:
    """Give all ranks the root's bytes, of which the others do not know the length."""
    length = np.array([0 if data is None else data.size], np.int64)
    await run_schedule(call, schedule_for(call, length, root, roll_call=roll_call), length)
    if data is None:
        check_announced(int(length[0]))
        data = np.empty(length[0], np.uint8)
    await run_schedule(call, schedule_for(call, data, root, roll_call=False), data)
    return data
