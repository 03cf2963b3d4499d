"""Takes over trio's scheduler and clock. Only this module uses trio's private names."""

import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import trio
import trio.testing
from trio._core import _run
from trio.lowlevel import Task

# Every simulated instant is a multiple of this, about 60 ns. Sums of such times are exact, so a run
# does not depend on what the clock showed when it began.
_GRID = 2.0**-24
_THREAD_STEP = 0.001

_switches: Any = _run


class Scheduler(deque[Task]):
    """Stands in for trio's queue of runnable tasks, and keeps back those that are frozen."""

    def __init__(self, runnable: deque[Task], seed: int) -> None:
        super().__init__(runnable)
        self.is_frozen: Callable[[Task], bool] | None = None
        self._held: list[Task] = []
        self._seed = seed

    def append(self, task: Task) -> None:
        if self.is_frozen is not None and self.is_frozen(task):
            self._held.append(task)
        else:
            super().append(task)

    def review(self) -> None:
        """Call this when `is_frozen` has changed its mind."""
        tasks = [*self, *self._held]
        self.clear()
        self._held.clear()
        for task in tasks:
            self.append(task)

    def reseed(self) -> None:
        _switches._r = random.Random(f"scheduler {self._seed}")


@contextmanager
def take_over(seed: int) -> Iterator[Scheduler]:
    runner = _switches.GLOBAL_RUN_CONTEXT.runner
    if isinstance(runner.runq, Scheduler):
        raise RuntimeError("another simulation is open in this trio.run: close that one first")
    before = _switches._ALLOW_DETERMINISTIC_SCHEDULING, _switches._r
    scheduler = runner.runq = Scheduler(runner.runq, seed)
    _switches._ALLOW_DETERMINISTIC_SCHEDULING = True
    scheduler.reseed()
    try:
        with _simulated_time(runner):
            yield scheduler
    finally:
        _switches._ALLOW_DETERMINISTIC_SCHEDULING, _switches._r = before
        runner.runq = deque(scheduler)


@contextmanager
def _simulated_time(runner: Any) -> Iterator[None]:
    if not isinstance(runner.clock, trio.testing.MockClock):
        # It stays, at the speed of a real one: the clock that it replaces would jump backwards.
        stand_in = trio.testing.MockClock(rate=1)
        stand_in.jump(trio.current_time())
        runner.clock = stand_in
    clock: Any = runner.clock
    before = clock.rate, clock.autojump_threshold
    clock.rate = clock.autojump_threshold = 0
    threads = trio.to_thread.current_default_thread_limiter()

    def jump_to(instant: float) -> None:
        clock._virtual_base = max(clock._virtual_base, math.ceil(instant / _GRID) * _GRID)

    def autojump() -> None:
        deadline = runner.deadlines.next_deadline()
        if threads.borrowed_tokens:  # A thread lives in real time, so it must not be outrun.
            time.sleep(_THREAD_STEP)
            deadline = min(deadline, clock.current_time() + _THREAD_STEP)
        if deadline < math.inf:
            jump_to(deadline)

    jump_to(clock.current_time())
    clock._autojump = autojump
    try:
        yield
    finally:
        del clock._autojump
        clock.rate, clock.autojump_threshold = before


def has_deadline(task: Task, within: trio.CancelScope) -> bool:
    """Whether a timer will wake `task`, not counting those outside the scope `within`."""
    status: Any = task._cancel_status
    while status is not None and status._scope is not within:
        if status._scope.deadline < math.inf and not status._scope.cancel_called:
            return True
        status = None if status._scope.shield else status._parent
    return False
