"""Drives the program's scheduler by the group's progress, and carries it over a resume.

A resume does what the script now says. So a checkpoint holds the schedule's *recipe*: all that the
script had given before the first step. If the recipe is the same, the run goes on from the saved
state. If not, the new scheduler is stepped from its start up to the saved position.
"""

import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from .._checks import check_methods
from .._digest import digest
from .._errors import TrainingError
from .._nested import leaves, snapshot
from .._options import Options
from .protocols import Optimizer


class _Use(NamedTuple):
    """What a run has done to the script's objects, which a later call may be given again."""

    before: dict[str, Any]  # The hyperparameters.
    after: dict[str, Any]
    scheduler: Callable[[], Any]  # A weak reference to the one that was given, which holds the key.
    scheduler_before: Any


_uses: weakref.WeakKeyDictionary[Any, _Use] = weakref.WeakKeyDictionary()  # By optimizer.


class Schedule:
    """`key` is the program's own optimizer, which `optimizer` adapts."""

    def __init__(self, optimizer: Optimizer, key: Any, options: Options) -> None:
        given = options.scheduler
        self._optimizer = optimizer
        self._key = key
        self._has_metric = options.validation is not None
        self._factory = given if callable(given) and not hasattr(given, "step") else None
        self._given = None if self._factory or given is None else self._checked(given)
        self._scheduler = self._given
        self._wants_metric = False
        self._position: object = None  # The scheduler's own count, as it was left.
        self._before = optimizer.hyperparameters(), snapshot(self._state())
        self._recipe: dict[str, Any] | None = None

    def _checked(self, scheduler: Any) -> Any:
        check_methods("scheduler", scheduler, "step", "state_dict", "load_state_dict")
        if self._takes_metric(scheduler) and not self._has_metric:
            raise TypeError(f"{type(scheduler).__name__} needs a metric: pass a `validation` too")
        return scheduler

    def _takes_metric(self, scheduler: Any) -> bool:
        parameters = inspect.signature(scheduler.step).parameters.values()
        needed = [
            p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
        ]
        if len(needed) > 1 or {"epoch", "step", "num_updates"}.intersection(needed):
            raise TypeError(
                f"a scheduler's step must take nothing or a metric, but this one needs {needed}. "
                "Call it in `on_update`, and put it in `state`."
            )
        return bool(needed)

    def _state(self) -> Any:
        return None if self._scheduler is None else self._scheduler.state_dict()

    # Stepping

    def advance(self, start: int, stop: int) -> None:
        if start < stop and self._scheduler is not None and not self._wants_metric:
            with self._stepping():
                for _ in range(start, stop):
                    self._scheduler.step()

    def observe(self, metric: float) -> None:
        if self._scheduler is not None and self._wants_metric:
            with self._stepping():
                self._scheduler.step(metric)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        if self._count() != self._position:
            raise TrainingError(
                "the program has called scheduler.step(), so the schedule would run too fast. "
                "Remove the call: the worker steps the scheduler that it is given."
            )
        if self._position in (0, None):
            # PyTorch suspects a mistake if this rank was idle, or the first update was skipped.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                yield
        else:
            yield
        self._position = self._count()

    def _count(self) -> object:
        return getattr(self._scheduler, "last_epoch", None)

    # Beginning. Each of the three loads the optimizer too.

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict() | {"scheduler": self._state(), "recipe": self._recipe}

    def start(self, state: dict[str, Any], total_steps: int | None, unit: int) -> None:
        """From the `state` of rank 0's script."""
        self._optimizer.load_state_dict(state)
        self._load_scheduler(state["scheduler"])
        self._build(total_steps, unit)

    def join(self, state: dict[str, Any], total_steps: int | None, unit: int) -> None:
        self._undo_last_use()
        self._build(total_steps, unit)
        self._optimizer.load_state_dict(state)
        self._load_scheduler(state["scheduler"])
        self._recipe = state["recipe"]

    def resume(
        self,
        state: dict[str, Any],
        total_steps: int | None,
        unit: int,
        *,
        steps: int,
        metrics: Sequence[float],
    ) -> None:
        """`steps` and `metrics` are those that an unbroken run would have given the scheduler."""
        self._undo_last_use()
        self._build(total_steps, unit)
        first, former = self._optimizer.hyperparameters(), state["recipe"]
        is_scheduled = self._scheduler is not None or state["scheduler"] is not None
        # No state shows what the functions of a `LambdaLR` have become.
        has_functions = any("lr_lambdas" in path for path, _ in leaves(self._state()))
        replays = is_scheduled and (has_functions or self._has_changed_from(former))
        if replays:
            self._replay(steps, metrics)
        else:
            self._load_scheduler(state["scheduler"])
        now = self._optimizer.hyperparameters()

        def is_from_script(name: str) -> bool:
            is_rate = name.endswith("lr")
            if replays and (is_rate or _differ(now[name], first.get(name))):
                return True
            if former is None:  # Format 1 has no recipe. A name without a group may be a count.
                return is_rate or "/" in name
            return _differ(first.get(name), former["hyperparameters"].get(name))

        self._optimizer.load_state_dict(state)
        chosen = {name: value for name, value in now.items() if is_from_script(name)}
        self._optimizer.set_hyperparameters(self._optimizer.hyperparameters() | chosen)

    def _has_changed_from(self, recipe: dict[str, Any] | None) -> bool:
        return _differ(recipe, self._recipe)

    def _replay(self, steps: int, metrics: Sequence[float]) -> None:
        self.advance(0, steps)
        for metric in metrics:
            self.observe(metric)

    def _build(self, total_steps: int | None, unit: int) -> None:
        if self._factory is not None and self._scheduler is None:
            if total_steps is None:
                raise ValueError(
                    "a function that makes the scheduler needs total_steps, which Shards do not "
                    "give: pass max_steps, or their lengths"
                )
            self._scheduler = self._checked(self._factory(total_steps))
        self._wants_metric = self._scheduler is not None and self._takes_metric(self._scheduler)
        self._position = self._count()
        self._recipe = {
            "hyperparameters": self._optimizer.hyperparameters(),
            "scheduler": snapshot(self._state()),
            "total_steps": total_steps if self._factory else None,
            "unit": unit,
        }

    def _load_scheduler(self, state: Any) -> None:
        if self._scheduler is not None and state is not None:
            self._scheduler.load_state_dict(state)
        self._position = self._count()

    # A program may train again with the same objects, as a notebook does. They then hold where the
    # last run has ended, and not what the script says.

    def note_use(self) -> None:
        with suppress(TypeError):  # It takes no weak reference.
            scheduler = type(None) if self._given is None else weakref.ref(self._given)
            hyperparameters, state = self._before
            _uses[self._key] = _Use(
                hyperparameters, self._optimizer.hyperparameters(), scheduler, state
            )

    def _undo_last_use(self) -> None:
        try:
            use = _uses[self._key]
        except (KeyError, TypeError):
            return
        now = self._optimizer.hyperparameters()
        changed = {name: x for name, x in now.items() if _differ(x, use.after.get(name))}
        self._optimizer.set_hyperparameters(use.before | changed)
        if self._given is use.scheduler():
            self._load_scheduler(snapshot(use.scheduler_before))
        self._before = self._optimizer.hyperparameters(), snapshot(self._state())


def _differ(one: Any, other: Any) -> bool:
    return digest(one) != digest(other)
