"""The history of a training run, in bounded memory. It is made of the events of `metrics_path`."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from .._printable import printable
from .messages import History, Mark, Point

MOST_POINTS = 512
MOST_SCALARS = 64  # Names.
MOST_MARKS = 500  # The latest checkpoints, and as many of the other kinds.
_LONGEST_NAME = 200


class Curve:
    """When it is full, each two points become their mean. Later ones stand for twice as many."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._stride = 1
        self._sums = 0, 0.0, 0.0, 0.0  # How many values wait for their point, and its three sums.

    def add(self, time: float, step: float, value: float) -> None:
        count, times, steps, values = self._sums
        self._sums = count + 1, times + time, steps + step, values + value
        if count + 1 < self._stride:
            return
        self._points, self._sums = self.read(), (0, 0.0, 0.0, 0.0)
        if len(self._points) == MOST_POINTS:
            self._points = halved(self._points)
            self._stride *= 2

    def read(self) -> list[Point]:
        points, (count, *sums) = self._points, self._sums
        return [*points, Point(*(each / count for each in sums))] if count else points


def halved(points: list[Point]) -> list[Point]:
    return list(map(_mean, points[::2], points[1::2]))


def _mean(a: Point, b: Point) -> Point:
    return Point((a.time + b.time) / 2, (a.step + b.step) / 2, a.value / 2 + b.value / 2)


class Curves:
    """One thread may `add` while another may `read`."""

    def __init__(self) -> None:
        self._curves: dict[str, Curve] = {}
        self._scalars: dict[str, Curve] = {}
        self._changes: deque[Mark] = deque(maxlen=MOST_MARKS)
        self._checkpoints: deque[Mark] = deque(maxlen=MOST_MARKS)

    def add(self, event: Mapping[str, Any]) -> None:
        when = event["time"], event["step"]
        match event["event"]:
            case "average":
                values = {name: event.get(name) for name in ("loss", "grad_norm", "samples")}
                _extend(self._curves, when, values | {"lr": next(iter(event.get("lr", ())), None)})
            case "log":
                _extend(self._scalars, when, event["scalars"])
            case "validation":
                metrics = event.get("metrics", {})
                _extend(self._scalars, when, {f"validation {n}": x for n, x in metrics.items()})
            case "start":
                self._changes.append(Mark("start", *when, f"began on {event['size']} rank(s)"))
            case "checkpoint" if event["path"]:
                self._checkpoints.append(Mark("checkpoint", *when, printable(str(event["path"]))))
            case "change":
                names = (f"rank {rank}" for rank in event.get("gone_ranks", ()))
                for label in event["gone"]:
                    text = printable(f"{next(names, 'a rank')} ({label}) is gone")
                    self._changes.append(Mark("loss", *when, text))
                first = event["size"] - len(event["joined"])
                for rank, label in enumerate(event["joined"], first):
                    text = printable(f"rank {rank} ({label}) has joined")
                    self._changes.append(Mark("join", *when, text))

    def read(self) -> History:
        curves, scalars = (
            {name: curve.read() for name, curve in each.copy().items()}
            for each in (self._curves, self._scalars)
        )
        marks = [*self._changes.copy(), *self._checkpoints.copy()]
        return History(curves, scalars, sorted(marks, key=lambda mark: mark.time))


def _extend(curves: dict[str, Curve], when: tuple[float, int], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if isinstance(value, int | float) and math.isfinite(value):
            name = printable(name[:_LONGEST_NAME])
            if name in curves or len(curves) < MOST_SCALARS:
                (curve := curves.get(name) or Curve()).add(*when, value)
                curves[name] = curve  # Only now, so that no reader finds it empty.
