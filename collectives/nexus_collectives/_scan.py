"""`scan` and `exclusive_scan`."""

from typing import Any

import numpy as np

from nexus_trio import Communicator
from nexus_trio.lowlevel import MAX_PAYLOAD, Array, Call, describe_array

from ._arguments import Form, apart_from, input_array, result_array
from ._barrier import hear_from_all
from ._blocks import blocks
from ._integers import is_exact, reduce_exactly
from ._reduction import Reduction, resolve_reduction


async def scan(
    comm: Communicator, x: Any, op: str | np.ufunc = "sum", *, out: Any = None, tag: int = 0
) -> Any:
    """Give rank r the combination of `x` from ranks 0 to r, as a new array or in `out`.

    An array of one chunk takes log p steps of doubling, and n log p bytes. A larger one streams
    along the ranks: p - 1 steps until its first chunk is through, and n bytes. A barrier follows.
    """
    return await _scan(comm, x, op, out, tag, inclusive=True)


async def exclusive_scan(
    comm: Communicator, x: Any, op: str | np.ufunc = "sum", *, out: Any = None, tag: int = 0
) -> Any:
    """As `scan`, but of ranks 0 to r - 1.

    Rank 0 gets the operator's identity, which for ``min`` and ``max`` is the dtype's extreme.
    """
    return await _scan(comm, x, op, out, tag, inclusive=False)


async def _scan(
    comm: Communicator, x: Any, op: str | np.ufunc, out: Any, tag: int, *, inclusive: bool
) -> Any:
    name = "scan" if inclusive else "exclusive_scan"
    async with comm.open_call(tag) as call:
        if is_exact(x, op):
            return await reduce_exactly(call, name, x, op, out, call.rank + inclusive)
        source = input_array(x)
        reduction = resolve_reduction(op, source.dtype, call.rank + inclusive)
        identity = None if inclusive else reduction.identity()
        result = result_array(out, source.dtype, source.shape, source)
        source = apart_from(source, result)
        await call.begin(f"{name}({describe_array(source)}, op={reduction.name})")

        dtype = reduction.accumulator
        length = MAX_PAYLOAD // dtype.itemsize
        doubling = reduction.commutes and source.size <= length
        scratch = np.empty(min(length, source.size), dtype, like=source)
        sources = blocks(source, dtype, length, load=True, store=False)
        totals = blocks(result, dtype, length, load=False, store=True)
        for total, mine in zip(totals, sources, strict=True):
            through, before = (total, None) if inclusive else (scratch[: len(mine)], total)
            await (_double if doubling else _pass_along)(call, mine, through, before, reduction)
            if before is not None and call.rank == 0:
                before[...] = identity
            reduction.finish(total)
        await hear_from_all(call)
    return Form.of(x).restore(result) if out is None else out


# Both fill `through` with the combination up to this rank, and `before` with that below it.


async def _double(
    call: Call, mine: Array, through: Array, before: Array | None, op: Reduction
) -> None:
    through[...] = mine
    distance = 1
    while distance < call.size:
        if call.rank + distance < call.size:
            await call.send(through, call.rank + distance)
        if call.rank >= distance:
            theirs = await call.recv(call.rank - distance, mine)
            op.ufunc(theirs, through, out=through)
            if before is not None:
                op.fold([theirs] if distance == 1 else [theirs, before], before)
        distance *= 2


async def _pass_along(
    call: Call, mine: Array, through: Array, before: Array | None, op: Reduction
) -> None:
    below = [await call.recv(call.rank - 1, mine)] if call.rank else []
    if below and before is not None:
        before[...] = below[0]
    op.fold([*below, mine], through)
    if call.rank + 1 < call.size:
        await call.send(through, call.rank + 1)
