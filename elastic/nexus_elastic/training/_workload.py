"""This rank's share of the samples: what it is to train on, and what it has trained on."""

import math
from collections.abc import Iterator, Sequence

import attrs

from ._data.ledger import Spans, below, count, take
from ._data.loader import Key
from ._policy import Sync
from ._progress import Progress
from ._run import Run


@attrs.frozen
class Work:
    """One batch that has been trained on. It has a `norm` if it has updated this rank's model."""

    spans: Spans
    indices: list[int]
    weight: float
    loss: float
    seconds: float
    norm: float | None


class Workload:
    def __init__(self, run: Run, member: int) -> None:
        self.queue: Spans = ()
        self.quota = 0
        self.work: list[Work] = []  # What no average has applied yet.
        self._run = run
        self._member = member

    def take_seat(self, kept: Spans) -> None:
        progress = self._run.progress
        seat, kept = progress.seat(self._member), below(kept, progress.ledger.stop)
        self.queue, self.quota = ((), 0) if seat is None else (kept + seat.share, seat.quota)

    def _cut(self, progress: Progress, queue: Spans) -> tuple[Spans, Spans]:
        options = self._run.options
        return take(queue, progress.next_batch(options.policy, count(queue), options.batch_size))

    def upcoming(self, more: int) -> Iterator[Key]:
        """The next batch, and up to so many `more` of this epoch that will probably follow it."""
        progress, queue, policy = self._run.progress, self.queue, self._run.options.policy
        epoch = progress.ledger.epoch
        for _ in range(more + 1):
            if not queue and isinstance(policy, Sync):
                progress = progress.foresee(policy)
                if progress.ledger.epoch != epoch or not (seat := progress.seat(self._member)):
                    return
                queue = seat.share
            spans, queue = self._cut(progress, queue)
            if spans:
                yield Key(epoch, spans, progress.left_out)

    def record(
        self, indices: list[int], weight: float, loss: float, seconds: float, norm: float | None
    ) -> None:
        """The next batch has been trained on."""
        spans, self.queue = self._cut(self._run.progress, self.queue)
        self.work.append(Work(spans, indices, weight, loss, seconds, norm))


def suspects(work: Sequence[Work]) -> list[int]:
    """The samples of the batches whose loss is not finite, or else of all."""
    weighed = [each for each in work if each.weight] or work
    bad = [each for each in weighed if not math.isfinite(each.loss)] or weighed
    return [index for each in bad for index in each.indices]
