"""One receive's way through the inbox. Nothing here waits or does I/O."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..._arrays.values import ON_GPU, Packed, copy_into
from ..peer import Peer
from .inbox import Inbox, Key, Message


class Receive:
    """One receive, from one peer or from any. `advance` it whenever it is `ready`.

    The receive of a `sendrecv` cannot return while its send waits for the peer, and the messages
    behind the one that it has claimed would wait with it. With several at once on both ranks, that
    is a deadlock. So while a receive `is_held_up`, one that is not may take its message over.
    """

    def __init__(
        self, inbox: Inbox, key: Key, sources: Sequence[Peer], target: Packed | None
    ) -> None:
        self._inbox = inbox
        self._key = key
        self._sources = sources
        self._target = target
        self._message: Message | None = None
        self._width = 1  # How many of the oldest messages to accept. Each takes memory.
        self._progress = -1
        self.is_held_up: Callable[[], bool] = lambda: False

    def ready(self) -> bool:
        if self._message is not None:
            return self._message.complete or self._message.removed
        free = self._unclaimed()
        if self._target is not None:
            return bool(free)
        return any(m.offered for m in free[: self._width]) or any(m.complete for m in free)

    @property
    def line(self) -> Hashable:
        """Where to wait until it is `ready`."""
        source = self._sources[0] if len(self._sources) == 1 else None
        return self._message or (self._key, source, self.is_held_up())

    def widen(self) -> bool:
        """Let one more sender in, if the others have sent nothing since this was last called.

        Return whether that has made it `ready`.
        """
        free = self._unclaimed()
        before, self._progress = self._progress, sum(each.buffer.received for each in free)
        if before != self._progress or len(free) <= self._width:
            return False
        self._width += 1
        return self.ready()

    def starved(self) -> bool:
        """Whether nothing that this could take has even begun to arrive."""
        return not self._inbox.firsts(self._key, self._sources)

    def advance(self) -> bool:
        """Return whether a message is there to `read`."""
        if self._message is None or self._message.removed:
            self._message = None
            self._choose()
        return self._message is not None and self._message.complete

    def _unclaimed(self) -> list[Message]:
        return [
            each
            for each in self._inbox.firsts(self._key, self._sources)
            if each.holder is None or (each.holder.is_held_up() and not self.is_held_up())
        ]

    def _choose(self) -> None:
        if not (free := self._unclaimed()):
            return
        # Without a buffer to fill there is no reason to wait for one slow sender among many.
        chosen = free[0] if self._target else next((m for m in free if m.complete), None)
        if chosen is not None:
            if chosen.holder is not None:
                chosen.holder.abandon()
            self._message, chosen.holder = chosen, self
            if self._target is not None and self._target.fit == chosen.fit != ON_GPU:
                chosen.buffer.divert(self._target)
        for message in free[: self._width]:
            if message.offered and message.buffer.target is None:
                message.buffer.allocate()  # If memory is short, the caller should hear of it.
            self._inbox.accept(message)
        if chosen is not None:
            self._inbox.changed(chosen)  # The next may be among another's oldest now.

    @property
    def message(self) -> Message:
        """The one that `advance` has found."""
        assert self._message is not None
        return self._message

    def read(self, buffer: Any) -> Any:
        """The value of a message in host memory, which is `buffer` if there is one."""
        collected = self.message.buffer
        if buffer is None:
            return collected.value()
        if collected.target is None:
            copy_into(buffer, collected.value())
        return buffer

    def remove(self) -> Message:
        """The message has been read."""
        message = self.message
        message.holder = None  # Or the two would keep each other, and its data, until a collection.
        self._inbox.remove(message)
        return message

    def abandon(self) -> None:
        """Leave the message to the next receive, and the caller's buffer alone."""
        message, self._message = self._message, None
        if message is not None and not message.removed:
            message.holder = None
            if message.buffer.target is not None:
                message.buffer.reclaim()
            self._inbox.changed(message)


class Probe(Receive):
    """It only waits for a message to begin. It claims none, and lets no sender in."""

    def ready(self) -> bool:
        return not self.starved()

    def advance(self) -> bool:
        return self.ready()

    def widen(self) -> bool:
        return False

    @property
    def line(self) -> Hashable:
        """One of its own, since what ends its wait need not end a receive's."""
        return self

    @property
    def message(self) -> Message:
        return self._inbox.firsts(self._key, self._sources)[0]
