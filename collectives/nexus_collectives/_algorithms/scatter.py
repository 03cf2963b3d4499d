"""The schedules of `scatter` and `all_to_all`, whose parts may differ in length and dtype."""

from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from nexus_trio._internal import BYTE, Recv, Region, Schedule, Send

from .cache import cached
from .transfer import transfer
from .trees import binomial, binomial_subtree

Parts: TypeAlias = tuple[tuple[int, np.dtype[Any]], ...]  # A length and a dtype for each rank.


@cached
def scatter_schedule(rank: int, root: int, parts: Parts) -> Schedule:
    """At the root, on a part for each rank. Elsewhere, on the rank's own."""
    if rank != root:
        return Schedule(transfer([], {root: Region(0, 0, *parts[rank])}))
    outgoing = [(Region(r, 0, *part), [r]) for r, part in enumerate(parts) if r != root]
    return Schedule(transfer(outgoing, {}))


@cached
def scatter_down_schedule(rank: int, root: int, sizes: tuple[int, ...]) -> Schedule:
    """On the bytes of the parts of the rank's `binomial_subtree`, which together fit one chunk."""
    size = len(sizes)
    node, subtree = binomial(rank, size, root), binomial_subtree(rank, size, root)
    starts = [0, *accumulate(sizes[each] for each in subtree)]

    def bytes_below(top: int) -> Region:
        first = subtree.index(top)
        start, stop = starts[first], starts[first + len(binomial_subtree(top, size, root))]
        return Region(0, start, stop - start, BYTE)

    received = [] if node.parent is None else [Recv(bytes_below(rank), node.parent)]
    return Schedule([*received, *(Send(bytes_below(child), (child,)) for child in node.children)])


@cached
def all_to_all_schedule(rank: int, outgoing: Parts, incoming: Parts) -> Schedule:
    """On a part for each rank, and then a result from each. It leaves this rank's own alone."""
    size = len(outgoing)
    others = [each for each in range(size) if each != rank]
    sent = [(Region(r, 0, *outgoing[r]), [r]) for r in others]
    return Schedule(transfer(sent, {r: Region(size + r, 0, *incoming[r]) for r in others}))


@cached
def appendix_schedule(rank: int, outgoing: tuple[int, ...], incoming: tuple[int, ...]) -> Schedule:
    """The same for so many bytes. Where there are none no chunk passes, so a rank may skip it."""
    size = len(outgoing)
    sent = [(Region(r, 0, n, BYTE), [r]) for r, n in enumerate(outgoing) if n and r != rank]
    received = {r: Region(size + r, 0, n, BYTE) for r, n in enumerate(incoming) if n and r != rank}
    return Schedule(transfer(sent, received))


@cached
def transpose_schedule(rank: int, size: int, length: int, dtype: np.dtype[Any]) -> Schedule:
    """The same on two arrays, each with a row of `length` for each rank."""
    rows = {r: (r * length, length, dtype) for r in range(size) if r != rank}
    sent = [(Region(0, *row), [r]) for r, row in rows.items()]
    return Schedule(transfer(sent, {r: Region(1, *row) for r, row in rows.items()}))
