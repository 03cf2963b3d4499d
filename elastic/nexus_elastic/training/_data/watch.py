"""Notices that the program has changed a dataset, so that no batch from before is trained on."""

from collections.abc import Iterator, Sequence
from types import MemberDescriptorType
from typing import Any

# Where wrappers, and bound methods, keep what they stand for.
_WRAPPED = ("dataset", "_dataset", "datasets", "shards", "sampler", "__self__")
_MOST_WRAPPED = 64
_DEEPEST = 4
_PLAIN = (type(None), str, int, list, tuple)

_Attributes = dict[tuple[int, str], Any]


class Watch:
    """Of the attributes of a dataset, its functions and what they wrap. Any thread may `look`."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.has_changed = False
        self._parts = parts
        self._own: set[tuple[int, str]] = set()  # Those that the dataset changes as it is read.
        self._seen: _Attributes = {}

    def reset(self) -> None:
        self._seen, self.has_changed = dict(attributes(self._parts)), False

    def excuse(self) -> None:
        """All changes since `reset` have been the dataset's own."""
        self._own |= self._changes()

    def look(self) -> bool:
        if self._changes() - self._own:
            self.has_changed = True
        return self.has_changed

    def _changes(self) -> set[tuple[int, str]]:
        seen, now = self._seen, dict(attributes(self._parts))
        return {key for key in seen | now if not _is_same(seen.get(key), now.get(key))}


def attributes(owners: Sequence[Any], depth: int = 0) -> Iterator[tuple[tuple[int, str], Any]]:
    """Those of the `owners` and of what they wrap, each under its owner's id and its name."""
    for owner in owners[:_MOST_WRAPPED]:
        for name, value in dict(getattr(owner, "__dict__", ())).items():
            yield (id(owner), name), value
        for name in _WRAPPED if depth < _DEEPEST and type(owner) not in _PLAIN else ():
            if (inner := _wrapped(owner, name)) is not None:
                yield from attributes(inner if type(inner) in (list, tuple) else [inner], depth + 1)


def _wrapped(owner: Any, name: str) -> Any:
    """It runs none of the program's code, as a property or ``__getattr__`` would."""
    if isinstance(getattr(type(owner), name, None), MemberDescriptorType):
        return getattr(owner, name, None)
    return getattr(owner, "__dict__", {}).get(name)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) in (int, float, str) and one == other)
