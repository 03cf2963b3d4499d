"""Finds the arrays that a function reaches by name, and learns which it hands to collectives.

In ``total += part; await all_reduce(comm, total)`` the collective's own copy comes too late. So
`total` is copied as the attempt begins, also if it is a global, in a closure, or part of ``self``.
But a function names much that it only reads, and buffers that it fills for its own ends. So all
that it names is put back only until it has once returned. By then it has shown which arrays it
hands to collectives, and from then on only those are put back, and gradients.

The search only reads. It enters containers, PyTorch's modules and optimizers, the program's
functions, and those attributes of the program's objects that the code mentions.
"""

import functools
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import attrs

from nexus_trio._internal import is_instance

from .._memory import SCALARS, allocation, has_grad, is_array
from .copies import save
from .snapshot import Snapshot, attributes

_FIRST_ROOM = 64 * 2**20  # For copies of arrays that no collective is known to take:
_LATER_ROOM = 64 * 2**10  # in a function's first step, and in the others.
_LONGEST = 1024  # A longer container is taken for data, and is not searched.
_DEEPEST = 12
_MOST = 20_000  # Objects in one search.
_OURS = {"nexus_trio", "nexus_collectives", "nexus_elastic"}
_OPAQUE = _OURS | {"builtins", "numpy", "torch", "trio"}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

Path = tuple[Hashable, ...]  # The names and keys that lead from a function to an object.


@attrs.define
class Habits:
    """What the earlier steps of one function have shown."""

    has_returned: bool = False
    handed: set[Path] = attrs.Factory(set)


@attrs.define(eq=False)
class _Found:
    """`holder` is the dict, cell or object in which `array` is called `path[-1]`, or None."""

    path: Path
    array: Any  # None for a gradient that does not exist yet.
    holder: Any
    put_back: Callable[[], None] | None = None

    def current(self) -> Any:
        """What the name stands for now. ``total = total + part`` changes that."""
        if isinstance(self.holder, dict):
            return self.holder.get(self.path[-1])
        if type(self.holder) is CellType:
            return _contents(self.holder)
        return self.array if self.holder is None else getattr(self.holder, str(self.path[-1]), None)

    def rebind(self) -> None:
        if self.current() is self.array:
            return
        if isinstance(self.holder, dict):
            self.holder[self.path[-1]] = self.array
        elif type(self.holder) is CellType:
            self.holder.cell_contents = self.array
        else:
            setattr(self.holder, str(self.path[-1]), self.array)


