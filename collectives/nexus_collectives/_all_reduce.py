"""`all_reduce`."""

from typing import Any

import numpy as np
import trio

from nexus_trio import Communicator
from nexus_trio._internal import Schedule, is_shared, persist, repeat, run_schedule
from nexus_trio.lowlevel import Array, Call, GpuArray

from ._algorithms.table import Plan, all_reduce_schedule, make_plan
from ._arguments import SCALARS, Form, all_reduce_target, input_array
from ._barrier import vote_within
from ._functions import all_reduce_with
from ._integers import is_exact, reduce_exactly
from ._operators import Operator, is_function, operator_name

# Two ranks swap copies of an array below this size. The copies stay in their caches, whereas lines
# that the other has read in place must be taken back from it, at twice the time on an AMD EPYC.
_CACHE = 32 * 2**20


@trio.lowlevel.enable_ki_protection
async def all_reduce(
    comm: Communicator,
    x: Any,
    op: Operator = "sum",
    *,
    out: Any = None,
    algorithm: str = "auto",
    tag: int = 0,
) -> Any:
    """Combine `x` from all ranks, element by element, and give every rank the same bytes.

    The result goes to `x`, or to `out` if there is one, and that is returned. A scalar gives a new
    scalar. If the call fails or is cancelled the result is undefined; with `out`, `x` is untouched.

    Args:
        x: An array, a PyTorch tensor, a DLPack or buffer object, or a scalar. Python's ints and
            bools are combined as Python would: nothing wraps, and a sum counts the bools.
        op: ``sum``, ``mean``, ``prod``, ``min``, ``max``, ``and``, ``or`` or ``xor``, under which
            float16 and bfloat16 add up in float32 and round once. Or a binary ufunc, which may not
            commute and so always runs as ``ordered``. Or any function of two whole arrays, which
            is applied in rank order. The dtype and the shape are kept.
        algorithm: ``auto``, ``recursive_doubling``, ``halving_doubling``, ``ring``, ``direct`` or
            ``ordered``. The bits of ``ordered`` depend on neither array size nor transport.
    """
    # If `persist` below has seen this call before, C makes it again without the rest.
    if repeated := repeat(comm, x, out, tag, "all_reduce", op, algorithm):
        await repeated
        return x if out is None else out
    async with comm.open_call(tag) as call:
        if type(op) is not str:
            if is_function(op):
                return await all_reduce_with(call, x, op, out, algorithm)
            operator_name(op)  # Checks it, before it is hashed.
        if not isinstance(algorithm, str):
            raise TypeError(f"algorithm must be a str, not {type(algorithm).__name__}")
        if type(x) is not np.ndarray and is_exact(x, op):
            details = f", algorithm={algorithm}"
            return await reduce_exactly(
                call, "all_reduce", x, op, out, call.size, algorithm=algorithm, details=details
            )
        source = input_array(x, writable=out is None)
        result = source if out is None else all_reduce_target(source, out)
        plan = make_plan(source.dtype, source.shape, op, algorithm, call.network)
        await call.begin(plan.signature)
        schedule = await follow(call, plan, source, result)
        if source is x and plan.alternative is None:
            persist(call, schedule, x, "all_reduce", op, algorithm)
    if out is not None:
        return out
    return Form.of(x).restore(result) if isinstance(x, SCALARS) else x


async def follow(call: Call, plan: Plan, source: Array, result: Array) -> Schedule:
    """Carry out a plan in a call that has begun. Returns the schedule that it has taken."""
    if plan.alternative is not None:  # The best algorithm depends on where the ranks' arrays are.
        prefers_it = isinstance(source, GpuArray) or (source.nbytes > _CACHE and is_shared(source))
        plan = plan.alternative if await vote_within(call, prefers_it) else plan
    schedule = all_reduce_schedule(plan, call.rank)
    await run_schedule(call, schedule, source, result)
    return schedule
