"""Saves what containers, arrays, generators and stateful objects hold, to put it back in place.

Any other object is left alone, with all that it refers to. It may be a channel, a lock or a world.
"""

import dataclasses
import functools
import math
import operator
import random
import sys
from collections import ChainMap, UserDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import chain
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from nexus_trio._internal import is_instance
from nexus_trio.lowlevel import is_tensor

from .._memory import SCALARS, has_grad, is_array
from .._state import is_stateful, to_plain_data
from .copies import save
from .guard import Guard

_LARGE = 2**20  # An array above this size is guarded instead of copied.
_ROOM = 8 * 2**20  # So is one that comes after this much has been copied,
_TINY = 4096  # unless the guard would cost more than the copy.


class Snapshot:
    """Appends to `undo` the functions that put things back. They must run in reverse order.

    A *helper*, such as a compressor, is known to be about to change. So all its arrays are copied,
    and the compressors inside it too. Each `save` method returns what is inside the object.
    """

    def __init__(self, undo: list[Callable[[], object]], *, is_helper: bool = False) -> None:
        self.guards: list[Guard] = []
        self.seen: dict[int, object] = {}  # It holds them, so that no id is used again.
        self.strangers: list[object] = []  # Those that it left alone.
        self._undo = undo
        self._largest = math.inf if is_helper else _LARGE
        self._room = math.inf if is_helper else _ROOM
        self._is_helper = is_helper

    def take(self, values: Iterable[Any]) -> None:
        pending, seen = list(values), self.seen
        for value in pending:
            kind: Any = type(value)
            if kind not in SCALARS and id(value) not in seen:
                seen[id(value)] = value
                inside = _saver(kind)(self, value)
                while (kinds := set(map(type, inside))) == {tuple}:  # Rows of data, in bulk.
                    inside = list(chain.from_iterable(inside))
                if not kinds <= SCALARS:
                    pending += inside

    def save_attributes(self, value: Any) -> Collection[Any]:
        saved = attributes(value)
        self._undo.append(partial(_refill_attributes, value, saved))
        return saved.values()

    def _save_tuple(self, value: Any) -> Collection[Any]:
        return value  # type: ignore[no-any-return]

    def _save_items(self, value: Any) -> Collection[Any]:
        saved = list(value)
        self._undo.append(partial(_refill_items, value, saved))
        return saved

    def save_mapping(self, value: Any) -> Collection[Any]:
        saved = dict(value)
        self._undo.append(partial(_refill_mapping, value, saved))
        return saved.values()

    def _save_array(self, array: Any) -> Collection[Any]:
        if (size := array.nbytes) <= _TINY or size <= min(self._largest, self._room):
            self._room -= size
            self._undo.append(save(array))
        elif not isinstance(array, np.ndarray) or array.flags.writeable:
            self.guards.append(Guard(array))
        return ()

    def _save_tensor(self, tensor: Any) -> Collection[Any]:
        if not is_array(tensor):
            return ()
        self._save_array(tensor.detach())
        if not has_grad(tensor):
            return ()
        self._undo.append(partial(setattr, tensor, "grad", tensor.grad))
        self._undo.append(partial(setattr, tensor, "data", tensor.data))
        return (tensor.grad,)

    def _save_stateful(self, value: Any) -> Collection[Any]:
        is_module = is_instance(value, "torch.nn", "Module")
        try:
            saved = value.state_dict()
        except Exception:  # That must cost a joiner its place, and not a member its step.
            return ()
        self._undo.insert(0, partial(_reload, value, saved))  # After all else is back.
        # PyTorch's state dicts lack the gradients, and an optimizer's lacks the parameters too.
        if is_module:
            parameters = dict(value.named_parameters(remove_duplicate=False))
            rest = [saved[name] for name in saved if name not in parameters]
            return [*parameters.values(), *rest]
        if is_instance(value, "torch.optim", "Optimizer"):
            return [saved, value.param_groups]
        return (saved,)

    def _save_bytes(self, value: bytearray) -> Collection[Any]:
        if len(value) <= self._largest:
            self._undo.append(partial(value.__setitem__, slice(None), bytes(value)))
        return ()

    def _save_generator(self, value: Any) -> Collection[Any]:
        if isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self._undo.append(partial(setattr, bits, "state", bits.state))
        elif isinstance(value, random.Random):
            self._undo.append(partial(value.setstate, value.getstate()))
        else:
            self._undo.append(partial(value.set_state, value.get_state()))
        return ()

    def _save_other(self, value: Any) -> Collection[Any]:
        if self._is_helper and hasattr(type(value), "compress"):
            return self.save_attributes(value)
        self.strangers.append(value)
        return ()


@functools.lru_cache(maxsize=1024)
def _saver(kind: Any) -> Callable[[Snapshot, Any], Collection[Any]]:
    def is_a(library: str, name: str) -> bool:
        return issubclass(kind, getattr(sys.modules.get(library), name, ()))

    if is_stateful(kind):
        return Snapshot._save_stateful
    if issubclass(kind, np.ndarray) or is_a("cupy", "ndarray"):
        return Snapshot._save_array
    if is_a("torch", "Tensor"):
        return Snapshot._save_tensor
    if issubclass(kind, dict | UserDict):  # Another kind of mapping may well be a file.
        return Snapshot.save_mapping
    if issubclass(kind, list | set | deque):
        return Snapshot._save_items
    if issubclass(kind, tuple):
        return Snapshot._save_tuple
    if kind is bytearray:
        return Snapshot._save_bytes
    if kind in (np.random.Generator, np.random.RandomState, random.Random) or is_a(
        "torch", "Generator"
    ):
        return Snapshot._save_generator
    if dataclasses.is_dataclass(kind) or kind in (SimpleNamespace, ChainMap):
        return Snapshot.save_attributes
    return Snapshot._save_other


def attributes(value: object) -> dict[str, Any]:
    """Those in its ``__dict__`` and its slots. No property runs."""
    kind: Any = type(value)
    slots = {name: getattr(value, name) for name in _slots(kind) if hasattr(value, name)}
    return slots | getattr(value, "__dict__", {})


@functools.lru_cache(maxsize=1024)
def _slots(kind: Any) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]


# Putting back. What has not changed is not touched: it may be frozen, or in use by another task.


def _are_same(one: Collection[Any], other: Collection[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _refill_items(items: Any, saved: list[Any]) -> None:
    if not _are_same(items, saved):
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(saved)


def _refill_mapping(mapping: Any, saved: dict[Any, Any]) -> None:
    if not (_are_same(mapping, saved) and _are_same(mapping.values(), saved.values())):
        mapping.clear()
        for key, value in saved.items():  # A Counter's `update` would add.
            mapping[key] = value


def _refill_attributes(value: object, saved: dict[str, Any]) -> None:
    for name in attributes(value).keys() - saved.keys():
        object.__delattr__(value, name)
    for name, each in saved.items():
        object.__setattr__(value, name, each)


def _reload(stateful: Any, saved: Any) -> None:
    """What `saved` shares with the object is back by now, and often that is all that changed."""
    if not _are_equal(saved, stateful.state_dict()):
        stateful.load_state_dict(to_plain_data(saved))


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
        is_shared = is_tensor(old) and old.is_set_to(new)
        return is_shared or bool((old == new).all())
    return (type(old) in SCALARS or isinstance(old, set | frozenset)) and bool(old == new)
