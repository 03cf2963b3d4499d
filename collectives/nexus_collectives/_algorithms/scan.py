"""The schedule of `scan` and `exclusive_scan`.

Each algorithm takes one chunk. It fills `through` with the combination up to this rank, and
`before`, if there is one, with that below this rank.
"""

from typing import Any

import numpy as np

from nexus_trio._internal import (
    SCRATCH,
    Copy,
    Recv,
    Reduce,
    Reduction,
    Region,
    Schedule,
    Send,
    Step,
)
from nexus_trio.lowlevel import MAX_PAYLOAD, Network

from .barrier import distances, hear_from_all
from .cache import cached
from .team import Steps, Team


@cached
def scan_schedule(
    network: Network, rank: int, length: int, dtype: np.dtype[Any], op: Reduction, inclusive: bool
) -> Schedule:
    """On the source and the result. Unless it is `inclusive`, it leaves rank 0's result alone."""
    team = Team.of_all(network, rank)
    chunk_length = MAX_PAYLOAD // op.accumulator.itemsize
    algorithm = _double if op.commutes and length <= chunk_length else _pass_along
    source, result = (Region(buffer, 0, length, dtype).split(chunk_length) for buffer in (0, 1))
    steps: list[Step] = []
    for mine, total in zip(source, result, strict=True):
        size = mine.length
        wide, other, spare = (Region(SCRATCH, i * size, size, op.accumulator) for i in range(3))
        answer = total if dtype == op.accumulator else wide
        through, before = (answer, None) if inclusive else (other, answer)
        if dtype != op.accumulator:
            steps.append(Copy(through, mine))
            mine = through
        steps += algorithm(team, mine, through, before, spare)
        if inclusive or rank:
            steps += [Reduce(answer, (answer,), finish=True)] * (op.divisor is not None)
            steps += [Copy(total, answer)] * (answer is not total)
    return Schedule([*steps, *hear_from_all(team)], op)


def _double(
    team: Team, mine: Region, through: Region, before: Region | None, spare: Region
) -> Steps:
    """log p steps, n log p bytes."""
    rank = team.index
    yield Copy(through, mine)
    for distance in distances(team.size):
        if rank + distance < team.size:
            yield Send(through, (rank + distance,))
        if rank < distance:
            continue
        if before is None:
            yield Reduce(through, (rank - distance, through))
            continue
        theirs = before if distance == 1 else spare
        yield Recv(theirs, rank - distance)
        yield Reduce(through, (theirs, through))
        if theirs is not before:
            yield Reduce(before, (theirs, before))


def _pass_along(
    team: Team, mine: Region, through: Region, before: Region | None, spare: Region
) -> Steps:
    """p - 1 steps until the first chunk is through, and n bytes."""
    rank = team.index
    if rank == 0:
        yield Copy(through, mine)
    elif before is None:
        yield Reduce(through, (rank - 1, mine))
    else:
        yield Recv(before, rank - 1)
        yield Reduce(through, (before, mine))
    if rank + 1 < team.size:
        yield Send(through, (rank + 1,))
