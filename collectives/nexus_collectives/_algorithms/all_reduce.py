"""The all-reduce algorithms. `result` may be the same memory as `source`.

Each gives every rank the same bytes. In most, one rank computes each element for all. The steps are
explained in `nexus_trio/_schedule/steps.py`. Among a `Reduce`'s operands, an int stands for the
next chunk from that rank.
"""

from collections.abc import Callable
from typing import TypeAlias

from nexus_trio._internal import Recv, Reduce, Region, Send
from nexus_trio.lowlevel import MAX_PAYLOAD

from .team import Steps, Team
from .trees import insert, reduce_up, stream_down, tree_for

Algorithm: TypeAlias = Callable[[Team, Region, Region], Steps]

# Two chunks of this size are under way to a rank, so that it works on one while the other travels.
# Smaller ones cost more system calls over TCP, and larger ones fall out of the processor's cache.
_CHUNK = MAX_PAYLOAD // 2
_LEAST_CHUNK = 32 * 1024
_FOUR_PACKETS = 252 * 1024  # With its head, on loopback. `_CHUNK` would take a fifth.

# On one host, an array that is larger than the cache goes a tenth faster in stripes that are not.
# With its head, a segment of this size still fits two packets on loopback.
_LARGE_ARRAY, _SMALL_SEGMENT = 4 * 2**20, 124 * 1024


