"""The schedules by which ranks only hear from each other."""

import numpy as np

from nexus_trio._internal import NOTHING, Recv, Reduce, Region, Schedule, Send
from nexus_trio.lowlevel import Network

from .._operators import resolve_reduction
from .cache import cached
from .team import Steps, Team
from .trees import report_up, stream_down, tree_for


def distances(size: int) -> list[int]:
    """1, 2, 4 and so on, below `size`."""
    return [1 << bit for bit in range((size - 1).bit_length())]


def hear_from_all(team: Team) -> Steps:
    """Dissemination: each rank signals the one at each of the `distances`. log p steps, no bytes.

    On a sparse topology, the word goes up a tree of direct links and down again.
    """
    if team.network.neighbours is not None:
        node = tree_for(0, team, 0)
        yield from report_up(node)
        yield from stream_down(node)
        return
    for distance in distances(team.size):
        yield Send(NOTHING, (team.at_distance(distance),))
        yield Recv(NOTHING, team.at_distance(-distance))


@cached
def barrier_schedule(network: Network, rank: int) -> Schedule:
    """On no array."""
    return Schedule(hear_from_all(Team.of_all(network, rank)))


@cached
def vote_schedule(size: int, rank: int) -> Schedule:
    """On one bool, which becomes true if any rank's is. It is dissemination too."""
    ballot = Region(0, 0, 1, np.dtype(bool))
    steps: list[Send | Reduce] = []
    for distance in distances(size):
        steps.append(Send(ballot, ((rank + distance) % size,)))
        steps.append(Reduce(ballot, (ballot, (rank - distance) % size)))
    return Schedule(steps, resolve_reduction("or", ballot.dtype, size))
