"""Which samples have yet to be committed.

A sample goes by its *place* in the epoch's order. The ledger knows only which places remain,
and not who is working on them. So there is nothing to give back when a rank dies: whatever it had
not committed is still here, and is dealt again.
"""

from collections.abc import Iterable
from typing import TypeAlias

import msgspec
from msgspec.structs import replace

UNKNOWN = 2**62  # The size of a stream whose end no rank has come to.

Spans: TypeAlias = tuple[tuple[int, int], ...]
"""Places, as runs of them from a start up to a stop."""


def count(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def take(spans: Spans, wanted: int) -> tuple[Spans, Spans]:
    """The first `wanted` places, or all there are, and the rest."""
    for index, (start, stop) in enumerate(spans):
        if wanted <= 0:
            return spans[:index], spans[index:]
        if start + wanted < stop:
            cut = start + wanted
            return (*spans[:index], (start, cut)), ((cut, stop), *spans[index + 1 :])
        wanted -= stop - start
    return spans, ()


def join(parts: Iterable[Spans]) -> Spans:
    """All of `parts`, in order of place. A place that is there twice stays there twice."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(span for part in parts for span in part):
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, stop))
    return tuple(joined)


def remove(spans: Spans, removed: Spans) -> Spans:
    """Both must be in order. Raises `ValueError` unless each removed place was there."""
    before: list[tuple[int, int]] = []
    after = list(reversed(spans))
    for start, stop in removed:
        while after and after[-1][1] <= start:
            before.append(after.pop())
        if not (after and after[-1][0] <= start and stop <= after[-1][1]):
            raise ValueError(f"the places from {start} to {stop} would be counted twice")
        low, high = after.pop()
        if low < start:
            before.append((low, start))
        if stop < high:
            after.append((stop, high))
    return (*before, *reversed(after))


def below(spans: Spans, stop: int) -> Spans:
    return tuple((start, min(end, stop)) for start, end in spans if start < stop)


class Ledger(msgspec.Struct, frozen=True):
    size: int  # Of an epoch, or `UNKNOWN`.
    stop: int  # The places from here on are dropped.
    epoch: int
    remaining: Spans
    samples: int  # How many are committed over all epochs.

    @classmethod
    def open(cls, size: int) -> "Ledger":
        return cls(size, size, 0, ((0, size),), 0)

    @property
    def due(self) -> Spans:
        """What remains and is not dropped."""
        return below(self.remaining, self.stop)

    @property
    def offset(self) -> int:
        """How many of this epoch's samples are committed."""
        return self.size - count(self.remaining)

    def resize(self, size: int, stop: int) -> "Ledger":
        return replace(self, size=size, stop=stop, remaining=below(self.remaining, size))

    def commit(self, done: Iterable[Spans] = ()) -> "Ledger":
        """If nothing is due after that, the next epoch begins."""
        places = join(done)
        remaining, samples = remove(self.remaining, places), self.samples + count(places)
        if below(remaining, self.stop):
            return replace(self, remaining=remaining, samples=samples)
        return replace(self, epoch=self.epoch + 1, remaining=((0, self.size),), samples=samples)
