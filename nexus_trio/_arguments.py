"""Checks on arguments that several public functions share."""

import operator
from typing import Any


def integer(value: Any, what: str) -> int:
    """Accepts numpy's integers too, but not bool."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an int, not {type(value).__name__}")
    return operator.index(value)


def world_size(n: Any) -> int:
    if (size := integer(n, "n")) < 1:
        raise ValueError(f"a world has at least one rank, but n is {size}")
    return size
