"""Checks that several public functions share."""

import operator
from typing import Any

import trio


def integer(value: Any, what: str) -> int:
    """Accepts numpy's integers too, but not bool."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an int, not {type(value).__name__}")
    return operator.index(value)


def world_size(n: Any) -> int:
    if (size := integer(n, "n")) < 1:
        raise ValueError(f"a world has at least one rank, but n is {size}")
    return size


def require_trio() -> None:
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "nexus-trio's async functions run only under trio, so start yours with "
            "`trio.run(main)`. From asyncio, give trio a thread with "
            "`await asyncio.to_thread(trio.run, main)`, or use `open_blocking_world`."
        )
