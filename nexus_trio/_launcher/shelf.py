"""The results of runs, which the launcher holds for replacements: see `_startup/results.py`."""

import os

from .._witness import MAX_KEPT

_MAX_FILES = 256


class Shelf:
    """It takes no more once it is full, since a replacement needs all results from the first on."""

    def __init__(self) -> None:
        self._files: dict[str, int] = {}
        self._size = 0

    def put(self, name: str, descriptor: int) -> None:
        size = self._size + os.fstat(descriptor).st_size
        if name in self._files or size > MAX_KEPT or len(self._files) == _MAX_FILES:
            os.close(descriptor)
        else:
            self._files[name], self._size = descriptor, size

    def get(self, name: str) -> list[int]:
        return [self._files[name]] if name in self._files else []

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])
