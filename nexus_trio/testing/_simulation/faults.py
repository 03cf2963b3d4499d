"""Faults that wait for their moment: a time, or a count of frames."""

import numbers
from collections.abc import Callable, Hashable, Iterable

import attrs

from ..._arguments import integer
from .timeline import Timeline

ALL_FRAMES = "all"


@attrs.define(eq=False)
class Fault:
    text: str  # The call that asked for it.
    ranks: tuple[int, ...]
    strike: Callable[[], bool]  # Returns whether it had anything to strike.
    due: bool = False
    fired: bool = False


class Faults:
    def __init__(self, timeline: Timeline) -> None:
        self.all: list[Fault] = []
        self._timeline = timeline
        self._timed: list[Fault] = []
        self._counts: dict[Hashable, int] = {}
        self._counted: dict[Hashable, list[tuple[int, Fault]]] = {}

    def at(self, when: float, fault: Fault) -> None:
        self.all.append(fault)
        self._timed.append(fault)
        self._timeline.call_at(when, lambda: self._fire(fault))

    def after(self, counter: Hashable, count: int, fault: Fault) -> None:
        self.all.append(fault)
        self._counted.setdefault(counter, []).append((count, fault))

    def now(self, fault: Fault) -> None:
        self.all.append(fault)
        self._fire(fault)

    def count(self, counter: Hashable, more: int) -> None:
        total = self._counts[counter] = self._counts.get(counter, 0) + more
        for count, fault in self._counted.get(counter, ()):
            if count <= total and not fault.due:
                self._fire(fault)

    def any_timed(self) -> bool:
        """Whether one will fire even if no rank does anything."""
        return not all(fault.due for fault in self._timed)

    def _fire(self, fault: Fault) -> None:
        fault.due = True
        self._timeline.record(fault.text)
        fault.fired = fault.strike()


def check_count(value: int, name: str, least: int = 0) -> int:
    if (count := integer(value, name)) < least:
        raise ValueError(f"{name} must be {least} or more, but is {value}")
    return count


def check_ranks(ranks: Iterable[int], name: str) -> tuple[int, ...]:
    if not isinstance(ranks, Iterable):
        raise TypeError(f"{name} must be a list of ranks, not {type(ranks).__name__}")
    if not (checked := tuple(sorted(check_count(rank, "a rank") for rank in ranks))):
        raise ValueError(f"{name} is empty")
    return checked


def check_amount(value: float, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= value < float("inf"):
        raise ValueError(f"{name} must be finite and not negative, but is {value}")
    return float(value)
