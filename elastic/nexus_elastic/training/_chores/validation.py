"""Shares a validation among the ranks.

The batches are numbered, and are the same whoever takes them. Each rank works on its share of those
that are left, and about once a second all exchange their results. A batch is left until that has
happened, so those of a dead rank are dealt again, and each sample counts once. They are added up
in their order, so the result does not depend on who has taken which.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count, islice
from typing import Any

import trio

from nexus_elastic import ElasticWorld
from nexus_trio import Communicator, ConfigError

from .._checks import to_number, to_weight
from .._data.loader import Key, Loaded, Unreadable
from .._data.prefetch import Prefetcher
from .._data.source import End
from .._run import Run
from .._steps import gather

_EXCHANGE_EVERY = 1.0  # Seconds.

logger = logging.getLogger("nexus_trio")

Result = tuple[float, dict[str, float]]  # A batch's weight, and its means.


async def validate(world: ElasticWorld, run: Run, prefetcher: Prefetcher) -> dict[str, float]:
    validation = _Validation(run, prefetcher)
    await prefetcher.prepare(0)
    with run.averaged_model(), run.buffers.unchanged():
        try:
            while next(validation.left(), None) is not None:
                await validation.exchange(world, await validation.work(world.comm))
        finally:
            await prefetcher.aclose()
    means = validation.means()
    if world.comm.rank == 0 and (names := [n for n, x in means.items() if not math.isfinite(x)]):
        logger.warning("the validation's %s is not finite", names[0])
    return means


class _Validation:
    def __init__(self, run: Run, prefetcher: Prefetcher) -> None:
        assert run.options.validation is not None
        self._rules = run.options.validation
        self._run = run
        self._prefetcher = prefetcher
        self._batch_size = self._rules.batch_size or run.batch_sizes[0]
        self._size = prefetcher.loader.source.size
        self._results: dict[int, Result] = {}
        self._first = 0  # No batch before this one is left.

    def left(self) -> Iterator[int]:
        while self._first in self._results:
            self._first += 1
        for number in count(self._first):
            if number * self._batch_size >= self._size:
                return
            if number not in self._results:
                yield number

    def _key(self, number: int) -> Key:
        start = number * self._batch_size
        return Key(0, ((start, min(start + self._batch_size, self._size)),))

    async def work(self, comm: Communicator) -> dict[str, Any]:
        results: dict[int, Result] = {}
        offer: dict[str, Any] = {"results": results, "size": self._size, "failure": None}
        share = islice(self.left(), comm.rank, None, comm.size)
        coming = list(islice(share, self._prefetcher.depth + 1))
        until = trio.current_time() + _EXCHANGE_EVERY
        while coming and not (results and trio.current_time() > until):
            key, *expected = map(self._key, coming)
            loaded = await self._prefetcher.get(key, expected)
            if isinstance(loaded, End):
                return offer | {"size": loaded.size}
            if isinstance(loaded, Unreadable):
                failure = await self._prefetcher.run("diagnose", key) or loaded
                return offer | {"failure": tuple(failure)}
            results[coming.pop(0)] = self._measure(loaded, key)
            coming += islice(share, 1)
            await trio.lowlevel.checkpoint()
        return offer

    def _measure(self, loaded: Loaded, key: Key) -> Result:
        self._run.generators.seed("validate", key.spans)
        with self._run.model.evaluating():
            result = self._rules.metrics(self._run.model.module, loaded.data)
        means, weight = result if isinstance(result, tuple) else (result, None)
        named = means if isinstance(means, Mapping) else {"loss": means}
        numbers = {str(name): to_number(f"the metric {name!r}", x) for name, x in named.items()}
        return to_weight(weight, len(loaded.indices)), numbers

    async def exchange(self, world: ElasticWorld, offer: dict[str, Any]) -> None:
        for each in await gather(world, "share_validation", offer):
            if each["failure"]:
                failure = Unreadable(*each["failure"])
                raise failure.as_error(f"in the validation's dataset, {failure.summary}")
            self._results |= each["results"]
            self._size = min(self._size, each["size"])

    def means(self) -> dict[str, float]:
        terms, weights = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
        for _, (weight, means) in sorted(self._results.items()):
            for name, mean in means.items() if weight else ():
                terms[name].append(weight * mean)
                weights[name].append(weight)
        if self._rules.monitor not in terms:
            raise ConfigError(
                f"the validation is to monitor {self._rules.monitor!r}, but its metrics are "
                f"{list(terms)}"
            )
        return {name: sum(terms[name]) / sum(weights[name]) for name in terms}
