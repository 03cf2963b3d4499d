"""The rounds of a program that makes its updates itself. All of this runs in trio's thread.

They differ from `train`'s in two ways. The step of the elastic world begins with the backward pass
of this rank's last batch. And its result stays `pending` until the program has made the update.
"""

from contextlib import ExitStack
from itertools import cycle, islice
from typing import Any, NamedTuple

import trio
from msgspec.structs import replace

from nexus_trio import Communicator

from ..training import Batch, TrainingError
from ..training import _health as health
from ..training._chores.agenda import Stage
from ..training._chores.saving import Saver
from ..training._data.ledger import Spans, count, join, take
from ..training._data.loader import Key
from ..training._options import check_equal
from ..training._progress import RoundReport
from ..training._rounds import Exchange, Rounds, gather_reports
from ..training._steps import gather
from ..training._task import Task
from ._buckets import Buckets

_LEAST_TRIES = 10  # At padding for one update. The program may skip a batch by chance.


class Pending(NamedTuple):
    exchange: Exchange
    rates_and_scale: tuple[tuple[float, ...], float]
    waited: float  # Seconds.


class LoopRounds(Rounds):
    """
    Attributes:
        is_padding: The batch in flight counts for nothing. It only takes the program through an
            update for which this rank has had no samples.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert isinstance(self._run.averager, Buckets)
        self.pending: Pending | None = None
        self.is_padding = False
        self._buckets = self._run.averager
        self._paddings = 0  # Loaded for the pending update.
        self._padding = ExitStack()
        self._own_report = RoundReport(0, 0)
        self._reported: trio.Event | None = None  # While a step waits for the backward pass.

    @property
    def saver(self) -> Saver:
        return self._chores.saver

    @property
    def has_batch(self) -> bool:
        return self.pending is not None or super().has_batch

    @property
    def has_failed(self) -> bool:
        """A rank that leaves an update unmade is no longer in the others' round."""
        return self.pending is not None or super().has_failed

    async def begin(self) -> None:
        """Not before the program has said how long it will train."""

    async def begin_epochs(self, epochs: int | None) -> None:
        run, own = self._run, {"number of epochs": epochs}
        if run.has_joined:  # It reports when it asks for its first batch.
            theirs = {"number of epochs": run.epochs}
            check_equal(own, theirs, "in the running job", "They must be equal.")
            return
        for rank, theirs in enumerate(await self.gather("compare_epochs", own)):
            whose = f"on {health.name_rank(self._world.comm, rank)}"
            check_equal(own, theirs, whose, "They must be equal.")
        run.epochs = epochs
        await super().begin()

    async def gather(self, purpose: str, value: Any) -> list[Any]:
        return await gather(self._world, purpose, value)

    async def catch_up(self, stage: Stage) -> None:
        if self.pending is None:
            await super().catch_up(stage)

    # Batches

    async def load(self) -> Batch | None:
        if self.pending is None:
            return await super().load()
        ledger, left_out = self._run.progress.ledger, self._run.progress.left_out
        rest, batches = join(x.done for x in self.pending.exchange.reports if x.weight), []
        while rest:
            spans, rest = take(rest, self._options.batch_size)
            batches.append(spans)
        for spans in islice(cycle(batches), self._paddings, max(len(batches), _LEAST_TRIES)):
            self._paddings += 1
            key = Key(ledger.epoch, spans, left_out)
            _, batch = await self._feed.get(lambda _, key=key: iter([key]))  # type: ignore[misc]
            if batch is not None and batch.indices:
                self.is_padding = True
                self._padding.enter_context(self._run.buffers.unchanged())
                return batch
        raise TrainingError(
            f"this rank cannot follow the others' update: on {self._paddings} batches that they "
            "have trained on, it has not come to backward()"
        )

    def record(self, batch: Batch, weight: float, loss: float) -> None:
        if self.is_padding:
            self.end_padding()
        else:
            super().record(batch, weight, loss)

    def end_padding(self) -> None:
        """Take back what its forward pass has done to the buffers. Any thread may call this."""
        self._padding.close()

    def begin_step(self, weight: float) -> None:
        """The backward pass of the batch in flight has begun."""
        workload = self._workload
        key = next(workload.upcoming(0))
        is_last = count(key.spans) == count(workload.queue)
        if is_last and self._streams(self._world.comm) and not self.is_terminated:
            done = join([*(each.spans for each in workload.work), key.spans])
            forecast = self._forecast(done, sum(each.weight for each in workload.work) + weight)
            self._reported = trio.Event()
            self._task = Task(self._nursery, self._advance_early, forecast, self._reported)

    async def drop_work(self) -> None:
        """The program is leaving with a batch in flight, and perhaps with half its gradients."""
        if self._reported is None:  # A step that has its report must not lose its gradients.
            await self.settle()
        self._workload.work.clear()
        self._workload.queue = ()
        if self._reported is not None:
            await self._report_at_last()
        self._buckets.discard()

    # Averages

    async def advance(self) -> bool:
        """Return only once this rank has an update to make, a batch, or no work that waits."""
        if self.pending is not None:
            return False
        applied = await (super().advance() if self._reported is None else self._report_at_last())
        while self._workload.work and not (self.has_batch or self.is_over):
            await self.catch_up(Stage.IN_EPOCH)
            applied = await super().advance()
        progress = self._run.progress
        if self.pending and count(progress.ledger.due) <= progress.unit:
            # A resume from after this update would pass over the code after the inner loop.
            await self.saver.freeze()
        self._stopwatch.switch("computing")
        return applied

    async def _report_at_last(self) -> bool:
        assert self._reported is not None
        self._own_report = self._report(())
        self._reported.set()
        self._reported = None
        return await self.settle()

    def _streams(self, comm: Communicator) -> bool:
        return self._buckets.is_worth_streaming and comm.size > 1

    def _forecast(self, done: Spans, weight: float) -> RoundReport:
        size = self._options.batch_size
        return RoundReport(self._me, size, done, weight=weight, scale=self._buckets.scale)

    async def _advance_early(self, forecast: RoundReport, reported: trio.Event) -> bool:
        with trio.CancelScope() as self._scope:
            exchange = await self._step(forecast, reported)
            return self._commit(exchange, trio.current_time())
        return False

    async def _exchange(self, report: RoundReport) -> Exchange:
        self._own_report, reported = report, trio.Event()
        reported.set()
        return await self._step(self._forecast(report.done, report.weight), reported)

    async def _step(self, forecast: RoundReport, reported: trio.Event) -> Exchange:
        progress, policy = self._run.progress, self._options.policy

        @trio.lowlevel.enable_ki_protection
        async def average(comm: Communicator) -> Exchange:
            forecasts = []
            if self._streams(comm):
                own = replace(forecast, gradients=self._buckets.forecast(comm))
                forecasts = await gather_reports(comm, own)
            applies = progress.applies(policy, forecasts)
            await self._buckets.stream(comm, forecasts if applies else [])
            if not reported.is_set():
                await reported.wait()
            own = replace(self._own_report, came_twice=self._buckets.comes_twice)
            reports = await gather_reports(comm, own)
            if any(each.wishes.stop for each in reports):  # That rank may have left its loop.
                reports = [replace(each, done=()) for each in reports]
            return await self._average(comm, reports)

        return await self._world.step(average)

    def _commit(self, exchange: Exchange, began: float) -> bool:
        reports = exchange.reports
        if self.is_terminated or not (exchange.applies and any(r.gradients for r in reports)):
            return super()._commit(exchange, began)
        health.check_data(self._run, self._world.comm, reports)
        waited = trio.current_time() - began
        self.pending = Pending(exchange, self._rates_and_scale(reports), waited)
        return False

    def _rates_and_scale(self, reports: list[RoundReport]) -> tuple[tuple[float, ...], float]:
        return self.pending.rates_and_scale if self.pending else super()._rates_and_scale(reports)

    async def commit_update(self) -> None:
        """The program has made it. After an error it stays `pending`."""
        assert self.pending is not None
        super()._commit(self.pending.exchange, trio.current_time() - self.pending.waited)
        self.pending, self.is_padding, self._paddings = None, False, 0
        self._stopwatch.switch(None)
