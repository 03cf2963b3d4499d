"""The all-reduce algorithms.

Each takes flat, contiguous arrays, and `result` may be `source`. Each gives every rank the same
bytes. In most, one rank computes each element for all. Those in which several do use numpy on every
rank, since a GPU may differ from it in subnormal numbers, the sign of zero and the bits of a NaN.

The costs are per rank, for p ranks and n bytes.
"""

import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeAlias

import numpy as np

from nexus_trio.lowlevel import MAX_PAYLOAD, Array, Call, GpuArray

from ._hosts import Among, spans_hosts
from ._nans import unify_nans
from ._reduction import Reduction
from ._trees import reduce_up, stream_down, tree_for

Reducer: TypeAlias = Callable[[Call, Array, Array, Reduction], Awaitable[None]]


async def swap(call: Call, source: Array, result: Array, op: Reduction) -> None:
    """For two ranks: swap everything, and both combine it, with the operands in the same order.

    1 step, n bytes. No partial result travels, so half-precision values go as they are. `op` must
    be `reproducible`.
    """
    if isinstance(source, GpuArray):
        await _in_host_memory(swap, call, source, result, op)
        return
    other = 1 - call.rank
    for chunk in _slices(len(source), source.itemsize):
        mine = source[chunk]
        await call.send(mine, other)
        theirs = await call.recv(other, mine)
        op.combine([mine, theirs] if other else [theirs, mine], result[chunk])
        if spans_hosts(call.network):
            unify_nans(result[chunk])


async def swap_unless_on_gpu(call: Call, source: Array, result: Array, op: Reduction) -> None:
    """`swap`, or `direct` if either rank's array is on a GPU. Finding out takes 1 more step."""
    other, on_gpu = 1 - call.rank, np.array([isinstance(source, GpuArray)])
    await call.send(on_gpu, other)
    on_gpu |= await call.recv(other, on_gpu)
    await (direct if on_gpu[0] else swap)(call, source, result, op)


async def recursive_doubling(call: Call, source: Array, result: Array, op: Reduction) -> None:
    """Swap everything with the rank at distance 1, 2, 4 and so on. Best for small arrays.

    log p steps, n log p bytes. Every rank computes every element, so an `op` that is not
    `reproducible` goes by `halving_doubling`, in which only one does.
    """
    if not op.reproducible:
        await halving_doubling(call, source, result, op)
        return
    if source.nbytes > MAX_PAYLOAD:
        for mine, total in zip(_chunks(source), _chunks(result), strict=True):
            await recursive_doubling(call, mine, total, op)
        return
    if isinstance(source, GpuArray):
        await _in_host_memory(recursive_doubling, call, source, result, op)
        return
    rank = call.rank
    partners = _partners(rank, call.size)
    if rank >= 1 << len(partners):
        await _delegate(call, source, result)
        return
    if (extra := rank + (1 << len(partners))) < call.size:
        source = await _absorb(call, extra, source, result, op)
    for partner in partners:
        await call.send(source, partner)
        theirs = await call.recv(partner, source)
        # Both compute it, with the operands in the same order.
        source = op.fold((source, theirs) if rank < partner else (theirs, source), result)
    op.finish(result)
    if spans_hosts(call.network):
        unify_nans(result)
    if extra < call.size:
        await call.send(result, extra)


