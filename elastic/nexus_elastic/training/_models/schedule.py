"""Drives the program's scheduler by the group's progress."""

import warnings
from collections import Counter
from typing import Any

from .._checks import check_methods


class Schedule:
    """`given` is a scheduler, a function from the total steps to one, or None."""

    def __init__(self, given: Any) -> None:
        self._factory = given if callable(given) and not hasattr(given, "step") else None
        self._scheduler = None if self._factory or given is None else _checked(given)

    def build(self, total_steps: int) -> None:
        if self._factory is not None and self._scheduler is None:
            self._scheduler = _checked(self._factory(total_steps))

    def advance(self, start: int, stop: int) -> None:
        if self._scheduler is None:
            return
        for step in range(start, stop):
            if step:
                self._scheduler.step()
                continue
            # PyTorch suspects a mistake if this rank was idle, or the first update was skipped.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self._scheduler.step()

    def state_dict(self) -> Any:
        return None if self._scheduler is None else self._scheduler.state_dict()

    def load_state_dict(self, state: Any) -> None:
        if self._scheduler is not None and state is not None:
            self._scheduler.load_state_dict(_with_counters(state, self.state_dict()))


def _checked(scheduler: Any) -> Any:
    check_methods("scheduler", scheduler, "step", "state_dict", "load_state_dict")
    if type(scheduler).__name__ == "ReduceLROnPlateau":
        raise TypeError("scheduler must follow the steps, but ReduceLROnPlateau needs a metric")
    return scheduler


def _with_counters(saved: Any, own: Any) -> Any:
    """A `Counter`, such as `MultiStepLR` has, travels as a dict."""
    if isinstance(own, Counter):
        return Counter(saved)
    if isinstance(own, dict) and isinstance(saved, dict):
        return {key: _with_counters(value, own.get(key)) for key, value in saved.items()}
    if isinstance(own, list) and isinstance(saved, list) and len(own) == len(saved):
        return list(map(_with_counters, saved, own))
    return saved
