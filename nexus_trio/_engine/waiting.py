"""How tasks wait: they poll for a moment, and then they sleep.

A task switch costs more than a frame takes to cross shared memory. So the task that waits drives
the links itself for a short, bounded time, and yields the processor between tries in case the peer
needs it. If that is not enough it sleeps, and the peers' readers take over.

A wait is a condition. One that *watches* peers has it tested again after anything has happened on
them. But messages and calls may wait by the thousand, and that would cost each event a test of all.
So they stand in *lines*, one for each thing that can end a wait, such as a message from one peer
with one tag, or room in one link. An event tests only the first in its line, and whoever leaves a
line has the next one tested. That misses nobody, since what cannot end the first wait of a line can
end none of the others.
"""

import math
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import attrs
import trio

from .._site import is_simulated
from .links.driver import LinkDriver
from .peer import Peer
from .record import WaitingShare, clock

MAX_POLLING_TIME = 0.005  # The longest that a poll keeps the event loop from other tasks.
CROWD = 16  # With so many tasks asleep, polling only keeps this rank's next call waiting.
_TURN = 200e-6  # How long calls that need not wait may go on before they let other tasks run.
_REST = 0.005  # How long after the last poll of its link a reader goes back to work.

yield_processor: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


@attrs.define(eq=False)
class Wait:
    """One sleep of one task."""

    ready: Callable[[], object]
    describe: Callable[[], str] | None  # None if it is not worth a warning, however long.
    # The watchdog calls this with the age of the wait, and wakes the task if it returns True.
    overdue: Callable[[float], bool] | None
    peers: Sequence[Peer]
    call: object  # The collective call that it is in, for the monitor.
    began: float = attrs.Factory(clock)
    since: float = attrs.Factory(trio.current_time)  # When `age` was last brought up to date.
    task: trio.lowlevel.Task = attrs.Factory(trio.lowlevel.current_task)
    age: float = 0.0
    warned_at: float = 0.0
    over: trio.Event = attrs.Factory(trio.Event)

    def review(self) -> None:
        if not self.over.is_set() and self.ready():
            self.over.set()


class Waiting:
    """The waits of one rank. Its dicts are sets with an order, which keeps runs repeatable."""

    __slots__ = (
        "__dict__",
        "asleep",
        "clogged",
        "turn_of",
        "yield_at",
    )  # For persistent requests to read.

    def __init__(self) -> None:
        self.asleep: dict[Wait, None] = {}
        self.clogged: dict[LinkDriver, None] = {}  # Those whose writer has work.
        self.resting: dict[LinkDriver, None] = {}  # Those whose reader rests.
        # A plain dict takes ever longer to find its first key, as the ones before it are deleted.
        self._lines: dict[Hashable, OrderedDict[Wait, None]] = {}
        self.share = WaitingShare()
        self._rest_began = trio.lowlevel.ParkingLot()
        # The task whose calls need not yield, and until when. A simulation must not depend on the
        # real clock, so there no task has the turn.
        self.turn_of: trio.lowlevel.Task | None = None
        self.yield_at = 0.0
        self._gives_turns = not is_simulated()

    async def checkpoint(self) -> None:
        """Test for cancellation, and let other tasks run unless this task has just done so.

        A pass through trio's scheduler takes as long as several small calls.
        """
        if clock() > self.yield_at or trio.lowlevel.current_task() is not self.turn_of:
            await trio.lowlevel.checkpoint()
            self._begin_turn()
        else:
            await trio.lowlevel.checkpoint_if_cancelled()

    async def let_others_run(self) -> None:
        """For a call that has succeeded, and so must not be cancelled any more."""
        await trio.lowlevel.cancel_shielded_checkpoint()
        self._begin_turn()

    @contextmanager
    def turn_lent(self) -> Iterator[None]:
        """While the current task blocks the loop, another thread may `repeat` calls in its name."""
        yield_at, self.yield_at, self.turn_of = (
            self.yield_at,
            math.inf,
            trio.lowlevel.current_task(),
        )
        try:
            yield
        finally:
            self.yield_at = yield_at

    def _begin_turn(self) -> None:
        # A rank that yields holds up the others. The ranks of a host share the clock, so with turns
        # that end at its multiples they all yield at once.
        self.yield_at = (clock() // _TURN + 1) * _TURN
        self.turn_of = trio.lowlevel.current_task() if self._gives_turns else None

    def is_long_overdue(self) -> bool:
        """Whether even a call that is making progress must let other tasks run."""
        return self._gives_turns and clock() > self.yield_at + MAX_POLLING_TIME

    def poll(
        self, ready: Callable[[], object], peers: Sequence[Peer], tries: int, reading: bool = True
    ) -> bool:
        """Handle frames from `peers` until `ready()`, or until `tries` in a row have found none."""
        left = deadline = 0.0
        for peer in peers:
            if peer.driver.port.pollable:
                peer.driver.port.polled = True
                left, deadline = tries, time.perf_counter() + MAX_POLLING_TIME
        while not ready():
            moved = False
            for peer in peers if reading else ():
                if peer.driver.step():
                    moved = True
                    peer.driver.notify()
            if not left or time.perf_counter() > deadline:
                return bool(ready())
            if moved:
                left = tries
                continue
            left -= 1
            for driver in list(self.clogged) if self.clogged else ():
                driver.flush()
            yield_processor()
        return True

    async def sleep(
        self,
        ready: Callable[[], object],
        peers: Sequence[Peer],
        describe: Callable[[], str] | None,
        overdue: Callable[[float], bool] | None = None,
        lines: Sequence[Hashable] = (),
        watching: bool = False,
        call: object = None,
    ) -> None:
        """Sleep until `ready()` has been true. It may be false again when this returns.

        It needs frames from `peers`, and watches them if it is `watching` or stands in no line.
        """
        wait = Wait(ready, describe, overdue, peers, call)
        wait.review()
        lists: list[dict[Any, None]] = [
            self.asleep,
            *(self._lines.setdefault(line, OrderedDict()) for line in lines),
        ]
        if watching or not lines:
            lists += [peer.driver.watchers for peer in peers]
        for waits in lists:
            waits[wait] = None
        for peer in peers:
            peer.driver.sleepers += 1
        for driver in list(self.resting):
            driver.resume_reader()
        self.share.add_sleepers(counts := describe is not None)
        try:
            await wait.over.wait()
            self._begin_turn()
        finally:
            self.share.add_sleepers(-counts)
            for peer in peers:
                peer.driver.sleepers -= 1
            for waits in lists:
                del waits[wait]
            for line in lines:
                if self._lines[line]:
                    self.notify(line)
                else:
                    del self._lines[line]

    def notify(self, line: Hashable) -> None:
        """Follows every change that could end a wait in that line."""
        if waits := self._lines.get(line):
            next(iter(waits)).review()

    def notify_all(self) -> None:
        """For the rare events that may end any wait."""
        for wait in self.asleep:
            wait.review()

    def rest(self, driver: LinkDriver) -> None:
        self.resting[driver] = None
        self._rest_began.unpark()

    @trio.lowlevel.enable_ki_protection
    async def review_rests(self) -> None:
        """Send readers back to work when their links are no longer polled."""
        while True:
            if not self.resting:
                await self._rest_began.park()
            await trio.sleep(_REST)
            for driver in list(self.resting):
                if not driver.port.polled:
                    driver.resume_reader()
                driver.port.polled = False
