"""`reduce` and `reduce_scatter`."""

from itertools import zip_longest
from typing import Any

import numpy as np

from nexus_trio import Communicator
from nexus_trio.lowlevel import Array, Call, describe_array

from ._arguments import Form, apart_from, check_root, input_array, result_array
from ._blocks import chunks
from ._integers import is_exact, reduce_exactly
from ._reduction import Reduction, resolve_reduction
from ._trees import Node, reduce_up, stream_down, tree_for


async def reduce(
    comm: Communicator,
    x: Any,
    op: str | np.ufunc = "sum",
    root: int = 0,
    *,
    out: Any = None,
    tag: int = 0,
) -> Any:
    """Combine `x` from all ranks, as `all_reduce` does, but only at the root.

    The root gets a new array, or `out`. The others get None, and their `out` is ignored.

    Chunks are combined on their way up the tree of `broadcast`, with its steps and n bytes for each
    rank. With a ufunc that may not commute, all send straight to the root.
    """
    async with comm.open_call(tag) as call:
        root = check_root(root, call.size)
        if is_exact(x, op):
            count = call.size if call.rank == root else None
            return await reduce_exactly(call, "reduce", x, op, out, count, details=f", root={root}")
        source = input_array(x)
        reduction = resolve_reduction(op, source.dtype, call.size)
        result = None
        if call.rank == root:
            result = result_array(out, source.dtype, source.shape, source)
            source = apart_from(source, result)
        await call.begin(f"reduce({describe_array(source)}, op={reduction.name}, root={root})")
        if reduction.commutes:
            node, place = tree_for(source.nbytes, call, root), 0
        elif result is None:
            node, place = Node(root, []), 0
        else:
            node, place = Node(None, [rank for rank in range(call.size) if rank != root]), root
        await reduce_up(call, node, place, source, result, reduction)
        await stream_down(call, node)
    if result is None:
        return None
    return Form.of(x).restore(result) if out is None else out


async def reduce_scatter(
    comm: Communicator, x: Any, op: str | np.ufunc = "sum", *, out: Any = None, tag: int = 0
) -> Any:
    """Combine `x` from all ranks, and give each its part, cut as `numpy.array_split` cuts axis 0.

    Returns a new array, or `out`. Each rank sends every other its part directly, and combines its
    own in rank order: 1 step, and n(p - 1)/p bytes on p - 1 links.
    """
    async with comm.open_call(tag) as call:
        source = input_array(x)
        if not source.ndim:
            raise ValueError("reduce_scatter cuts axis 0, so x needs at least one dimension")
        reduction = resolve_reduction(op, source.dtype, call.size)
        rows, extra = divmod(len(source), call.size)
        cuts = [rank * rows + min(rank, extra) for rank in range(call.size + 1)]
        shape = (cuts[call.rank + 1] - cuts[call.rank], *source.shape[1:])
        result = result_array(out, source.dtype, shape, source)
        source = apart_from(source, result)
        await call.begin(f"reduce_scatter({describe_array(source)}, op={reduction.name})")
        parts = [source[cuts[rank] : cuts[rank + 1]] for rank in range(call.size)]
        await _reduce_parts(call, parts, result, reduction)
    return Form.of(x).restore(result) if out is None else out


async def _reduce_parts(call: Call, parts: list[Array], result: Array, op: Reduction) -> None:
    rank = call.rank
    others = [other for other in range(call.size) if other != rank]
    totals = chunks(result, load=False, store=True)
    for total, *pieces in zip_longest(totals, *[chunks(p, load=True, store=False) for p in parts]):
        for other in others:
            if (piece := pieces[other]) is not None:
                await call.send(piece, other)
        if total is not None:
            operands = await call.recv_each(others, [pieces[rank]] * len(others))
            operands.insert(rank, pieces[rank])
            op.combine(operands, total)
