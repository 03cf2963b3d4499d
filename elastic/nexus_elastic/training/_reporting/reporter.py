"""The progress bar, the metrics and the timeline. Whoever is rank 0 writes them.

All that they show is in the ranks' reports. So they cost no message, and go on when rank 0 dies.
"""

import math
import os
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import trio

from nexus_elastic import ElasticWorld
from nexus_trio import Member
from nexus_trio.lowlevel import is_simulated

from .._data.ledger import UNKNOWN
from .._policy import Local
from .._progress import RoundReport
from .._run import Run
from .._values import Update
from .files import Lines, Trace

_REDRAW = 0.1  # Seconds.
_WIDTH = 20

Logs = tuple[tuple[int, dict[str, float]], ...]


def timestamp() -> float:
    return trio.current_time() if is_simulated() else time.time()


class Reporter:
    def __init__(self, world: ElasticWorld, run: Run) -> None:
        options = run.options
        self._world = world
        self._run = run
        self._members: Sequence[Member] = world.comm.members
        self._metrics = options.metrics_path and Lines(options.metrics_path)
        self._timeline = options.timeline_path and Trace(options.timeline_path)
        on_terminal = os.isatty(2) or "NEXUS_LAUNCHER_ON_TERMINAL" in os.environ
        self._has_bar = on_terminal if options.progress is None else options.progress
        self._drawn = -math.inf
        self._loss = math.nan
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

    # What rank 0 writes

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
        if not self._is_writer:
            return
        self.logged(each.logs for each in reports)
        if before != self._members:
            self._note_change(before)
        if self._timeline:
            self._timeline.add(list(self._events(reports)))
        if update is not None:
            self._loss, pace = update.loss, self._run.progress.pace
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
        if self._has_bar and time.monotonic() > self._drawn + _REDRAW:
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
        if self._metrics and self._is_writer:
            progress = self._run.progress
            position = {"step": progress.steps, "samples": progress.ledger.samples}
            self._metrics.add([{"event": event, "time": timestamp()} | position | fields])

    def _note_change(self, before: Sequence[Member]) -> None:
        gone = [_label(each) for each in before if each not in self._members]
        joined = [_label(each) for each in self._members if each not in before]
        change = {"size": len(self._members), "gone": gone, "joined": joined}
        self._measure("change", **change)
        if self._timeline:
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
        progress, epochs, total = self._run.progress, self._run.epochs, self._run.total_steps
        line = f"epoch {min(progress.ledger.epoch + 1, epochs or UNKNOWN)}"
        line += f"/{epochs} " if epochs else " "
        if total:
            share = min(1, progress.steps / total)
            line += f"[{('#' * int(share * _WIDTH)).ljust(_WIDTH, '.')}] {share:4.0%}"
        else:
            line += f"step {progress.steps}"
        line += f"  loss {self._loss:<9.4g} {len(self._members)} rank(s)"
        print(line, end=end, file=sys.stderr, flush=True)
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
