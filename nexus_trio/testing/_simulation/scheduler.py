"""Takes over trio's scheduler and clock. Only this module uses trio's private names.

trio runs its tasks in batches. With one switch on, it sorts each batch by age and has a module-wide
`Random` shuffle it. We stand in for that `Random`, and so choose who runs and in what order. When
no task can run, trio tells a `MockClock` to jump. We stand in for that too, and move the timeline.

Threads and real I/O live in real time, so the clock must not outrun them. The exception is a thread
*in lock step*: the whole loop waits for it, so it takes no simulated time and races with nothing.
"""

import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import trio
import trio.testing
from trio._core import _run
from trio.lowlevel import Task

from ..._site import SITE, Site
from .timeline import Timeline

T = TypeVar("T")

_THREAD_STEP = 0.001
_LOCK_STEP_PATIENCE = 1.0  # Real seconds. After that, the thread may be waiting for some task.
_LOCK_STEP_POLL = 20e-6

_trio: Any = _run


class Scheduler(random.Random):
    """Orders the tasks of simulated processes by the seed, and keeps back those that are frozen.

    Other tasks go first and draw no random number, so they cannot change the run by being there.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.runner = _trio.GLOBAL_RUN_CONTEXT.runner
        self.thread = threading.current_thread()
        self.displaced = _trio._ALLOW_DETERMINISTIC_SCHEDULING, _trio._r
        self._order = random.Random(f"scheduler {seed}")
        self._frozen: dict[Site, list[Task]] = {}  # With their tasks that would run.
        self._batch: list[Task] = []  # What is left of it: trio takes tasks from its end.
        self._maybe_outside: set[Task] = set()  # They were, or have run since.

    def shuffle(self, batch: Any) -> None:
        if _trio.GLOBAL_RUN_CONTEXT.runner is not self.runner:
            super().shuffle(batch)
            return
        self._batch = batch
        self._maybe_outside.update(batch)
        if self._frozen:
            self._hold_back()
        if len(batch) > 1:
            others = [task for task in reversed(batch) if SITE not in task.context]
            if others:
                batch[:] = [task for task in batch if SITE in task.context]
            self._order.shuffle(batch)
            batch += others

    def waits_for_outside(self) -> bool:
        """Whether any task waits for a thread, or a simulated process for real I/O."""
        self._maybe_outside = {
            task
            for task in self._maybe_outside
            if _waits_for_thread(task) or (_waits_for_io(task) and SITE in task.context)
        }
        return bool(self._maybe_outside)

    def freeze(self, site: Site) -> None:
        """If one of its tasks is running now, that one goes on until it next yields."""
        self._frozen.setdefault(site, [])
        self._hold_back()

    def thaw(self, site: Site) -> None:
        self.runner.runq.extend(self._frozen.pop(site, ()))

    def _hold_back(self) -> None:
        free: list[Task] = []
        for task in self._batch:
            self._frozen.get(task.context.get(SITE), free).append(task)  # type: ignore[arg-type]
        self._batch[:] = free


@contextmanager
def take_over(seed: int, timeline: Timeline) -> Iterator[Scheduler]:
    scheduler = Scheduler(seed)
    if isinstance(other := _trio._r, Scheduler):
        if other.runner is scheduler.runner or other.thread is not scheduler.thread:
            raise RuntimeError("another simulation is open in this process: close that one first")
        scheduler.displaced = other.displaced  # Its `trio.run` was torn down, as by a time limit.
    _trio._ALLOW_DETERMINISTIC_SCHEDULING, _trio._r = True, scheduler
    try:
        with _simulated_time(scheduler, timeline):
            yield scheduler
    finally:
        if _trio._r is scheduler:
            _trio._ALLOW_DETERMINISTIC_SCHEDULING, _trio._r = scheduler.displaced


@contextmanager
def _simulated_time(scheduler: Scheduler, timeline: Timeline) -> Iterator[None]:
    """The clock starts at 0. From any other start, sums of times would be rounded differently."""
    runner, threads = scheduler.runner, trio.to_thread.current_default_thread_limiter()

    def autojump() -> None:
        deadline = runner.deadlines.next_deadline()
        if scheduler.waits_for_outside() or threads.borrowed_tokens:  # Abandoned ones keep theirs.
            time.sleep(_THREAD_STEP)
            deadline = min(deadline, timeline.clock + _THREAD_STEP)
        while not runner.runq and timeline.advance(deadline):
            pass
        runner.deadlines.expire(timeline.clock)

    clock: Any = trio.testing.MockClock()
    clock.current_time, clock._autojump = lambda: timeline.clock, autojump
    outer, threshold = runner.clock, runner.clock_autojump_threshold
    _change_clock(runner, clock, 0)
    try:
        yield
    finally:
        if isinstance(outer, trio.testing.MockClock):
            outer.jump(timeline.clock)
        _change_clock(runner, outer, threshold)


def _change_clock(runner: Any, clock: trio.abc.Clock, autojump_threshold: float) -> None:
    """Every timeout that is running keeps the time that it has left."""
    shift = clock.current_time() - runner.clock.current_time()
    runner.clock, runner.clock_autojump_threshold = clock, autojump_threshold
    for scope in {scope for _, _, scope in runner.deadlines._heap}:
        if scope._registered_deadline < math.inf:
            scope.deadline += shift


def _sleeps_in(task: Task) -> str:
    """The function that has put it to sleep. Each gives trio a way of its own to wake it early."""
    if task._abort_func is None and task._next_send_fn is None and task.coro.cr_await:
        # It has been cancelled, but cannot wake yet. The last two frames are trio's own trap.
        frames = [frame for frame, _ in task.iter_await_frames()]
        return frames[-3:][0].f_code.co_qualname
    return str(getattr(task._abort_func, "__qualname__", "")).partition(".<locals>")[0]


def _waits_for_thread(task: Task) -> bool:
    """It does not while it does something for its thread, through `trio.from_thread`."""
    return _sleeps_in(task) == "to_thread_run_sync"


def _waits_for_io(task: Task) -> bool:
    return _sleeps_in(task) == "EpollIOManager._epoll_wait"


async def run_in_lock_step(fn: Callable[[], T], limiter: trio.CapacityLimiter) -> T:
    """As `trio.to_thread.run_sync`."""
    trio.lowlevel.add_instrument(instrument := _LockStep())
    try:
        return await trio.to_thread.run_sync(fn, limiter=limiter)
    finally:
        trio.lowlevel.remove_instrument(instrument)


class _LockStep(trio.abc.Instrument):
    """Whenever this task leaves off to wait for its thread, the loop waits for the thread's word:
    its result, or a call through `trio.from_thread`."""

    def __init__(self) -> None:
        self._task = trio.lowlevel.current_task()
        self._words = _trio.GLOBAL_RUN_CONTEXT.runner.entry_queue.queue

    def after_task_step(self, task: Task) -> None:
        if task is self._task and _waits_for_thread(task):
            deadline = time.monotonic() + _LOCK_STEP_PATIENCE
            while not self._words and time.monotonic() < deadline:
                time.sleep(_LOCK_STEP_POLL)
            while self._words:
                action, args = self._words.popleft()
                action(*args)


def will_wake(task: Task, within: trio.CancelScope) -> bool:
    """Whether a thread, real I/O or a timer may wake `task`. Timers outside `within` do not."""
    if _waits_for_thread(task) or _waits_for_io(task):
        return True
    status: Any = task._cancel_status
    while status is not None and status._scope is not within:
        if status._scope.deadline < math.inf and not status._scope.cancel_called:
            return True
        status = None if status._scope.shield else status._parent
    return False
