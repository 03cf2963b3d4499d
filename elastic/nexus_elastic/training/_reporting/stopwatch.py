"""Adds up where a rank's time goes."""

import time
from typing import Literal

import trio

from nexus_trio.lowlevel import is_simulated

Activity = Literal["loading", "computing", "waiting"]
Times = tuple[float, float, float]


def timestamp() -> float:
    return trio.current_time() if is_simulated() else time.time()


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[Activity, float] = {"loading": 0.0, "computing": 0.0, "waiting": 0.0}
        self._activity: Activity | None = None
        self._since = 0.0

    def switch(self, activity: Activity | None) -> float:
        """Returns the time."""
        now = trio.current_time()
        if self._activity is not None:
            self._seconds[self._activity] += now - self._since
        self._activity, self._since = activity, now
        return now

    def read(self) -> Times:
        return self._seconds["loading"], self._seconds["computing"], self._seconds["waiting"]

    def forget(self, times: Times) -> None:
        """Those of an earlier `read`, which an update has shown."""
        for activity, seconds in zip(self._seconds, times, strict=True):
            self._seconds[activity] -= seconds
