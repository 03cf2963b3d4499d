"""The schedules of `all_gather` and `gather`. The ranks' arrays have one dtype, and any lengths."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from nexus_trio._internal import NOTHING, SCRATCH, Copy, Recv, Region, Schedule, Send, Step
from nexus_trio.lowlevel import MAX_PAYLOAD, Network

from .barrier import distances
from .cache import cached
from .team import FEW_RANKS, Steps, Team, ranks_by_host
from .transfer import transfer
from .trees import binomial, binomial_subtree, stream_down, tree_for


def fits_a_tree(size: int, nbytes: int) -> bool:
    """Whether passing the arrays through other ranks saves more steps than it costs in copies."""
    return size > 3 and nbytes <= MAX_PAYLOAD


@cached
def all_gather_schedule(
    network: Network, rank: int, lengths: tuple[int, ...], dtype: np.dtype[Any]
) -> Schedule:
    """On an array for each rank. Each rank holds its own, and the others are filled in."""
    regions = [Region(buffer, 0, length, dtype) for buffer, length in enumerate(lengths)]
    return Schedule(_share(Team.of_all(network, rank), regions))


@cached
def rows_schedule(network: Network, rank: int, length: int, dtype: np.dtype[Any]) -> Schedule:
    """The same on one array, with a row of `length` for each rank."""
    team = Team.of_all(network, rank)
    return Schedule(_share(team, [Region(0, row * length, length, dtype) for row in team.ranks]))


def _share(team: Team, regions: Sequence[Region]) -> Steps:
    if (hosts := ranks_by_host(team.network)) is not None:
        yield from _share_in_two_levels(team, regions, hosts)
    elif team.size <= FEW_RANKS and team.network.neighbours is None:
        others = {team.ranks[each]: regions[each] for each in team.others}
        yield from transfer([(regions[team.index], list(others))], others)
    elif sum(each.nbytes for each in regions) <= MAX_PAYLOAD:
        yield from _disseminate(team, regions)
    else:
        for hop in range(team.size - 1):
            outgoing, incoming = regions[team.index - hop], regions[team.index - hop - 1]
            yield from transfer(
                [(outgoing, [team.at_distance(1)])], {team.at_distance(-1): incoming}
            )


def _disseminate(team: Team, regions: Sequence[Region]) -> Steps:
    """Bruck's algorithm: what a rank holds doubles in each step. It is kept in one piece."""
    mine_first = [*regions[team.index :], *regions[: team.index]]
    packed = _Packed(mine_first)
    yield Copy(packed.run(0, 1), mine_first[0])
    for held in distances(team.size):
        count = min(held, team.size - held)
        yield Send(packed.run(0, count), (team.at_distance(-held),))
        yield Recv(packed.run(held, count), team.at_distance(held))
    yield from packed.unpack()


def _share_in_two_levels(team: Team, regions: Sequence[Region], hosts: list[list[int]]) -> Steps:
    """Each array crosses into each other host once."""
    local = next(each for each in hosts if team.index in each)
    within = team.among(local)
    yield from _share(within, [regions[each] for each in local])
    for index in range(max(map(len, hosts))):
        nothing = NOTHING._replace(dtype=regions[0].dtype)
        turn = [regions[each[index]] if index < len(each) else nothing for each in hosts]
        if within.index == 0:
            yield from _share(team.among([each[0] for each in hosts]), turn)
        for host, region in zip(hosts, turn, strict=True):
            if host is not local:
                yield from stream_down(tree_for(region.nbytes, within, 0), region)


@cached
def gather_schedule(
    rank: int, root: int, lengths: tuple[int, ...], dtype: np.dtype[Any]
) -> Schedule:
    """At the root, on an array for each rank. Elsewhere, on the rank's own."""
    size = len(lengths)
    regions = [Region(r if rank == root else 0, 0, lengths[r], dtype) for r in range(size)]
    if not fits_a_tree(size, sum(lengths) * dtype.itemsize):
        if rank != root:
            return Schedule(transfer([(regions[rank], [root])], {}))
        return Schedule(transfer([], {r: regions[r] for r in range(size) if r != root}))
    node, subtree = binomial(rank, size, root), binomial_subtree(rank, size, root)
    packed = _Packed([regions[each] for each in subtree])
    steps: list[Step] = [Copy(packed.run(0, 1), regions[rank])]
    for child in reversed(node.children):
        theirs = packed.run(subtree.index(child), len(binomial_subtree(child, size, root)))
        steps.append(Recv(theirs, child))
    if node.parent is None:
        return Schedule([*steps, *packed.unpack()])
    return Schedule([*steps, Send(packed.run(0, len(subtree)), (node.parent,))])


class _Packed:
    """Room for some regions, one after another, in the scratch buffer. The first is this rank's."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = regions
        self._starts = [0, *accumulate(each.length for each in regions)]

    def run(self, first: int, count: int) -> Region:
        start, stop = self._starts[first], self._starts[first + count]
        return Region(SCRATCH, start, stop - start, self._regions[0].dtype)

    def unpack(self) -> Steps:
        for index in range(1, len(self._regions)):
            yield Copy(self._regions[index], self.run(index, 1))
