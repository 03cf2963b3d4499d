"""`all_reduce_many`."""

import functools
import hashlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from nexus_trio import Communicator
from nexus_trio._internal import native, run_schedule
from nexus_trio.lowlevel import Array, Network, as_array, dtype_name, footprint

from ._algorithms.barrier import barrier_schedule
from ._algorithms.table import Plan, make_plan
from ._all_reduce import follow
from ._arguments import Form, check_together
from ._functions import fold_for_all, function_name
from ._operators import Operator, is_function, operator_name

_BUCKET = 2**20  # An array of this size gains nothing from company.


_Layouts = tuple[tuple[np.dtype[Any], tuple[int, ...]], ...]


class _Bucket(NamedTuple):
    plan: Plan
    dtype: np.dtype[Any]
    length: int
    places: list[tuple[int, slice]]  # Which arrays are in it, and where.


async def all_reduce_many(
    comm: Communicator, arrays: Iterable[Any], op: Operator = "sum", *, tag: int = 0
) -> Any:
    """`all_reduce` each of `arrays` in place, in one call, and return them.

    Small arrays of one dtype are copied into buckets of up to 1 MiB, and each bucket costs one
    all-reduce. The arrays must not overlap.
    """
    async with comm.open_call(tag) as call:
        if not isinstance(arrays, list | tuple):
            arrays = list(arrays)
        views = [as_array(each, writable=True) for each in arrays]
        check_together(views)
        layouts = tuple([(view.dtype, view.shape) for view in views])
        if is_function(op):
            _refuse_overlap(list(map(footprint, views)))
            await call.begin(_signature(layouts, function_name(op)))
            await run_schedule(call, barrier_schedule(call.network, call.rank))
            for each, view in zip(arrays, views, strict=True):
                await fold_for_all(call, Form.of(each), view, op, view)
            return arrays
        operator_name(op)  # Checks it, before it is hashed.
        signature, buckets = _plan(layouts, op, call.network)
        if len(buckets) > 1:
            _refuse_overlap(list(map(footprint, views)))
        await call.begin(signature)
        if not buckets:
            await run_schedule(call, barrier_schedule(call.network, call.rank))
        for plan, dtype, length, places in buckets if call.size > 1 else ():
            if len(places) == 1:
                view = views[places[0][0]]
                await follow(call, plan, view, view)
                continue
            fused = np.empty(length, dtype, like=views[0])
            np.concatenate([views[index] for index, _ in places], axis=None, out=fused)
            await follow(call, plan, fused, fused)
            for index, place in places:
                view = views[index]
                view[...] = fused[place].reshape(view.shape)
    return arrays


def _refuse_overlap(views: list[Array]) -> None:
    """Memory that is in two buckets, as tied weights may be, would be reduced twice."""
    unfinished: list[tuple[int, int]] = []
    for (low, high), index in sorted((byte_bounds(view), i) for i, view in enumerate(views)):
        unfinished = [(end, other) for end, other in unfinished if end > low]
        for _, other in unfinished:
            if np.shares_memory(views[other], views[index]):
                raise ValueError(f"arrays {other} and {index} share memory: pass it only once")
        unfinished.append((high, index))


@functools.lru_cache(maxsize=64)
def _plan(layouts: _Layouts, op: Operator, network: Network) -> tuple[str, list[_Bucket]]:
    groups: list[tuple[np.dtype[Any], list[tuple[int, slice]]]] = []
    filling: dict[np.dtype[Any], list[tuple[int, slice]]] = {}
    for index, (given, shape) in enumerate(layouts):
        dtype, length = native(given), math.prod(shape)
        places = filling.get(dtype)
        if places is None or (places[-1][1].stop + length) * dtype.itemsize > _BUCKET:
            groups.append((dtype, places := []))
            if length * dtype.itemsize < _BUCKET:
                filling[dtype] = places
        start = places[-1][1].stop if places else 0
        places.append((index, slice(start, start + length)))

    buckets = []
    for dtype, places in groups:
        length = places[-1][1].stop
        buckets.append(
            _Bucket(make_plan(dtype, (length,), op, "auto", network), dtype, length, places)
        )
    return _signature(layouts, operator_name(op)), buckets


def _signature(layouts: _Layouts, op: str) -> str:
    """All the layouts would not fit one, so a digest stands for the later ones."""
    names = [f"{dtype_name(dtype)}{shape}" for dtype, shape in layouts]
    digest = hashlib.blake2b(" ".join(names).encode(), digest_size=8).hexdigest()
    total = sum(math.prod(shape) for _, shape in layouts)
    shown = (
        names
        if len(names) <= 3
        else [*names[:3], f"and {len(names) - 3} more: {total} elements in all, {digest}"]
    )
    return f"all_reduce_many([{', '.join(shown)}], op={op})"
