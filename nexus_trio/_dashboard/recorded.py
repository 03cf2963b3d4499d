"""The view of a run that has written a file of metrics."""

import json
from pathlib import Path
from typing import Any

from .._errors import NexusError, summarize
from .._monitor.curves import Curves
from .._monitor.messages import Pace, Training
from .._operator.status import RankStatus, Status, Verdict
from .view import View

_TIMES = ("loading", "computing", "waiting")


def read_metrics(path: Path) -> View:
    """A last line that is cut short is passed over, since a killed writer leaves one."""
    run = _Run()
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        run.add(json.loads(line))
                except (ValueError, LookupError, TypeError, AttributeError) as error:
                    if line.endswith("\n"):
                        raise NexusError(
                            f"line {number} of {path} is not as `metrics_path` writes them "
                            f"({summarize(error)})"
                        ) from None
    except (OSError, UnicodeDecodeError) as error:
        raise NexusError(f"{path} cannot be read: {error}") from None
    if run.last is None:
        raise NexusError(f"{path} has no update in it. Is it a run's `metrics_path`?")
    return run.view(path.name)


class _Run:
    def __init__(self) -> None:
        self.last: dict[str, Any] | None = None  # Of the updates.
        self._curves = Curves()
        self._seconds = self._samples = 0.0  # Between updates, and not between a stop and a resume.
        self._is_unbroken = False
        self._totals: list[list[float]] = []  # The samples and `_TIMES` of each of the last ranks.

    def add(self, event: dict[str, Any]) -> None:
        self._curves.add(event)
        if event["event"] in ("start", "change"):
            self._totals = []
            self._is_unbroken &= event["event"] == "change"
        elif event["event"] == "average":
            if self.last is not None and self._is_unbroken:
                self._seconds += event["time"] - self.last["time"]
                self._samples += event["samples"] - self.last["samples"]
            rows = list(zip(event["shares"], *(event.get(x, ()) for x in _TIMES), strict=False))
            totals = self._totals or [[0.0] * 4 for _ in rows]
            self._totals = [list(map(float.__add__, *x)) for x in zip(totals, rows, strict=True)]
            self.last, self._is_unbroken = event, True

    def view(self, name: str) -> View:
        assert self.last is not None
        last, ranks = self.last, []
        for rank, (samples, *times) in enumerate(self._totals):
            working = times[0] + times[1]
            pace = Pace(samples / working, *(x / sum(times) for x in times)) if working else None
            ranks.append(RankStatus(rank, "", 0, "ended", pace=pace))
        training = Training(
            last["step"],
            None,
            last.get("epoch", 0),
            samples=last["samples"],
            loss=last["loss"],
            throughput=self._samples / self._seconds if self._seconds else None,
        )
        verdict = Verdict("ended", [], f"The metrics end at step {last['step']:,}.")
        status = Status("", None, name, True, self._seconds, None, ranks, training, verdict)
        return View(status, self._curves.read(), time=last["time"])
