"""`scatter` and `all_to_all`. Parts may differ in shape and dtype, so their layouts go first."""

from typing import Any

import numpy as np

from nexus_trio import Communicator
from nexus_trio.lowlevel import Array, Call

from ._arguments import apart_from, check_root, check_together, input_array, one_per_rank
from ._gather import fits_a_tree
from ._layout import Layout, allocate_all, restore_all
from ._transfer import transfer, transfer_packed
from ._trees import binomial, binomial_subtree, report_up, stream_down, tree_for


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
        if rank == root:
            arrays, layouts = _read_parts(parts, size)
            encoded = np.stack([layout.encode() for layout in layouts])
        else:
            encoded = np.stack([Layout.blank()] * size)
        await call.begin(f"scatter(root={root})")
        await report_up(call, tree_for(0, call, root))
        await stream_down(call, tree_for(0, call, root), encoded)

        layouts = list(map(Layout.decode, encoded))
        result = layouts[rank].allocate(out, arrays[0] if rank == root else None)
        held = dict(enumerate(arrays)) if rank == root else {rank: result}
        if fits_a_tree(layouts):
            await _scatter_down(call, root, layouts, held)
        elif rank == root:
            await transfer(call, [(held[other], [other]) for other in held if other != root], {})
        else:
            await transfer(call, [], {root: result})
        if rank == root:
            result[...] = held[root]
    return layouts[rank].form.restore(result) if out is None else out


async def _scatter_down(
    call: Call, root: int, layouts: list[Layout], held: dict[int, Array]
) -> None:
    node = binomial(call.rank, call.size, root)
    if node.parent is not None:
        subtree = binomial_subtree(call.rank, call.size, root)
        held |= {rank: layouts[rank].allocate(None, held[call.rank]) for rank in subtree[1:]}
        await transfer_packed(call, None, [], node.parent, [held[rank] for rank in subtree])
    for child in node.children:
        theirs = [held[rank] for rank in binomial_subtree(child, call.size, root)]
        await transfer_packed(call, child, theirs, None, [])


async def all_to_all(comm: Communicator, parts: Any, *, out: Any = None, tag: int = 0) -> Any:
    """Send ``parts[r]`` to rank r, and return the list of what each rank sent to this one.

    `parts` and `out` are lists of arrays, or arrays with a row for each rank.

    Every part goes straight to its rank: 2 steps, one for the layouts, on p - 1 links.
    """
    async with comm.open_call(tag) as call:
        rank = call.rank
        arrays, layouts = _read_parts(parts, call.size)
        await call.begin("all_to_all()")
        others = [other for other in range(call.size) if other != rank]
        for other in others:
            await call.send(layouts[other].encode(), other)
        theirs = await call.recv_each(others, [Layout.blank()] * len(others))
        for other, encoded in zip(others, theirs, strict=True):
            layouts[other] = Layout.decode(encoded)

        results = allocate_all(layouts, out, arrays[0])
        if out is not None:
            arrays = [apart_from(array, *results) for array in arrays]
        await transfer(
            call,
            [(arrays[other], [other]) for other in others],
            {other: results[other] for other in others},
        )
        results[rank][...] = arrays[rank]
    return restore_all(layouts, results, out)


def _read_parts(parts: Any, size: int) -> tuple[list[Array], list[Layout]]:
    values = one_per_rank(parts, size, "parts")
    arrays = list(map(input_array, values))
    check_together(arrays)
    return arrays, list(map(Layout.of, values, arrays))
