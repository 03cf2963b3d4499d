"""A run as its rank's monitor shows it. Every rank keeps one, so it outlives any of them."""

import math
from collections import deque
from pathlib import Path
from typing import NamedTuple

from nexus_trio._internal import Checkpoint, Curves, History, Pace, Training

from .._run import Run
from .._values import RankTimes, Update
from .stopwatch import timestamp

_RECENT = 50  # Updates.


class _Recent(NamedTuple):
    time: float
    step: int
    samples: int
    own: RankTimes


class Outlook:
    """The monitor's thread calls `training`, `pace` and `history`."""

    def __init__(self, run: Run) -> None:
        self.curves = Curves()
        self._run = run
        self._recent: deque[_Recent] = deque(maxlen=_RECENT)
        self._loss = math.nan
        self._checkpoint: tuple[float, str | None, str | None] | None = None

    def note_update(self, update: Update, rank: int) -> None:
        self._loss = update.loss
        self._recent.append(_Recent(timestamp(), update.step, update.samples, update.ranks[rank]))

    def note_checkpoint(self, began: float, path: Path | None, error: str | None) -> None:
        self._checkpoint = began, str(path.absolute()) if path else None, error

    def training(self) -> Training:
        run, progress, recent = self._run, self._run.progress, self._recent.copy()
        total, throughput, left, checkpoint = run.total_steps, None, None, None
        if len(recent) > 1 and (seconds := timestamp() - recent[0].time) > 0:
            throughput = (recent[-1].samples - recent[0].samples) / seconds
            if total is not None and (steps := recent[-1].step - recent[0].step):
                left = max(0, total - progress.steps) * seconds / steps
        if (last := self._checkpoint) is not None:
            checkpoint = Checkpoint(timestamp() - last[0], *last[1:])
        epoch = progress.ledger.epoch
        return Training(
            step=progress.steps,
            total_steps=total,
            epoch=min(epoch, run.epochs - 1) if run.epochs else epoch,
            epochs=run.epochs,
            samples=progress.ledger.samples,
            loss=self._loss if math.isfinite(self._loss) else None,
            throughput=throughput,
            seconds_left=left,
            checkpoint=checkpoint,
        )

    def pace(self) -> Pace | None:
        own = [each.own for each in self._recent.copy()]
        loading, computing = sum(x.loading for x in own), sum(x.computing for x in own)
        if not (working := loading + computing):
            return None
        whole = working + sum(x.waiting for x in own)
        speed = sum(x.samples for x in own) / working
        return Pace(speed, loading / whole, computing / whole, 1 - working / whole)

    def history(self) -> History:
        return self.curves.read()
