"""Training's adapters, for a program that makes its updates itself."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ..training._checks import to_number
from ..training._models.schedule import Schedule
from ..training._models.torch_model import TorchModel
from ..training._models.torch_optimizer import TorchOptimizer
from ..training._nested import map_leaves
from ..training._options import Options

logger = logging.getLogger("nexus_trio")


class LoopModel(TorchModel):
    pins_memory = False

    def place(self, data: Any) -> Any:
        """The program moves its batches itself."""
        if not (self.pins_memory and torch.cuda.is_available()):
            return data
        return map_leaves(lambda x: x.pin_memory() if hasattr(x, "pin_memory") else x, data)


class LoopOptimizer(TorchOptimizer):
    def reserved(self) -> Any:
        return nullcontext()


class LoopSchedule(Schedule):
    """The program steps the scheduler, in whatever rhythm. So a resume replays its very calls.

    Args:
        replicas: As `LoaderOrder` has them.

    Attributes:
        begun_epoch: The last in which the program has come to its inner loop.
    """

    steps_per_epoch: Callable[[], int]

    def __init__(
        self, optimizer: TorchOptimizer, key: Any, options: Options, replicas: int | None
    ) -> None:
        super().__init__(optimizer, key, options)
        self.begun_epoch = -1
        self._replicas = replicas
        self._calls: list[list[Any]] = []  # Each is a count, the arguments, and those with a name.
        self._has_other_replicas = False

    @property
    def scheduler(self) -> Any:
        return self._scheduler

    def advance(self, start: int, stop: int) -> None:
        pass

    def observe(self, metric: float) -> None:
        pass

    def _takes_metric(self, scheduler: Any) -> bool:
        return False

    @contextmanager
    def gated(self, counts: Callable[[], bool]) -> Iterator[None]:
        """Within this, the scheduler's ``step`` does nothing unless it `counts`.

        It gets another class for that, since an attribute would end up in its ``state_dict``.
        """
        scheduler = self.scheduler
        kind = type(scheduler)

        @functools.wraps(kind.step)
        def step(_: object, *args: Any, **named: Any) -> Any:
            if not counts():
                return None
            self._note_call(args, named)
            return kind.step(scheduler, *args, **named)

        def pickle_as_itself(_: object, protocol: int) -> object:
            return object.__new__, (kind,), scheduler.__getstate__()

        members = {"step": step, "__reduce_ex__": pickle_as_itself, "__slots__": ()}
        scheduler.__class__ = type(kind.__name__, (kind,), members)
        try:
            yield
        finally:
            scheduler.__class__ = kind

    def count_calls(self) -> int:
        return sum(count for count, *_ in self._calls)

    def _note_call(self, args: Sequence[Any], named: dict[str, Any]) -> None:
        call = [list(map(_plain, args)), {name: _plain(each) for name, each in named.items()}]
        if self._calls and self._calls[-1][1:] == call:
            self._calls[-1][0] += 1
        else:
            self._calls.append([1, *call])

    # State

    def state_dict(self) -> dict[str, Any]:
        own = {"scheduler calls": self._calls, "replicas": self._replicas}
        return super().state_dict() | own | {"begun epoch": self.begun_epoch}

    def join(self, state: dict[str, Any], total_steps: int | None, unit: int) -> None:
        self._calls, self.begun_epoch = state["scheduler calls"], state["begun epoch"]
        super().join(state, total_steps, unit)

    def resume(self, state: dict[str, Any], *args: Any, steps: int, **named: Any) -> None:
        calls, replicas = state.get("scheduler calls"), state.get("replicas")
        self.begun_epoch = state.get("begun epoch", -1)
        # `train` steps its scheduler once for each update, and so is a new one taken to be.
        self._calls = [[steps, [], {}]] if calls is None or state["scheduler"] is None else calls
        self._has_other_replicas = bool(replicas and self._replicas and replicas != self._replicas)
        super().resume(state, *args, steps=steps, **named)
        saved = [float(group["lr"]) for group in state["optimizer"]["param_groups"]]
        if self._has_other_replicas and not all(map(math.isclose, saved, self._optimizer.rates())):
            raise ValueError(
                f"the learning rate was {saved}, and would now be {list(self._optimizer.rates())}. "
                f"The schedule seems to follow len(loader), which was for {replicas} ranks"
            )

    def _has_changed_from(self, recipe: dict[str, Any] | None) -> bool:
        has_changed = super()._has_changed_from(recipe)
        if has_changed and self._has_other_replicas:
            logger.warning("len(loader) has changed with the ranks, so the saved schedule goes on")
            return False
        return has_changed

    def _replay(self, steps: int, metrics: Sequence[float]) -> None:
        if self._scheduler is not None:
            with self._stepping():
                for count, args, named in self._calls:
                    for _ in range(count):
                        self._scheduler.step(*args, **named)

    def _build(self, total_steps: int | None, unit: int) -> None:
        super()._build(self._factory and self.steps_per_epoch(), unit)


def _plain(argument: Any) -> Any:
    if argument is None or type(argument) is int:
        return argument
    return to_number("an argument of scheduler.step", argument)
