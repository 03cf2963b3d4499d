"""Notices that the program has changed a dataset, so that no batch from before is trained on."""

from collections.abc import Iterator
from typing import Any

_WRAPPED = ("dataset", "_dataset", "datasets")  # Where a wrapper keeps its datasets.
_MOST_WRAPPED = 8
_DEEPEST = 4

_Attributes = dict[tuple[int, str], Any]


class Watch:
    """Of the attributes of a dataset, and of those that it wraps. Any thread may `look`."""

    def __init__(self, dataset: Any) -> None:
        self.has_changed = False
        self._dataset = dataset
        self._own: set[tuple[int, str]] = set()  # Those that the dataset changes as it is read.
        self._seen: _Attributes = {}

    def reset(self) -> None:
        self._seen, self.has_changed = dict(_attributes(self._dataset)), False

    def excuse(self) -> None:
        """All changes since `reset` have been the dataset's own."""
        self._own |= self._changes()

    def look(self) -> bool:
        if self._changes() - self._own:
            self.has_changed = True
        return self.has_changed

    def _changes(self) -> set[tuple[int, str]]:
        seen, now = self._seen, dict(_attributes(self._dataset))
        return {key for key in seen | now if not _is_same(seen.get(key), now.get(key))}


def _attributes(owner: Any, depth: int = 0) -> Iterator[tuple[tuple[int, str], Any]]:
    for name, value in dict(getattr(owner, "__dict__", ())).items():
        yield (id(owner), name), value
    for name in _WRAPPED if depth < _DEEPEST else ():
        inner: Any = getattr(owner, "__dict__", {}).get(name)
        for each in inner[:_MOST_WRAPPED] if type(inner) in (list, tuple) else [inner]:
            if each is not None:
                yield from _attributes(each, depth + 1)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) in (int, float, str) and one == other)
