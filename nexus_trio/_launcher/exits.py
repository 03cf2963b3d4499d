"""What the end of each process means for the job, without I/O.

A job has one slot for each rank that it began with, and a replacement takes the slot of the process
that died. The launcher whose process has ended calls `judge`, and every launcher calls `record`.

An exit code cannot tell a rank that has left from one that has finished, nor a replacement that has
crashed from one that came too late. The rendezvous can, and `Standing` is its word.
"""

import math
from collections.abc import Collection
from typing import Literal

import attrs
import msgspec

Fate = Literal["finished", "left", "failed", "replaced", "too late", "behind"]

_SURVIVED = 3.0  # Seconds. A death that is followed by no other for so long has not ended the job.


class Standing(msgspec.Struct, frozen=True):
    """What the rendezvous knows when a process has ended."""

    # Of the elastic world. "none": none has formed. "lost": its members went before it was over.
    stage: Literal["none", "running", "lost", "over", "unknown"] = "unknown"
    entered: bool = False  # Whether the process was ever a member of it.
    behind: bool = False  # Whether it came for a run after the job had gone on to a later one.


@attrs.frozen
class Exit:
    """The end of a process, on any host."""

    rank: int  # Its slot.
    name: str
    how: str
    code: int  # Negative for a signal.
    fate: Fate = "failed"
    outsider: bool = False  # A replacement that never became a member.
    pid: int | None = None
    host: str = ""

    @property
    def process(self) -> tuple[str, int] | None:
        return None if self.pid is None else (self.host, self.pid)


class ExitLog:
    def __init__(self, size: int, minimum: int, restarts: int) -> None:
        self.restarts = restarts  # That this host has left.
        self.has_failed = False
        self._size = size
        self._minimum = minimum
        self._gone: set[int] = set()  # Slots whose process has ended early, for good.
        self._is_out_of_touch = False  # Whether there are slots of which it hears no more.
        self._last: Exit | None = None
        self._anyone_finished = False
        self._deaths: dict[int, Exit] = {}  # The latest that counts in each slot, oldest first.
        self._empty: set[int] = set()  # Slots in which a death was not made good.
        self._survived: set[int] = set()  # Those of them after which the job went on.
        self._last_failure = -math.inf

    @property
    def remaining(self) -> int:
        """Those that run, are being replaced, or have finished, for all that is known."""
        return self._size - len(self._gone)

    def judge(
        self,
        code: int,
        standing: Standing,
        *,
        outsider: bool,
        ending: bool,
        between_runs: bool = False,
    ) -> Fate:
        """`between_runs` is whether the last member in this slot died with its world over. If no
        run follows for its replacement, it had died at the end of its program, and that counts."""
        if outsider and standing.behind:
            return "behind"  # The next replacement would be too.
        if outsider and between_runs and standing.stage == "over":
            return "failed"
        if code == 0:
            return "left" if standing.stage in ("running", "lost") else "finished"
        if self._anyone_finished or (outsider and standing.stage == "over"):
            return "too late" if outsider else "failed"
        if self.restarts and not ending and standing.stage in ("none", "running", "over"):
            self.restarts -= 1
            return "replaced"
        return "failed"

    def record(self, exit: Exit, now: float) -> None:
        self._anyone_finished |= exit.fate == "finished"
        self._last = exit
        if exit.fate in ("left", "failed", "behind"):
            self._gone.add(exit.rank)
        if exit.code != 0 and not exit.outsider:
            self._deaths.pop(exit.rank, None)
            self._deaths[exit.rank] = exit
        if exit.fate == "failed":
            self._empty.add(exit.rank)
            if not self.has_failed and now > self._last_failure + _SURVIVED:
                self._survived = self._empty - {exit.rank}
            self._last_failure = now
            self.has_failed |= self.remaining < self._minimum

    def lose_touch(self, slots: Collection[int]) -> None:
        """Processes may be running in these slots, whose exits will not be recorded."""
        self._is_out_of_touch = True
        if not self.has_failed:
            self._gone.difference_update(slots)
            self._empty.difference_update(slots)

    def close(self) -> None:
        """No exit is to come. Those out of touch may be dead, so they alone make no success.

        Nor has a job succeeded whose last process was cut short, though that has only left.
        """
        if (last := self._last) and last.fate == "left" and last.code and not self._anyone_finished:
            self._empty.add(last.rank)
            self.has_failed = True
        if self._is_out_of_touch and not self._anyone_finished and self._last is not None:
            if self._last.fate == "behind":
                self._empty.add(self._last.rank)
            self.has_failed |= self._last.rank in self._empty

    def first_cause(self, blames: dict[int, int]) -> Exit:
        """The first rank to exit may only have been the quickest to react: follow its blame."""
        causes = self._empty - self._survived or self._empty
        exit = next(exit for exit in self._deaths.values() if exit.rank in causes)
        blames = dict(blames)
        while (blamed := blames.pop(exit.rank, None)) in self._deaths:
            exit = self._deaths[blamed]
        return exit
