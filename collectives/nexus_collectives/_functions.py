"""Reductions whose operator is a function of the program's.

Nothing is known of it. It may be neither elementwise, associative nor repeatable. So it is given
whole arrays, and each application happens once, on one rank: a partial result passes along the
ranks, and each combines it with its own array. That takes p - 1 steps, and n bytes from each rank.
"""

import functools
import inspect
from itertools import pairwise
from typing import Any

import numpy as np

from nexus_trio._internal import Region, Schedule, is_numeric, native, run_schedule
from nexus_trio.lowlevel import Array, Call, GpuArray, describe_array

from ._algorithms.barrier import barrier_schedule
from ._algorithms.table import check_algorithm
from ._algorithms.transfer import transfer
from ._arguments import SCALARS, Form, all_reduce_target, extent, input_array, result_array
from ._broadcast import schedule_for
from ._operators import Function
from ._scatter import read_parts, scatter_within

# They would take the second array for a start value, or for an axis.
_OF_ONE_ARRAY = (sum, np.sum, np.prod, np.mean, np.max, np.min, np.amax, np.amin, np.any, np.all)


async def all_reduce_with(call: Call, x: Any, fn: Function, out: Any, algorithm: str) -> Any:
    check_algorithm(algorithm)
    source = input_array(x, writable=out is None)
    result = source if out is None else all_reduce_target(source, out)
    await call.begin(f"all_reduce({describe_array(source)}, op={function_name(fn)})")
    await fold_for_all(call, Form.of(x), source, fn, result)
    if out is not None:
        return out
    return Form.of(x).restore(result) if isinstance(x, SCALARS) else x


async def fold_for_all(call: Call, form: Form, source: Array, fn: Function, result: Array) -> None:
    """An all-reduce in a call that has begun."""
    last = call.size - 1
    _, total = await _fold(call, form, source, fn)
    if call.rank == last:
        result[...] = total
    await run_schedule(call, schedule_for(call, result, last, roll_call=False), result)


async def reduce_with(call: Call, x: Any, fn: Function, root: int, out: Any) -> Any:
    source, last = input_array(x), call.size - 1
    result = result_array(out, source.dtype, source.shape, source) if call.rank == root else None
    await call.begin(f"reduce({describe_array(source)}, op={function_name(fn)}, root={root})")
    _, total = await _fold(call, Form.of(x), source, fn)
    if result is not None and root == last:
        result[...] = total
    elif result is not None:
        await _receive(call, result, last)
    elif call.rank == last:
        await _send(call, total, root)
    await run_schedule(call, barrier_schedule(call.network, call.rank))
    if result is None:
        return None
    return Form.of(x).restore(result) if out is None else out


async def reduce_scatter_with(
    call: Call, form: Form, source: Array, fn: Function, cuts: list[int], result: Array
) -> None:
    """Rank r's part is from cut r to cut r + 1 of axis 0."""
    await call.begin(f"reduce_scatter({describe_array(source)}, op={function_name(fn)})")
    _, total = await _fold(call, form, source, fn)
    parts, last = [total[start:stop] for start, stop in pairwise(cuts)], call.size - 1
    read = read_parts(parts, call.size) if call.rank == last else ([], [])
    await scatter_within(call, *read, last, result)


async def scan_with(
    call: Call, name: str, x: Any, fn: Function, out: Any, *, inclusive: bool
) -> Any:
    source = input_array(x)
    result = result_array(out, source.dtype, source.shape, source)
    await call.begin(f"{name}({describe_array(source)}, op={function_name(fn)})")
    before, through = await _fold(call, Form.of(x), source, fn)
    await run_schedule(call, barrier_schedule(call.network, call.rank))
    if (answer := through if inclusive else before) is None:
        return None
    result[...] = answer
    return Form.of(x).restore(result) if out is None else out


def function_name(fn: Function) -> str:
    """For a signature. Raises `TypeError` if it cannot be an operator."""
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise TypeError(f"the operator must be a plain function of two arguments, not {fn!r}")
    if any(fn is each for each in _OF_ONE_ARRAY):
        raise TypeError(
            f"{fn.__name__} reduces one array, and an operator combines two. Pass a name such as "
            '"sum" or "max" for arrays, or a function such as operator.add'
        )
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))[:100]


async def _fold(call: Call, form: Form, mine: Array, fn: Function) -> tuple[Array | None, Array]:
    """The combination of the ranks below this one, and that up to this one."""
    if isinstance(mine, GpuArray):
        raise TypeError("a function cannot combine GPU arrays: copy them to host memory first")
    before, through, dtype = None, mine, native(mine.dtype)
    if call.rank:
        await _receive(call, before := np.empty(mine.shape, dtype), call.rank - 1)
        # Copies, since it may well compute in place.
        combined = fn(form.restore(before.copy()), form.restore(mine.astype(dtype)))
        through = _check_result(combined, before, function_name(fn))
    if call.rank + 1 < call.size:
        await _send(call, through, call.rank + 1)
    return before, through


def _check_result(combined: Any, like: Array, name: str) -> Array:
    """A float may be rounded to fit. Integers, text and dates must stay what they are."""
    advice = "For results of any kind, use all_reduce_value"
    try:
        result = input_array(combined)
    except TypeError as error:
        raise TypeError(f"op {name} must return an array: {error}. {advice}") from None
    found = f"op {name} has turned two of {describe_array(like)} into {describe_array(result)}"
    if result.shape != like.shape:
        raise ValueError(f"{found}, but must keep the shape. {advice}")
    if is_numeric(like.dtype):
        fits = np.can_cast(result.dtype, like.dtype, "same_kind")
    else:
        fits = result.dtype.kind == like.dtype.kind and np.can_cast(result.dtype, like.dtype)
    if not fits:
        raise TypeError(f"{found}, but must keep the dtype. {advice}")
    fitted = result.astype(like.dtype, copy=False)
    if fitted is not result and like.dtype.kind in "iu" and (fitted != result).any():
        raise OverflowError(f"{found}, with values that do not fit. {advice}")
    return fitted


async def _send(call: Call, array: Array, dest: int) -> None:
    region = Region(0, 0, *extent(array.size, array.dtype))
    await run_schedule(call, Schedule(transfer([(region, [dest])], {})), array)


async def _receive(call: Call, array: Array, source: int) -> None:
    region = Region(0, 0, *extent(array.size, array.dtype))
    await run_schedule(call, Schedule(transfer([], {source: region})), array)
