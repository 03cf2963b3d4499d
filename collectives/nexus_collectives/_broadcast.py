"""`broadcast`."""

from typing import TypeVar

import numpy as np

from nexus_trio import Communicator
from nexus_trio.lowlevel import Array, Call, as_array, describe_array

from ._arguments import check_root
from ._layout import check_announced
from ._trees import report_up, stream_down, tree_for

T = TypeVar("T")


async def broadcast(comm: Communicator, x: T, root: int = 0, *, tag: int = 0) -> T:
    """Copy the root's `x` into `x` on every other rank, and return `x`.

    If the call fails or is cancelled, `x` is undefined except at the root.

    Ranks report up a tree that they are there, and chunks stream down it. For p ranks and n bytes,
    a binomial tree takes 2 log p steps and its root sends n log p bytes. An array of p chunks or
    more goes down a chain instead: 2(p - 1) steps until the first chunk is through, and n bytes.
    The tree enters each host once, and on a sparse topology it keeps to direct links.
    """
    async with comm.open_call(tag) as call:
        root = check_root(root, call.size)
        array = as_array(x, writable=call.rank != root)
        await call.begin(f"broadcast({describe_array(array)}, root={root})")
        node = tree_for(array.nbytes, call, root)
        await report_up(call, node)
        await stream_down(call, node, array)
    return x


async def broadcast_bytes(call: Call, data: Array | None, root: int) -> Array:
    """Give all ranks the root's bytes, of which the others do not know the length."""
    length = np.array([0 if data is None else data.size], np.int64)
    await stream_down(call, tree_for(0, call, root), length)
    if data is None:
        check_announced(int(length[0]))
        data = np.empty(length[0], np.uint8)
    await stream_down(call, tree_for(data.size, call, root), data)
    return data
