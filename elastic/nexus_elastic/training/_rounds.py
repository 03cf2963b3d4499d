"""One rank's way through the rounds that `_progress.py` describes."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
import trio

from nexus_collectives import all_gather_values
from nexus_elastic import ElasticWorld
from nexus_trio import Communicator

from . import _health as health
from ._chores.agenda import Chores, Stage
from ._data.ledger import Spans, count, join
from ._feed import Feed
from ._models.protocols import is_sound
from ._policy import Async, Local
from ._progress import RoundReport, Wishes
from ._reporting.reporter import Reporter
from ._reporting.stopwatch import Stopwatch, timestamp
from ._requests import Requests
from ._run import Run
from ._signals import Signals
from ._skips import Blame
from ._task import Task
from ._values import Batch, RankTimes, Update
from ._workload import Workload, suspects

_decode = msgspec.msgpack.Decoder(RoundReport).decode


class Exchange(NamedTuple):
    """What all ranks hold after the step of a round."""

    reports: list[RoundReport]
    measure: float = 0.0  # As `Averager.reduce` gives it.
    culprit: Blame | None = None  # If that is not sound.
    applies: bool = True


async def gather_reports(comm: Communicator, own: RoundReport) -> list[RoundReport]:
    return list(map(_decode, await all_gather_values(comm, msgspec.msgpack.encode(own))))


class Rounds:
    def __init__(
        self,
        world: ElasticWorld,
        run: Run,
        feed: Feed,
        chores: Chores,
        reporter: Reporter,
        signals: Signals,
        nursery: trio.Nursery,
    ) -> None:
        self.requests = Requests(world, run)
        self.on_update: Callable[[Update], object] | None = None
        self.last_update: Update | None = None
        self._world = world
        self._run = run
        self._options = run.options
        self._feed = feed
        self._chores = chores
        self._reporter = reporter
        self._signals = signals
        self._nursery = nursery
        self._me = world.comm.members[world.comm.rank].id
        self._workload = Workload(run, self._me)
        self._stopwatch = Stopwatch()
        self._began = 0.0  # When the batch in flight was asked for.
        self._averaging = 0.0
        self._flight: Task[Exchange] | None = None  # An exchange during which training goes on.
        self._task: Task[bool] | None = None  # An average or a chore, for which the program waits.
        self._scope = trio.CancelScope()  # Within `_task`, or around a load.

    @property
    def epoch(self) -> int:
        return self._run.progress.ledger.epoch

    @property
    def is_terminated(self) -> bool:
        return self._signals.ending is not None

    @property
    def is_over(self) -> bool:
        return self._run.is_over or self.is_terminated

    @property
    def is_stopping(self) -> bool:
        return self.requests.stop or self._run.progress.stopping

    @property
    def has_batch(self) -> bool:
        return bool(self._workload.queue) and not self.is_stopping

    @property
    def has_failed(self) -> bool:
        return self._task is not None and self._task.error is not None

    async def begin(self) -> None:
        if self._run.has_joined:  # The others are waiting for its first report.
            await self.advance()
        else:
            self._workload.take_seat(())
            self._reporter.started()
            if self._run.is_over:
                await self._feed.check_finished_run()

    def stop_waiting(self) -> None:
        """For the others or for a batch, once it `is_terminated`."""
        self._scope.cancel()

    # Batches

    async def load(self) -> Batch | None:
        """The next batch of the share, or None if there has been nothing to train on."""
        self._began = self._stopwatch.switch("loading")
        batch = None
        try:
            with trio.CancelScope() as self._scope:
                key, batch = await self._feed.get(self._workload.upcoming)
        except Exception:
            if not self.is_terminated:  # Or else the signal has killed the loader's workers.
                raise
        finally:
            self._stopwatch.switch(None)
        if batch is None:
            self._workload.queue = ()  # The group deals it again, once it has heard why.
            if self._feed.unreadable:
                self.requests.ask_for_average()
            return None
        self._run.buffers.begin_batch()
        self._run.averager.set_aside()
        if not batch.indices:  # All its samples are left out.
            self.record(batch, 0, 0)
            return None
        self._stopwatch.switch("computing")
        self._run.generators.seed("batch", key.epoch, key.spans[0][0])
        return batch

    def record(self, batch: Batch, weight: float, loss: float) -> None:
        """The batch in flight has been trained on."""
        run, is_local = self._run, isinstance(self._options.policy, Local)
        norm, scale = None, run.optimizer.scale if is_local else 1
        if weight and not self.is_terminated:
            run.is_fit_to_save = not is_local  # Until the optimizer has finished its step.
            norm = run.averager.absorb(weight)
            run.is_fit_to_save = True
        else:
            run.model.clear_gradients()
        run.buffers.end_batch(is_good=bool(weight) and math.isfinite(loss))
        seconds = self._stopwatch.switch(None) - self._began
        self._workload.record(batch.indices, weight, loss, seconds, norm)
        self._reporter.note_batch(seconds)
        if is_local and batch.indices:
            blame = partial(health.blame, run, self._world.comm, batch.indices)
            health.note_update(run, norm, loss, scale, blame, warns=True)
            if run.skips.is_hopeless(self._options.max_skips, is_end=False, has_learnt=True):
                self._workload.queue = ()  # So that it reports this, before a good batch hides it.
                self.requests.ask_for_average()

    def abandon_batch(self) -> None:
        self._run.model.clear_gradients()
        self._run.buffers.end_batch(is_good=False)

    # Tasks. The others could not finish a step that this rank had left halfway. So a task of its
    # own takes each, and goes on after a cancellation. Then `settle` must come next.

    async def advance(self) -> bool:
        """Do the averaging that is due, and return whether the model has taken any in."""
        if not self.is_terminated and (self._must_wait or self._is_flight_due):
            self._task = Task(self._nursery, self._advance)
        return await self.settle()

    async def catch_up(self, stage: Stage) -> None:
        """Do the chores that are due."""
        if not self.is_terminated and self._chores.is_due(stage):
            self._task = Task(self._nursery, self._do_chores, stage)
            await self.settle()

    async def run_out(self) -> None:
        """Take part in the rounds that are left, without a batch, and in the last chores."""
        await self.catch_up(Stage.LEAVING)
        while not self.is_over:
            await self.advance()
            await self.catch_up(Stage.LEAVING)

    async def settle(self) -> bool:
        """An error is raised again each time: this rank may no longer be in the others' round."""
        if (task := self._task) is None:
            return False
        self._stopwatch.switch("waiting")
        try:
            await task.ended.wait()
        finally:
            self._stopwatch.switch(None)
        applied, self._task = not self.is_terminated and task.result(), None
        return applied

    async def _do_chores(self, stage: Stage) -> bool:
        with trio.CancelScope() as self._scope:
            if not self.is_terminated:
                await self._chores.do(stage)
        return False

    # Averages

    @property
    def _is_asked(self) -> bool:
        return self.requests.ends_early(self._run.progress.round + (self._flight is not None))

    @property
    def _must_wait(self) -> bool:
        return self._is_asked or not self.has_batch

    @property
    def _is_flight_due(self) -> bool:
        """Whether one is to land, or else to begin."""
        if self._flight is not None:
            return self._flight.ended.is_set()
        is_async = isinstance(self._options.policy, Async)
        return is_async and len(self._workload.work) >= self._workload.quota

    async def _advance(self) -> bool:
        applied, epoch = False, self.epoch
        with trio.CancelScope() as self._scope:
            if self._flight is not None and not self.is_over:
                applied = await self._land(self._flight)
            if self.is_over or self.epoch != epoch or self._chores.is_due(Stage.LEAVING):
                return applied
            if self._must_wait:
                began = trio.current_time()
                applied |= self._commit(await self._exchange(self._report(())), began)
            elif self._is_flight_due:
                report = self._report(self._workload.queue)
                self._flight = Task(self._nursery, self._exchange, report)
        return applied

    def _report(self, kept: Spans) -> RoundReport:
        run, work, requests, feed = self._run, self._workload.work, self.requests, self._feed
        wants_save, requests.save = requests.save or self._chores.wants_save, False
        buffers, extra = run.buffers.seal()
        batches, logs = self._reporter.take_notes()
        report = RoundReport(
            member=self._me,
            batch_size=self._options.batch_size,
            done=join(each.spans for each in work),
            kept=kept,
            steps=len(work),
            weight=sum(each.weight for each in work),
            loss=sum(each.loss * each.weight for each in work if each.weight),
            wishes=Wishes(self._is_asked, requests.stop, requests.for_good, wants_save),
            gradients=run.averager.seal(),
            scale=run.averager.scale,
            buffers=buffers,
            extra=extra,
            rates=run.optimizer.rates(),
            norms=tuple(each.norm for each in work if each.norm is not None),
            skips=run.skips,
            order=feed.order,
            end=feed.end,
            size=feed.end or run.loader.source.own_size(),
            unreadable=feed.unreadable,
            folder=self._chores.saver.folder_name,
            save_every=self._options.save_every,
            working=sum(each.seconds for each in work),
            averaging=self._averaging,
            times=self._stopwatch.read(),
            batches=batches,
            arrived=timestamp(),
            logs=logs,
        )
        feed.end, feed.unreadable, requests.reported = None, (), run.progress.round
        return report

    async def _exchange(self, report: RoundReport) -> Exchange:
        @trio.lowlevel.enable_ki_protection
        async def average(comm: Communicator) -> Exchange:
            return await self._average(comm, await gather_reports(comm, report))

        return await self._world.step(average)

    async def _average(self, comm: Communicator, reports: list[RoundReport]) -> Exchange:
        run = self._run
        if not run.progress.applies(self._options.policy, reports):
            return Exchange(reports, applies=False)
        await run.buffers.reduce(comm, reports)
        if is_sound(measure := await run.averager.reduce(comm, reports)):
            return Exchange(reports, measure)
        own = health.blame(run, comm, suspects(self._workload.work[: reports[comm.rank].steps]))
        offer = [own.text, own.indices] if run.averager.is_at_fault() else None
        blames = [Blame(*each) for each in await all_gather_values(comm, offer) if each]
        return Exchange(reports, measure, health.join_blames(blames))

    async def _land(self, flight: Task[Exchange]) -> bool:
        began = trio.current_time()
        await flight.ended.wait()
        self._flight = None
        return self._commit(flight.result(), began)

    def _commit(self, exchange: Exchange, began: float) -> bool:
        if self.is_terminated:  # The last checkpoint is being written.
            return False
        run, comm, workload, reports = self._run, self._world.comm, self._workload, exchange.reports
        before, own = run.progress, reports[comm.rank]
        health.check_data(run, comm, reports)
        update = None
        if exchange.applies:
            self._stopwatch.forget(own.times)
            self._stopwatch.switch("computing")
            update = self.last_update = self._apply(exchange)
            self._stopwatch.switch("waiting")
            del workload.work[: own.steps]
        else:
            run.commit(reports, 0)
        if self.epoch != before.ledger.epoch:
            workload.work.clear()  # Only `drop_last` leaves any.
        workload.take_seat(workload.queue if own.kept and self.epoch == before.ledger.epoch else ())
        self._averaging = trio.current_time() - began
        self._chores.note_round(before, reports)
        self._reporter.averaged(reports, update)
        health.check_learning(run, health.all_skips(run, reports))
        if update is not None and self.on_update is not None:
            with run.in_hook():
                self.on_update(update)
        return update is not None

    def _rates_and_scale(self, reports: list[RoundReport]) -> tuple[tuple[float, ...], float]:
        """Those with which the update is made."""
        run = self._run
        return health.agree_on_rates(run, self._world.comm, reports), run.optimizer.scale

    def _apply(self, exchange: Exchange) -> Update:
        run, comm, (reports, measure, culprit, _) = self._run, self._world.comm, exchange
        epoch, is_local = self.epoch, isinstance(self._options.policy, Local)
        if is_local and culprit is not None:
            text = f"the parameters have ceased to be finite on {culprit.text}"
            raise health.ruin(run, text, culprit.indices)
        rates, scale = self._rates_and_scale(reports)
        norm = run.commit(reports, measure)
        weight = sum(each.weight for each in reports)
        loss = sum(each.loss for each in reports) / weight if weight else math.nan
        if is_local:
            norms = [norm for each in reports for norm in each.norms]
        else:
            norms = [] if norm is None else [norm]
            indices = () if norms else suspects(self._workload.work)

            def blame() -> Blame:
                return culprit or health.blame(run, comm, indices)

            health.note_update(run, norm, loss, scale, blame, warns=comm.rank == 0)
        sound = list(filter(is_sound, norms))
        run.skipped += len(norms) - len(sound)
        return Update(
            epoch=epoch,
            step=run.progress.steps,
            samples=run.progress.ledger.samples,
            loss=loss,
            grad_norm=sum(sound) / len(sound) if sound else max(norms, default=math.nan),
            lr=rates,
            skipped=not sound,
            ranks=tuple(RankTimes(count(each.done), *each.times) for each in reports),
        )
