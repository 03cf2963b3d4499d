"""Gets this rank its batches, and keeps what the group must hear of its dataset."""

from collections.abc import Callable, Iterator

from nexus_trio import ConfigError

from ._data.ledger import Spans
from ._data.loader import Key, Loaded
from ._data.prefetch import Prefetcher
from ._data.source import End
from ._run import Run
from ._values import Batch


class Feed:
    """`order`, `end` and `unreadable` are as in `RoundReport`."""

    def __init__(self, run: Run, prefetcher: Prefetcher) -> None:
        self.end: int | None = None
        self.unreadable: Spans = ()
        self._run = run
        self._prefetcher = prefetcher

    @property
    def order(self) -> bytes:
        is_current = self._prefetcher.epoch == self._run.progress.ledger.epoch
        return self._prefetcher.order if is_current else b""

    async def get(self, upcoming: Callable[[int], Iterator[Key]]) -> tuple[Key, Batch | None]:
        progress = self._run.progress
        await self._prefetcher.prepare(progress.ledger.epoch)
        if progress.order not in (b"", self.order):
            raise ConfigError(
                f"the order of epoch {progress.ledger.epoch} is not the one with which that epoch "
                "has begun, on another rank or before a resume. `order` must give the same one for "
                "the same epoch: draw from the generator that it is given, or from a global one."
            )
        key, *expected = upcoming(self._prefetcher.depth)
        result = await self._prefetcher.get(key, expected)
        if isinstance(result, Loaded):
            return key, Batch(result.data, result.indices)
        if isinstance(result, End):
            self.end = result.size
        else:
            self.unreadable = key.spans
        return key, None
