"""The tasks of one submitter that wait for a worker. Nothing here does I/O."""

import itertools
from collections import OrderedDict
from collections.abc import Container
from typing import Any

import attrs
import trio

from .messages import LARGE_BATCH, Row

_numbers = itertools.count()


@attrs.define(eq=False)
class Job:
    """One call of `submit` or `map`."""

    name: str
    results: list[Any] = attrs.Factory(list)
    unfinished: int = 0
    error: BaseException | None = None
    is_over: bool = False  # Nobody wants its results any more.
    queued: dict["Piece", None] = attrs.Factory(dict)
    changed: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)


@attrs.define(eq=False)
class Piece:
    """Some tasks of a job, which follow each other from number `start` on."""

    job: Job
    start: int
    rows: list[Row]
    deaths: int = 0  # Of workers that had them.
    death: str = ""  # The last, in words.
    number: int = attrs.Factory(_numbers.__next__)  # The lower goes first.

    def split_off(self, count: int) -> "Piece":
        """Its first tasks. It keeps the others."""
        first = attrs.evolve(self, rows=self.rows[:count])
        self.start, self.rows = self.start + len(first.rows), self.rows[count:]
        return first


def split_off(pieces: list[Piece], count: int) -> list[Piece]:
    """The first `count` tasks of a batch, which keeps the others."""
    whole = 0
    while whole < len(pieces) and len(pieces[whole].rows) <= count:
        count -= len(pieces[whole].rows)
        whole += 1
    first, pieces[:whole] = pieces[:whole], []
    return [*first, pieces[0].split_off(count)] if count else first


class Backlog:
    """
    Attributes:
        fresh: By handler, the pieces that have seen no death.
        again: The others.
        size: The tasks in both.
    """

    def __init__(self) -> None:
        self.fresh: dict[str, OrderedDict[Piece, None]] = {}
        self.again: OrderedDict[Piece, None] = OrderedDict()
        self.size = 0
        self._sizes: dict[str, int] = {}  # Of `fresh`.

    def fresh_size(self, name: str) -> int:
        return self._sizes.get(name, 0)

    def add(self, piece: Piece, *, first: bool = False) -> None:
        if piece.job.is_over:
            return
        queue = self.again if piece.deaths else self.fresh.setdefault(piece.job.name, OrderedDict())
        queue[piece] = piece.job.queued[piece] = None
        queue.move_to_end(piece, last=not first)
        self._count(piece, +1)

    def remove(self, piece: Piece) -> None:
        name = piece.job.name
        del (self.again if piece.deaths else self.fresh[name])[piece], piece.job.queued[piece]
        self._count(piece, -1)
        if name in self.fresh and not self.fresh[name]:
            del self.fresh[name], self._sizes[name]

    def _count(self, piece: Piece, sign: int) -> None:
        self.size += sign * len(piece.rows)
        if not piece.deaths:
            self._sizes[piece.job.name] = self.fresh_size(piece.job.name) + sign * len(piece.rows)

    def oldest_name(self, among: Container[str]) -> str | None:
        """The handler whose fresh tasks have waited longest."""
        names = (name for name in self.fresh if name in among)
        return min(names, key=lambda name: next(iter(self.fresh[name])).number, default=None)

    def take(self, piece: Piece, count: int) -> Piece:
        """Up to so many of its tasks."""
        self.remove(piece)
        if count >= len(piece.rows):
            return piece
        first = piece.split_off(count)
        self.add(piece, first=True)
        return first

    def take_fresh(self, name: str, count: int) -> list[Piece]:
        batch, nbytes = [], 0
        while count and name in self.fresh and nbytes < LARGE_BATCH:
            batch.append(piece := self.take(next(iter(self.fresh[name])), count))
            count -= len(piece.rows)
            nbytes += sum(map(len, piece.rows))
        return batch
