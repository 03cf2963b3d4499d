"""One rank's copy of a training run: all that a joiner gets, and all that a checkpoint holds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import attrs
import msgspec
import numpy as np
from msgspec.structs import replace

from nexus_trio import ConfigError
from nexus_trio.lowlevel import Array

from ._checkpoints.weights import check_layout
from ._data.ledger import UNKNOWN, Ledger
from ._data.loader import Loader
from ._history import History
from ._learner import Learner
from ._models.generators import Generators
from ._models.user_state import UserState
from ._nested import snapshot
from ._options import Options, check_equal
from ._pacing import Pace
from ._policies.buffers import BufferAverager
from ._policies.flat import is_finite
from ._policy import Async, Local, Steady, Sync
from ._progress import Progress, RoundReport
from ._skips import Skips
from ._values import TrainedState, ValidationResult


class Run:
    """Its methods do no I/O.

    Attributes:
        epochs: As in the options, unless the program gives them later.
        session: What tells this run from any other that has, or has had, its `save_path`.
        is_fit_to_save: False before it has begun, in the middle of an update, and once it has
            ceased to learn.
    """

    def __init__(self, learner: Learner, dataset: Any, options: Options) -> None:
        policy, model = options.policy, learner.model
        self.options = options
        self.epochs = options.epochs
        self.generators = Generators.of_program(options.state)
        self.model, self.optimizer, self.schedule, self.averager = learner
        self.user_state = UserState(options.state)
        self.buffers = BufferAverager(model, () if isinstance(policy, Local) else model.renormed)
        self.loader = Loader(dataset, model, self.generators, options, training=True)
        self.progress = Progress(
            Ledger.open(self.loader.source.size),
            options.batch_size,
            Pace(policy.anchor if isinstance(policy, Local) else 1),
            options.drop_last,
            options.max_steps,
        )
        self.evaluations: dict[int, Any] = {}
        self.history = History(options.validation)
        self.portrait: dict[str, Any] | None = None  # Of the dataset, as `Feed` keeps it.
        self.skips = Skips()
        self.skipped = 0
        self.session = ""
        self.batch_sizes: list[int] = []  # The founders', each once.
        self.has_joined = self.is_fit_to_save = self._is_out_of_patience = False
        self._finite: list[str] = []  # The parameters that began so. A mask may not.

        self.settings = options.shared() | self.loader.source.settings()
        self.settings |= {f"shape of {n}": x.shape for n, x in self.committed().items()}
        if isinstance(policy, Local):
            self.settings["list of trainable parameters"] = self.optimizer.trainable()

    # Where it stands

    @property
    def total_steps(self) -> int | None:
        epochs, most = self.epochs, self.options.max_steps
        if epochs is None or self.loader.source.size == UNKNOWN:
            return most
        return min(epochs * self.progress.steps_per_epoch, UNKNOWN if most is None else most)

    @property
    def is_at_end(self) -> bool:
        epochs, most = self.epochs, self.options.max_steps
        if epochs is not None and self.progress.ledger.epoch >= epochs:
            return True
        return most is not None and self.progress.steps >= most

    @property
    def has_stopped_early(self) -> bool:
        return (self._is_out_of_patience or self.progress.is_final) and not self.is_at_end

    @property
    def is_done(self) -> bool:
        return self.is_at_end or self.has_stopped_early

    @property
    def is_over(self) -> bool:
        return self.is_at_end or self.progress.stopped or self._is_out_of_patience

    @property
    def is_evaluation_due(self) -> bool:
        ledger, is_wanted = self.progress.ledger, self.options.evaluate is not None
        is_epoch_over = ledger.epoch > 0 and not ledger.offset
        return is_wanted and is_epoch_over and ledger.epoch - 1 not in self.evaluations

    @property
    def is_validation_due(self) -> bool:
        return self.history.is_due(self.progress, is_end=self.is_at_end)

    # What changes it

    def commit(self, reports: Sequence[RoundReport], divergence: float) -> float | None:
        """Go over to the next round. If that updates by the group's gradient, return its norm."""
        before, policy, norm = self.progress, self.options.policy, None
        after = before.advance(policy, reports, divergence)
        self.is_fit_to_save = False
        if after.ledger.samples > before.ledger.samples:
            self.generators.seed("update", after.ledger.samples)  # An optimizer may add noise.
            self.buffers.apply()
            norm = self.averager.apply()
        elif after.ledger.epoch != before.ledger.epoch:  # `drop_last` has found a stream's end.
            self.buffers.discard()
            self.averager.discard()
        self.progress, self.is_fit_to_save = after, True
        self.schedule.advance(before.steps, after.steps)
        return norm

    def add_validation(self, metrics: dict[str, float]) -> None:
        ledger, steps = self.progress.ledger, self.progress.steps
        self.history.results.append(
            ValidationResult(
                epochs=ledger.epoch, steps=steps, samples=ledger.samples, metrics=metrics
            )
        )
        self._is_out_of_patience = self.history.has_run_out_of_patience()
        self.schedule.observe(self.history.metrics()[-1])

    # The model

    def committed(self) -> dict[str, Array]:
        """The group's model, as of the last average. It may share this rank's."""
        self.buffers.look_unless_working()
        known = self.averager.committed() | self.buffers.committed
        names = (*self.model.params, *self.model.buffers)
        return {name: known[name] if name in known else self.model.read(name) for name in names}

    def ruined(self) -> list[str]:
        """The parameters that have ceased to be finite."""
        model = self.committed()
        return [name for name in self._finite if not is_finite(model[name])]

    def _write(self, values: dict[str, Array]) -> None:
        for name, value in values.items():
            self.model.write(name, value)

    def mend(self, values: dict[str, Array], extra: dict[str, Any] | None) -> None:
        """Take another rank's parameters, buffers and extra state for the group's."""
        self._write(values)
        self.averager.load_state_dict({}, values)
        self.buffers.mend(values, extra)

    def drop_local_work(self) -> None:
        self._write(self.averager.committed())
        self.buffers.discard()
        self.model.clear_gradients()

    @contextmanager
    def averaged_model(self) -> Iterator[None]:
        """After an average, only under `Async` does a rank's model differ from the group's."""
        names = self.averager.committed() if isinstance(self.options.policy, Async) else {}
        own = {name: self.model.read(name).copy() for name in names}
        self._write(names)
        try:
            yield
        finally:
            self._write(own)

    @contextmanager
    def in_hook(self) -> Iterator[None]:
        """`on_update` sees the group's model, and what it does to that is the group's too."""
        self.is_fit_to_save = not self.options.state  # Which an exception would leave half done.
        changes: dict[str, Array] = {}
        with self.averaged_model():
            yield
            for name, average in self.averager.committed().items():
                now = self.model.read(name)
                if (changed := now != average.astype(now.dtype, copy=False)).any():
                    changes[name] = np.where(changed, now - average, 0)
                    self.averager.load_state_dict({}, {name: np.where(changed, now, average)})
        if isinstance(self.options.policy, Async):
            self._write({name: self.model.read(name) + each for name, each in changes.items()})
        self.is_fit_to_save = True

    def result(self) -> TrainedState:
        return TrainedState(
            params=self.model.export(self.model.params),
            buffers=self.model.export(self.model.buffers),
            samples=self.progress.ledger.samples,
            complete=self.is_done and not (self.is_evaluation_due or self.is_validation_due),
            stopped_early=self.has_stopped_early,
            evaluations=dict(self.evaluations),
            validations=tuple(self.history.results),
            best=next(reversed(self.history.records()), None),
            skipped=self.skipped,
            unreadable=self.progress.left_out,
        )

    # Checkpoints. Their keys are part of the stored format, which docs/checkpoints.md describes.

    def checkpoint(self) -> dict[str, Any]:
        """The state as of the last average. It shares memory with the program's objects."""
        progress, source = self.progress, self.loader.source
        return {
            "order": source.settings(),
            "source": source.state_dict(),
            "portrait": self.portrait,
            "size": progress.ledger.size,
            "epoch": progress.ledger.epoch,
            "remaining": [list(span) for span in progress.ledger.remaining],
            "samples": progress.ledger.samples,
            "own order": progress.order,
            "left out": list(progress.left_out),
            "unit": progress.unit,
            "batching": self._batching(),
            "stopped for good": progress.is_final,
            "skipped": self.skipped,
            "model": self.committed(),
            "extra": self.buffers.committed_extra,
            "trends": self.buffers.state_dict(),
            "outer": self.averager.state_dict(),
            "entropy": self.generators.entropy,
            "state": self.user_state.read(),
            "objects": self.user_state.objects(),
            "evaluations": self.evaluations,
            "validations": [attrs.asdict(each) for each in self.history.results],
            "records": [each.samples for each in self.history.records()],
        } | self.schedule.state_dict()

    def _batching(self) -> list[Any]:
        policy = self.options.policy
        return [self.batch_sizes, policy.global_batch if isinstance(policy, Sync) else None]

    def start(self, state: dict[str, Any], founders: Sequence[RoundReport]) -> None:
        """From the `checkpoint` of rank 0's script."""
        check_layout(self.model, state, "on rank 0", "They must be equal.")
        self._take_position(state, founders)
        self._load(state)
        self.user_state.write(state["state"])
        self.schedule.start(state, self.total_steps, self.progress.unit)

    def resume(self, saved: dict[str, Any], founders: Sequence[RoundReport], path: str) -> None:
        advice = "Use what that run had, or another save_path."
        ours, theirs = self.loader.source.settings(), saved["order"]
        if saved["remaining"] == [[0, saved["size"]]]:  # Any order may follow a whole epoch.
            ours, theirs = ({**each, "length of the order": None} for each in (ours, theirs))
        check_equal(ours, theirs, f"in {path}", advice)
        check_layout(self.model, saved, f"in {path}", advice)
        if UNKNOWN not in (size := self.loader.source.size, saved["size"]):
            check_equal(
                {"dataset size": size}, {"dataset size": saved["size"]}, f"in {path}", advice
            )
        self._take_position(saved, founders)
        self._load(saved)
        total, steps = self.total_steps, self.progress.steps
        try:
            self.user_state.resume(saved["state"], saved["objects"], path)
            self.schedule.resume(
                saved,
                total,
                self.progress.unit,
                steps=steps if total is None else min(steps, total),
                metrics=self.history.metrics(),
            )
        except (KeyError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"the optimizer, the scheduler or the state does not fit {path}: {error!r}. "
                f"{advice}"
            ) from error

    def _take_position(self, saved: dict[str, Any], founders: Sequence[RoundReport]) -> None:
        """A step stays as large as it was if only the number of ranks has changed."""
        sizes, policy = [each.batch_size for each in founders], self.options.policy
        self.batch_sizes = sorted(set(sizes))
        if saved["batching"] is None:  # Format 1 has not noted it.
            is_same = any(saved["unit"] % size == 0 for size in sizes) or len(self.batch_sizes) > 1
        elif isinstance(policy, Steady):  # Ranks that had a batch size of their own may be gone.
            is_same = set(sizes).issubset(saved["batching"][0]) and not saved["batching"][1]
        else:
            is_same = saved["batching"] == self._batching()
        unit = saved["unit"] if saved["samples"] and is_same else sum(sizes)
        if isinstance(policy, Sync) and policy.global_batch:
            unit = policy.global_batch
        remaining = tuple((start, stop) for start, stop in saved["remaining"])
        progress = replace(
            self.progress,
            ledger=Ledger(
                saved["size"], saved["size"], saved["epoch"], remaining, saved["samples"]
            ),
            unit=unit,
            order=saved["own order"],
            left_out=tuple(saved["left out"]),
            stopping=saved["stopped for good"],
            for_good=saved["stopped for good"],
        )
        size = min(saved["size"], self.loader.source.size)
        self.progress = progress.with_size(size).advance(policy, founders)
        self.skips = Skips(has_learnt=saved["samples"] > 0)

    def _load(self, saved: dict[str, Any]) -> None:
        self.model.write_extra(saved["extra"] or {})
        self._write(saved["model"])
        self.averager.load_state_dict(saved["outer"], saved["model"])
        self.buffers.load_state_dict(saved["trends"])
        self.loader.source.load_state_dict(saved["source"])
        self.portrait = saved["portrait"]
        self.generators.entropy |= saved["entropy"]
        self.evaluations, self.skipped = saved["evaluations"], saved["skipped"]
        self.history.results = [ValidationResult(**each) for each in saved["validations"]]
        self._is_out_of_patience = self.history.has_run_out_of_patience()
        self._finite = [name for name in self.model.params if is_finite(saved["model"][name])]

    # Joiners

    def state_dict(self) -> dict[str, Any]:
        state = self.checkpoint()
        if isinstance(self.options.policy, Async):  # It goes on training while this is sent.
            state = snapshot(state)
        skips = Skips(has_learnt=True) if isinstance(self.options.policy, Local) else self.skips
        return state | {
            "settings": self.settings,
            "epochs": self.epochs,
            "session": self.session,
            "unsaved": self.model.read_unsaved(),
            "progress": msgspec.msgpack.encode((self.progress, skips)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_equal(self.settings, state["settings"], "in the running job", "They must be equal.")
        check_layout(self.model, state, "in the running job", "They must be equal.")
        kind = tuple[Progress, Skips]
        self.progress, self.skips = msgspec.msgpack.decode(state["progress"], type=kind)
        self.session, self.batch_sizes = state["session"], state["batching"][0]
        self.epochs = state["epochs"]
        self._load(state)
        self.user_state.write(state["state"])
        self.schedule.join(state, self.total_steps, self.progress.unit)
        self.model.write_unsaved(state["unsaved"])
        self.has_joined = True
