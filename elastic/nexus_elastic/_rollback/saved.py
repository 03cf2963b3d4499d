"""The saved contents of one object, for each kind of object.

To put back what has not changed touches nothing: it may be frozen, or in use by another task.
"""

import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from nexus_trio._internal import REGISTERED, slots_of, take_apart
from nexus_trio.lowlevel import is_tensor

from .._memory import SCALARS, assign, is_array, is_writable
from .._state import to_plain_data
from .copies import duplicate

_ABSENT = object()


class Conflict(Exception):
    """Another task has built on a change of the attempt's, so neither can go without the other."""


class Saved:
    def __init__(self, target: Any) -> None:
        self.target = target
        self.contents = self.read()

    def read(self) -> Any:
        raise NotImplementedError

    def put_back(self) -> None:
        if not self._are_same(self.read(), self.contents):
            self._write()

    def keep_changes(self, before: Any) -> Iterable[Any]:
        """Make in the copy all changes since `read` gave `before`. Return what it may now hold."""
        if self._are_same(before, after := self.read()):
            return ()
        is_untouched = self._are_same(before, self.contents)
        self.contents = after if is_untouched else self._merge(before, after)
        return self.inside()

    def inside(self) -> Collection[Any]:
        return ()

    def _write(self) -> None:
        raise NotImplementedError

    def _are_same(self, one: Any, other: Any) -> bool:
        return _are_equal(one, other)

    def _merge(self, before: Any, after: Any) -> Any:
        raise Conflict


