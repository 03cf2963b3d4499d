"""Gets this rank its batches, and keeps what the group must hear of its dataset."""

import logging
from collections.abc import Callable, Iterator

from nexus_trio import ConfigError

from ._data.ledger import Spans
from ._data.loader import Key, Loaded
from ._data.prefetch import Prefetcher
from ._data.sketch import Portrait, is_another
from ._data.source import End
from ._run import Run
from ._values import Batch

logger = logging.getLogger("nexus_trio")


class Feed:
    """`order`, `end` and `unreadable` are as in `RoundReport`."""

    def __init__(self, run: Run, prefetcher: Prefetcher) -> None:
        self.end: int | None = None
        self.unreadable: Spans = ()
        self._portrayed: int | None = None  # The epoch.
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
        if self._portrayed != progress.ledger.epoch and self._run.options.save_path:
            await self._portray(progress.ledger.epoch)
        key, *expected = upcoming(self._prefetcher.depth)
        result = await self._prefetcher.get(key, expected)
        if isinstance(result, Loaded):
            return key, Batch(result.data, result.indices)
        if isinstance(result, End):
            self.end = result.size
        else:
            self.unreadable = key.spans
        return key, None

    # A checkpoint knows its dataset by a portrait. There is one for each epoch, since the program
    # may change the dataset in between.

    async def _portray(self, epoch: int) -> None:
        known, is_resumed = self._run.portrait, self._portrayed is None
        portrait: Portrait = await self._prefetcher.run("portray")
        is_steady = known is None or known["is steady"]
        if known and (is_steady or known["epoch"] == epoch) and await self._differs(portrait):
            if known["epoch"] == epoch:
                raise self._another("epoch has begun, so samples would count twice or never")
            if is_resumed:
                logger.warning("the dataset has changed since the epoch before the resume")
            is_steady = False
        self._run.portrait = {"epoch": epoch, "is steady": is_steady, "samples": portrait}
        self._portrayed = epoch

    async def check_finished_run(self) -> None:
        """Or else a run on other data would train nothing, and return the first one's model."""
        known = self._run.portrait
        if (
            known
            and known["is steady"]
            and await self._differs(await self._prefetcher.run("portray"))
        ):
            raise self._another("run was trained to its end")

    async def _differs(self, now: Portrait) -> bool:
        assert self._run.portrait is not None
        before = self._run.portrait["samples"]
        if not is_another(before, now, now):
            return False
        return is_another(before, now, await self._prefetcher.run("portray"))

    def _another(self, consequence: str) -> ConfigError:
        return ConfigError(
            f"the dataset, or its order, is not the one in {self._run.options.save_path}, with "
            f"which this {consequence}. Use that one, or another save_path. If it is the same, say "
            "so by giving it a `fingerprint`."
        )
