"""Checks of arguments, most of them for attrs fields."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

Validator = Callable[[Any, "attrs.Attribute[Any]", Any], None]


def plain(value: Any) -> Any:
    """A numpy scalar as Python's."""
    return value.item() if isinstance(value, np.generic) else value


def whole(least: int) -> Validator:
    def check(_: Any, field: "attrs.Attribute[Any]", value: Any) -> None:
        if type(value) is not int:
            raise TypeError(f"{field.name} must be an integer, not {value!r}")
        if value < least:
            raise ValueError(f"{field.name} must be at least {least}, but is {value}")

    return check


def real(allowed: Callable[[float], bool], words: str) -> Validator:
    """A finite number that is `allowed`, as `words` say."""

    def check(_: Any, field: "attrs.Attribute[Any]", value: Any) -> None:
        if type(value) not in (int, float):
            raise TypeError(f"{field.name} must be a number, not {value!r}")
        if not (math.isfinite(value) and allowed(value)):
            raise ValueError(f"{field.name} must be {words}, but is {value}")

    return check


positive = real(lambda value: value > 0, "above 0")


def to_number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be one number, not {value!r}") from None


def to_weight(value: Any, default: int) -> float:
    weight = default if value is None else to_number("weight", value)
    if not 0 <= weight < math.inf:
        raise ValueError(f"weight must be finite and at least 0, but is {weight}")
    return weight


def one_of(*classes: type) -> Validator:
    def check(_: Any, field: "attrs.Attribute[Any]", value: Any) -> None:
        if not isinstance(value, classes):
            names = ["None" if each is type(None) else f"{each.__name__}()" for each in classes]
            raise TypeError(f"{field.name} must be one of {', '.join(names)}, not {value!r}")

    return check


def function(_: Any, field: "attrs.Attribute[Any]", value: Any) -> None:
    if value is not None:
        check_function(field.name, value)


def check_function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}")
    if inspect.iscoroutinefunction(value):
        raise TypeError(f"{name} must not be async: it may run in a thread")


def check_methods(name: str, value: Any, *methods: str) -> None:
    if missing := [each for each in methods if not callable(getattr(value, each, None))]:
        raise TypeError(
            f"{name} must have the methods {', '.join(methods)}, but this "
            f"{type(value).__name__} lacks {', '.join(missing)}"
        )
