"""`open_worker`: the cooperative tier, in which the program owns the loop."""

import math
import signal
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Any

import attrs
import trio

from nexus_trio import Communicator, Config, QuorumLost
from nexus_trio.lowlevel import is_simulated, ungrouped

from .._world import ElasticWorld, make_limits, open_run
from ._checkpoints.folder import Checkpoints
from ._checkpoints.late import catching_up, leave_result
from ._checkpoints.start import start
from ._data.batches import Loader
from ._models.replica import make_replica
from ._options import Options, PathLike
from ._policy import Policy, Sync
from ._rounds import Rounds
from ._run import Run
from ._threads import Prefetcher
from ._values import Batch, EpochPlan, StepOutcome, TrainedState


@asynccontextmanager
async def open_worker(
    model: Any,
    optimizer: Any,
    dataset: Any,
    *,
    batch_size: int = 32,
    epochs: int = 1,
    seed: int = 0,
    policy: Policy = Sync(),  # noqa: B008 (It is frozen.)
    min_size: int = 1,
    max_size: int | None = None,
    config: Config | None = None,
    run: int | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    augment: int = 1,
    transform: Callable[[Any, Any], Any] | None = None,
    prefetch: int = 2,
    max_grad_norm: float | None = None,
    scaler: Any = None,
    scheduler: Any = None,
    evaluate: Callable[[Any], Any] | None = None,
    bf16_wire: bool = False,
    save_path: PathLike | None = None,
    save_every: int | None = None,
    progress: bool | None = None,
    metrics_path: PathLike | None = None,
    timeline_path: PathLike | None = None,
) -> AsyncIterator["Worker"]:
    """Found a training run, resume it from a checkpoint, or join it if it is under way.

    A rank that leaves the block early leaves the run, and the others take over its samples.

    Args:
        model: A `torch.nn.Module`, or an object with the dicts ``params`` and ``grads``, and
            optionally ``buffers``, of numpy arrays.
        optimizer: It has ``step``, ``state_dict`` and ``load_state_dict``.
        dataset: It has ``__len__``, and ``__getitem__`` or ``get_batch(indices)``.
        batch_size: This rank's. It may differ from the others'.
        seed: Of the samples' order, and of `transform`.
        min_size, max_size, config, run: As in `open_elastic_world`.
        collate_fn: Makes a batch of a list of samples.
        augment: How often each sample appears in an epoch.
        transform: ``transform(sample, rng)`` returns the sample to train on. The numpy generator
            is seeded by the sample, its repeat, the epoch and `seed`.
        prefetch: How many batches a thread loads ahead. With 0 there is no thread.
        max_grad_norm: Clips the gradient of each update.
        scaler: A `torch.amp.GradScaler`.
        scheduler: One that is stepped as the group commits samples, or a function that makes one
            of `Worker.total_steps`.
        evaluate: ``evaluate(model)`` runs after each epoch, on one rank and in a thread.
        bf16_wire: Send gradients or steps as bfloat16.
        save_path: A folder for checkpoints.
        save_every: Steps between checkpoints. By default there is one after each epoch.
        progress: Whether to draw a bar. By default there is one on a terminal.
        metrics_path: A file to which metrics are added, as JSON Lines.
        timeline_path: A file to which a timeline of all ranks is added, in Chrome's trace format.
    """
    given = locals()
    options = Options(**{name: given[name] for name in attrs.fields_dict(Options)})
    replica = make_replica(model, optimizer, options)
    loader = Loader(dataset, replica, options)
    state = Run(replica, loader.size, options)
    checkpoints = None if options.save_path is None else Checkpoints(options.save_path)
    limits = make_limits(min_size, max_size)
    opening = open_run(state, limits, "recover", config, run, (model, dataset), is_plain=True)
    async with AsyncExitStack() as stack:
        async with catching_up(state, config):
            world = await stack.enter_async_context(opening)
        prefetcher = await stack.enter_async_context(aclosing(Prefetcher(loader, options.prefetch)))
        if not state.has_joined:
            await start(world, state, checkpoints)
        replica.clear_gradients()
        with ungrouped(deeply=False):
            async with trio.open_nursery() as nursery:
                rounds = Rounds(world, state, checkpoints, nursery)
                worker = Worker(world, state, rounds, prefetcher, config)
                try:
                    await worker._begin(nursery)
                    yield worker
                    if rounds.is_stopping and not (rounds.is_over or rounds.has_failed):
                        await worker.finish()  # The others have yet to hear.
                finally:
                    worker._is_closed = True
                    rounds.reporter.close()
                nursery.cancel_scope.cancel()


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
        prefetcher: Prefetcher,
        config: Config | None,
    ) -> None:
        self._world = world
        self._run = run
        self._rounds = rounds
        self._config = config
        self._prefetcher = prefetcher
        self._epoch: int | None = None  # Of the plan that the program follows.
        self._batch: Batch | None = None  # The one in flight.
        self._began = 0.0
        self._is_busy = False
        self._is_closed = False
        self._sigterm = trio.CancelScope()
        self._saved = trio.Event()  # After SIGTERM.

    @property
    def comm(self) -> Communicator:
        """The current communicator. Any async method of the worker may replace it."""
        return self._world.comm

    @property
    def address(self) -> str:
        """What a joiner can take for its `Config.rendezvous`, while this rank lives."""
        return self._world.address

    @property
    def total_steps(self) -> int:
        """How often the scheduler is stepped in the whole run. It is the same on all ranks."""
        return self._run.total_steps

    @property
    def steps(self) -> int:
        """How many of `total_steps` the group has committed."""
        return self._run.progress.steps

    @trio.lowlevel.enable_ki_protection
    async def next_plan(self) -> EpochPlan | None:
        """Begin what is left of an epoch. None after the last one, or a stop, and ever after."""
        async with self._calling("next_plan"):
            while self._rounds.is_stopping and not self._rounds.is_over:
                await self._rounds.advance()
        if self._rounds.is_over:
            return None
        ledger = self._run.progress.ledger
        self._epoch = ledger.epoch
        return EpochPlan(ledger.epoch, ledger.offset, ledger.size - ledger.offset)

    @trio.lowlevel.enable_ki_protection
    async def next_batch(self) -> Batch | None:
        """The next batch, or None once the group has committed the whole epoch.

        A rank that has no batch left takes part in the others' averages here.
        """
        rounds, batch = self._rounds, None
        async with self._calling("next_batch"):
            if self._epoch is None and not rounds.is_over:
                raise RuntimeError("call next_plan before next_batch")
            while not rounds.is_over and rounds.epoch == self._epoch:
                if rounds.has_batch:
                    self._began = trio.current_time()
                    key, *expected = rounds.upcoming(self._prefetcher.depth)
                    batch = await self._prefetcher.get(key, expected)
                    break
                await rounds.advance()
        self._batch = batch
        return batch

    @trio.lowlevel.enable_ki_protection
    async def step(self, loss: Any, *, weight: float | None = None) -> StepOutcome:
        """Use the gradients of the batch in flight as the policy says, and clear them.

        The batch counts even if this is cancelled.

        Args:
            loss: The batch's mean loss, for the metrics.
            weight: What the loss is a mean over, if not the samples: their tokens, say. Under
                `Sync` it weighs the gradient. A batch of weight 0 counts, and changes nothing.
        """
        if self._batch is None:
            raise RuntimeError("there is no batch in flight: call next_batch before step")
        loss = _number("loss", loss)
        weight = len(self._batch.indices) if weight is None else _number("weight", weight)
        if not 0 <= weight < math.inf:
            raise ValueError(f"weight must be finite and at least 0, but is {weight}")
        rounds = self._rounds
        async with self._calling(None, shielded=True):
            await trio.lowlevel.cancel_shielded_checkpoint()  # By now a request has been read.
            if weight and not rounds.is_terminated:
                self._run.averager.absorb(weight)
            else:
                self._run.replica.clear_gradients()
            self._batch = None
            rounds.record(weight, loss, trio.current_time() - self._began)
            averaged = await rounds.advance()
            await trio.lowlevel.checkpoint_if_cancelled()
        return StepOutcome(averaged=averaged, shutdown=rounds.is_stopping or rounds.is_terminated)

    @trio.lowlevel.enable_ki_protection
    async def finish(self) -> TrainedState:
        """Return the group's model, which the program's then holds too.

        If the run has not ended, this stops it on all ranks. A batch in flight is not counted.
        """
        run, rounds = self._run, self._rounds
        async with self._calling(None):
            self._batch = None
            if not rounds.is_over:
                rounds.request(stop=True)
                run.replica.clear_gradients()
            while not rounds.is_over:
                await rounds.advance()
        self._sigterm.cancel()
        rounds.reporter.close()
        run.drop_local_work()
        if self.comm.local_rank == 0 and not (self._is_closed or rounds.is_terminated):
            await leave_result(run, self._config)
        return run.result()

    def request_stop(self) -> None:
        """End both loops on all ranks, after one more average. Any thread may call this."""
        self._rounds.request(stop=True)

    def request_sync(self) -> None:
        """Make each rank average in its first `step` after it hears of this. Any thread may."""
        self._rounds.request(stop=False)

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
        try:
            if shielded:
                await trio.lowlevel.cancel_shielded_checkpoint()
            else:
                await trio.lowlevel.checkpoint()
                await self._rounds.settle()
            yield
            if self._rounds.is_terminated:  # Then the program may do as it likes with the model.
                await self._saved.wait()
        except QuorumLost:
            await self._rounds.save()
            raise
        finally:
            self._is_busy = False

    async def _begin(self, nursery: trio.Nursery) -> None:
        has_signals = threading.current_thread() is threading.main_thread() and not is_simulated()
        if has_signals and self._run.options.save_path:
            await nursery.start(self._save_on_sigterm)
        async with self._calling(None):
            await self._rounds.begin()

    async def _save_on_sigterm(self, task_status: trio.TaskStatus[None]) -> None:
        """It waits for no other rank, since they may be gone already."""
        with self._sigterm, trio.open_signal_receiver(signal.SIGTERM) as signals:
            task_status.started()
            async for _ in signals:  # More of them only keep the process alive.
                if not self._rounds.is_terminated:
                    self._rounds.terminate()
                    with trio.CancelScope(shield=True):
                        await self._rounds.save()
                    self._saved.set()


def _number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be one number, not {value!r}") from None
