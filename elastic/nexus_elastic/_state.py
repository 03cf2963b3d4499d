"""The state that a joiner gets: a dict, an object with a ``state_dict``, or containers of both.

The joiner has run the same program, so it has a state of much the same shape, and may have other
names for its parts. So it fills what it has in place, and takes a member's object only where its
own cannot hold the same. A message carries plain data alone. What that loses, such as which two
entries are one object, goes beside it, by the *path* of keys and indices that leads to the entry.
"""

import copy
import sys
import traceback
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, MutableMapping
from itertools import islice
from typing import Any, NamedTuple

from nexus_trio import Communicator
from nexus_trio._internal import REGISTERED, attributes_of, is_instance, is_record, set_attributes
from nexus_trio.lowlevel import check_value, is_tensor

from ._memory import SCALARS, allocation, assign, has_grad, is_array, is_writable

Path = tuple[Hashable, ...]

_DEEPEST = 100  # As in a message.
_SUSPECTS = 1000  # In one container, when looking for the entry that cannot be sent.


class Saved(NamedTuple):
    """A member's state as plain data, which shares its arrays, and what that does not show."""

    data: Any
    aliases: dict[Path, Path]  # To the first entry that is the same object.
    stateful: set[Path]
    parameters: set[Path]
    trained: set[Path]  # The tensors that a backward pass gives a gradient.
    views: dict[Path, int]  # The size of the allocation, for an array that is only part of one.


def check_state(state: Any) -> None:
    """Raise now what would otherwise show only when the first joiner comes."""
    if not (state is None or isinstance(state, MutableMapping) or is_stateful(state)):
        raise TypeError(
            "state must be a dict, or have state_dict and load_state_dict, so that a joiner's can "
            f"be filled in. It is a {type(state).__name__}."
        )
    try:
        _to_message(state)
    except _Unfit as error:
        raise TypeError(f"state cannot be sent to a joiner: {error}") from error.__cause__


async def send_state(comm: Communicator, state: Any, joiner: int) -> None:
    """If it has become unfit to send, the joiner raises. Or else each member would, in its turn."""
    try:
        await comm.send(_to_message(state), joiner)
    except _Unfit as error:
        await comm.send(str(error), joiner)
    except MemoryError as error:
        await comm.send(str(_Unfit((), error)), joiner)


async def receive_state(comm: Communicator, giver: int) -> Saved:
    message = await comm.recv(giver)
    if isinstance(message, str):
        raise TypeError(f"the state of rank {giver} cannot be sent to this joiner: {message}")
    return Saved(*message)


def restore(state: Any, saved: Saved) -> None:
    """Fill `state`. Raises `TypeError` if it lacks an object to load a ``state_dict`` into."""
    if state is None or saved.data is None:
        return
    if is_stateful(state):
        state.load_state_dict(saved.data)
    else:
        _Filler(saved).fill(state, saved.data, ())


def refill(state: Any, data: Any) -> None:
    """Fill `state` from the `to_plain_data` of one like it."""
    (taker := _Taker()).take(state, (), is_noted=True)
    restore(state, taker.saved._replace(data=data, aliases={}))


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def to_plain_data(value: Any) -> Any:
    """In new containers, and with each stateful object's ``state_dict`` in its place."""
    return _Taker().take(value, (), is_noted=False)


def _spell(path: Path) -> str:
    try:
        shown = "".join(f"[{key!r:.60}]" for key in path[:8])
    except Exception:  # A key is the program's object, and so is its repr.
        shown = "[?]"
    return f"state{shown}{'...' if path[8:] else ''}"


def _entries(container: Any) -> Iterable[tuple[Any, Any]]:
    if is_record(container):
        return attributes_of(container).items()
    if isinstance(container, Mapping):
        return container.items()
    return enumerate(container) if _is_sequence(container) else ()


def _is_sequence(value: Any) -> bool:
    """A message refuses other subclasses, so these are not taken apart."""
    is_named = isinstance(value, tuple) and hasattr(value, "_fields")
    return type(value) in (list, tuple, deque) or is_named


