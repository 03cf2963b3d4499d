"""Keeps the script's own changes to the run from counting twice.

A resume or a joiner runs some of the script again: the iteration in which the state was taken, and
that epoch's *prologue*, the code before its inner loop. And an update may take several iterations.
"""

from typing import Any

from ..training._digest import digest
from ..training._nested import leaves, snapshot
from ..training._run import Run
from ._adapters import LoopSchedule

_SMALL = 2**16  # Bytes. An entry of `state` up to this is copied before every iteration.


class Undo:
    """While entries of `state` are *pinned*, checkpoints and joiners get the pinned values.

    Attributes:
        is_repeating: Whether the run's state includes the prologue that is running.
    """

    def __init__(self, run: Run) -> None:
        assert isinstance(run.schedule, LoopSchedule)
        self.is_repeating = False
        self._run = run
        self._schedule = run.schedule
        self._state = run.user_state
        self._late: set[Any] | None = None  # Large entries that change only after the step.
        self._epoch: int | None = None  # While its prologue runs.
        self._calls = 0
        self._hyperparameters: Any = None
        self._scaling: Any = None

    # Prologues

    def begin_prologue(self, epoch: int) -> None:
        run = self._run
        self.is_repeating = self._schedule.begun_epoch == epoch or run.progress.ledger.offset > 0
        self._epoch, self._calls = epoch, self._schedule.count_calls()
        self._note_all()
        run.is_fit_to_save = False

    def end_prologue(self) -> None:
        if self._epoch is not None:
            self.take_back() if self.is_repeating else self.keep()
            self._schedule.begun_epoch, self._epoch = self._epoch, None
            self._run.is_fit_to_save = True

    def abandon_prologue(self) -> None:
        """The script has left the run. Its `state` stays pinned, for the last checkpoint."""
        if self._epoch is not None:
            self._run.optimizer.set_hyperparameters(self._hyperparameters)
            self._run.is_fit_to_save = self._calls == self._schedule.count_calls()

    # Iterations

    def begin_iteration(self) -> None:
        """To copy an average of the weights each time would take as long as to update it."""
        self._state.pinned = snapshot(self._state.read(without=self._late or ()))

    def note_step(self) -> None:
        """The first update shows which entries change before the optimizer's step."""
        if self._late is None:
            before, self._state.pinned = self._state.pinned, {}
            now, self._state.pinned = self._state.read(), before
            large = (key for key in before.keys() & now.keys() if _size(now[key]) > _SMALL)
            self._late = {key for key in large if digest(before[key]) == digest(now[key])}

    def pass_over_update(self) -> None:
        """This iteration has turned out to make none, and will be taken back."""
        self._note_all()

    def take_back(self) -> None:
        pinned, self._state.pinned = self._state.pinned, {}
        self._state.write(pinned)
        self._run.optimizer.set_hyperparameters(self._hyperparameters)
        if self._scaling:
            self._run.options.scaler.load_state_dict(self._scaling)

    def keep(self) -> None:
        self._state.pinned = {}

    def _note_all(self) -> None:
        scaler, pinned = self._run.options.scaler, self._state.pinned
        self._state.pinned = pinned | snapshot(self._state.read(without=pinned))
        self._hyperparameters = self._run.optimizer.hyperparameters()
        self._scaling = scaler and scaler.state_dict()


def _size(entry: Any) -> int:
    return sum(getattr(leaf, "nbytes", 8) for _, leaf in leaves(entry))
