"""How many local steps each rank takes between two averages."""

import heapq
from collections.abc import Sequence

import msgspec

MAX_ANCHORS = 64  # In one quota.
OVERHEAD = 0.05  # The share of the time that averaging may take.
DIVERGENCE = 0.05
PATIENCE = 3  # Rounds of rising divergence, after which the anchor is halved.

_INSTANT = 1e-6  # In a simulation, computing takes no time at all.


def quotas(anchor: int, seconds: Sequence[float | None]) -> list[int]:
    """`seconds` are the ranks' times for a batch. One that has no time yet counts as slowest."""
    slowest = max([_INSTANT, *filter(None, seconds)])
    ratios = [1 if own is None else slowest / max(own, _INSTANT) for own in seconds]
    return [max(1, round(anchor * min(ratio, MAX_ANCHORS))) for ratio in ratios]


def shorten(batches: Sequence[int], sizes: Sequence[int], samples: int) -> list[int]:
    """Cut the ranks' `batches` of their `sizes` down to cover `samples`, so they end together."""
    whole = sum(count * size for count, size in zip(batches, sizes, strict=True))
    if whole <= samples:
        return list(batches)
    cut = [count * samples // whole for count in batches]
    samples -= sum(count * size for count, size in zip(cut, sizes, strict=True))
    next_ends = sorted(((cut[rank] + 1) / count, rank) for rank, count in enumerate(batches))
    while samples > 0:
        rank = next_ends[0][1]
        cut[rank] += 1
        samples -= sizes[rank]
        heapq.heapreplace(next_ends, ((cut[rank] + 1) / batches[rank], rank))
    return cut


class Pace(msgspec.Struct, frozen=True):
    """The anchor's controller, and the guard on it."""

    anchor: int
    divergence: float = 0.0  # At the last average.
    rises: int = 0  # For how many rounds it has risen above the limit.

    def adjust(self, *, working: float, averaging: float, divergence: float, full: bool) -> "Pace":
        """Learn from a round. Unless it was `full`, a larger anchor would have changed nothing."""
        rises = self.rises + 1 if divergence > max(DIVERGENCE, self.divergence) else 0
        if rises >= PATIENCE:
            return Pace(max(1, self.anchor // 2), divergence)
        enough = averaging * (1 - OVERHEAD) / OVERHEAD
        if rises or not full or working >= enough:
            return Pace(self.anchor, divergence, rises)
        grown = round(self.anchor * min(2, enough / max(working, _INSTANT)))
        return Pace(max(grown, self.anchor + 1), divergence)
