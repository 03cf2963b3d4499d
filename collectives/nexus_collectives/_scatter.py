"""`scatter` and `all_to_all`. Parts may differ in shape and dtype, so their layouts go first."""

from typing import Any

import numpy as np

from nexus_trio import Communicator
from nexus_trio._internal import run_schedule
from nexus_trio.lowlevel import Array, Call

from ._algorithms.gather import fits_a_tree
from ._algorithms.scatter import (
    Parts,
    all_to_all_schedule,
    scatter_down_schedule,
    scatter_schedule,
    transpose_schedule,
)
from ._algorithms.trees import binomial_subtree
from ._arguments import apart_from, check_root, check_together, input_array, one_per_rank
from ._broadcast import schedule_for
from ._layout import Layout, allocate_all, restore_all
from ._operators import native


async def scatter(
    comm: Communicator, parts: Any, root: int = 0, *, out: Any = None, tag: int = 0
) -> Any:
    """Give rank r the root's ``parts[r]``, as a new array or in `out`.

    `parts` is a list of arrays, or one array with a row for each rank. Only the root's is read.

    The layouts are broadcast, in 2 log p steps. Parts that together fit one chunk follow right
    behind them, down a binomial tree. Larger ones go straight from the root, which has to send all
    their bytes anyway.
    """
    async with comm.open_call(tag) as call:
        rank, size = call.rank, call.size
        root = check_root(root, size)
        arrays, layouts = _read_parts(parts, size) if rank == root else ([], [])
        rows = _encode(layouts) if rank == root else Layout.blanks(size)
        await call.begin(f"scatter(root={root})")
        await run_schedule(call, schedule_for(call, rows, root, roll_call=True), rows)

        layouts = list(map(Layout.decode, rows))
        result = layouts[rank].allocate(out, arrays[0] if rank == root else None)
        sizes = tuple([each.length * each.dtype.itemsize for each in layouts])
        if fits_a_tree(size, sum(sizes)):
            await _scatter_down(call, root, sizes, arrays, result)
        else:
            schedule = scatter_schedule(rank, root, _describe(layouts))
            await run_schedule(call, schedule, *(arrays or [result]))
        if rank == root:
            result[...] = arrays[root]
    return layouts[rank].form.restore(result) if out is None else out


async def _scatter_down(
    call: Call, root: int, sizes: tuple[int, ...], arrays: list[Array], result: Array
) -> None:
    """The parts differ in dtype, so they travel together as bytes."""
    subtree = binomial_subtree(call.rank, call.size, root)
    packed = np.empty(sum(sizes[each] for each in subtree), np.uint8, like=result)
    start = 0
    for array in [arrays[each] for each in subtree if arrays and sizes[each]]:
        flat = array.astype(native(array.dtype), copy=False).ravel()
        packed[start : (start := start + array.nbytes)] = flat.view(np.uint8)
    await run_schedule(call, scatter_down_schedule(call.rank, root, sizes), packed)
    if call.rank != root and result.size:
        result[...] = packed[: result.nbytes].view(native(result.dtype)).reshape(result.shape)


async def all_to_all(comm: Communicator, parts: Any, *, out: Any = None, tag: int = 0) -> Any:
    """Send ``parts[r]`` to rank r, and return the list of what each rank sent to this one.

    `parts` and `out` are lists of arrays, or arrays with a row for each rank.

    Every part goes straight to its rank: 2 steps, one for the layouts, on p - 1 links.
    """
    async with comm.open_call(tag) as call:
        rank = call.rank
        arrays, layouts = _read_parts(parts, call.size)
        await call.begin("all_to_all()")
        ours = _encode(layouts)
        theirs = ours.copy()
        schedule = transpose_schedule(rank, call.size, len(ours[0]), ours.dtype)
        await run_schedule(call, schedule, ours, theirs)

        outgoing, layouts = _describe(layouts), list(map(Layout.decode, theirs))
        results = allocate_all(layouts, out, arrays[0])
        if out is not None:
            arrays = [apart_from(array, *results) for array in arrays]
        schedule = all_to_all_schedule(rank, outgoing, _describe(layouts))
        await run_schedule(call, schedule, *arrays, *results)
        results[rank][...] = arrays[rank]
    return restore_all(layouts, results, out)


def _read_parts(parts: Any, size: int) -> tuple[list[Array], list[Layout]]:
    values = one_per_rank(parts, size, "parts")
    arrays = list(map(input_array, values))
    check_together(arrays)
    return arrays, list(map(Layout.of, values, arrays))


def _encode(layouts: list[Layout]) -> Array:
    return np.array([each.encode() for each in layouts])


def _describe(layouts: list[Layout]) -> Parts:
    return tuple([(each.length, native(each.dtype)) for each in layouts])