def one_shot(team: Team, source: Region, result: Region) -> Steps:
    """Send everything to every rank, and all combine it in rank order. Best on two ranks.

    1 step, n(p - 1) bytes. Every rank computes every element, so the operator must be
    `reproducible`. No partial result travels.
    """
    others = tuple(team.ranks[each] for each in team.others)
    most = _CHUNK if team.network.shares_memory else _FOUR_PACKETS
    nbytes = min(max(-(-source.length // 2) * source.dtype.itemsize, _LEAST_CHUNK), most)
    length = -(-nbytes // source.dtype.itemsize)
    chunks = source.split(length)
    yield Send(chunks[0], others)
    for index, total in enumerate(result.split(length)):
        if index + 1 < len(chunks):
            yield Send(chunks[index + 1], others)
        operands = insert(chunks[index], team.index, others)
        yield Reduce(total, operands, finish=True, is_replicated=True)


def recursive_doubling(team: Team, source: Region, result: Region) -> Steps:
    """Swap everything with the rank at distance 1, 2, 4 and so on. Best for small arrays.

    log p steps, n log p bytes. Every rank computes every element, with the operands in the same
    order, so the operator must be `reproducible`.
    """
    partners, extra = _partners(team), _extra(team)
    for mine, total in zip(source.chunks(), result.chunks(), strict=True):
        if _is_extra(team):
            yield from _delegate(team, mine, total)
            continue
        if extra is not None:
            yield Reduce(total, (mine, extra))
            mine = total
        for index in partners:
            partner = team.ranks[index]
            yield Send(mine, (partner,))
            operands = (mine, partner) if team.index < index else (partner, mine)
            yield Reduce(total, operands, finish=index == partners[-1], is_replicated=True)
            mine = total
        if extra is not None:
            yield Send(total, (extra,), may_lend=True)


def halving_doubling(team: Team, source: Region, result: Region) -> Steps:
    """Swap half of what is left with each partner in turn, then gather the same way back.

    2 log p steps, 2n bytes. Best for medium arrays on many ranks.
    """
    if _is_extra(team):
        yield from _delegate(team, source, result)
        return
    partners, extra = _partners(team), _extra(team)
    if extra is not None:
        for mine, total in zip(source.chunks(), result.chunks(), strict=True):
            yield Reduce(total, (mine, extra))
        source = result
    length = MAX_PAYLOAD // source.dtype.itemsize
    part, way_back = result, []
    for index in partners:
        partner = team.ranks[index]
        # The halves differ in length by one at most, and both partners count the longer's chunks.
        low, high = (0, part.length // 2), (part.length // 2, part.length - part.length // 2)
        kept, given = (low, high) if team.index < index else (high, low)
        starts = range(0, high[1] or 1, length)
        for start in starts:
            yield Send(source.part(*given).part(start, length), (partner,), may_lend=True)
            mine, total = (each.part(*kept).part(start, length) for each in (source, part))
            yield Reduce(total, (mine, partner), finish=index == partners[-1])
        way_back.append((partner, starts, part.part(*kept), part.part(*given)))
        source = part = part.part(*kept)
    for partner, starts, ours, theirs in reversed(way_back):
        for start in starts:
            yield Send(ours.part(start, length), (partner,), may_lend=True)
            yield Recv(theirs.part(start, length), partner)
    if extra is not None:
        yield from (Send(chunk, (extra,), may_lend=True) for chunk in result.chunks())


def ring(team: Team, source: Region, result: Region) -> Steps:
    """Pass each segment once round the ring to reduce it, and once more to spread it.

    2(p - 1) steps, 2n(p - 1)/p bytes, on two links only. Best for large arrays on many ranks.
    Two stripes go round together, so that a rank works on one while the other travels.
    """
    index, size = team.index, team.size
    left, right = team.at_distance(-1), (team.at_distance(1),)
    stripes = list(zip(_stripes(source, team), _stripes(result, team), strict=True))
    for first in range(0, len(stripes), 2):
        together = stripes[first : first + 2]
        for mine, _ in together:
            yield Send(mine[index], right, may_lend=True)
        for hop in range(1, 2 * size - 1):
            segment = (index - hop) % size
            for mine, totals in together:
                if hop < size:
                    yield Reduce(totals[segment], (left, mine[segment]), finish=hop == size - 1)
                else:
                    yield Recv(totals[segment], left)
                if hop < 2 * size - 2:
                    yield Send(totals[segment], right, may_lend=True)


def direct(team: Team, source: Region, result: Region) -> Steps:
    """Send each segment straight to the rank that owns it, which sends its total to all.

    2 steps, 2n(p - 1)/p bytes, on p - 1 links. Best for large arrays on few ranks. No partial
    result travels, so half-precision values go as they are and still add up in float32.
    """
    return _scatter_and_gather(team, source, result, place=0)


def ordered(team: Team, source: Region, result: Region) -> Steps:
    """As `direct`, but every element is ``((x0 + x1) + x2) + ...``, whoever computes it."""
    return _scatter_and_gather(team, source, result, place=team.index)


def tree(team: Team, source: Region, result: Region) -> Steps:
    """Reduce up a tree and stream the total down it. On a sparse topology it needs no relay.

    Twice the tree's depth in steps, and n bytes on each of a rank's edges.
    """
    node = tree_for(source.nbytes, team, 0)
    for mine, total in zip(source.chunks(), result.chunks(), strict=True):
        yield from reduce_up(node, mine, total, finish=True)
    yield from stream_down(node, result)


def two_levels(
    hosts: list[list[int]], between: Algorithm, team: Team, source: Region, result: Region
) -> Steps:
    """Reduce to one rank of each host, run `between` among those, and spread the total within."""
    local = team.among(next(each for each in hosts if team.index in each))
    node = tree_for(source.nbytes, local, 0)
    for mine, total in zip(source.chunks(), result.chunks(), strict=True):
        yield from reduce_up(node, mine, total, finish=False)
    if local.index == 0:
        yield from between(team.among([each[0] for each in hosts]), result, result)
    yield from stream_down(node, result)


def _scatter_and_gather(team: Team, source: Region, result: Region, place: int) -> Steps:
    """`place` is where this rank's own segment comes among the operands."""
    others = tuple(team.ranks[each] for each in team.others)
    stripes = _stripes(source, team)

    def scatter(stripe: list[Region]) -> Steps:
        return (Send(stripe[each], (team.ranks[each],), may_lend=True) for each in team.others)

    yield from scatter(stripes[0])
    for index, totals in enumerate(_stripes(result, team)):
        operands = insert(stripes[index][team.index], place, others)
        yield Reduce(totals[team.index], operands, finish=True)
        yield Send(totals[team.index], others, may_lend=True)  # While it is still in the cache.
        if index + 1 < len(stripes):
            yield from scatter(stripes[index + 1])
        for each in team.others:
            yield Recv(totals[each], team.ranks[each])


def _stripes(region: Region, team: Team) -> list[list[Region]]:
    """Cut a region into stripes of one segment for each rank. A segment fits a chunk."""
    is_large_on_one_host = region.nbytes > _LARGE_ARRAY and len(set(team.network.hosts)) == 1
    nbytes, size = _SMALL_SEGMENT if is_large_on_one_host else _CHUNK, team.size
    stripes = []
    for stripe in region.split(size * max(nbytes // region.dtype.itemsize, 1)):
        length = -(-stripe.length // size)
        stripes.append([stripe.part(index * length, length) for index in range(size)])
    return stripes


# The doubling algorithms run on a power of two of ranks. Each *extra* rank beyond that hands its
# array to one of those first, and gets the result from it afterwards: 2 more steps, n more bytes.


def _power_of_two(team: Team) -> int:
    return 1 << (team.size.bit_length() - 1)


def _partners(team: Team) -> list[int]:
    return [team.index ^ (1 << bit) for bit in range(team.size.bit_length() - 1)]


def _is_extra(team: Team) -> bool:
    return team.index >= _power_of_two(team)


def _extra(team: Team) -> int | None:
    """The rank that this one stands in for."""
    index = team.index + _power_of_two(team)
    return team.ranks[index] if index < team.size else None


def _delegate(team: Team, source: Region, result: Region) -> Steps:
    deputy = team.at_distance(-_power_of_two(team))
    yield from (Send(chunk, (deputy,), may_lend=True) for chunk in source.chunks())
    yield from (Recv(chunk, deputy) for chunk in result.chunks())
