"""`all_reduce`: checks the arguments, picks an algorithm, and feeds it blocks."""

import functools
import math
from typing import Any

import attrs
import numpy as np

from nexus_trio import Communicator
from nexus_trio.lowlevel import MAX_PAYLOAD, Array, Call, Network, footprint

from . import _reducers
from ._arguments import SCALARS, Form, input_array, result_array
from ._blocks import blocks, native
from ._hosts import flat_network, ranks_by_host
from ._reducers import Reducer
from ._reduction import Reduction, operator_name, resolve_reduction
from ._transfer import FEW_RANKS

ALGORITHMS: dict[str, Reducer] = {
    "recursive_doubling": _reducers.recursive_doubling,
    "halving_doubling": _reducers.halving_doubling,
    "ring": _reducers.ring,
    "direct": _reducers.direct,
    "ordered": _reducers.ordered,
}

_FEW = 8 * 1024  # Bytes of half-precision values that each rank can afford to convert by itself.
_BLOCK = 16 * 2**20  # Bounds the buffer that a strided or half-precision array goes through.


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
        x: An array, a PyTorch tensor, a DLPack or buffer object, or a scalar. A Python int counts
            as an int64, and wraps as that does.
        op: ``sum``, ``mean``, ``prod``, ``min``, ``max``, ``and``, ``or``, ``xor``, or a binary
            ufunc. Any other than these may not commute, so it always runs as ``ordered``. The
            dtype is kept. float16 and bfloat16 add up in float32 and round once.
        algorithm: ``auto``, ``recursive_doubling``, ``halving_doubling``, ``ring``, ``direct`` or
            ``ordered``. The bits of ``ordered`` depend on neither array size nor transport.
    """
    async with comm.open_call(tag) as call:
        source = input_array(x, writable=out is None)
        result = source if out is None else _result_array(source, out)
        if type(op) is not str:
            operator_name(op)  # Checks it, before it is hashed.
        if not isinstance(algorithm, str):
            raise TypeError(f"algorithm must be a str, not {type(algorithm).__name__}")
        plan = make_plan(source.dtype, source.shape, op, algorithm, call.network)
        await call.begin(plan.signature)
        if call.size == 1:
            np.copyto(result, source)
        elif result is source and plan.is_one_block and source.flags.c_contiguous:
            flat = source.ravel()
            await plan.reducer(call, flat, flat, plan.reduction)
        else:
            await reduce_blocks(call, source, result, plan)
    if out is not None:
        return out
    return Form.of(x).restore(result) if isinstance(x, SCALARS) else x


@attrs.frozen
class Plan:
    signature: str
    reducer: Reducer
    reduction: Reduction
    dtype: np.dtype[Any]  # Of the blocks, and so on the wire.
    is_one_block: bool  # And needs no conversion.


@functools.lru_cache(maxsize=1024)
def make_plan(
    given: np.dtype[Any],
    shape: tuple[int, ...],
    op: str | np.ufunc,
    algorithm: str,
    network: Network,
) -> Plan:
    dtype = native(given)
    reduction = resolve_reduction(op, dtype, len(network.hosts))
    nbytes = math.prod(shape) * dtype.itemsize
    if algorithm != "auto" and algorithm not in ALGORITHMS:
        raise ValueError(
            f"algorithm must be auto or one of {', '.join(ALGORITHMS)}, not {algorithm!r}"
        )
    widened = reduction.accumulator != dtype
    reducer: Reducer
    if not reduction.commutes:
        reducer = _reducers.ordered
    elif algorithm != "auto":
        reducer = ALGORITHMS[algorithm]
    elif len(network.hosts) == 2 and reduction.reproducible and (nbytes <= _FEW or not widened):
        # Both compute, so both use numpy: only one may have the C module, and keep another NaN.
        reducer, reduction = _reducers.swap, attrs.evolve(reduction, in_c=False)
    else:
        reducer = _choose(nbytes, network, widened)
    signature = f"all_reduce({dtype.name}{shape}, op={reduction.name}, algorithm={algorithm})"
    if reducer not in (_reducers.swap, _reducers.direct, _reducers.ordered):
        dtype = reduction.accumulator  # Partial results travel.
    return Plan(signature, reducer, reduction, dtype, dtype == given and nbytes <= _BLOCK)


def _choose(nbytes: int, network: Network, widened: bool) -> Reducer:
    size = len(network.hosts)
    if (hosts := ranks_by_host(network)) is not None:
        between = _choose(nbytes, flat_network(len(hosts)), widened=False)
        return functools.partial(_reducers.two_levels, hosts, between)
    if (links := network.neighbours) is not None:
        bits = [1 << bit for bit in range(size.bit_length())]
        if all(r ^ bit in links[r] for r in range(size) for bit in bits if r ^ bit < size):
            few_steps = nbytes <= 64 * 1024
            return _reducers.recursive_doubling if few_steps else _reducers.halving_doubling
        has_ring = all((rank + 1) % size in links[rank] for rank in range(size))
        return _reducers.ring if has_ring and nbytes >= size * 64 * 1024 else _reducers.tree
    # Doubling has the fewest steps, but each rank does all the arithmetic, and converting is slow.
    small = 1024 * (1024 if size <= 2 else 256 if size <= 4 else 64)
    if nbytes <= (_FEW if widened else small):
        return _reducers.recursive_doubling
    if size <= FEW_RANKS:
        return _reducers.direct
    return _reducers.halving_doubling if nbytes < size * MAX_PAYLOAD else _reducers.ring


async def reduce_blocks(call: Call, source: Array, result: Array, plan: Plan) -> None:
    length = _BLOCK // plan.dtype.itemsize
    results = blocks(result, plan.dtype, length, load=result is source, store=True)
    if result is source:
        for block in results:
            await plan.reducer(call, block, block, plan.reduction)
    else:
        sources = blocks(source, plan.dtype, length, load=True, store=False)
        for total, block in zip(results, sources, strict=True):
            await plan.reducer(call, block, total, plan.reduction)


def _result_array(source: Array, out: Any) -> Array:
    result = result_array(out, source.dtype, source.shape, source)
    if not np.may_share_memory(source, result):
        return result
    layouts = [(footprint(each).ctypes.data, each.strides, each.dtype) for each in (source, result)]
    if layouts[0] == layouts[1]:
        return source
    if np.shares_memory(source, result):
        raise ValueError("out overlaps x: pass a separate array, or none to reduce in place")
    return result
