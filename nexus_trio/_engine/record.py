"""What a rank notes about its calls, so that `nexus-trio status` can show them.

The monitor's thread reads both while the event loop writes them, and needs no lock.
"""

import functools
import math
import time
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

clock = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)  # The C modules read it too.

KEPT_CALLS = 8  # As in persistent.h.
_MEMORY = 10.0  # The seconds after which a wait has lost all but 1/e of its weight.


class CallRecord(Generic[T]):
    """A ring of the last calls, in which a run of equal ones takes one place.

    `note_call` in persistent.c does what `note` does.
    """

    def __init__(self) -> None:
        self.calls: list[T | None] = [None] * KEPT_CALLS
        self.marks = bytearray(8 * (1 + 2 * KEPT_CALLS))
        numbers = memoryview(self.marks).cast("d")
        self._latest = numbers[:1]
        self._counts, self._times = numbers[1 : 1 + KEPT_CALLS], numbers[1 + KEPT_CALLS :]

    def note(self, call: T) -> None:
        place = int(self._latest[0])
        if self.calls[place] != call:
            place = (place + 1) % KEPT_CALLS
            self.calls[place], self._counts[place], self._latest[0] = call, 0, place
        self._counts[place] += 1
        self._times[place] = clock()

    def read(self) -> Iterator[tuple[T, int, float]]:
        """Each call, how often it was made in a row, and when it was last. The latest is first."""
        latest = int(self._latest[0])
        for place in range(latest, latest - KEPT_CALLS, -1):
            if (call := self.calls[place]) is not None:
                yield call, int(self._counts[place]), self._times[place]


class WaitingShare:
    """How much of the recent time some task has been asleep in a call. A slow rank has little."""

    def __init__(self) -> None:
        self._began = clock()
        self._state = 0, 0.0, self._began  # The sleepers, and the moving average as of a time.

    def add_sleepers(self, count: int) -> None:
        now = clock()
        self._state = self._state[0] + count, self._average(now), now

    def read(self) -> float:
        now = clock()
        weight = -math.expm1((self._began - now) / _MEMORY)  # Of all the time so far.
        return max(0.0, min(1.0, self._average(now) / weight)) if weight else 0.0

    def _average(self, now: float) -> float:
        sleepers, average, since = self._state
        return bool(sleepers) + (average - bool(sleepers)) * math.exp((since - now) / _MEMORY)