class Value(Saved):
    """Whatever has a getter and a setter, such as the state of a random generator."""

    def __init__(self, target: Any, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self._get, self._put = get, put
        super().__init__(target)

    def read(self) -> Any:
        return self._get()

    def _write(self) -> None:
        self._put(self.contents)


class Name(Value):
    """Which object a name stands for."""

    def inside(self) -> Collection[Any]:
        return (self.contents,)

    def _are_same(self, one: Any, other: Any) -> bool:
        return one is other


class Storage(Saved):
    """Which memory a tensor stands for. ``tensor.data = ...`` changes that."""

    def read(self) -> Any:
        return self.target.data

    def _write(self) -> None:
        self.target.data = self.contents

    def _are_same(self, one: Any, other: Any) -> bool:
        return bool(one.device == other.device and one.is_set_to(other))


class Items(Saved):
    """Of a list or a deque."""

    def read(self) -> Any:
        return list(self.target)

    def inside(self) -> Collection[Any]:
        return self.contents  # type: ignore[no-any-return]

    def _write(self) -> None:
        self.target.clear()
        self.target.extend(self.contents)

    def _are_same(self, one: Any, other: Any) -> bool:
        return _are_identical(one, other)

    def _merge(self, before: Any, after: Any) -> Any:
        if not _are_identical(before, after[: len(before)]):
            raise Conflict
        return self.contents + after[len(before) :]


class Members(Saved):
    """Of a set."""

    def read(self) -> Any:
        return set(self.target)

    def inside(self) -> Collection[Any]:
        return self.contents  # type: ignore[no-any-return]

    def _write(self) -> None:
        self.target.clear()
        self.target.update(self.contents)

    def _merge(self, before: Any, after: Any) -> Any:
        return self.contents - (before - after) | (after - before)


class Entries(Saved):
    """Of a mapping."""

    def read(self) -> Any:
        return dict(self.target)

    def inside(self) -> Collection[Any]:
        return self.contents.values()  # type: ignore[no-any-return]

    def _write(self) -> None:
        self.target.clear()
        for key, value in self.contents.items():  # A Counter's `update` would add.
            self.target[key] = value

    def _are_same(self, one: Any, other: Any) -> bool:
        return _are_identical(one, other) and _are_identical(one.values(), other.values())

    def _merge(self, before: Any, after: Any) -> Any:
        return _merge_by_key(self.contents, before, after, operator.is_)


class Attributes(Entries):
    def read(self) -> Any:
        return attributes(self.target)

    def _write(self) -> None:
        for name in self.read().keys() - self.contents.keys():
            object.__delattr__(self.target, name)
        for name, each in self.contents.items():
            object.__setattr__(self.target, name, each)


class StateDict(Saved):
    """What it shares with its object must be put back first. Often that is all that has changed."""

    def read(self) -> Any:
        return self.target.state_dict()

    def inside(self) -> Collection[Any]:
        return (self.contents,)

    def _write(self) -> None:
        self.target.load_state_dict(to_plain_data(self.contents))

    def _merge(self, before: Any, after: Any) -> Any:
        if not all(isinstance(each, Mapping) for each in (self.contents, before, after)):
            raise Conflict
        again = self.read()  # What differs at every call, such as the time, shows nothing.
        noise = {k: v for k, v in before.items() if not _are_equal(after.get(k), again.get(k))}
        return _merge_by_key(self.contents, before, {**after, **noise}, _are_equal)


class Encoded(Saved):
    """What the `encode` of a registered class gives. It is only compared, once the object's
    attributes and arrays are back: nothing could load it into the object."""

    def read(self) -> Any:
        return self._pin(self.target)

    def _pin(self, value: Any) -> Any:
        """A read-only view cannot be put back, and would follow a change without showing it."""
        if type(value) in REGISTERED:
            _, head, items = take_apart(value)
            return [head, *map(self._pin, items)]
        if type(value) in (list, tuple):
            return list(map(self._pin, value))
        if type(value) is dict:
            return {key: self._pin(each) for key, each in value.items()}
        return duplicate(value) if is_array(value) and not is_writable(value) else value

    def inside(self) -> Collection[Any]:
        return (self.contents,)

    def _write(self) -> None:
        raise RuntimeError(
            f"this step cannot be taken back: it changed a {type(self.target).__name__} in place. "
            "Compute a new one, and store that after the step."
        )


class Elements(Saved):
    """Of an array."""

    def read(self) -> Any:
        return duplicate(self.target)

    def put_back(self) -> None:
        if is_writable(self.target):
            assign(self.target, self.contents)

    def keep_changes(self, before: Any) -> Iterable[Any]:
        after = self.target
        if before.equal(after) if is_tensor(after) else before.tobytes() == after.tobytes():
            return ()
        if (changed := _differences(before, after)).any():
            if (changed & _differences(before, self.contents)).any():
                raise Conflict
            merged = duplicate(self.contents)  # A tensor of inference mode refuses to be changed.
            merged[changed] = after[changed]
            self.contents = merged
        return ()


def attributes(value: object) -> dict[str, Any]:
    """Those in its ``__dict__`` and its slots. No property runs."""
    kind: Any = type(value)
    slots = {name: getattr(value, name) for name in slots_of(kind) if hasattr(value, name)}
    return slots | getattr(value, "__dict__", {})


def _merge_by_key(saved: Any, before: Any, after: Any, are_same: Callable[[Any, Any], bool]) -> Any:
    merged = dict(saved)
    for key in {**before, **after}:
        old, new = before.get(key, _ABSENT), after.get(key, _ABSENT)
        if are_same(old, new):
            continue
        if not are_same(old, saved.get(key, _ABSENT)):
            raise Conflict
        if new is _ABSENT:
            del merged[key]
        else:
            merged[key] = new
    return merged


def _differences(one: Any, other: Any) -> Any:
    if names := getattr(getattr(one, "dtype", None), "names", None):
        fields = (_differences(one[name], other[name]) for name in names)
        return np.any([each.any(tuple(range(one.ndim, each.ndim))) for each in fields], axis=0)
    return (one != other) & ((one == one) | (other == other))  # A NaN is the same as a NaN.


def _are_identical(one: Collection[Any], other: Collection[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _are_equal(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, Mapping):
        return list(old) == list(new) and all(map(_are_equal, old.values(), new.values()))
    if isinstance(old, list | tuple | deque):
        return len(old) == len(new) and all(map(_are_equal, old, new))
    if is_array(old):
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            return False
        return (is_tensor(old) and old.is_set_to(new)) or not _differences(old, new).any()
    if type(old) in SCALARS:
        return not _differences(old, new)
    with suppress(Exception):
        return bool(old == new)
    return False
