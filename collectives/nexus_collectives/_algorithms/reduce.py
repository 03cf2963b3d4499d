"""The schedules of `reduce` and `reduce_scatter`."""

from itertools import pairwise, zip_longest
from typing import Any

import numpy as np

from nexus_trio._internal import SCRATCH, Copy, Reduce, Reduction, Region, Schedule, Send, Step
from nexus_trio.lowlevel import MAX_PAYLOAD, Network

from .cache import cached
from .team import Team
from .trees import TreeNode, insert, reduce_up, stream_down, tree_for


@cached
def reduce_schedule(
    network: Network, rank: int, root: int, length: int, dtype: np.dtype[Any], op: Reduction
) -> Schedule:
    """On the source and, at the root, the result."""
    team = Team.of_all(network, rank)
    source, result = (Region(buffer, 0, length, dtype) for buffer in (0, 1))
    if op.commutes:
        node, place = tree_for(source.nbytes, team, root), 0
    else:
        node, place = TreeNode(None, team.others) if rank == root else TreeNode(root, []), root
    steps: list[Step] = []
    chunk_length = MAX_PAYLOAD // op.accumulator.itemsize
    for mine, total in zip(source.split(chunk_length), result.split(chunk_length), strict=True):
        partial = Region(SCRATCH, 0, mine.length, op.accumulator)
        if op.accumulator == dtype:
            steps += reduce_up(
                node, mine, total if rank == root else partial, finish=True, place=place
            )
        else:
            steps += [Copy(partial, mine), *reduce_up(node, partial, partial, finish=True)]
            steps += [Copy(total, partial)] * (rank == root)
    return Schedule([*steps, *stream_down(node)], op)


@cached
def reduce_scatter_schedule(
    rank: int, cuts: tuple[int, ...], dtype: np.dtype[Any], op: Reduction
) -> Schedule:
    """On the source and the result. Rank r's part of the source is from cut r to cut r + 1."""
    parts = [Region(0, start, stop - start, dtype) for start, stop in pairwise(cuts)]
    result = Region(1, 0, parts[rank].length, dtype)
    others = [each for each in range(len(parts)) if each != rank]
    steps: list[Step] = []
    for total, *chunks in zip_longest(result.chunks(), *(part.chunks() for part in parts)):
        steps += [Send(chunks[r], (r,), may_lend=True) for r in others if chunks[r] is not None]
        if total is not None:
            steps.append(Reduce(total, insert(chunks[rank], rank, others), finish=True))
    return Schedule(steps, op)
