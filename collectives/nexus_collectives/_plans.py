"""Which algorithm an all-reduce takes, and how that is fed with blocks."""

import functools
import math
from typing import Any

import attrs
import numpy as np

from nexus_trio.lowlevel import MAX_PAYLOAD, Array, Call, Network

from . import _reducers
from ._blocks import blocks, native
from ._hosts import flat_network, ranks_by_host
from ._reducers import Reducer
from ._reduction import Reduction, resolve_reduction
from ._transfer import FEW_RANKS

ALGORITHMS: dict[str, Reducer] = {
    "recursive_doubling": _reducers.recursive_doubling,
    "halving_doubling": _reducers.halving_doubling,
    "ring": _reducers.ring,
    "direct": _reducers.direct,
    "ordered": _reducers.ordered,
}

_SEND_NO_PARTIAL_RESULTS = (
    _reducers.swap,
    _reducers.swap_unless_on_gpu,
    _reducers.direct,
    _reducers.ordered,
)

_FEW = 8 * 1024  # Bytes of half-precision values that each rank can afford to convert by itself.
_DETOUR = 2**20  # Bytes of a GPU array that may go to host memory and back, to save a step.
_BLOCK = 16 * 2**20  # Bounds the buffer that a strided or half-precision array goes through.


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
        reduction = attrs.evolve(reduction, in_c=False)
        reducer = _reducers.swap if nbytes <= _DETOUR else _reducers.swap_unless_on_gpu
    else:
        reducer = _choose(nbytes, network, widened)
    signature = f"all_reduce({dtype.name}{shape}, op={reduction.name}, algorithm={algorithm})"
    if reducer not in _SEND_NO_PARTIAL_RESULTS:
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
