"""A worker as one submitter knows it, and that submitter's end of a visit to it."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import attrs
import trio

from nexus_trio import NexusError
from nexus_trio._internal import Callee, CallersEnd, Mishap

from .backlog import Job, Piece, split_off
from .messages import NUMBERS, open_outcome


@attrs.define(eq=False)
class Seat:
    """It is *open* from the worker's introduction until it has drained, or fails."""

    is_local: bool
    callee: Callee = attrs.field(init=False)  # From the introduction on.
    watch: trio.CancelScope = attrs.Factory(trio.CancelScope)
    names: frozenset[str] = frozenset()
    capacity: int = 0
    is_introduced: bool = False
    is_open: bool = False
    is_closing: bool = False
    is_full: bool = False  # It has turned the last batch away.
    visits: dict["Visit", None] = attrs.Factory(dict)
    knock: "Visit | None" = None  # The one of them that waits for room.
    last_visit: int = 0
    visit_ended: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)

    @property
    def busy(self) -> int:
        return len(self.visits) - (self.knock is not None)


class Visit:
    """`batch` has the tasks of which it has not heard yet."""

    def __init__(self, seat: Seat, batch: list[Piece]) -> None:
        self.seat = seat
        self.batch = batch
        self.may_have_run = False  # Whether the worker may have been given the batch.
        self.scope = trio.CancelScope()

    def cancel_if_unwanted(self) -> None:
        """Within a slice of time, a batch is down to the one task that is running."""
        if self.batch and all(piece.job.is_over for piece in self.batch):
            self.scope.cancel()

    async def send_batch(self, worker: CallersEnd) -> None:
        self.may_have_run = True
        rows = list(chain.from_iterable(piece.rows for piece in self.batch))
        await worker.send([self.batch[0].job.name, rows])

    def settle(
        self, outcomes: list[Any], given_back: int, fail: Callable[[Job, BaseException], None]
    ) -> list[Piece]:
        """Take in a report. Return the pieces that the worker has given back."""
        start = 0
        for piece in split_off(self.batch, len(outcomes)):
            job, results = piece.job, outcomes[start : (start := start + len(piece.rows))]
            if job.is_over:
                continue
            try:
                if not NUMBERS.issuperset(map(type, results)):
                    results = [self._open(job, each) for each in results]
            except NexusError as error:
                fail(job, error)
                continue
            job.results[piece.start : piece.start + len(results)] = results
            job.unfinished -= len(results)
            job.changed.unpark_all()
        kept = split_off(self.batch, sum(len(piece.rows) for piece in self.batch) - given_back)
        returned, self.batch = self.batch, kept
        return returned

    def _open(self, job: Job, outcome: Any) -> Any:
        if type(result := open_outcome(outcome)) is Mishap:
            callee = self.seat.callee
            raise result.as_error(f"the pool's task {job.name!r}", callee.name, callee.rank)
        return result
