"""`reduce` and `reduce_scatter`."""

import math
from typing import Any

from nexus_trio import Communicator
from nexus_trio._internal import native, run_schedule
from nexus_trio.lowlevel import describe_array

from ._algorithms.reduce import reduce_scatter_schedule, reduce_schedule
from ._arguments import Form, apart_from, check_root, input_array, result_array
from ._functions import reduce_scatter_with, reduce_with
from ._integers import is_exact, reduce_exactly
from ._operators import Operator, is_function, resolve_reduction


async def reduce(
    comm: Communicator,
    x: Any,
    op: Operator = "sum",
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
        if is_function(op):
            return await reduce_with(call, x, op, root, out)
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
        dtype = native(source.dtype)
        schedule = reduce_schedule(call.network, call.rank, root, source.size, dtype, reduction)
        await run_schedule(call, schedule, source, *([] if result is None else [result]))
    if result is None:
        return None
    return Form.of(x).restore(result) if out is None else out


async def reduce_scatter(
    comm: Communicator, x: Any, op: Operator = "sum", *, out: Any = None, tag: int = 0
) -> Any:
    """Combine `x` from all ranks, and give each its part, cut as `numpy.array_split` cuts axis 0.

    Returns a new array, or `out`. Each rank sends every other its part directly, and combines its
    own in rank order: 1 step, and n(p - 1)/p bytes on p - 1 links.
    """
    async with comm.open_call(tag) as call:
        source = input_array(x)
        if not source.ndim:
            raise ValueError("reduce_scatter cuts axis 0, so x needs at least one dimension")
        rows, extra = divmod(len(source), call.size)
        cuts = [rank * rows + min(rank, extra) for rank in range(call.size + 1)]
        shape = (cuts[call.rank + 1] - cuts[call.rank], *source.shape[1:])
        result = result_array(out, source.dtype, shape, source)
        source = apart_from(source, result)
        if is_function(op):
            await reduce_scatter_with(call, Form.of(x), source, op, cuts, result)
        else:
            reduction = resolve_reduction(op, source.dtype, call.size)
            await call.begin(f"reduce_scatter({describe_array(source)}, op={reduction.name})")
            row = math.prod(source.shape[1:])
            starts = tuple([cut * row for cut in cuts])
            schedule = reduce_scatter_schedule(call.rank, starts, native(source.dtype), reduction)
            await run_schedule(call, schedule, source, result)
    return Form.of(x).restore(result) if out is None else out
