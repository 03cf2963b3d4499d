"""`Worker`: the cooperative tier, in which the program owns the loop."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import trio

from nexus_trio import Communicator, Config, NexusError, QuorumLost

from .._world import ElasticWorld
from ._checks import to_number, to_weight
from ._chores.agenda import Stage
from ._chores.saving import Saver
from ._data.ledger import UNKNOWN, count
from ._errors import TrainingError
from ._late import leave_result
from ._reporting.reporter import Reporter
from ._rounds import Rounds
from ._run import Run
from ._signals import Signals
from ._values import Batch, EpochPlan, StepOutcome, TrainedState, Update, ValidationResult


class Worker:
    """One rank's part in a training run. All synchronising happens inside its async methods.

    If one of them is cancelled, or interrupted by Ctrl-C, an average that it has begun goes on, and
    the next call waits for it. So `finish` still ends the run in good order. If an average fails,
    every later call raises its error again, and the others go on once this rank has left the block.
    """

    def __init__(
        self,
        world: ElasticWorld,
        run: Run,
        rounds: Rounds,
        saver: Saver,
        reporter: Reporter,
        signals: Signals,
        config: Config | None,
    ) -> None:
        self._world = world
        self._run = run
        self._rounds = rounds
        self._saver = saver
        self._reporter = reporter
        self._signals = signals
        self._config = config
        self._epoch: int | None = None  # Of the plan that the program follows.
        self._batch: Batch | None = None  # The one in flight.
        self._is_busy = self._is_closed = self._is_finished = False
        self._saved = trio.Event()  # After SIGTERM.
        signals.on_save = self.request_save
        monitor = world._node.monitor
        monitor.trainer = reporter.outlook
        monitor.commands |= {"drain": signals.ask_for_drain, "stop": self.request_stop}
        if run.options.save_path is not None:
            monitor.commands["save"] = self.request_save
        if run.options.on_update is not None:
            rounds.on_update = partial(run.options.on_update, self)

    @property
    def comm(self) -> Communicator:
        """The current communicator. Any async method of the worker may replace it."""
        return self._world.comm

    @property
    def address(self) -> str:
        """What a joiner can take for its `Config.rendezvous`, while this rank lives."""
        return self._world.address

    @property
    def total_steps(self) -> int | None:
        """How often the scheduler is stepped in the whole run. It is the same on all ranks.

        For `Shards` without their lengths it is `max_steps`, which may be None.
        """
        return self._run.total_steps

    @property
    def steps(self) -> int:
        """How many of `total_steps` the group has committed."""
        return self._run.progress.steps

    @property
    def last_update(self) -> Update | None:
        """The latest that this rank has taken in."""
        return self._rounds.last_update

    @property
    def validations(self) -> tuple[ValidationResult, ...]:
        """All so far, those from before a resume too."""
        return tuple(self._run.history.results)

    @trio.lowlevel.enable_ki_protection
    async def next_plan(self) -> EpochPlan | None:
        """Begin what is left of an epoch. None after the last one, or a stop, and ever after."""
        rounds = self._rounds
        async with self._calling("next_plan"):
            await (
                rounds.run_out() if rounds.is_stopping else rounds.catch_up(Stage.BETWEEN_EPOCHS)
            )
        if rounds.is_over:
            return None
        ledger = self._run.progress.ledger
        self._epoch = ledger.epoch
        size = None if ledger.size == UNKNOWN else count(ledger.due)
        return EpochPlan(ledger.epoch, ledger.offset, size)

    @trio.lowlevel.enable_ki_protection
    async def next_batch(self) -> Batch | None:
        """The next batch, or None once the group has committed the whole epoch.

        A rank that has no batch left takes part in the others' averages here.
        """
        rounds, batch = self._rounds, None
        async with self._calling("next_batch"):
            if self._epoch is None and not rounds.is_over:
                raise RuntimeError("call next_plan before next_batch")
            while batch is None:
                await rounds.catch_up(Stage.IN_EPOCH if self._is_in_epoch else Stage.EPOCH_ENDING)
                if not self._is_in_epoch:
                    break
                if rounds.has_batch:
                    batch = await rounds.load()
                if batch is None:
                    await rounds.advance()
        self._batch = batch
        return batch

    @property
    def _is_in_epoch(self) -> bool:
        return self._rounds.epoch == self._epoch and not self._rounds.is_over

    @trio.lowlevel.enable_ki_protection
    async def step(self, loss: Any, *, weight: float | None = None) -> StepOutcome:
        """Use the gradients of the batch in flight as the policy says, and clear them.

        The batch counts even if this is cancelled.

        Args:
            loss: The batch's mean loss, for the metrics.
            weight: What the loss is a mean over, if not the samples: their tokens, say. Under
                `Sync` it weighs the gradient. A batch of weight 0 counts, and changes nothing.
        """
        if (batch := self._batch) is None:
            raise RuntimeError("there is no batch in flight: call next_batch before step")
        loss, weight = to_number("loss", loss), to_weight(weight, len(batch.indices))
        rounds = self._rounds
        async with self._calling(None, shielded=True):
            await trio.lowlevel.cancel_shielded_checkpoint()  # By now a request has been read.
            rounds.record(batch, weight, loss)
            self._batch = None
            averaged = await rounds.advance()
            await trio.lowlevel.checkpoint_if_cancelled()
        return StepOutcome(
            averaged=averaged,
            shutdown=rounds.is_stopping or rounds.is_terminated,
            update=rounds.last_update if averaged else None,
        )

    @trio.lowlevel.enable_ki_protection
    async def finish(self) -> TrainedState:
        """Return the group's model, which the program's then holds too.

        If the run has not ended, this stops it on all ranks. A batch in flight is not counted.
        Raises `TrainingError` if the model is ruined, or if the last checkpoint cannot be written.
        """
        run, rounds = self._run, self._rounds
        async with self._calling(None):
            if self._batch is not None:
                self._batch = None
                rounds.abandon_batch()
            if not rounds.is_over:
                self.request_stop()
            await rounds.run_out()
        self._reporter.close()
        if not self._is_finished:
            self._is_finished = True
            run.drop_local_work()
            if self.comm.local_rank == 0 and not (self._is_closed or rounds.is_terminated):
                await leave_result(run, self._config)
        return run.result()

    def request_stop(self, *, for_good: bool = False) -> None:
        """End both loops on all ranks, after one more average. Any thread may call this.

        Args:
            for_good: The run is then complete, and does not go on when it is resumed.
        """
        self._rounds.requests.ask_for_stop(for_good=for_good)

    def request_sync(self) -> None:
        """Make each rank average in its first `step` after it hears of this. Any thread may."""
        self._rounds.requests.ask_for_average()

    def request_save(self) -> None:
        """As `request_sync`, and then write a checkpoint. Any thread may call this."""
        if self._run.options.save_path is None:
            raise RuntimeError("request_save needs a save_path")
        self._rounds.requests.ask_for_save()

    def log(self, scalars: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Add numbers to the metrics. All that any rank gives for one step are averaged by name."""
        named = {**(scalars or {}), **more}
        self._reporter.note_scalars({str(n): to_number(str(n), x) for n, x in named.items()})
        if self._is_finished:
            self._reporter.logged([self._reporter.take_notes()[1]])

    @asynccontextmanager
    async def _calling(self, name: str | None, *, shielded: bool = False) -> AsyncIterator[None]:
        """A method that has a `name` here cannot be called with a batch in flight.

        One that is `shielded` comes to its block even if it is cancelled. It must have a batch in
        flight, so that there is no average to wait for.
        """
        if self._is_closed and not self._rounds.is_over:
            raise trio.ClosedResourceError(
                "this rank has left the run before its end: call finish inside open_worker's block"
            )
        if self._is_busy:
            raise trio.BusyResourceError("another call of this worker is running")
        if name and self._batch is not None:
            raise RuntimeError(
                f"call step before {name}, since every sample must count. To skip the batch in "
                "flight, call step(0, weight=0)."
            )
        self._is_busy = True
        if name:
            self._signals.heed_drain()
        try:
            if shielded:
                await trio.lowlevel.cancel_shielded_checkpoint()
            else:
                await trio.lowlevel.checkpoint()
                await self._rounds.settle()
            yield
            if self._rounds.is_terminated and not self._is_closed:
                await self._saved.wait()
        except QuorumLost:
            with suppress(TrainingError):  # It has been logged.
                await self._saver.save_alone()
            raise
        finally:
            self._is_busy = False

    # For `open_worker`

    async def _begin(self) -> None:
        async with self._calling(None):
            await self._rounds.begin()

    async def _end(self) -> None:
        """The block has ended well. The others may have yet to hear of a stop, or wait to save."""
        rounds = self._rounds
        if (rounds.is_stopping or rounds.is_over) and not (self._is_finished or rounds.has_failed):
            await self.finish()

    async def _save_when_told_to_end(self) -> None:
        """Even while the program awaits something else."""
        await self._signals.has_ended.wait()
        self._rounds.stop_waiting()
        with suppress(TrainingError):  # The end of the block tries again, and raises.
            await self._saver.save_alone()
        self._saved.set()

    def _name_batch_in(self, error: BaseException) -> None:
        if self._batch and isinstance(error, Exception) and not isinstance(error, NexusError):
            samples = self._run.loader.source.describe(self._batch.indices)
            error.add_note(f"The batch in flight had the {samples}.")
