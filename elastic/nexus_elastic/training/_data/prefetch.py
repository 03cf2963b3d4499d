"""Loads batches ahead, in a way that changes no result.

- Nothing is read ahead beyond an epoch's end, or across a `pause`.
- What has been read ahead is dropped if the program changes the dataset.
- The global generators cannot serve a thread and the model at once. So the first load after a pause
  runs while the program waits, and if it draws from them, so do the rest. Worker processes have
  generators of their own.
"""

import logging
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, TypeAlias

import trio

from nexus_trio._internal import is_instance
from nexus_trio.lowlevel import is_simulated

from .._options import Options
from .._threads import Thread, result_of
from .loader import Key, Loaded, Loader, Unreadable
from .processes import Job, PlainProcesses, Processes, Ticket, run_job
from .shards import Stream
from .source import End
from .watch import Watch

Result: TypeAlias = Loaded | End | Unreadable

logger = logging.getLogger("nexus_trio")


class Prefetcher:
    def __init__(self, loader: Loader, thread: Thread, options: Options) -> None:
        self.loader = loader
        self.order = b""  # The digest of the epoch's, if it is the program's own.
        self.last_failure: Unreadable | None = None
        self._thread = thread
        self._workers = 0 if is_simulated() or loader.is_pool else options.num_workers
        is_useful = thread.is_real and not loader.is_pool
        self._depth = options.prefetch * max(self._workers, 1) if is_useful else 0
        self._watch = Watch(loader.parts)
        self.epoch: int | None = None
        self._processes: Processes | None = None
        self._loads: dict[Key, tuple[Future[Result], Ticket | None]] = {}
        self._is_paused = True
        self._draws = self._has_warned = False

    @property
    def depth(self) -> int:
        """How many batches it would load ahead."""
        return 0 if self._draws else self._depth

    async def prepare(self, epoch: int) -> None:
        if epoch != self.epoch:
            await self._reset()
            self.epoch, self.order = None, self.loader.source.prepare(epoch)
            self.epoch = epoch

    async def get(self, key: Key, expected: Iterable[Key]) -> Result:
        """Return one batch of the prepared epoch, and start on those that are `expected` next."""
        if not self._is_paused and (self._depth or self._workers) and self._watch.look():
            await self._reset()
        if self._is_paused and not self._workers:
            result = await self._thread.run(self._load_first, key)
            if self._draws and self._depth and not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "no batch is loaded ahead, since the dataset draws from a global random "
                    "generator. Use num_workers, or the generator that `transform` is given."
                )
            self._expect(expected if self.depth else ())
            return result
        if not (self._workers or self.depth):
            return await self._thread.run(self._load_now, key)
        self._expect((key, *expected))
        result = await result_of(self._loads[key][0])
        del self._loads[key]
        return result

    async def run(self, *job: Any) -> Any:
        """Any job of the loader. With workers one of them runs it, since a dataset that has been
        read in this process might hand them its open files."""
        await self._drain()
        if not self._workers:
            self._is_paused = True
            return await self._thread.run(run_job, self.loader, job)
        if self._watch.look():
            await self._reset()
        return await self._thread.run(self._submit(job).result)

    async def pause(self) -> None:
        """From here until the next `get`, nothing reads the dataset."""
        await self._drain()
        self._is_paused = self._processes is None  # Workers have their own copy of it.

    async def _reset(self) -> None:
        await self.pause()
        self._is_paused = True
        if (processes := self._processes) is not None:
            self._processes = None
            await self._thread.run(processes.close)

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            await self._reset()

    async def _drain(self) -> None:
        self._expect(())
        await self._thread.run(type(None))

    def _expect(self, keys: Iterable[Key]) -> None:
        before, self._loads = self._loads, {}
        wanted = list(keys)
        for key in before.keys() - wanted:
            future, ticket = before.pop(key)
            if future.cancel() and ticket is not None:
                ticket.cancel()
        for key in wanted:
            self._loads[key] = before.pop(key) if key in before else self._begin(key)

    def _begin(self, key: Key) -> tuple[Future[Result], Ticket | None]:
        if not self._workers:
            return self._thread.submit(self._load_ahead, key), None
        ticket = self._submit(("load_seeded", key))
        return self._thread.submit(lambda: self._place(ticket.result())), ticket

    def _submit(self, job: Job) -> Ticket:
        if self._processes is None:
            self._watch.reset()
            self._processes, self._is_paused = _start_processes(self.loader, self._workers), False
        return self._processes.submit(job)

    # In the thread

    def _load_first(self, key: Key) -> Result:
        if not self._depth:
            self._is_paused = False
            return self._load_now(key)
        self._watch.reset()
        self.loader.seed(key)
        position = self.loader.generators.position()
        result = self.loader.load(key)
        self._draws = self.loader.generators.position() != position
        self._watch.excuse()
        self._is_paused = False
        return self._place(result)

    def _load_now(self, key: Key) -> Result:
        return self._place(self.loader.load_seeded(key))

    def _load_ahead(self, key: Key) -> Result:
        self._watch.look()  # The program may undo its change before it asks for the batch.
        result = self.loader.load(key)
        self._watch.look()
        return self._place(result)

    def _place(self, result: Result) -> Result:
        if isinstance(result, Unreadable):
            self.last_failure = result
        if not isinstance(result, Loaded):
            return result
        if isinstance(source := self.loader.source, Stream):
            source.lengths.update(result.lengths)
        return result._replace(data=self.loader.model.place(result.data))


def _start_processes(loader: Loader, count: int) -> Processes:
    # In PyTorch's workers, a stream would see `get_worker_info` and give only a part of itself.
    is_stream = isinstance(loader.source, Stream)
    if is_stream or not is_instance(loader.model.module, "torch.nn", "Module"):
        return PlainProcesses(loader, count)
    from .torch_processes import TorchProcesses

    return TorchProcesses(loader, count)
