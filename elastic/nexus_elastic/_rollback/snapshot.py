"""Saves what containers, arrays, generators and stateful objects hold, to put it back in place.

A library's object is left alone, with all that it refers to. It may be a channel or a world.
"""

import dataclasses
import enum
import functools
import math
import random
import sys
from collections import ChainMap, UserDict, deque
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np

from nexus_trio._internal import REGISTERED, is_instance, is_record

from .._memory import SCALARS, has_grad, is_array
from .._state import is_stateful
from .saved import (
    Attributes,
    Elements,
    Encoded,
    Entries,
    Items,
    Members,
    Name,
    Saved,
    StateDict,
    Storage,
    Value,
)

LONGEST = 1024  # A longer container that is no argument is taken for data, and is not searched.
TINY = 4096  # To guard an array of this size would cost more than to copy it.
LARGE = 2**20  # An array above this size is not copied,
_ROOM = 8 * 2**20  # nor one that comes after this much has been.


class Snapshot:
    """A *helper*, such as a compressor, is known to be about to change. So all its arrays are
    copied, and the compressors inside it too. Each `_save` method returns what is in the object.
    """

    def __init__(self, *, is_helper: bool = False) -> None:
        self.saved: list[Saved] = []  # To be put back in reverse order.
        self.seen: dict[int, object] = {}  # It holds them, so that no id is used again.
        self.uncopied: list[Any] = []  # The arrays that were too large.
        self.strangers: list[object] = []  # The objects that it left alone.
        self._largest = math.inf if is_helper else LARGE
        self._room = math.inf if is_helper else _ROOM
        self._is_helper = is_helper

    def take(self, values: Iterable[Any], longest: float = math.inf) -> None:
        pending, seen = list(values), self.seen
        for value in pending:
            kind: Any = type(value)
            if kind not in SCALARS and id(value) not in seen:
                seen[id(value)] = value
                inside = _saver(kind)(self, value)
                if kind in REGISTERED:
                    inside = [*inside, *self._save_registered(value)]
                if len(inside) > longest:
                    continue
                while (kinds := set(map(type, inside))) == {tuple}:  # Rows of data, in bulk.
                    inside = list(chain.from_iterable(inside))
                if not kinds <= SCALARS:
                    pending += inside

    def add(self, saved: Saved) -> Collection[Any]:
        self.saved.append(saved)
        return saved.inside()

    def put_back(self) -> None:
        while self.saved:
            self.saved.pop().put_back()

    def _save_array(self, array: Any) -> Collection[Any]:
        if (size := array.nbytes) <= TINY or size <= min(self._largest, self._room):
            self._room -= size
            self.add(Elements(array))
        elif not isinstance(array, np.ndarray) or array.flags.writeable:
            self.uncopied.append(array)
        return ()

    def _save_tensor(self, tensor: Any) -> Collection[Any]:
        if not is_array(tensor):
            return ()
        self._save_array(tensor.detach())
        if not has_grad(tensor):
            return ()
        self.add(Name(tensor, partial(getattr, tensor, "grad"), partial(setattr, tensor, "grad")))
        self.add(Storage(tensor))
        return (tensor.grad,)

    def _save_stateful(self, value: Any) -> Collection[Any]:
        try:
            saved = StateDict(value)
        except Exception:  # That must cost a joiner its place, and not a member its step.
            return ()
        self.saved.insert(0, saved)  # After all else is back.
        # PyTorch's state dicts lack the gradients, and an optimizer's lacks the parameters too.
        if is_instance(value, "torch.nn", "Module"):
            parameters = dict(value.named_parameters(remove_duplicate=False))
            rest = [each for name, each in saved.contents.items() if name not in parameters]
            self.take([*parameters.values(), *rest])
            return ()
        if is_instance(value, "torch.optim", "Optimizer"):
            self.take([saved.contents, value.param_groups])
            return ()
        return saved.inside()

    def _save_registered(self, value: Any) -> Collection[Any]:
        """It may be a library's, but it is data."""
        if isinstance(value, enum.Enum | tuple) or is_stateful(value):
            return ()
        inside = self.add(Attributes(value))
        if is_record(value):
            return inside
        try:
            encoded = Encoded(value)
        except Exception:  # This one cannot be sent, which the step may never try.
            self.strangers.append(value)
            return inside
        self.saved.insert(0, encoded)  # After all else is back.
        return [*inside, *encoded.inside()]

    def _save_bytes(self, value: Any) -> Collection[Any]:
        if len(value) <= self._largest:
            whole = slice(None)
            get, put = partial(value.__getitem__, whole), partial(value.__setitem__, whole)
            self.add(Value(value, get, put))
        return ()

    def _save_generator(self, value: Any) -> Collection[Any]:
        if isinstance(value, np.random.Generator):
            bits = value.bit_generator
            get, put = partial(getattr, bits, "state"), partial(setattr, bits, "state")
            return self.add(Value(value, get, put))
        if isinstance(value, random.Random):
            return self.add(Value(value, value.getstate, value.setstate))
        return self.add(Value(value, value.get_state, value.set_state))

    def _save_other(self, value: Any) -> Collection[Any]:
        if self._is_helper and hasattr(type(value), "compress"):
            return self.add(Attributes(value))
        if type(value) not in REGISTERED:
            self.strangers.append(value)
        return ()


@functools.lru_cache(maxsize=1024)
def _saver(kind: Any) -> Callable[[Snapshot, Any], Collection[Any]]:
    def is_a(library: str, name: str) -> bool:
        return issubclass(kind, getattr(sys.modules.get(library), name, ()))

    def save_as(saved: type[Saved]) -> Callable[[Snapshot, Any], Collection[Any]]:
        return lambda snapshot, value: snapshot.add(saved(value))

    if is_stateful(kind):
        return Snapshot._save_stateful
    if issubclass(kind, np.ndarray) or is_a("cupy", "ndarray"):
        return Snapshot._save_array
    if is_a("torch", "Tensor"):
        return Snapshot._save_tensor
    if issubclass(kind, dict | UserDict):  # Another kind of mapping may well be a file.
        return save_as(Entries)
    if issubclass(kind, list | deque):
        return save_as(Items)
    if issubclass(kind, set):
        return save_as(Members)
    if issubclass(kind, tuple):
        return lambda _, value: value
    if kind is bytearray or is_a("array", "array"):
        return Snapshot._save_bytes
    if kind in (np.random.Generator, np.random.RandomState, random.Random) or is_a(
        "torch", "Generator"
    ):
        return Snapshot._save_generator
    if dataclasses.is_dataclass(kind) or kind in (SimpleNamespace, ChainMap):
        return save_as(Attributes)
    return Snapshot._save_other
