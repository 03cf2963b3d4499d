"""Bounds how many tasks a worker runs at once."""

from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

import trio


class Slots:
    """A semaphore that is fair, and of which one `Claim` may take several."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._used = 0
        self._line: OrderedDict[Claim, trio.Event] = OrderedDict()

    def _admit(self) -> None:
        while self._line and self._has_room_for(claim := next(iter(self._line))):
            self._line.pop(claim).set()
            claim._hold()

    def _has_room_for(self, claim: "Claim") -> bool:
        return self._used + claim.count <= self.capacity


class Claim:
    """One visit's `count` of slots, which it may take and give up several times."""

    def __init__(self, slots: Slots) -> None:
        self.count = 1
        self._slots = slots
        self._held = 0
        self._borrowers = 0
        self._has_ended = False

    def _hold(self) -> None:
        self._held = self.count
        self._slots._used += self._held

    def try_take(self) -> bool:
        if not self._held and not self._slots._line and self._slots._has_room_for(self):
            self._hold()
        return bool(self._held)

    async def take(self) -> None:
        """It may also return empty-handed, if another task has called `give_up` meanwhile."""
        if not self.try_take():
            granted = self._slots._line.setdefault(self, trio.Event())
            await granted.wait()

    def give_up(self) -> None:
        """Its slots, or its place in the line."""
        slots = self._slots
        slots._used -= self._held
        self._held = 0
        if (granted := slots._line.pop(self, None)) is not None:
            granted.set()
        slots._admit()

    def end(self) -> None:
        self._has_ended = True
        self.give_up()

    @asynccontextmanager
    async def lent(self) -> AsyncIterator[None]:
        """While a handler waits for tasks of its own. They might otherwise never find a slot."""
        self._borrowers += 1
        self.give_up()
        try:
            yield
        finally:
            self._borrowers -= 1
            if not (self._borrowers or self._has_ended):
                await self.take()


CLAIM = ContextVar[Claim | None]("nexus_elastic_claim", default=None)  # In a handler's tasks.
