"""Reductions of single integers, in Python's own arithmetic, which never wraps.

No array can hold their partial results. So every rank learns all the operands, and combines them by
itself. That takes one all-reduce, of an array in which each rank has filled only its own place.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nexus_trio._internal import run_schedule
from nexus_trio.lowlevel import Call, decode_value, encode_value

from ._algorithms.table import all_reduce_schedule, make_plan
from ._arguments import result_array
from ._gather import share_bytes
from ._operators import Operator, identity_of, operator_name, resolve_reduction

# Both tables go by the name of the operator or ufunc. These turn two bools into a bool.
_LOGICAL: dict[str, Callable[[int, int], int]] = {
    "min": min,
    "max": max,
    "fmin": min,
    "fmax": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_ARITHMETIC: dict[str, Callable[[int, int], int]] = _LOGICAL | {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "subtract": operator.sub,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "gcd": math.gcd,
    "lcm": math.lcm,
}

_INT64 = np.dtype(np.int64)
_TOO_LARGE = -(2**63)  # Stands for an operand that needs more bits, and follows in a second round.


def is_exact(x: object, op: object) -> bool:
    """Whether `reduce_exactly` takes these arguments.

    It takes numpy's int64 too, since one rank may have ``0`` where another has ``mask.sum()``.
    """
    if type(x) not in (int, bool, np.int64):
        return False
    name = operator_name(op)
    return name in _ARITHMETIC and not (type(x) is bool and name in _LOGICAL)


async def reduce_exactly(
    call: Call,
    collective: str,
    x: int | np.int64,
    op: Operator,
    out: Any,
    count: int | None,
    *,
    algorithm: str = "auto",
    details: str = "",
) -> Any:
    """Begin a call, and combine `x` from its first `count` ranks. Without a count, return None.

    `details` are the collective's further arguments, for its signature.
    """
    name = operator_name(op)
    is_python = isinstance(x, int)
    is_mean = is_python and name == "mean"
    reduction = resolve_reduction("sum" if is_mean else op, _INT64, call.size)
    identity = [identity_of(reduction).item()] if collective == "exclusive_scan" else []
    result = None
    if out is not None and count is not None:
        result = result_array(out, np.dtype(float) if is_mean else _INT64, (), None)

    plan = make_plan(_INT64, (call.size + 1,), "or", algorithm, call.network)
    await call.begin(f"{collective}(int, op={name}{details})")
    places = np.zeros(call.size + 1, _INT64)
    places[-1] = is_python  # Only if every operand is numpy's does numpy's arithmetic hold.
    places[call.rank] = x if _TOO_LARGE < x < 2**63 else _TOO_LARGE
    await run_schedule(call, all_reduce_schedule(plan, call.rank), places, places)
    *operands, any_is_python = places.tolist()
    if _TOO_LARGE in operands:
        operands = list(map(decode_value, await share_bytes(call, encode_value(int(x)))))
    if count is None:
        return None

    total: Any
    if any_is_python:
        total = functools.reduce(_ARITHMETIC[name], operands[:count] or identity)
        total = total / max(count, 1) if is_mean else total
        if not is_python:
            total = np.int64(total)  # Raises `OverflowError` if it does not fit.
    else:
        total = reduction.ufunc.reduce(np.array(operands[:count] or identity, _INT64))
    if result is None:
        return total
    result[...] = np.array(total, result.dtype)  # Raises `OverflowError` if it does not fit.
    return out
