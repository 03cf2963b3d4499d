"""What this rank is doing, in words for other ranks' error messages."""

from collections.abc import Sequence

from .causes import clip
from .peer import Peer
from .waiting import Waiting


class Activity:
    __slots__ = ("__dict__", "last_call")  # For persistent requests to read.

    def __init__(self, waiting: Waiting) -> None:
        # A call's name, or else the tag, destination and sources from which to make it.
        self.last_call: str | tuple[int, Peer | None, Sequence[Peer]] | None = None
        self._waiting = waiting

    def describe(self) -> str:
        last = self.last_call
        waits = (wait.describe for wait in reversed(self._waiting.asleep))
        if describe := next(filter(None, waits), None):
            text = f"waiting in {describe()}"
        elif last is None:
            text = "running its own code, and has made no call yet"
        else:
            last = last if isinstance(last, str) else name_exchange(*last)
            text = f"running its own code, and its last call was {last}"
        return clip(text, 300)


def name_exchange(tag: int, dest: Peer | None, sources: Sequence[Peer]) -> str:
    parts = [] if dest is None else [f"send to {dest.name}"]
    if sources:
        parts.append(f"recv from {sources[0].name if len(sources) == 1 else 'any rank'}")
    return f"{' and '.join(parts)} with tag {tag}"
