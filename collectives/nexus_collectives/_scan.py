"""`scan` and `exclusive_scan`."""

from typing import Any

from nexus_trio import Communicator
from nexus_trio._internal import native, run_schedule
from nexus_trio.lowlevel import describe_array

from ._algorithms.scan import scan_schedule
from ._arguments import Form, apart_from, input_array, result_array
from ._functions import scan_with
from ._integers import is_exact, reduce_exactly
from ._operators import Operator, identity_of, is_function, resolve_reduction


async def scan(
    comm: Communicator, x: Any, op: Operator = "sum", *, out: Any = None, tag: int = 0
) -> Any:
    """Give rank r the combination of `x` from ranks 0 to r, as a new array or in `out`.

    An array of one chunk takes log p steps of doubling, and n log p bytes. A larger one streams
    along the ranks: p - 1 steps until its first chunk is through, and n bytes. A barrier follows.
    """
    return await _scan(comm, x, op, out, tag, inclusive=True)


async def exclusive_scan(
    comm: Communicator, x: Any, op: Operator = "sum", *, out: Any = None, tag: int = 0
) -> Any:
    """As `scan`, but of ranks 0 to r - 1.

    Rank 0 gets the operator's identity, which for ``min`` and ``max`` is the dtype's extreme. A
    function has none, so with one rank 0 gets None.
    """
    return await _scan(comm, x, op, out, tag, inclusive=False)


async def _scan(
    comm: Communicator, x: Any, op: Operator, out: Any, tag: int, *, inclusive: bool
) -> Any:
    name = "scan" if inclusive else "exclusive_scan"
    async with comm.open_call(tag) as call:
        if is_function(op):
            return await scan_with(call, name, x, op, out, inclusive=inclusive)
        if is_exact(x, op):
            return await reduce_exactly(call, name, x, op, out, call.rank + inclusive)
        source = input_array(x)
        reduction = resolve_reduction(op, source.dtype, call.rank + inclusive)
        identity = None if inclusive else identity_of(reduction)
        result = result_array(out, source.dtype, source.shape, source)
        source = apart_from(source, result)
        await call.begin(f"{name}({describe_array(source)}, op={reduction.name})")
        dtype = native(source.dtype)
        schedule = scan_schedule(call.network, call.rank, source.size, dtype, reduction, inclusive)
        await run_schedule(call, schedule, source, result)
        if identity is not None and call.rank == 0:
            result[...] = identity.astype(dtype)
    return Form.of(x).restore(result) if out is None else out
