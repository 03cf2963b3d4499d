"""`scatter` and `all_to_all`. Parts may differ in shape and dtype, so their layouts go first."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from nexus_trio import Communicator
from nexus_trio._internal import BYTE, native, run_schedule
from nexus_trio.lowlevel import Array, Call

from ._algorithms.gather import fits_a_tree
from ._algorithms.scatter import (
    Parts,
    all_to_all_schedule,
    appendix_schedule,
    scatter_down_schedule,
    scatter_schedule,
    transpose_schedule,
)
from ._algorithms.trees import binomial_subtree
from ._arguments import apart_from, check_root, check_together, input_array, one_per_rank
from ._broadcast import schedule_for
from ._layout import Layout, allocate_all, appendix_size, restore_all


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
        root = check_root(root, call.size)
        read = read_parts(parts, call.size) if call.rank == root else ([], [])
        await call.begin(f"scatter(root={root})")
        return await scatter_within(call, *read, root, out)


async def scatter_within(
    call: Call, arrays: list[Array], layouts: list[Layout], root: int, out: Any = None
) -> Any:
    """The same in a call that has begun. Only the root has `arrays` and `layouts`."""
    rank = call.rank
    layouts = await _broadcast_layouts(call, layouts, root)
    result = layouts[rank].allocate(out, arrays[0] if rank == root else None)
    sizes = tuple([each.nbytes for each in layouts])
    if fits_a_tree(call.size, sum(sizes)):
        await _scatter_down(call, root, sizes, arrays, result)
    else:
        schedule = scatter_schedule(rank, root, _describe(layouts))
        await run_schedule(call, schedule, *(arrays or [result]))
    if rank == root:
        result[...] = arrays[root]
    return layouts[rank].form.restore(result) if out is None else out


async def _broadcast_layouts(call: Call, layouts: list[Layout], root: int) -> list[Layout]:
    rows = _encode(layouts) if call.rank == root else Layout.blanks(call.size)
    await run_schedule(call, schedule_for(call, rows, root, roll_call=True), rows)
    ends = [0, *accumulate(map(appendix_size, rows))]
    if not ends[-1]:
        return list(map(Layout.decode, rows))
    joined = _as_bytes(b"".join(each.appendix for each in layouts) or ends[-1])
    await run_schedule(call, schedule_for(call, joined, root, roll_call=False), joined)
    appendices = [joined[start:stop].tobytes() for start, stop in pairwise(ends)]
    return list(map(Layout.decode, rows, appendices))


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
        read = read_parts(parts, call.size)
        await call.begin("all_to_all()")
        return await all_to_all_within(call, *read, out)


async def all_to_all_within(
    call: Call, arrays: list[Array], ours: list[Layout], out: Any = None
) -> Any:
    """The same in a call that has begun."""
    theirs = await _swap_layouts(call, ours)
    results = allocate_all(theirs, out, arrays[0])
    if out is not None:
        arrays = [apart_from(array, *results) for array in arrays]
    schedule = all_to_all_schedule(call.rank, _describe(ours), _describe(theirs))
    await run_schedule(call, schedule, *arrays, *results)
    results[call.rank][...] = arrays[call.rank]
    return restore_all(theirs, results, out)


async def _swap_layouts(call: Call, layouts: list[Layout]) -> list[Layout]:
    ours = _encode(layouts)
    theirs = ours.copy()
    schedule = transpose_schedule(call.rank, call.size, len(ours[0]), BYTE)
    await run_schedule(call, schedule, ours, theirs)
    outgoing, incoming = (tuple(map(appendix_size, rows)) for rows in (ours, theirs))
    if not any(outgoing + incoming):
        return list(map(Layout.decode, theirs))
    sent, received = [_as_bytes(each.appendix) for each in layouts], list(map(_as_bytes, incoming))
    await run_schedule(call, appendix_schedule(call.rank, outgoing, incoming), *sent, *received)
    received[call.rank] = sent[call.rank]
    return list(map(Layout.decode, theirs, map(bytes, received)))


def _as_bytes(contents_or_size: bytes | int) -> Array:
    return np.frombuffer(bytearray(contents_or_size), BYTE)


def read_parts(parts: Any, size: int) -> tuple[list[Array], list[Layout]]:
    values = one_per_rank(parts, size, "parts")
    arrays = list(map(input_array, values))
    check_together(arrays)
    return arrays, list(map(Layout.of, values, arrays))


def _encode(layouts: list[Layout]) -> Array:
    return np.array([each.encode() for each in layouts])


def _describe(layouts: list[Layout]) -> Parts:
    return tuple([each.extent for each in layouts])
