"""`all_reduce`: checks the arguments, picks an algorithm, and feeds it blocks."""

import functools
import math
from typing import Any

import attrs
import numpy as np

from nexus_trio import Communicator
from nexus_trio.lowlevel import MAX_PAYLOAD, Array, Call, as_array

from . import _reducers
from ._blocks import blocks, native
from ._reducers import Reducer
from ._reduction import Reduction, resolve_reduction

ALGORITHMS: dict[str, Reducer] = {
    "recursive_doubling": _reducers.recursive_doubling,
    "halving_doubling": _reducers.halving_doubling,
    "ring": _reducers.ring,
    "direct": _reducers.direct,
    "ordered": _reducers.ordered,
}

_BLOCK = 16 * 2**20  # Bounds the buffer that a strided or half-precision array goes through.
_OPERATOR_TYPES = (str, np.ufunc)
_SCALARS = (int, float, complex, np.generic)


async def all_reduce(
    comm: Communicator,
    x: Any,
    op: str | np.ufunc = "sum",
    *,
    out: Any = None,
    algorithm: str = "auto",
    tag: int = 0,
) -> Any:
    """Combine `x` from all ranks, element by element, and give every rank the same bytes.

    The result goes to `x`, or to `out` if there is one, and that is returned. A scalar gives a new
    scalar. If the call fails or is cancelled the result is undefined; with `out`, `x` is untouched.

    Args:
        x: An array, a PyTorch tensor, a DLPack or buffer object, or a scalar.
        op: ``sum``, ``mean``, ``prod``, ``min``, ``max``, ``and``, ``or``, ``xor``, or a binary
            ufunc. Any other than these may not commute, so it always runs as ``ordered``. The
            dtype is kept. float16 and bfloat16 add up in float32 and round once.
        algorithm: ``auto``, ``recursive_doubling``, ``halving_doubling``, ``ring``, ``direct`` or
            ``ordered``. The bits of ``ordered`` depend on neither array size nor transport.
    """
    async with comm.open_call(tag) as call:
        scalar = isinstance(x, _SCALARS)
        source = as_array(_box(x) if scalar else x, writable=out is None)
        result = source if out is None else _result_array(source, out)
        if not isinstance(op, _OPERATOR_TYPES):
            raise TypeError(f"op must be a str or a binary ufunc, not {type(op).__name__}")
        if not isinstance(algorithm, str):
            raise TypeError(f"algorithm must be a str, not {type(algorithm).__name__}")
        plan = _plan(source.dtype, source.shape, op, algorithm, call.size)
        await call.begin(plan.signature)
        if call.size == 1:
            np.copyto(result, source)
        elif result is source and plan.is_one_block and source.flags.c_contiguous:
            flat = source.ravel()
            await plan.reducer(call, flat, flat, plan.reduction)
        else:
            await _reduce_blocks(call, source, result, plan)
    if out is not None:
        return out
    if scalar:
        return result[()] if isinstance(x, np.generic) else result.item()
    return x


@attrs.frozen
class _Plan:
    signature: str
    reducer: Reducer
    reduction: Reduction
    dtype: np.dtype[Any]  # Of the blocks, and so on the wire.
    is_one_block: bool  # And needs no conversion.


@functools.lru_cache(maxsize=1024)
def _plan(
    given: np.dtype[Any], shape: tuple[int, ...], op: str | np.ufunc, algorithm: str, size: int
) -> _Plan:
    dtype = native(given)
    reduction = resolve_reduction(op, dtype, size)
    nbytes = math.prod(shape) * dtype.itemsize
    if algorithm != "auto" and algorithm not in ALGORITHMS:
        raise ValueError(
            f"algorithm must be auto or one of {', '.join(ALGORITHMS)}, not {algorithm!r}"
        )
    if reduction.commutes:
        reducer = ALGORITHMS.get(algorithm) or _choose(nbytes, size, reduction.accumulator != dtype)
    else:
        reducer = _reducers.ordered
    signature = f"all_reduce({dtype.name}{shape}, op={reduction.name}, algorithm={algorithm})"
    if reducer not in (_reducers.direct, _reducers.ordered):
        dtype = reduction.accumulator  # Partial results travel.
    return _Plan(signature, reducer, reduction, dtype, dtype == given and nbytes <= _BLOCK)


def _choose(nbytes: int, size: int, widened: bool) -> Reducer:
    # Doubling has the fewest steps, but each rank does all the arithmetic, and converting is slow.
    small = 1024 * (1024 if size <= 2 else 256 if size <= 4 else 64)
    if nbytes <= (8 * 1024 if widened else small):
        return _reducers.recursive_doubling
    if size <= 8:
        return _reducers.direct
    return _reducers.halving_doubling if nbytes < size * MAX_PAYLOAD else _reducers.ring


async def _reduce_blocks(call: Call, source: Array, result: Array, plan: _Plan) -> None:
    length = _BLOCK // plan.dtype.itemsize
    results = blocks(result, plan.dtype, length, load=result is source, store=True)
    if result is source:
        for block in results:
            await plan.reducer(call, block, block, plan.reduction)
    else:
        sources = blocks(source, plan.dtype, length, load=True, store=False)
        for total, block in zip(results, sources, strict=True):
            await plan.reducer(call, block, total, plan.reduction)


def _box(scalar: Any) -> Array:
    if isinstance(scalar, int) and not -(2**63) <= scalar < 2**63:
        raise ValueError(f"a Python int is reduced as an int64, and {scalar} does not fit one")
    return np.array(scalar)


def _result_array(source: Array, out: Any) -> Array:
    result = as_array(out, writable=True)
    if result.shape != source.shape:
        raise ValueError(f"out has shape {result.shape}, but x has {source.shape}")
    if native(result.dtype) != native(source.dtype):
        raise TypeError(f"out has dtype {result.dtype}, but x has {source.dtype}")
    if not np.may_share_memory(source, result):
        return result
    layouts = [(each.ctypes.data, each.strides, each.dtype) for each in (source, result)]
    if layouts[0] == layouts[1]:
        return source
    if np.shares_memory(source, result):
        raise ValueError("out overlaps x: pass a separate array, or none to reduce in place")
    return result
