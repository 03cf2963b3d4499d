"""What happens when, and the proof that it did."""

import hashlib
import heapq
import itertools
import math
from collections.abc import Callable

import trio


class Timeline:
    """Runs actions at simulated times, which count from `start`. Equal times keep their order."""

    def __init__(self) -> None:
        self._origin: float | None = None
        self._actions: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._sleep = trio.CancelScope()
        self._hash = hashlib.blake2b(digest_size=16)

    def start(self) -> None:
        self._origin = trio.current_time()

    @property
    def now(self) -> float:
        return 0.0 if self._origin is None else trio.current_time() - self._origin

    def call_at(self, when: float, action: Callable[[], None]) -> None:
        if self._origin is not None and (not self._actions or when < self._actions[0][0]):
            self._sleep.deadline = self._origin + when
        heapq.heappush(self._actions, (when, next(self._order), action))

    def run_due(self) -> None:
        assert self._origin is not None
        now = trio.current_time()
        while self._actions and self._origin + self._actions[0][0] <= now:
            heapq.heappop(self._actions)[2]()

    async def run(self) -> None:
        assert self._origin is not None
        while True:
            self.run_due()
            due = self._actions[0][0] if self._actions else math.inf
            with trio.move_on_at(self._origin + due) as self._sleep:
                await trio.sleep_forever()

    def record(self, *facts: object) -> None:
        self._hash.update(repr((self.now, *facts)).encode())

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()