async def halving_doubling(call: Call, source: Array, result: Array, op: Reduction) -> None:
    """Swap half of what is left with each partner in turn, then gather the same way back.

    2 log p steps, 2n bytes. Best for medium arrays on many ranks.
    """
    rank = call.rank
    partners = _partners(rank, call.size)
    if rank >= 1 << len(partners):
        await _delegate(call, source, result)
        return
    if (extra := rank + (1 << len(partners))) < call.size:
        source = await _absorb(call, extra, source, result, op)
    part, steps = result, []
    for partner in partners:
        # The halves overlap by no element, and differ in length by one at most.
        low, high = slice(len(part) // 2), slice(len(part) // 2, None)
        kept, given = (low, high) if rank < partner else (high, low)
        for outgoing, window in _abreast(source[given], part[kept]):
            await call.send(outgoing, partner)
            mine = source[kept][window]
            op.ufunc(mine, await call.recv(partner, mine), out=part[kept][window])
        steps.append((partner, part[kept], part[given]))
        source = part = part[kept]
    op.finish(part)
    for partner, ours, theirs in reversed(steps):
        for outgoing, window in _abreast(ours, theirs):
            await call.send(outgoing, partner)
            theirs[window] = await call.recv(partner, theirs[window])
    if extra < call.size:
        for chunk in _chunks(result):
            await call.send(chunk, extra)


async def ring(call: Call, source: Array, result: Array, op: Reduction) -> None:
    """Pass each segment once round the ring to reduce it, and once more to spread it.

    2(p - 1) steps, 2n(p - 1)/p bytes, on two links only. Best for large arrays on many ranks.
    Two stripes go round together, so that a rank works on one while the other travels.
    """
    rank, size = call.rank, call.size
    left, right = (rank - 1) % size, (rank + 1) % size
    stripes = _stripes(len(source), source.itemsize, size)
    for first in range(0, len(stripes), 2):
        together = stripes[first : first + 2]
        for stripe in together:
            await call.send(source[stripe[rank]], right)
        for step in range(1, 2 * size - 1):
            for stripe in together:
                segment = stripe[(rank - step) % size]
                total = result[segment]
                if step < size:
                    op.ufunc(await call.recv(left, total), source[segment], out=total)
                else:
                    total[...] = await call.recv(left, total)
                if step == size - 1:
                    op.finish(total)
                if step < 2 * size - 2:
                    await call.send(total, right)


async def direct(call: Call, source: Array, result: Array, op: Reduction) -> None:
    """Send each segment straight to the rank that owns it, which sends its total to all.

    2 steps, 2n(p - 1)/p bytes, on p - 1 links. Best for large arrays on few ranks. No partial
    result travels, so half-precision values go as they are and still add up in float32.
    """
    await _scatter_and_gather(call, source, result, op, 0)


async def ordered(call: Call, source: Array, result: Array, op: Reduction) -> None:
    """As `direct`, but every element is ``((x0 + x1) + x2) + ...``, whoever computes it."""
    await _scatter_and_gather(call, source, result, op, call.rank)


async def tree(call: Call, source: Array, result: Array, op: Reduction) -> None:
    """Reduce up a tree and stream the total down it. On a sparse topology it needs no relay.

    Twice the tree's depth in steps, and n bytes on each of a rank's edges.
    """
    node = tree_for(source.nbytes, call, 0)
    await reduce_up(call, node, 0, source, result if node.parent is None else None, op)
    await stream_down(call, node, result)


async def two_levels(
    hosts: list[list[int]],
    between: Reducer,
    call: Call,
    source: Array,
    result: Array,
    op: Reduction,
) -> None:
    """Reduce to one rank of each host, run `between` among those, and spread the total within."""
    local = Among(call, next(ranks for ranks in hosts if call.rank in ranks))
    node = tree_for(source.nbytes, local, 0)
    await reduce_up(local, node, 0, source, None if local.rank else result, op, finish=False)
    if local.rank == 0:
        await between(Among(call, [ranks[0] for ranks in hosts]), result, result, op)
    await stream_down(local, node, result)


async def _in_host_memory(
    reducer: Reducer, call: Call, source: GpuArray, result: Array, op: Reduction
) -> None:
    values = await source.download()
    await reducer(call, values, values, op)
    result[...] = values


async def _scatter_and_gather(
    call: Call, source: Array, result: Array, op: Reduction, place: int
) -> None:
    """`place` is where this rank's own segment comes among the operands."""
    rank = call.rank
    others = [other for other in range(call.size) if other != rank]
    for stripe in _stripes(len(source), source.itemsize, call.size):
        for other in others:
            await call.send(source[stripe[other]], other)
        mine, final = source[stripe[rank]], result[stripe[rank]]
        operands = await call.recv_each(others, [mine] * len(others))
        operands.insert(place, mine)
        op.combine(operands, final)
        await call.send(final, *others)  # While it is still in the cache.
        places = [result[stripe[other]] for other in others]
        for segment, chunk in zip(places, await call.recv_each(others, places), strict=True):
            segment[...] = chunk


@functools.lru_cache(maxsize=256)
def _stripes(length: int, itemsize: int, size: int) -> list[list[slice]]:
    """Cut an array into stripes of one segment for each rank. A segment fits a chunk."""
    stripes = []
    width = size * (MAX_PAYLOAD // itemsize)
    for start in range(0, length or 1, width):
        step = -(-min(width, length - start) // size)
        stripes.append([slice(start + i * step, start + (i + 1) * step) for i in range(size)])
    return stripes


@functools.lru_cache(maxsize=256)
def _slices(length: int, itemsize: int) -> list[slice]:
    step = MAX_PAYLOAD // itemsize
    return [slice(start, start + step) for start in range(0, length or 1, step)]


def _chunks(array: Array) -> list[Array]:
    return [array[chunk] for chunk in _slices(len(array), array.itemsize)]


def _abreast(outgoing: Array, incoming: Array) -> Iterator[tuple[Array, slice]]:
    """Chunks to send, each with the window to receive next. Both partners count the same number."""
    step = MAX_PAYLOAD // outgoing.itemsize
    for start in range(0, max(len(outgoing), len(incoming), 1), step):
        yield outgoing[start : start + step], slice(start, start + step)


# The doubling algorithms run on a power of two of ranks. Each rank beyond that hands its array to
# one of those first, and gets the result from it afterwards: 2 more steps, and n more bytes.


@functools.lru_cache(maxsize=256)
def _partners(rank: int, size: int) -> list[int]:
    return [rank ^ (1 << bit) for bit in range(size.bit_length() - 1)]


async def _delegate(call: Call, source: Array, result: Array) -> None:
    deputy = call.rank - (1 << (call.size.bit_length() - 1))
    for chunk in _chunks(source):
        await call.send(chunk, deputy)
    for chunk in _chunks(result):
        chunk[...] = await call.recv(deputy, chunk)


async def _absorb(call: Call, extra: int, source: Array, result: Array, op: Reduction) -> Array:
    for mine, total in zip(_chunks(source), _chunks(result), strict=True):
        op.ufunc(mine, await call.recv(extra, mine), out=total)
    return result
