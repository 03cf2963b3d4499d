"""The progress bar, the metrics and the timeline. Whoever is rank 0 writes them.

All that they show is in the ranks' reports. So they cost no message, and go on when rank 0 dies.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nexus_elastic import ElasticWorld
from nexus_trio import Member

from .._policy import Local
from .._progress import RoundReport
from .._run import Run
from .._values import Update
from .bar import draw, is_on_terminal
from .files import Lines, Trace
from .outlook import Outlook
from .stopwatch import timestamp

_REDRAW = 0.1  # Seconds.

Logs = tuple[tuple[int, dict[str, float]], ...]


class Reporter:
    def __init__(self, world: ElasticWorld, run: Run) -> None:
        options = run.options
        self.outlook = Outlook(run)
        self._world = world
        self._run = run
        self._members: Sequence[Member] = world.comm.members
        self._metrics = options.metrics_path and Lines(options.metrics_path)
        self._timeline = options.timeline_path and Trace(options.timeline_path)
        self._has_bar = is_on_terminal() if options.progress is None else options.progress
        self._drawn = -math.inf
        self._named: set[int] = set()
        self._batches: list[tuple[float, float]] = []
        self._logs: deque[tuple[int, dict[str, float]]] = deque()

    @property
    def _is_writer(self) -> bool:
        return self._world.comm.rank == 0

    def started(self) -> None:
        self._measure("start", size=self._world.comm.size)

    # What this rank notes for its next report

    def note_batch(self, seconds: float) -> None:
        if self._timeline:
            self._batches.append(((now := timestamp()) - seconds, now))

    def note_scalars(self, scalars: dict[str, float]) -> None:
        """Any thread may call this."""
        self._logs.append((self._run.progress.steps, scalars))

    def take_notes(self) -> tuple[tuple[tuple[float, float], ...], Logs]:
        batches, self._batches = tuple(self._batches), []
        return batches, tuple(self._logs.popleft() for _ in range(len(self._logs)))

    # What all ranks add to their outlooks, and rank 0 writes

    def logged(self, logs: Iterable[Logs]) -> None:
        """Of all ranks. Values for one step and one name are averaged."""
        steps: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for step, scalars in (entry for each in logs for entry in each):
            for name, value in scalars.items():
                steps[step][name].append(value)
        for step, values in sorted(steps.items()):
            means = {name: sum(each) / len(each) for name, each in values.items()}
            self._measure("log", step=step, scalars=means)

    def averaged(self, reports: Sequence[RoundReport], update: Update | None) -> None:
        before, self._members = self._members, self._world.comm.members
        self.logged(each.logs for each in reports)
        if before != self._members:
            self._note_change(before)
        if self._timeline and self._is_writer:
            self._timeline.add(list(self._events(reports)))
        if update is not None:
            self.outlook.note_update(update, self._world.comm.rank)
            pace = self._run.progress.pace
            local = {"anchor": pace.anchor, "divergence": pace.divergence}
            self._measure(
                "average",
                epoch=update.epoch,
                loss=update.loss,
                grad_norm=update.grad_norm,
                lr=update.lr,
                skipped=update.skipped,
                shares=[each.samples for each in update.ranks],
                loading=[each.loading for each in update.ranks],
                computing=[each.computing for each in update.ranks],
                waiting=[each.waiting for each in update.ranks],
                **(local if isinstance(self._run.options.policy, Local) else {}),
            )
        if self._has_bar and self._is_writer and time.monotonic() > self._drawn + _REDRAW:
            self._draw("\r")

    @contextmanager
    def activity(self, name: str, **fields: Any) -> Iterator[dict[str, Any]]:
        """Something that takes time. The block may add to its fields."""
        began = timestamp()
        yield fields
        self.done(name, began, timestamp(), fields)

    def done(self, name: str, began: float, ended: float, fields: dict[str, Any]) -> None:
        self._measure(name, **fields)
        if self._timeline and self._is_writer:
            self._timeline.add([_span(name, self._members[0], began, ended)])

    def close(self) -> None:
        if self._drawn > -math.inf:
            self._draw("\n")
            self._drawn = -math.inf

    def _measure(self, event: str, **fields: Any) -> None:
        progress = self._run.progress
        position = {"step": progress.steps, "samples": progress.ledger.samples}
        self.outlook.curves.add(entry := {"event": event, "time": timestamp()} | position | fields)
        if self._metrics and self._is_writer:
            self._metrics.add([entry])

    def _note_change(self, before: Sequence[Member]) -> None:
        ranks = [rank for rank, each in enumerate(before) if each not in self._members]
        gone = [_label(before[rank]) for rank in ranks]
        joined = [_label(each) for each in self._members if each not in before]
        change = {"size": len(self._members), "gone": gone, "joined": joined}
        self._measure("change", **change, gone_ranks=ranks)
        if self._timeline and self._is_writer:
            mark = _mark("change", self._members[0], timestamp()) | {"s": "g", "args": change}
            self._timeline.add([mark])

    def _events(self, reports: Sequence[RoundReport]) -> Iterator[dict[str, Any]]:
        now = timestamp()
        for member, report in zip(self._members, reports, strict=True):
            if member.id not in self._named:
                self._named.add(member.id)
                name = {"name": _label(member)}
                yield {"name": "process_name", "ph": "M", "pid": _track(member), "args": name}
            for began, ended in report.batches:
                yield _span("batch", member, began, ended)
            if report.wishes.sync:
                yield _mark("sync acknowledged", member, report.arrived)
            # On a row of its own, since under `Async` it overlaps the batches.
            yield _span("average", member, report.arrived, now) | {"tid": 1}

    def _draw(self, end: str) -> None:
        draw(self.outlook.training(), len(self._members), end)
        self._drawn = time.monotonic()


def _label(member: Member) -> str:
    return f"{member.host}, pid {member.pid}"


def _track(member: Member) -> int:
    return member.id % 2**31  # A joiner's id is too long for trace viewers.


def _mark(name: str, member: Member, when: float) -> dict[str, Any]:
    return {"name": name, "ph": "i", "pid": _track(member), "tid": 0, "ts": round(when * 1e6)}


def _span(name: str, member: Member, began: float, ended: float) -> dict[str, Any]:
    duration = max(0, round(ended * 1e6) - round(began * 1e6))
    return _mark(name, member, began) | {"ph": "X", "dur": duration}
