"""Brings the state of an earlier format up to today's."""

from typing import Any

from .._models.names import unwrapped
from .file_format import Contents


def migrate(contents: Contents) -> dict[str, Any]:
    state: dict[str, Any] = contents.state
    return _from_format_1(state) if contents.format == 1 else state


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """None stands for what it has not noted."""
    size = old["order"]["dataset size"] * old["order"]["augment"]
    left = sum(stop - start for start, stop in old["remaining"])
    return old | {
        "source": {"table": True},  # Its order was that of a table, however large.
        "portrait": None,
        "size": size,
        "samples": (old["epoch"] + 1) * size - left,
        "own order": b"",
        "left out": [],
        "batching": None,
        "stopped for good": False,
        "skipped": 0,
        "model": {unwrapped(name): each for name, each in old["model"].items()},
        "extra": None,
        "trends": {},
        "outer": {unwrapped(name): each for name, each in old["outer"].items()},
        "entropy": {},
        "state": {},
        "objects": [],
        "validations": [],
        "records": [],
        "recipe": None,
    }
