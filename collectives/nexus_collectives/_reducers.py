"""The all-reduce algorithms.

Each takes flat, contiguous arrays, and `result` may be `source`. Each gives every rank the same
bytes. The costs are per rank, for p ranks and n bytes.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from nexus_trio.lowlevel import MAX_PAYLOAD, Array, Call

from ._reduction import Reduction

Reducer: TypeAlias = Callable[[Call, Array, Array, Reduction], Awaitable[None]]


async def recursive_doubling(call: Call, source: Array, result: Array, op: Reduction) -> None:
    """Swap everything with the rank at distance 1, 2, 4 and so on. Best for small arrays.

    log p steps, n log p bytes.
    """
    rank, ufunc = call.rank, op.ufunc
    partners = _partners(rank, call.size)
    if rank >= 1 << len(partners):
        await _delegate(call, source, result)
        return
    if (extra := rank + (1 << len(partners))) < call.size:
        source = await _absorb(call, extra, source, result, op)
    for partner in partners:
        for mine, total in zip(_chunks(source), _chunks(result), strict=True):
            if rank > partner:
                await call.send(mine, partner)
                if op.reproducible:
                    ufunc(await call.recv(partner, mine), mine, total)
                else:
                    total[...] = await call.recv(partner, mine)
            elif op.reproducible:
                await call.send(mine, partner)
                ufunc(mine, await call.recv(partner, mine), total)
            else:
                ufunc(mine, await call.recv(partner, mine), total)
                await call.send(total, partner)
        source = result
    op.finish(result)
    if extra < call.size:
        await _send(call, extra, result)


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
            op.ufunc(mine, await call.recv(partner, mine), part[kept][window])
        steps.append((partner, part[kept], part[given]))
        source = part = part[kept]
    op.finish(part)
    for partner, ours, theirs in reversed(steps):
        for outgoing, window in _abreast(ours, theirs):
            await call.send(outgoing, partner)
            theirs[window] = await call.recv(partner, theirs[window])
    if extra < call.size:
        await _send(call, extra, result)


async def ring(call: Call, source: Array, result: Array, op: Reduction) -> None:
    """Pass each segment once round the ring to reduce it, and once more to spread it.

    2(p - 1) steps, 2n(p - 1)/p bytes, on two links only. Best for large arrays on many ranks.
    Two stripes go round together, so that a rank works on one while the other travels.
    """
    rank, size = call.rank, call.size
    left, right = (rank - 1) % size, (rank + 1) % size
    stripes = _stripes(source, size)
    for first in range(0, len(stripes), 2):
        together = stripes[first : first + 2]
        for stripe in together:
            await call.send(source[stripe[rank]], right)
        for step in range(1, 2 * size - 1):
            for stripe in together:
                segment = stripe[(rank - step) % size]
                total = result[segment]
                if step < size:
                    op.ufunc(await call.recv(left, total), source[segment], total)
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
    order = [(call.rank - distance) % call.size for distance in range(call.size)]
    await _scatter_and_gather(call, source, result, op, order)


async def ordered(call: Call, source: Array, result: Array, op: Reduction) -> None:
    """As `direct`, but every element is ``((x0 + x1) + x2) + ...``, whoever computes it."""
    await _scatter_and_gather(call, source, result, op, range(call.size))


async def _scatter_and_gather(
    call: Call, source: Array, result: Array, op: Reduction, order: Sequence[int]
) -> None:
    rank, size = call.rank, call.size
    dests = [(rank + distance) % size for distance in range(1, size)]
    stripes = _stripes(source, size)
    scratch = None
    if order[0] != rank or op.accumulator != source.dtype:
        scratch = np.empty(len(source[stripes[0][0]]), op.accumulator)

    for dest in dests:
        await call.send(source[stripes[0][dest]], dest)
    for index, stripe in enumerate(stripes):
        mine, final = source[stripe[rank]], result[stripe[rank]]
        if scratch is None:
            partial, total = mine, final
        else:
            partial = total = scratch[: len(mine)]
            total[...] = mine if order[0] == rank else await call.recv(order[0], mine)
        for sender in order[1:]:
            op.ufunc(partial, mine if sender == rank else await call.recv(sender, mine), total)
            partial = total
        op.finish(total)
        if total is not final:
            final[...] = total
        # The total goes out while it is in the cache, and the next stripe before we wait.
        await call.send(final, *dests)
        for following in stripes[index + 1 : index + 2]:
            for dest in dests:
                await call.send(source[following[dest]], dest)
        for owner in reversed(dests):
            theirs = result[stripe[owner]]
            theirs[...] = await call.recv(owner, theirs)


def _stripes(array: Array, size: int) -> list[list[slice]]:
    """Cut an array into stripes of one segment for each rank. A segment fits a chunk."""
    stripes = []
    width = size * (MAX_PAYLOAD // array.itemsize)
    for start in range(0, len(array) or 1, width):
        step = -(-min(width, len(array) - start) // size)
        stripes.append([slice(start + i * step, start + (i + 1) * step) for i in range(size)])
    return stripes


def _chunks(array: Array) -> Sequence[Array]:
    if array.nbytes <= MAX_PAYLOAD:
        return (array,)
    step = MAX_PAYLOAD // array.itemsize
    return [array[start : start + step] for start in range(0, len(array), step)]


def _abreast(outgoing: Array, incoming: Array) -> Iterator[tuple[Array, slice]]:
    """Chunks to send, each with the window to receive next. Both partners count the same number."""
    step = MAX_PAYLOAD // outgoing.itemsize
    for start in range(0, max(len(outgoing), len(incoming), 1), step):
        yield outgoing[start : start + step], slice(start, start + step)


# The doubling algorithms run on a power of two of ranks. Each rank beyond that hands its array to
# one of those first, and gets the result from it afterwards: 2 more steps, and n more bytes.


def _partners(rank: int, size: int) -> list[int]:
    return [rank ^ (1 << bit) for bit in range(size.bit_length() - 1)]


async def _delegate(call: Call, source: Array, result: Array) -> None:
    deputy = call.rank - (1 << (call.size.bit_length() - 1))
    await _send(call, deputy, source)
    for chunk in _chunks(result):
        chunk[...] = await call.recv(deputy, chunk)


async def _absorb(call: Call, extra: int, source: Array, result: Array, op: Reduction) -> Array:
    for mine, total in zip(_chunks(source), _chunks(result), strict=True):
        op.ufunc(mine, await call.recv(extra, mine), total)
    return result


async def _send(call: Call, dest: int, array: Array) -> None:
    for chunk in _chunks(array):
        await call.send(chunk, dest)