class Reach:
    """The arrays that `fn` can name as an attempt begins, apart from those in `snapshot`."""

    def __init__(self, fn: object, snapshot: Snapshot, habits: Habits) -> None:
        self.copied: set[int] = set()  # The ids of the arrays.
        self._habits = habits
        self._is_first = not habits.has_returned
        self._found: list[_Found] = []
        self._seen = snapshot.seen.copy()
        self._most = len(self._seen) + _MOST
        function = function_of(fn)
        self._home = getattr(function, "__module__", None)
        names = _names(function.__code__) if type(function) is FunctionType else frozenset()
        self._enter((), fn, names)
        for index, stranger in enumerate(snapshot.strangers[:_LONGEST]):
            self._enter((index,), stranger, names)

        room = _FIRST_ROOM if self._is_first else _LATER_ROOM
        for found in self._found:
            if found.array is None:
                continue
            cost = 0 if found.path in habits.handed else max(found.array.nbytes, 4096)
            if cost <= room:
                room -= cost
                found.put_back = save(found.array)
                self.copied.add(id(found.array))

    def learn(self, used: set[int], written: set[int]) -> None:
        """From the addresses of the allocations that calls have taken, and have written to."""
        for found in self._found:
            if found.path in self._habits.handed:
                continue
            now = found.current()
            for array in filter(is_array, [now] if now is found.array else [now, found.array]):
                if allocation(array)[0] in (used if array.nbytes <= _FIRST_ROOM else written):
                    self._habits.handed.add(found.path)

    def undo(self) -> None:
        for found in self._found:
            is_handed = has_grad(found.holder) or found.path in self._habits.handed
            if is_handed:
                found.rebind()
            if found.put_back is not None and (is_handed or self._is_first):
                found.put_back()

    def _search(self, path: Path, value: Any, holder: Any, names: frozenset[str]) -> None:
        if type(value) in SCALARS or id(value) in self._seen:
            return
        if len(path) > _DEEPEST or len(self._seen) > self._most:
            return
        self._seen[id(value)] = value
        if type(value) in (FunctionType, ModuleType) or not is_array(value):
            self._enter(path, value, names)
        else:
            self._found.append(_Found(path, value, holder))
            if has_grad(value) and (value.grad is None or is_array(value.grad)):
                self._found.append(_Found((*path, "grad"), value.grad, value))

    def _search_all(
        self, path: Path, items: Iterable[tuple[Hashable, Any]], holder: Any, names: frozenset[str]
    ) -> None:
        for key, value in items:
            self._search((*path, key), value, holder, names)

    def _enter_function(self, path: Path, fn: FunctionType) -> None:
        """A library's function may be a decorator's wrapper, so its closure is searched too."""
        names, scope = _names(fn.__code__), fn.__globals__
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            self._search((*path, name), _contents(cell), cell, names)
        if _is_programs(scope.get("__name__"), self._home):
            self._search_all(path, _mentioned(scope, names), scope, names)
            if fn.__defaults__ or fn.__kwdefaults__:
                self._search_all(path, enumerate([fn.__defaults__, fn.__kwdefaults__]), None, names)

    def _enter(self, path: Path, value: Any, names: frozenset[str]) -> None:
        kind: Any = type(value)
        if kind is FunctionType:
            self._enter_function(path, value)
        elif kind is ModuleType:
            if _is_programs(value.__name__, self._home):
                self._search_all(path, _mentioned(vars(value), names), value, names)
        elif isinstance(value, dict):
            if len(value) <= _LONGEST and not SCALARS.issuperset(map(type, value.values())):
                self._search_all(path, list(value.items()), value, names)
        elif isinstance(value, list | tuple | deque):
            if len(value) <= _LONGEST and not SCALARS.issuperset(map(type, value)):
                self._search_all(path, enumerate(list(value)), None, names)
        elif kind is partial:
            self._search_all(path, enumerate([value.func, value.args, value.keywords]), None, names)
        elif kind is MethodType:
            self._search_all(path, enumerate([value.__func__, value.__self__]), None, names)
        elif is_instance(value, "torch.optim", "Optimizer"):
            parameters = [each for group in value.param_groups for each in group["params"]]
            self._search_all(path, enumerate(parameters), None, names)
        else:
            if is_instance(value, "torch.nn", "Module"):
                self._search_all(path, value.named_parameters(), None, names)
                self._search_all(path, value.named_buffers(), None, names)
            if _package(kind.__module__) not in _OPAQUE:
                methods, names = _methods(kind, names, self._home)
                self._search_all(path, methods, None, names)
                self._search_all(path, _mentioned(attributes(value), names), value, names)


def function_of(fn: Any) -> Any:
    """The function that a call of `fn` runs, where that is written in Python."""
    while type(fn) is not FunctionType:
        if isinstance(fn, partial):
            fn = fn.func
        elif type(fn) is MethodType:
            fn = fn.__func__
        else:
            return type(fn).__call__
    return fn


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # The variable has no value yet.
        return cell.cell_contents


def _mentioned(scope: dict[str, Any], names: frozenset[str]) -> list[tuple[str, Any]]:
    return [(name, scope[name]) for name in sorted(scope.keys() & names)]


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _is_programs(module: str | None, home: str | None) -> bool:
    """Whether a module is no library: it is not installed, or is in the package of the step's."""
    if _package(module) in _OPAQUE:
        return False
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return _package(module) == _package(home) or not file.startswith(_INSTALLED)


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> frozenset[str]:
    """The globals and attributes that it mentions, and the functions defined in it."""
    inner = (_names(each) for each in code.co_consts if type(each) is CodeType)
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(maxsize=1024)
def _methods(
    kind: Any, names: frozenset[str], home: str | None
) -> tuple[list[tuple[str, Any]], frozenset[str]]:
    """The methods that `names` lead to, one through another, and all that is mentioned then."""
    methods = [
        (name, each)
        for base in kind.__mro__
        if _is_programs(base.__module__, home)
        for name, each in vars(base).items()
        if type(each) is FunctionType and (name in names or name == "__call__")
    ]
    more = names.union(*(_names(each.__code__) for _, each in methods))
    return (methods, names) if more == names else _methods(kind, more, home)
