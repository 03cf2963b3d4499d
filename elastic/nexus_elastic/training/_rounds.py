"""One rank's way through the rounds that `_progress.py` describes."""

from collections.abc import Iterator
from contextlib import suppress

import attrs
import msgspec
import trio

from nexus_collectives import all_gather_values
from nexus_elastic import ElasticWorld
from nexus_trio import Communicator

from ._checkpoints.folder import Checkpoints
from ._data.ledger import Spans, join, take
from ._policy import Async, Sync
from ._progress import RoundReport
from ._reporting.evaluation import evaluate
from ._reporting.reporter import Reporter, timestamp
from ._run import Run
from ._task import Task
from ._threads import Key, in_thread

_decode = msgspec.msgpack.Decoder(RoundReport).decode

Result = tuple[list[RoundReport], float]  # With the divergence.


@attrs.frozen
class Work:
    """One batch that has been trained on."""

    spans: Spans
    weight: float
    loss: float
    seconds: float


class Rounds:
    def __init__(
        self, world: ElasticWorld, run: Run, checkpoints: Checkpoints | None, nursery: trio.Nursery
    ) -> None:
        self.reporter = Reporter(world, run)
        self.is_terminated = False
        self._world = world
        self._driver = world._calls
        self._run = run
        self._options = run.options
        self._checkpoints = checkpoints
        self._nursery = nursery
        self._token = trio.lowlevel.current_trio_token()
        self._me = world.comm.members[world.comm.rank].id

        self._queue: Spans = ()  # What this rank is to train on.
        self._quota = 0
        self._work: list[Work] = []  # What it has trained on, and no average has applied.
        self._times: list[tuple[float, float]] = []
        self._averaging = 0.0
        self._flight: Task[Result] | None = None  # An exchange during which training goes on.
        self._advancing: Task[bool] | None = None
        self._scope = trio.CancelScope()  # Around `_advancing`.
        self._reported = -1  # The last round for which this rank has made its report.
        self._asked = -1  # The last round that it has asked to end early.
        self._wants_stop = False

    @property
    def epoch(self) -> int:
        return self._run.progress.ledger.epoch

    @property
    def is_over(self) -> bool:
        return self._run.is_complete or self._run.progress.stopped or self.is_terminated

    @property
    def is_stopping(self) -> bool:
        return self._wants_stop or self._run.progress.stopping

    @property
    def has_batch(self) -> bool:
        return bool(self._queue) and not self.is_stopping

    async def begin(self) -> None:
        if self._run.has_joined:  # The others are waiting for its first report.
            await self.advance()
        else:
            self._take_seat(())
            self.reporter.started()
            if not self._run.progress.ledger.offset:
                await self._evaluate()  # The last run may have ended in the middle of it.

    # Requests. They may come from any thread, or from a signal handler.

    def request(self, *, stop: bool) -> None:
        self._wants_stop |= stop
        self._asked = number = max(self._run.progress.round, self._reported + 1)
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._driver.request_sync, number)

    @property
    def _is_asked(self) -> bool:
        number = self._run.progress.round + (self._flight is not None)
        return max(self._asked, self._driver.highest_sync) >= number

    # Batches

    def upcoming(self, more: int) -> Iterator[Key]:
        """The next batch, and up to so many `more` that will probably follow it."""
        progress, queue, policy = self._run.progress, self._queue, self._options.policy
        for _ in range(more + 1):
            if not queue and isinstance(policy, Sync) and progress is self._run.progress:
                progress = progress.foresee(policy)
                seat = progress.seat(self._me)
                queue = seat.share if seat and progress.ledger.epoch < self._options.epochs else ()
            spans, queue = take(queue, self._options.batch_size)
            if spans:
                yield progress.ledger.epoch, spans

    def record(self, weight: float, loss: float, seconds: float) -> None:
        """The next batch has been trained on."""
        spans, self._queue = take(self._queue, self._options.batch_size)
        self._work.append(Work(spans, weight, loss, seconds))
        if self._options.timeline_path:
            self._times.append(((now := timestamp()) - seconds, now))

    # Averages

    async def advance(self) -> bool:
        """Do the averaging that is due, and return whether the model has taken any in.

        A task of its own does it, since the others could not finish an exchange that this rank had
        left halfway. So after a cancellation it goes on, and `settle` must come next.
        """
        if self._must_wait or self._is_flight_due:
            self._advancing = Task(self._nursery, self._advance)
        return await self.settle()

    async def settle(self) -> bool:
        """An error is raised again each time: this rank may no longer be in the others' round."""
        if (task := self._advancing) is None:
            return False
        await task.ended.wait()
        applied, self._advancing = task.result(), None
        return applied

    @property
    def has_failed(self) -> bool:
        return self._advancing is not None and self._advancing.error is not None

    def terminate(self) -> None:
        """Wait for the others no longer, and keep the run as it is."""
        self.is_terminated = True
        self._scope.cancel()

    @property
    def _must_wait(self) -> bool:
        return self._is_asked or not self.has_batch

    @property
    def _is_flight_due(self) -> bool:
        """Whether one is to land, or else to begin."""
        if self._flight is not None:
            return self._flight.ended.is_set()
        return isinstance(self._options.policy, Async) and len(self._work) >= self._quota

    async def _advance(self) -> bool:
        applied, epoch = False, self.epoch
        with trio.CancelScope() as self._scope:
            if self._flight is not None and not self.is_over:
                applied = await self._land(self._flight)
            if self.is_over or self.epoch != epoch:
                return applied
            if self._must_wait:
                began = trio.current_time()
                applied |= await self._commit(await self._exchange(self._report(())), began)
            elif self._is_flight_due:
                self._flight = Task(self._nursery, self._exchange, self._report(self._queue))
        return applied

    def _report(self, kept: Spans) -> RoundReport:
        work = self._work
        report = RoundReport(
            member=self._me,
            batch_size=self._options.batch_size,
            done=join(each.spans for each in work),
            kept=kept,
            steps=len(work),
            weight=sum(each.weight for each in work),
            loss=sum(each.loss * each.weight for each in work if each.weight),
            working=sum(each.seconds for each in work),
            averaging=self._averaging,
            asked=self._is_asked,
            stop=self._wants_stop,
            gradients=self._run.averager.seal(),
            buffers=self._run.buffers.seal(),
            batches=tuple(self._times),
            arrived=timestamp(),
        )
        self._times.clear()
        self._reported = self._run.progress.round
        return report

    async def _exchange(self, report: RoundReport) -> Result:
        run, encoded = self._run, msgspec.msgpack.encode(report)

        @trio.lowlevel.enable_ki_protection
        async def average(comm: Communicator) -> Result:
            reports = list(map(_decode, await all_gather_values(comm, encoded)))
            if not run.progress.applies(self._options.policy, reports):
                return reports, 0.0
            await run.buffers.reduce(comm, reports)
            return reports, await run.averager.reduce(comm, reports)

        return await self._world.step(average)

    async def _land(self, flight: Task[Result]) -> bool:
        began = trio.current_time()
        await flight.ended.wait()
        self._flight = None
        return await self._commit(flight.result(), began)

    async def _commit(self, result: Result, began: float) -> bool:
        if self.is_terminated:  # The last checkpoint is being written.
            return False
        run, (reports, divergence) = self._run, result
        before, own = run.progress, reports[self._world.comm.rank]
        if applied := run.commit(reports, divergence):
            del self._work[: own.steps]
        self._take_seat(self._queue if own.kept else ())
        self._averaging = trio.current_time() - began
        self.reporter.averaged(before.ledger.epoch, reports, applied=applied)

        every = self._options.save_every
        is_new_epoch = self.epoch != before.ledger.epoch
        is_time = run.progress.steps // every > before.steps // every if every else is_new_epoch
        if self.is_over:
            await self._save_last()
        elif is_time and self._world.comm.local_rank == 0:
            await self.save()
        if is_new_epoch:
            await self._evaluate()
        return applied

    def _take_seat(self, kept: Spans) -> None:
        seat = self._run.progress.seat(self._me)
        self._queue, self._quota = ((), 0) if seat is None else (kept + seat.share, seat.quota)

    # What follows an average

    async def save(self) -> None:
        if self._checkpoints is not None:
            samples, state = self._run.progress.ledger.samples, self._run.checkpoint()
            with self.reporter.activity("checkpoint") as fields:
                fields["path"] = await in_thread(self._checkpoints.save, samples, state)

    async def _save_last(self) -> None:
        """In a step, so that if a writer dies, another takes over: no later checkpoint would.

        Every rank takes the step, since they may differ in `save_path`.
        """
        has_saved = False

        @trio.lowlevel.enable_ki_protection
        async def save_last_checkpoint(comm: Communicator) -> None:
            nonlocal has_saved
            if comm.local_rank == 0 and not has_saved:
                await self.save()
                has_saved = True

        await self._world.step(save_last_checkpoint, admit=False)

    async def _evaluate(self) -> None:
        fn, epoch = self._options.evaluate, self.epoch - 1
        if fn is not None and epoch >= 0 and epoch not in self._run.evaluations:
            with self.reporter.activity("evaluate", epoch=epoch) as fields:
                result = await evaluate(self._world, self._run, fn)
                self._run.evaluations[epoch] = fields["result"] = result
