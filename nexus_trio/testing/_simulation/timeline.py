"""What happens when, and the proof that it did."""

import hashlib
import heapq
import itertools
import math
from collections.abc import Callable


class Timeline:
    """Keeps the time, and runs actions at their times. Equal times keep their order.

    Attributes:
        clock: What trio's clock shows.
        now: The job's time, in which actions are given. It runs only from `start` to `stop`.
    """

    def __init__(self) -> None:
        self.clock = 0.0
        self.now = 0.0
        self._origin: float | None = None
        self._actions: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._hash = hashlib.blake2b(digest_size=16)

    def start(self) -> None:
        self._origin = self.clock

    def stop(self) -> None:
        self._origin = None
        self._actions.clear()

    def call_at(self, when: float, action: Callable[[], None]) -> None:
        """The action may run outside any task."""
        heapq.heappush(self._actions, (when, next(self._order), action))

    def advance(self, limit: float) -> bool:
        """Go to the next instant with actions, and run them. Return False if the clock came to
        `limit` first."""
        origin, actions = self._origin, self._actions
        if origin is not None and actions and origin + actions[0][0] <= limit:
            if (when := actions[0][0]) > self.now:
                self.clock, self.now = max(self.clock, origin + when), when
            self.run_due()
            return True
        if self.clock < limit < math.inf:
            self.clock = limit
            if origin is not None:
                self.now = max(self.now, limit - origin)
        return False

    def run_due(self) -> None:
        while self._actions and self._actions[0][0] <= self.now:
            heapq.heappop(self._actions)[2]()

    def record(self, *facts: object) -> None:
        self._hash.update(repr((self.now, *facts)).encode())

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()
