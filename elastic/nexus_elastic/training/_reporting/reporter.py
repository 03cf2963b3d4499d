"""The progress bar, the metrics and the timeline. Whoever is rank 0 writes them.

All that they show is in the ranks' reports. So they cost no message, and go on when rank 0 dies.
"""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import trio

from nexus_elastic import ElasticWorld
from nexus_trio import ConfigError, Member
from nexus_trio.lowlevel import is_simulated

from .._data.ledger import count
from .._nested import map_leaves
from .._policy import Local
from .._progress import RoundReport
from .._run import Run

_REDRAW = 0.1  # Seconds.
_WIDTH = 20

logger = logging.getLogger("nexus_trio")


def timestamp() -> float:
    return trio.current_time() if is_simulated() else time.time()


class Reporter:
    def __init__(self, world: ElasticWorld, run: Run) -> None:
        options = run.options
        self._world = world
        self._run = run
        self._members: Sequence[Member] = world.comm.members
        self._metrics = options.metrics_path and _Lines(options.metrics_path)
        self._timeline = options.timeline_path and _Trace(options.timeline_path)
        on_terminal = os.isatty(2) or "NEXUS_LAUNCHER_ON_TERMINAL" in os.environ
        self._has_bar = on_terminal if options.progress is None else options.progress
        self._drawn = -math.inf
        self._loss = math.nan
        self._named: set[int] = set()

    @property
    def _is_writer(self) -> bool:
        return self._world.comm.rank == 0

    def started(self) -> None:
        self._measure("start", size=self._world.comm.size)

    def averaged(self, epoch: int, reports: Sequence[RoundReport], *, applied: bool) -> None:
        """`epoch` is the one to which the work belongs."""
        before, self._members = self._members, self._world.comm.members
        if not self._is_writer:
            return
        if before != self._members:
            self._note_change(before)
        if self._timeline:
            self._timeline.add(list(self._events(reports)))
        if applied:
            weight = sum(each.weight for each in reports)
            self._loss = sum(each.loss for each in reports) / weight if weight else math.nan
            pace = self._run.progress.pace
            local = {"anchor": pace.anchor, "divergence": pace.divergence}
            self._measure(
                "average",
                epoch=epoch,
                loss=self._loss,
                shares=[count(each.done) for each in reports],
                **(local if isinstance(self._run.options.policy, Local) else {}),
            )
        if self._has_bar and time.monotonic() > self._drawn + _REDRAW:
            self._draw("\r")

    @contextmanager
    def activity(self, name: str, **fields: Any) -> Iterator[dict[str, Any]]:
        """Something that takes time. The block may add to its fields."""
        began = timestamp()
        yield fields
        self._measure(name, **fields)
        if self._timeline and self._is_writer:
            self._timeline.add([_span(name, self._members[0], began, timestamp())])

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
            if report.asked:
                yield _mark("sync acknowledged", member, report.arrived)
            # On a row of its own, since under `Async` it overlaps the batches.
            yield _span("average", member, report.arrived, now) | {"tid": 1}

    def _draw(self, end: str) -> None:
        ledger, epochs = self._run.progress.ledger, self._run.options.epochs
        share = min(1, ledger.samples / (ledger.size * epochs))
        bar = ("#" * int(share * _WIDTH)).ljust(_WIDTH, ".")
        line = (
            f"epoch {min(ledger.epoch + 1, epochs)}/{epochs} [{bar}] {share:4.0%}  "
            f"loss {self._loss:<9.4g} {len(self._members)} rank(s)"
        )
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


class _Lines:
    """A file that is added to. If it cannot be written later on, the run matters more."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_failed = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()
        except OSError as error:
            raise ConfigError(f"{path} cannot be written: {error}") from None

    def add(self, entries: list[dict[str, Any]]) -> None:
        try:
            self._append([json.dumps(map_leaves(_finite, each), default=str) for each in entries])
        except (OSError, TypeError) as error:
            if not self._has_failed:
                logger.warning("%s cannot be written, and will have gaps: %s", self._path, error)
            self._has_failed = True

    def _append(self, entries: list[str]) -> None:
        with self._path.open("a") as file:
            file.write("".join(f"{each}\n" for each in entries))


class _Trace(_Lines):
    """A JSON array that is whole after each write, so that it opens after a crash too."""

    def _append(self, entries: list[str]) -> None:
        with self._path.open("r+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(start := max(0, size - 3))
            if size and file.read() != b"\n]\n":
                raise OSError("it does not end as a timeline does")
            file.seek(start)
            text = ",\n".join(entries)
            if file.write(data := f"{',' if size else '['}\n{text}\n]\n".encode()) < len(data):
                file.seek(start)
                file.write(b"\n]\n")
                file.truncate(size)
                raise OSError("the disk is full")


def _finite(leaf: Any) -> Any:
    return None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf
