"""The files of metrics and of the timeline."""

import json
import logging
import math
import os
from pathlib import Path
from typing import Any

from nexus_trio import ConfigError

from .._nested import map_leaves

logger = logging.getLogger("nexus_trio")


class Lines:
    """A file that is added to. If it cannot be written later on, the run matters more."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_failed = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()
        except OSError as error:
            raise ConfigError(f"{path} cannot be written: {error}") from None

    def add(self, entries: list[dict[str, Any]]) -> None:
        try:
            self._append([json.dumps(map_leaves(_finite, each), default=str) for each in entries])
        except (OSError, TypeError) as error:
            if not self._has_failed:
                logger.warning("%s cannot be written, and will have gaps: %s", self._path, error)
            self._has_failed = True

    def _append(self, entries: list[str]) -> None:
        with self._path.open("a") as file:
            file.write("".join(f"{each}\n" for each in entries))


class Trace(Lines):
    """A JSON array that is whole after each write, so that it opens after a crash too."""

    def _append(self, entries: list[str]) -> None:
        with self._path.open("r+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(start := max(0, size - 3))
            if size and file.read() != b"\n]\n":
                raise OSError("it does not end as a timeline does")
            file.seek(start)
            text = ",\n".join(entries)
            if file.write(data := f"{',' if size else '['}\n{text}\n]\n".encode()) < len(data):
                file.seek(start)
                file.write(b"\n]\n")
                file.truncate(size)
                raise OSError("the disk is full")


def _finite(leaf: Any) -> Any:
    return None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf
