"""Trees over the ranks of a call, and the passes that rooted collectives make along them."""

import functools
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from nexus_trio.lowlevel import MAX_PAYLOAD, Array, Call, Network

from ._blocks import NOTHING, blocks, chunks
from ._hosts import ranks_by_host
from ._reduction import Reduction


class Node(NamedTuple):
    """One rank's place in a tree."""

    parent: int | None
    children: list[int]  # The one with the largest subtree first.


@functools.lru_cache(maxsize=1024)
def binomial(rank: int, size: int, root: int) -> Node:
    """log p levels. Each subtree is a run of ranks, counting round from the root."""
    place = (rank - root) % size
    span = place & -place if place else 1 << (size - 1).bit_length()
    distances = [span >> shift for shift in range(1, span.bit_length())]
    children = [(rank + distance) % size for distance in distances if place + distance < size]
    return Node((rank - span) % size if place else None, children)


def binomial_subtree(rank: int, size: int, root: int) -> list[int]:
    place = (rank - root) % size
    count = min(place & -place, size - place) if place else size
    return [(rank + distance) % size for distance in range(count)]


def tree_for(nbytes: int, call: Call, root: int) -> Node:
    """The tree along which to move that many bytes to or from `root`."""
    return _tree(call.network, call.rank, root, min(nbytes // MAX_PAYLOAD, call.size))


@functools.lru_cache(maxsize=1024)
def _tree(network: Network, rank: int, root: int, chunk_count: int) -> Node:
    if network.neighbours is not None:
        return _breadth_first(network.neighbours, rank, root)
    hosts = ranks_by_host(network)
    if hosts is None:
        return _within(range(len(network.hosts)), rank, root, chunk_count)
    # One rank of each host is in the tree between hosts, and is the root of a tree within its own.
    leaders = [root if root in ranks else ranks[0] for ranks in hosts]
    local, leader = next(pair for pair in zip(hosts, leaders, strict=True) if rank in pair[0])
    inner = _within(local, rank, leader, chunk_count)
    if rank != leader:
        return inner
    outer = _within(leaders, rank, root, chunk_count)
    return Node(outer.parent, outer.children + inner.children)


def _within(ranks: Sequence[int], rank: int, root: int, chunk_count: int) -> Node:
    """A binomial tree; or, for enough chunks to fill it, a chain, in which no rank sends twice."""
    place, top, size = ranks.index(rank), ranks.index(root), len(ranks)
    if chunk_count < size:
        parent, children = binomial(place, size, top)
    else:
        following = (place + 1) % size
        parent, children = (None if place == top else place - 1), [following] * (following != top)
    return Node(None if parent is None else ranks[parent], [ranks[child] for child in children])


def _breadth_first(neighbours: Sequence[frozenset[int]], rank: int, root: int) -> Node:
    """A tree of direct links. Where a subgroup falls apart, each piece hangs from the root."""
    parents: dict[int, int | None] = {}
    for start in [root, *range(len(neighbours))]:
        if start not in parents:
            parents[start] = None if start == root else root
            for reached in (frontier := [start]):
                new = sorted(neighbours[reached] - parents.keys())
                parents |= dict.fromkeys(new, reached)
                frontier += new
    return Node(parents[rank], [child for child, parent in parents.items() if parent == rank])


async def report_up(call: Call, node: Node) -> None:
    """When this returns at the root, every rank has entered the call."""
    for child in reversed(node.children):
        await call.recv(child, NOTHING)
    if node.parent is not None:
        await call.send(NOTHING, node.parent)


async def stream_down(call: Call, node: Node, array: Array = NOTHING) -> None:
    """Copy the root's array to all, a chunk at a time. With no array, only give the word."""
    is_root = node.parent is None
    for chunk in chunks(array, load=is_root, store=not is_root):
        if node.parent is not None:
            chunk[...] = await call.recv(node.parent, chunk)
        await call.send(chunk, *node.children)


async def reduce_up(
    call: Call,
    node: Node,
    place: int,
    source: Array,
    result: Array | None,
    op: Reduction,
    *,
    finish: bool = True,
) -> None:
    """Fill the root's `result`. This rank's operand comes at `place` among its
    children's, and the root's `result` may be its `source`."""
    length = MAX_PAYLOAD // op.accumulator.itemsize
    scratch = np.empty(min(length, source.size), op.accumulator, like=source)
    sources = blocks(source, op.accumulator, length, load=True, store=False)
    totals = (
        () if result is None else blocks(result, op.accumulator, length, load=False, store=True)
    )
    for mine, total in zip_longest(sources, totals):
        operands = await call.recv_each(node.children, [mine] * len(node.children))
        operands.insert(place, mine)
        if node.parent is None:
            op.fold(operands, total)
            if finish:
                op.finish(total)
        else:
            partial = op.fold(operands, scratch[: len(mine)]) if node.children else mine
            await call.send(partial, node.parent)
