"""What the end of each process means for the job, without I/O.

A job has one slot for each rank that it began with, and a replacement takes the slot of the process
that died. The launcher whose process has ended calls `judge`, and every launcher calls `record`.

An exit code cannot tell a rank that has left from one that has finished, nor a replacement that has
crashed from one that came too late. The rendezvous can, and `Standing` is its word.
"""

from typing import Literal

import attrs

Fate = Literal["finished", "left", "failed", "replaced", "too late", "behind"]


@attrs.frozen
class Standing:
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


class Ledger:
    def __init__(self, size: int, minimum: int, restarts: int) -> None:
        self.remaining = size  # Those that run, are being replaced, or have finished.
        self.restarts = restarts  # That this host has left.
        self.has_failed = False
        self._minimum = minimum
        self._anyone_finished = False
        self._deaths: dict[int, Exit] = {}  # The latest that counts in each slot, oldest first.
        self._empty: set[int] = set()  # Slots in which a death was not made good.

    def judge(self, code: int, standing: Standing, *, outsider: bool, ending: bool) -> Fate:
        if outsider and standing.behind:
            return "behind"  # The next replacement would be too.
        if code == 0:
            return "left" if standing.stage in ("running", "lost") else "finished"
        if standing.stage == "over" or self._anyone_finished:
            return "too late" if outsider else "failed"
        if self.restarts and not ending and standing.stage in ("none", "running"):
            self.restarts -= 1
            return "replaced"
        return "failed"

    def record(self, exit: Exit) -> None:
        self._anyone_finished |= exit.fate == "finished"
        self.remaining -= exit.fate in ("left", "failed", "behind")
        if exit.code != 0 and not exit.outsider:
            self._deaths.pop(exit.rank, None)
            self._deaths[exit.rank] = exit
        if exit.fate == "failed":
            self._empty.add(exit.rank)
            self.has_failed |= self.remaining < self._minimum

    def first_cause(self, blames: dict[int, int]) -> Exit:
        """The first rank to exit may only have been the quickest to react: follow its blame."""
        exit = next(exit for exit in self._deaths.values() if exit.rank in self._empty)
        blames = dict(blames)
        while (blamed := blames.pop(exit.rank, None)) in self._deaths:
            exit = self._deaths[blamed]
        return exit