def _is_frozen(record: Any) -> bool:
    """Both dataclasses and attrs freeze a class by giving it this method, and ``__setattr__``."""
    return any("__delattr__" in vars(base) for base in type(record).__mro__[:-1])


def _is_encoded(value: Any) -> bool:
    """Whether it is of a registered class that is sent whole, and so replaces a joiner's own."""
    return type(value) in REGISTERED and not (is_record(value) or _is_sequence(value))


def _like(sequence: Any, items: list[Any]) -> Any:
    if isinstance(sequence, tuple):
        return tuple.__new__(type(sequence), items)
    return deque(items, sequence.maxlen) if isinstance(sequence, deque) else items


def _arrives_as_itself(mapping: Mapping[Any, Any]) -> bool:
    """Any other kind is sent as a dict, and fills the joiner's own."""
    if type(mapping) is defaultdict:
        try:
            check_value(defaultdict(mapping.default_factory))
        except TypeError:
            return False
    return type(mapping) in (dict, Counter, OrderedDict, defaultdict)


# The giver


class _Unfit(Exception):
    """Its text can always be sent."""

    def __init__(self, path: Path, cause: BaseException) -> None:
        why = traceback.format_exception_only(cause)[0].strip().removeprefix("TypeError: ")
        super().__init__(f"{_spell(path)}: {why:.1000}".encode(errors="backslashreplace").decode())


def _to_message(state: Any) -> list[Any]:
    taker, data = _Taker(), None
    try:
        data = taker.take(state, (), is_noted=True)
        message = [data, *taker.saved[1:]]
        check_value(message)
    except Exception as error:
        raise _Unfit(taker.path if data is None else _find_unfit(data), error) from error
    return message


def _find_unfit(data: Any) -> Path:
    for key, value in islice(_entries(data), _SUSPECTS):
        try:
            check_value([value])
        except Exception:
            return (key, *_find_unfit(value))
    return ()


class _Taker:
    def __init__(self) -> None:
        self.saved = Saved(None, {}, set(), set(), set(), {})
        self.path: Path = ()  # Of the entry that it has come to.
        self._first: dict[int, tuple[Path, object]] = {}  # By id. The object keeps that its own.
        self._around: set[int] = set()

    def take(self, value: Any, path: Path, *, is_noted: bool) -> Any:
        """Nothing inside a ``state_dict`` is noted: to fill that in is its object's business."""
        if type(value) in SCALARS:
            return value
        self.path = path
        if id(value) in self._around:
            raise ValueError("it holds itself")
        if len(path) > _DEEPEST:
            raise ValueError(f"it nests more than {_DEEPEST} deep")
        if is_noted:
            self._note(value, path)
        self._around.add(id(value))
        taken: Any = value
        if is_stateful(value):
            taken = self.take(value.state_dict(), path, is_noted=False)
        elif is_record(value):
            parts = {k: self.take(x, (*path, k), is_noted=is_noted) for k, x in _entries(value)}
            taken = set_attributes(object.__new__(type(value)), parts)
        elif _is_encoded(value):
            pass
        elif isinstance(value, Mapping):
            taken = copy.copy(value) if _arrives_as_itself(value) else {}
            for key, each in value.items():
                taken[key] = self.take(each, (*path, key), is_noted=is_noted)
        elif _is_sequence(value):
            items = list(value)
            if not SCALARS.issuperset(map(type, items)):
                items = [self.take(x, (*path, i), is_noted=is_noted) for i, x in enumerate(items)]
            taken = _like(value, items)
        elif type(value) is set:
            taken = set(value)
        self._around.remove(id(value))
        return taken

    def _note(self, value: Any, path: Path) -> None:
        if not isinstance(value, tuple | frozenset):  # What is inside a tuple is noted itself.
            first, _ = self._first.setdefault(id(value), (path, value))
            if first is not path:
                self.saved.aliases[path] = first
        if is_stateful(value):
            self.saved.stateful.add(path)
        elif is_array(value):
            if is_instance(value, "torch.nn", "Parameter"):
                self.saved.parameters.add(path)
            if has_grad(value):
                self.saved.trained.add(path)
            if (size := allocation(value)[1]) != value.nbytes:
                self.saved.views[path] = size


