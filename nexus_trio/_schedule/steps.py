"""The steps of a schedule.

Each step is whole: a runner takes all of it or none, and borrows no chunk past its end. So either
runner can go on from any step.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from .._transport import MAX_PAYLOAD
from .reduction import Reduction

SCRATCH = -1  # The buffer that the runner supplies. A schedule's regions in it have one dtype.


class Region(NamedTuple):
    """A run of elements, counted in C order, in one of the arrays that a schedule is run on."""

    buffer: int
    start: int
    length: int
    dtype: np.dtype[Any]  # The array's, in native byte order. Or uint8, for the array's bytes.

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    def part(self, start: int, length: int) -> "Region":
        """As a slice does, it stops at the region's end."""
        start = min(start, self.length)
        return Region(self.buffer, self.start + start, min(length, self.length - start), self.dtype)

    def split(self, length: int) -> list["Region"]:
        """Parts of that many elements, and a shorter last one. An empty region has one part."""
        return [self.part(start, length) for start in range(0, self.length or 1, length)]

    def chunks(self, nbytes: int = MAX_PAYLOAD) -> list["Region"]:
        return self.split(nbytes // self.dtype.itemsize)


NOTHING = Region(SCRATCH, 0, 0, np.dtype(np.uint8))  # The chunk that only says "I am here".


@attrs.frozen
class Send:
    """Send one chunk to each of `dests`.

    Attributes:
        may_lend: Whether no later step writes to the region before all of `dests` have read it. If
            it is in shared memory they may then read it where it lies.
    """

    region: Region
    dests: tuple[int, ...]
    may_lend: bool = False


@attrs.frozen
class Recv:
    """Receive the next chunk from `source`."""

    target: Region
    source: int


@attrs.frozen
class Reduce:
    """Combine operands from the left. They have the target's dtype, and one may be the target.

    Attributes:
        operands: Regions, or different ranks, each of which stands for its next chunk.
        finish: Whether this is the total, which a mean divides.
        is_replicated: Whether other ranks compute the same elements, and must get the same bytes.
    """

    target: Region
    operands: tuple[Region | int, ...]
    finish: bool = False
    is_replicated: bool = False

    @property
    def sources(self) -> list[int]:
        return [each for each in self.operands if isinstance(each, int)]


@attrs.frozen
class Copy:
    """Copy a region. It may convert between float32 and a half-precision dtype."""

    target: Region
    region: Region


Step: TypeAlias = Send | Recv | Reduce | Copy


class Schedule:
    """One rank's part in a collective.

    Attributes:
        peers: The ranks that it sends to or receives from.
        scratch: All of the scratch buffer, which is empty if no step uses it.
    """

    __slots__ = ("peers", "program", "reduction", "scratch", "steps")

    def __init__(self, steps: Iterable[Step], reduction: Reduction | None = None) -> None:
        self.steps = tuple(steps)
        self.reduction = reduction
        self.program: Any = None  # `program.py` encodes it, when the executor first needs it.
        self.scratch = NOTHING
        peers: set[int] = set()
        for step in self.steps:
            if isinstance(step, Send):
                peers.update(step.dests)
                continue
            if isinstance(step, Recv):
                peers.add(step.source)
            elif isinstance(step, Reduce):
                peers.update(step.sources)
            buffer, start, length, dtype = step.target
            if buffer == SCRATCH and length and start + length > self.scratch.length:
                self.scratch = Region(SCRATCH, 0, start + length, dtype)
        self.peers = sorted(peers)
