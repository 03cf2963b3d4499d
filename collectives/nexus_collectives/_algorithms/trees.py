"""Trees over the members of a team, and the passes that rooted collectives make along them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from nexus_trio._internal import NOTHING, Recv, Reduce, Region, Send
from nexus_trio.lowlevel import MAX_PAYLOAD, Network

from .team import Steps, Team, ranks_by_host


class TreeNode(NamedTuple):
    """One rank's place in a tree."""

    parent: int | None
    children: list[int]  # The one with the largest subtree first.


@functools.lru_cache(maxsize=1024)
def binomial(rank: int, size: int, root: int) -> TreeNode:
    """log p levels. Each subtree is a run of ranks, counting round from the root."""
    place = (rank - root) % size
    span = place & -place if place else 1 << (size - 1).bit_length()
    distances = [span >> shift for shift in range(1, span.bit_length())]
    children = [(rank + distance) % size for distance in distances if place + distance < size]
    return TreeNode((rank - span) % size if place else None, children)


def binomial_subtree(rank: int, size: int, root: int) -> list[int]:
    place = (rank - root) % size
    count = min(place & -place, size - place) if place else size
    return [(rank + distance) % size for distance in range(count)]


def tree_for(nbytes: int, team: Team, root: int) -> TreeNode:
    """The tree along which to move that many bytes to or from the member at index `root`."""
    parent, children = _tree(team.network, team.index, root, min(nbytes // MAX_PAYLOAD, team.size))
    ranks = team.ranks
    return TreeNode(None if parent is None else ranks[parent], [ranks[child] for child in children])


@functools.lru_cache(maxsize=1024)
def _tree(network: Network, rank: int, root: int, chunk_count: int) -> TreeNode:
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
    return TreeNode(outer.parent, outer.children + inner.children)


def _within(ranks: Sequence[int], rank: int, root: int, chunk_count: int) -> TreeNode:
    """A binomial tree; or, for enough chunks to fill it, a chain, in which no rank sends twice."""
    place, top, size = ranks.index(rank), ranks.index(root), len(ranks)
    if chunk_count < size:
        parent, children = binomial(place, size, top)
    else:
        following = (place + 1) % size
        parent, children = (None if place == top else place - 1), [following] * (following != top)
    return TreeNode(None if parent is None else ranks[parent], [ranks[child] for child in children])


def _breadth_first(neighbours: Sequence[frozenset[int]], rank: int, root: int) -> TreeNode:
    """A tree of direct links. Where a subgroup falls apart, each piece hangs from the root."""
    parents: dict[int, int | None] = {}
    for start in [root, *range(len(neighbours))]:
        if start not in parents:
            parents[start] = None if start == root else root
            for reached in (frontier := [start]):
                new = sorted(neighbours[reached] - parents.keys())
                parents |= dict.fromkeys(new, reached)
                frontier += new
    return TreeNode(parents[rank], [child for child, parent in parents.items() if parent == rank])


def report_up(node: TreeNode) -> Steps:
    """When this is over at the root, every rank has entered the call."""
    for child in reversed(node.children):
        yield Recv(NOTHING, child)
    if node.parent is not None:
        yield Send(NOTHING, (node.parent,))


def stream_down(node: TreeNode, region: Region = NOTHING) -> Steps:
    """Copy the root's region to all, a chunk at a time. With no region, only give the word."""
    for chunk in region.chunks():
        if node.parent is not None:
            yield Recv(chunk, node.parent)
        if node.children:
            yield Send(chunk, tuple(node.children), may_lend=True)


def insert(mine: Region, place: int, ranks: Sequence[int]) -> tuple[Region | int, ...]:
    """The operands of a reduction in which this rank's region comes at `place`."""
    return (*ranks[:place], mine, *ranks[place:])


def reduce_up(
    node: TreeNode, mine: Region, total: Region, *, finish: bool, place: int = 0
) -> Steps:
    """Combine one chunk on its way to the root, whose `total` it fills.

    `mine` comes at `place` among the children's chunks. A leaf leaves its `total` alone.
    """
    if node.children or node.parent is None:
        yield Reduce(
            total, insert(mine, place, node.children), finish=finish and node.parent is None
        )
        mine = total
    if node.parent is not None:
        yield Send(mine, (node.parent,), may_lend=True)