# The joiner


class _Filler:
    def __init__(self, saved: Saved) -> None:
        self._saved = saved
        self._filled: dict[Path, Any] = {}
        self._used: dict[int, object] = {}  # Of the joiner's objects, each can hold only one value.

    def fill(self, own: Any, data: Any, path: Path) -> Any:
        """Return `own` with the contents of `data`, or else an object to take its place."""
        if type(data) in SCALARS and path not in self._saved.stateful:
            return data
        if id(own) in self._used:
            own = None
        if (first := self._saved.aliases.get(path)) is not None and own is None:
            return self._filled[first]
        if not isinstance(own, tuple):
            self._used[id(own)] = own
        self._filled[path] = self._fill(own, data, path)
        return self._filled[path if first is None else first]

    def _fill(self, own: Any, data: Any, path: Path) -> Any:
        if path and path in self._saved.stateful:
            if not is_stateful(own):
                raise TypeError(
                    f"the members' {_spell(path)} has a state_dict, but this joiner has no object "
                    "of its own there to load that into. Make one before the world is opened."
                )
            own.load_state_dict(data)
            return own
        if is_record(data):
            return self._fill_record(own, data, path)
        if _is_encoded(data):
            return data
        if isinstance(data, dict):
            return self._fill_mapping(own, data, path)
        if _is_sequence(data):
            return self._fill_sequence(own, data, path)
        if is_array(data):
            return self._fill_array(own, data, path)
        if type(own) is type(data) and type(data) in (set, bytearray):
            own.clear()
            (own.update if type(own) is set else own.extend)(data)
            return own
        return data

    def _fill_record(self, own: Any, data: Any, path: Path) -> Any:
        is_alike = type(own) is type(data)
        old = attributes_of(own) if is_alike else {}
        parts = {key: self.fill(old.get(key), each, (*path, key)) for key, each in _entries(data)}
        return set_attributes(own if is_alike and not _is_frozen(own) else data, parts)

    def _fill_mapping(self, own: Any, data: dict[Any, Any], path: Path) -> Any:
        if not isinstance(own, MutableMapping):
            own = data
        old = {} if own is data else own
        entries = {key: self.fill(old.get(key), data[key], (*path, key)) for key in data}
        kinds = [(type(each), getattr(each, "default_factory", None)) for each in (own, data)]
        if path and kinds[0] != kinds[1] and _arrives_as_itself(own):
            own = data  # The members have another kind of dict here than they began with.
        own.clear()
        for key, value in entries.items():  # A Counter's `update` would add.
            own[key] = value
        return own

    def _fill_sequence(self, own: Any, data: Any, path: Path) -> Any:
        items, old = list(data), dict(enumerate(own)) if _is_sequence(own) else {}
        if self._saved.stateful or not SCALARS.issuperset(map(type, items)):
            items = [self.fill(old.get(i), each, (*path, i)) for i, each in enumerate(items)]
        kinds = [(type(each), getattr(each, "maxlen", None)) for each in (own, data)]
        if kinds[0] != kinds[1] or isinstance(own, tuple):
            return _like(data, items)
        own.clear()
        own.extend(items)
        return own

    def _fill_array(self, own: Any, data: Any, path: Path) -> Any:
        if self._can_take(own, data, path):
            assign(own, data)
        elif path in self._saved.parameters and is_tensor(data):
            own = sys.modules["torch"].nn.Parameter(data, requires_grad=False)
        else:
            own = data
        if is_tensor(own) and own.is_leaf:
            own.requires_grad_(path in self._saved.trained)
        return own

    def _can_take(self, own: Any, data: Any, path: Path) -> bool:
        if not (is_array(own) and is_writable(own)):
            return False
        # After ``state["centres"] = points[:k]``, the members' new centres must not land in points.
        return (
            (own.dtype, own.shape, own.device) == (data.dtype, data.shape, data.device)
            and is_instance(own, "torch.nn", "Parameter") == (path in self._saved.parameters)
            and allocation(own)[1] in (own.nbytes, self._saved.views.get(path))
        )
