"""`all_gather` and `gather`. Shapes may differ by rank, so layouts go round before the data."""

from typing import Any

from nexus_trio import Communicator, NexusError
from nexus_trio._internal import DType, run_schedule
from nexus_trio.lowlevel import Array, Call, dtype_name

from ._algorithms.gather import all_gather_schedule, gather_schedule, rows_schedule
from ._arguments import check_root, extent, input_array
from ._layout import Layout, allocate_all, restore_all


async def all_gather(comm: Communicator, x: Any, *, out: Any = None, tag: int = 0) -> Any:
    """Give every rank the list of all ranks' `x`. Shapes may differ, and the widths of text.

    `out` is a list of arrays, or one array with a row for each rank.

    Each rank sends n(p - 1) bytes. Up to 8 ranks do that directly, in 1 step. More take log p steps
    of dissemination if all the arrays fit one chunk, and otherwise p - 1 steps round a ring. The
    layouts go first, in the same way. Where ranks share hosts, that is done within each host and
    then between hosts.
    """
    async with comm.open_call(tag) as call:
        source = input_array(x)
        await call.begin(f"all_gather({_common_name(source.dtype)})")
        layouts = await _share_layouts(call, Layout.of(x, source))
        results = allocate_all(layouts, out, source)
        results[call.rank][...] = source
        await _share(call, results)
    return restore_all(layouts, results, out)


async def gather(
    comm: Communicator, x: Any, root: int = 0, *, out: Any = None, tag: int = 0
) -> Any:
    """As `all_gather`, but only for the root. The others get None, and their `out` is ignored.

    After the layouts, arrays that together fit one chunk go up a binomial tree in log p steps.
    Larger ones go straight to the root, which has to take in all their bytes anyway.
    """
    async with comm.open_call(tag) as call:
        root = check_root(root, call.size)
        source = input_array(x)
        await call.begin(f"gather({_common_name(source.dtype)}, root={root})")
        return await gather_within(call, x, source, root, out)


async def gather_within(call: Call, x: Any, source: Array, root: int, out: Any = None) -> Any:
    """The same in a call that has begun. `source` is `x` as an array."""
    layouts = await _share_layouts(call, Layout.of(x, source))
    results = [source]
    if call.rank == root:
        results = allocate_all(layouts, out, source)
        results[root][...] = source
    lengths, dtypes = zip(*[each.extent for each in layouts], strict=True)
    await run_schedule(call, gather_schedule(call.rank, root, lengths, dtypes[0]), *results)
    return restore_all(layouts, results, out) if call.rank == root else None


def _common_name(dtype: DType) -> str:
    """What all ranks must have alike. The width of text is that of a rank's own longest."""
    return {"U": "str", "S": "bytes"}.get(dtype.kind) or dtype_name(dtype)


async def share_bytes(call: Call, mine: Array) -> list[Array]:
    """Every rank's bytes, whatever their lengths."""
    layouts = await _share_layouts(call, Layout.of(mine, mine))
    results = allocate_all(layouts, None, mine)
    results[call.rank] = mine
    await _share(call, results)
    return results


async def _share_layouts(call: Call, mine: Layout) -> list[Layout]:
    rows = Layout.blanks(call.size)
    rows[call.rank] = mine.encode()
    await run_schedule(call, rows_schedule(call.network, call.rank, len(rows[0]), rows.dtype), rows)
    appendix = mine.appendix  # By the call's signature, it is the same on all ranks.
    layouts = [Layout.decode(row, appendix) for row in rows]
    if len({_common_name(each.dtype) for each in layouts}) > 1:
        raise NexusError("another rank has sent a layout whose dtype is not that of its call")
    return layouts


async def _share(call: Call, arrays: list[Array]) -> None:
    """Each rank holds its own of `arrays`. Fill in the others."""
    lengths, dtypes = zip(*[extent(each.size, each.dtype) for each in arrays], strict=True)
    schedule = all_gather_schedule(call.network, call.rank, lengths, dtypes[0])
    await run_schedule(call, schedule, *arrays)
