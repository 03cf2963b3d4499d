"""Finds the largest datagram that a path carries, after RFC 8899. No I/O.

It is for qh3, whose own search is made only by a client, and ends at 1,452 bytes.

The cost is per datagram, so the size sets the speed. A size is used only once a probe of that
size has been acknowledged. The first probe is as large as the route allows, and if that fails the
search halves the range. Whenever a large datagram is lost, the size in use is probed again: a path
that has narrowed in silence fails that, and the search starts over from the smallest size.
"""

import math
from collections.abc import Callable

from ._udp import SMALLEST

_TRIES = 3  # Fewer losses in a row say nothing about the size.
_PRECISION = 16
_SEARCH_INTERVAL = 60.0


class Sizer:
    """`ceiling` gives the largest size that is worth a probe now."""

    def __init__(self, ceiling: Callable[[], int]) -> None:
        self.size = SMALLEST
        self._ceiling = ceiling
        self._too_large: int | None = None
        self._doubted = False
        self._losses = 0
        self._rest_until = -math.inf

    def next_probe(self, now: float) -> int | None:
        """The size to try next, if any. Report the outcome before asking again."""
        if self._doubted:
            return self.size
        if now < self._rest_until:
            return None
        if self._too_large is None:
            if (ceiling := self._ceiling()) > self.size:
                return ceiling
        elif self._too_large - self.size > _PRECISION:
            return (self.size + self._too_large) // 2
        self._too_large = None
        self._rest_until = now + _SEARCH_INTERVAL
        return None

    def probe_arrived(self, size: int) -> None:
        self.size = min(size, self._ceiling())
        self._doubted = False
        self._losses = 0

    def probe_lost(self, size: int) -> None:
        self._losses += 1
        if self._losses < _TRIES:
            return
        self._losses = 0
        if size > self.size:
            self._too_large = size
        else:
            self._search_from(SMALLEST)

    def datagram_lost(self, size: int) -> None:
        if SMALLEST < size <= self.size:
            self._doubted = True

    def route_narrowed(self) -> None:
        self._search_from(min(self.size, self._ceiling()))

    def _search_from(self, size: int) -> None:
        self.size = size
        self._too_large = None
        self._doubted = False
        self._rest_until = -math.inf
