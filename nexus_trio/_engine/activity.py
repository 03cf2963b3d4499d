"""What this rank is doing, in words for other ranks' error messages and for its monitor."""

from collections.abc import Sequence
from typing import TypeAlias

from .causes import clip
from .peer import Peer
from .record import CallRecord, clock
from .waiting import Waiting

# A call's name, or else the tag, destination and sources from which to make it.
Description: TypeAlias = str | tuple[int | None, Peer | None, Sequence[Peer]]


class Activity:
    __slots__ = ("__dict__", "last_call")  # For persistent requests to read.

    def __init__(self, waiting: Waiting, *, keeps_record: bool) -> None:
        self.last_call: Description | None = None
        self.record = CallRecord[Description]() if keeps_record else None
        self.ticked_at = clock()  # When the event loop was last seen to run.
        self._waiting = waiting

    def note(self, call: Description) -> None:
        self.last_call = call
        if self.record is not None:
            self.record.note(call)

    def describe(self) -> str:
        last = self.last_call
        waits = (wait.describe for wait in reversed(self._waiting.asleep))
        if describe := next(filter(None, waits), None):
            text = f"waiting in {describe()}"
        elif last is None:
            text = "running its own code, and has made no call yet"
        else:
            text = f"running its own code, and its last call was {name_call(last)}"
        return clip(text, 300)


def name_call(call: Description) -> str:
    return call if isinstance(call, str) else _name_exchange(*call)


def _name_exchange(tag: int | None, dest: Peer | None, sources: Sequence[Peer]) -> str:
    parts = [] if dest is None else [f"send to {dest.name}"]
    if sources:
        parts.append(f"recv from {sources[0].name if len(sources) == 1 else 'any rank'}")
    return f"{' and '.join(parts)} with {'any tag' if tag is None else f'tag {tag}'}"
