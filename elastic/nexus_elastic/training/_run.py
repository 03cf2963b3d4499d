"""One rank's copy of a training run: all that a joiner gets, and all that a checkpoint holds."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import msgspec

from nexus_trio import Communicator, ConfigError
from nexus_trio.lowlevel import Array

from ._data.ledger import Ledger
from ._models.replica import Replica
from ._models.schedule import Schedule
from ._options import Options, check_equal
from ._pacing import Pace
from ._policies.buffers import BufferAverager
from ._policies.gradients import GradientAverager
from ._policies.parameters import ParameterAverager
from ._policy import Async, Local, Sync
from ._progress import Progress, RoundReport
from ._values import TrainedState

_ORDER = ("seed", "dataset size", "augment")  # The settings that say which sample is where.


class Averager(Protocol):
    """A policy's arithmetic."""

    def absorb(self, weight: float) -> None:
        """Take in the gradients of one batch."""

    def seal(self) -> tuple[int, ...]:
        """Set this rank's contribution aside, and return `RoundReport.gradients`."""

    async def reduce(self, comm: Communicator, reports: Sequence[RoundReport]) -> float:
        """Average, and return the divergence. It changes nothing, and so may be run again."""

    def apply(self) -> None:
        """Bring the result of `reduce` into the model."""

    def committed(self) -> dict[str, Array]:
        """The group's value of each parameter in which the model may differ from it."""

    def state_dict(self) -> dict[str, Array]: ...

    def load_state_dict(self, state: dict[str, Array], model: dict[str, Array]) -> None: ...


class Run:
    def __init__(self, replica: Replica, dataset_size: int, options: Options) -> None:
        policy = options.policy
        self.replica = replica
        self.options = options
        self.averager: Averager = (
            ParameterAverager(replica, policy, bf16=options.bf16_wire)
            if isinstance(policy, Local)
            else GradientAverager(replica, options)
        )
        self.buffers = BufferAverager(replica)
        self.schedule = Schedule(options.scheduler)
        self.evaluations: dict[int, Any] = {}
        self.has_joined = False
        self.progress = Progress(
            Ledger.open(dataset_size * options.augment),
            options.batch_size,
            Pace(policy.anchor if isinstance(policy, Local) else 1),
        )
        self._names = [*replica.params, *replica.buffers]
        self.settings = options.shared(dataset_size) | _describe(self._read_all())
        if isinstance(policy, Local):
            self.settings["list of trainable parameters"] = replica.trainable()

    @property
    def total_steps(self) -> int:
        return self.options.epochs * self.progress.steps_per_epoch

    @property
    def is_complete(self) -> bool:
        return self.progress.ledger.epoch >= self.options.epochs

    def commit(self, reports: Sequence[RoundReport], divergence: float) -> bool:
        """Go over to the next round, and return whether the reported work was applied."""
        before, policy = self.progress, self.options.policy
        after = before.advance(policy, reports, divergence)
        if applied := before.applies(policy, reports):
            self.averager.apply()
            self.buffers.apply()
            self.schedule.advance(before.steps, after.steps)
        self.progress = after
        return applied

    # The model

    def _read_all(self) -> dict[str, Array]:
        return {name: self.replica.read(name) for name in self._names}

    def _write(self, values: dict[str, Array]) -> None:
        for name, value in values.items():
            self.replica.write(name, value)

    def _committed(self) -> dict[str, Array]:
        return self.averager.committed() | self.buffers.committed

    def drop_local_work(self) -> None:
        self._write(self._committed())
        self.replica.clear_gradients()

    def result(self) -> TrainedState:
        replica = self.replica
        return TrainedState(
            params={name: replica.export(name) for name in replica.params},
            buffers={name: replica.export(name) for name in replica.buffers},
            samples=self.progress.ledger.samples,
            complete=self.is_complete,
            evaluations=dict(self.evaluations),
        )

    @contextmanager
    def averaged_model(self) -> Iterator[None]:
        """After an average, only under `Async` does a rank's model differ from the group's."""
        names = self.averager.committed() if isinstance(self.options.policy, Async) else {}
        own = {name: self.replica.read(name).copy() for name in names}
        self._write(names)
        try:
            yield
        finally:
            self._write(own)

    # Checkpoints. Their keys are part of the stored format.

    def checkpoint(self) -> dict[str, Any]:
        """The state as of the last average. It shares what only an update changes."""
        progress, model = self.progress, self._read_all() | self._committed()
        # After SIGTERM, a forward pass may count up the integer ones while they are written.
        model |= {name: model[name].copy() for name in self.replica.buffers}
        return {
            "order": {name: self.settings[name] for name in _ORDER},
            "epoch": progress.ledger.epoch,
            "remaining": [list(span) for span in progress.ledger.remaining],
            "unit": progress.unit,
            "model": model,
            "scheduler": self.schedule.state_dict(),
            "outer": self.averager.state_dict(),
            "evaluations": self.evaluations,
        } | self.replica.state_dict()

    def resume(self, saved: dict[str, Any], source: str, founders: Sequence[RoundReport]) -> None:
        """Begin from a checkpoint, or from the same kind of state of a rank 0 that has none."""
        ours = {name: self.settings[name] for name in _ORDER}
        advice = "Use what that run had, or another save_path."
        check_equal(ours, saved["order"], f"in {source}", advice)
        check_equal(_describe(self._read_all()), _describe(saved["model"]), f"in {source}", advice)
        remaining = tuple((start, stop) for start, stop in saved["remaining"])
        ledger, policy = (
            Ledger(self.progress.ledger.size, saved["epoch"], remaining),
            self.options.policy,
        )
        unit = saved["unit"] if ledger.samples else sum(each.batch_size for each in founders)
        if isinstance(policy, Sync) and policy.global_batch:
            unit = policy.global_batch
        self.progress = Progress(ledger, unit, self.progress.pace).advance(policy, founders)
        try:
            self._load(saved)
        except (KeyError, ValueError) as error:
            raise ConfigError(
                f"the optimizer or the scheduler does not fit {source}: {error!r}"
            ) from error

    def _load(self, saved: dict[str, Any]) -> None:
        self._write(saved["model"])
        self.averager.load_state_dict(saved["outer"], saved["model"])
        self.buffers.reset()
        self.evaluations = saved["evaluations"]
        # A new scheduler sets the optimizer's rate to that of step 0, which only a new run wants.
        if saved["scheduler"] is not None:
            self.schedule.build(self.total_steps)
        self.replica.load_state_dict(saved)
        self.schedule.build(self.total_steps)
        self.schedule.load_state_dict(saved["scheduler"])

    # Joiners

    def state_dict(self) -> dict[str, Any]:
        state = self.checkpoint()
        if isinstance(self.options.policy, Async):  # It goes on training while this is sent.
            state = copy.deepcopy(state)
        return state | {
            "settings": self.settings,
            "unsaved": self.replica.read_unsaved(),
            "progress": msgspec.msgpack.encode(self.progress),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_equal(self.settings, state["settings"], "in the running job", "They must be equal.")
        self.progress = msgspec.msgpack.decode(state["progress"], type=Progress)
        self._load(state)
        self.replica.write_unsaved(state["unsaved"])
        self.has_joined = True


def _describe(model: dict[str, Array]) -> dict[str, Any]:
    """Half-precision parameters may be stored as float32, so the dtype is left out."""
    return {f"shape of {name}": array.shape for name, array in model.items()}
