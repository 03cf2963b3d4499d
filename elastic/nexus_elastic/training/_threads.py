"""Work that runs beside the event loop. In a simulation it runs in line, to stay repeatable."""

import contextvars
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import trio

from nexus_trio.lowlevel import is_simulated

from ._data.batches import Loader
from ._data.ledger import Spans
from ._values import Batch

T = TypeVar("T")

Key = tuple[int, Spans]  # An epoch, and a batch's places in it.


async def in_thread(fn: Callable[..., T], *args: Any) -> T:
    """Once `fn` has begun, a cancellation waits for it."""
    if is_simulated():
        await trio.lowlevel.checkpoint()
        return fn(*args)
    return await trio.to_thread.run_sync(fn, *args)


class Prefetcher:
    """It has a thread with a queue, since a task could start no load while the model computes."""

    def __init__(self, loader: Loader, depth: int) -> None:
        self.depth = 0 if is_simulated() else depth
        self._loader = loader
        self._thread = ThreadPoolExecutor(1, "nexus-trio prefetch")
        self._loads: dict[Key, Future[Batch]] = {}

    async def get(self, key: Key, expected: Iterable[Key]) -> Batch:
        """Return one batch, and start on those that are `expected` after it."""
        if not self.depth:
            return self._loader.load(*key)
        before, self._loads = self._loads, {}
        for each in (key, *expected):
            self._loads[each] = before.pop(each) if each in before else self._begin(*each)
        for load in before.values():
            load.cancel()
        if not (load := self._loads[key]).done():
            await trio.to_thread.run_sync(load.exception, abandon_on_cancel=True)
        return self._loads.pop(key).result()

    def _begin(self, epoch: int, spans: Spans) -> Future[Batch]:
        context = contextvars.copy_context()
        return self._thread.submit(lambda: context.run(self._loader.load, epoch, spans))

    async def aclose(self) -> None:
        """Wait for the load that has begun, so that nothing reads the dataset afterwards."""
        if self.depth:
            self._thread.shutdown(wait=False, cancel_futures=True)
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self._thread.shutdown)
