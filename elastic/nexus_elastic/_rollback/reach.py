"""Finds the arrays and the stateful objects that a function reaches by name.

In ``total += part; await all_reduce(comm, total)`` the collective's own copy comes too late. So
`total` must be known as the attempt begins, also if it is a global or in a closure.

The search enters containers, the program's functions and objects, and those attributes of other
objects that the code mentions. It saves no container, since a program may count attempts in one.
"""

import functools
import sys
import sysconfig
from collections import deque
from collections.abc import Hashable, Iterable
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from .._memory import SCALARS, has_grad, is_array
from .._state import is_stateful
from .saved import Attributes, Name, attributes
from .snapshot import LONGEST, Snapshot

_DEEPEST = 12
_MOST = 20_000  # Objects in one search.
_OURS = {"nexus_trio", "nexus_collectives", "nexus_elastic"}
_OPAQUE = _OURS | {"builtins", "numpy", "torch", "trio"}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

Path = tuple[Hashable, ...]  # The names and keys that lead from a function to an object.


class Reach:
    """What `fn` can name as an attempt begins, apart from what `snapshot` has.

    It adds to `snapshot` the names of arrays, the stateful objects, and the arguments of the
    program's own classes. Whether to copy the `arrays` is left to the caller.
    """

    def __init__(self, fn: object, snapshot: Snapshot) -> None:
        self.arrays: list[tuple[Path, Any]] = []
        self._snapshot = snapshot
        self._stateful: list[object] = []
        self._seen = snapshot.seen.copy()
        self._most = len(self._seen) + _MOST
        function = function_of(fn)
        self._home = getattr(function, "__module__", None)
        names = _names(function.__code__) if type(function) is FunctionType else frozenset()
        self._enter((), fn, names)
        for index, stranger in enumerate(snapshot.strangers[:LONGEST]):
            self._enter((index,), stranger, names)
        if self._stateful or snapshot.strangers:
            self._save_objects()

    def _save_objects(self) -> None:
        snapshot = self._snapshot
        known = len(snapshot.uncopied)
        snapshot.seen.update((id(each), each) for _, each in self.arrays)
        snapshot.take(self._stateful, LONGEST)
        for _, stranger in zip(range(_MOST), snapshot.strangers, strict=False):  # The list grows.
            kind: Any = type(stranger)
            if _is_programs_class(kind, self._home):
                snapshot.take(snapshot.add(Attributes(stranger)), LONGEST)
        # They go by their shapes, so an optimizer's new moments are treated as their parameter is.
        self.arrays += [((each.dtype, each.shape), each) for each in snapshot.uncopied[known:]]

    def _search(self, path: Path, value: Any, holder: Any, names: frozenset[str]) -> None:
        if type(value) in SCALARS or id(value) in self._seen:
            return
        if len(path) > _DEEPEST or len(self._seen) > self._most:
            return
        self._seen[id(value)] = value
        if type(value) in (FunctionType, ModuleType) or not is_array(value):
            self._enter(path, value, names)
            return
        if holder is not None:  # ``total = total + part`` changes what the name stands for.
            self._snapshot.add(_name(holder, path[-1]))
        if has_grad(value):
            self._stateful.append(value)
        else:
            self.arrays.append((path, value))

    def _search_all(
        self, path: Path, items: Iterable[tuple[Hashable, Any]], holder: Any, names: frozenset[str]
    ) -> None:
        for key, value in items:
            self._search((*path, key), value, holder, names)

    def _enter_function(self, path: Path, fn: FunctionType) -> None:
        """A library's function may be a decorator's wrapper, so its closure is searched too."""
        if fn.__closure__ is None and _is_ours(fn.__module__):
            return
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
            if len(value) <= LONGEST and not SCALARS.issuperset(map(type, value.values())):
                self._search_all(path, list(value.items()), value, names)
        elif isinstance(value, list | tuple | deque):
            if len(value) <= LONGEST and not SCALARS.issuperset(map(type, value)):
                self._search_all(path, enumerate(list(value)), None, names)
        elif kind is partial:
            self._search_all(path, enumerate([value.func, value.args, value.keywords]), None, names)
        elif kind is MethodType:
            self._search_all(path, enumerate([value.__func__, value.__self__]), None, names)
        else:
            if is_stateful(kind):
                self._stateful.append(value)
            if _package(kind.__module__) not in _OPAQUE:
                methods, names = _methods(kind, names, self._home)
                self._search_all(path, methods, None, names)
                own = attributes(value)
                if not _is_programs_class(kind, self._home):
                    own = dict(_mentioned(own, names))
                self._search_all(path, own.items(), value, names)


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


def bound_arguments(fn: Any) -> list[Any]:
    """Those that `fn` brings with it: a partial's, and ``self``."""
    if type(fn) is FunctionType:
        return []
    if isinstance(fn, partial):
        return [*fn.args, *fn.keywords.values(), *bound_arguments(fn.func)]
    return [fn.__self__ if type(fn) is MethodType else fn]


def identify(fn: Any, depth: int = 3) -> Hashable:
    """Its code, and that of the functions in its closure, since it may be a decorator's wrapper."""
    if type(function := function_of(fn)) is not FunctionType:
        return None
    if not (depth and function.__closure__):
        return function.__code__
    inner = map(_contents, function.__closure__)
    wrapped = [identify(each, depth - 1) for each in inner if type(each) is FunctionType]
    return function.__code__, *wrapped


def _name(holder: Any, key: Any) -> Name:
    if isinstance(holder, dict):
        return Name(holder, partial(holder.get, key), partial(holder.__setitem__, key))
    if type(holder) is CellType:
        return Name(holder, partial(_contents, holder), partial(setattr, holder, "cell_contents"))
    return Name(holder, partial(getattr, holder, key, None), partial(setattr, holder, key))


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _mentioned(scope: dict[str, Any], names: frozenset[str]) -> list[tuple[str, Any]]:
    return [(name, scope[name]) for name in sorted(names) if name in scope]


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _is_ours(module: str | None) -> bool:
    return _package(module) in _OURS


@functools.lru_cache(maxsize=1024)
def _is_programs(module: str | None, home: str | None) -> bool:
    """Whether a module is no library: it is not installed, or is in the package of the step's."""
    if _package(module) in _OPAQUE:
        return False
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return _package(module) == _package(home) or not file.startswith(_INSTALLED)


@functools.lru_cache(maxsize=1024)
def _is_programs_class(kind: Any, home: str | None) -> bool:
    """A subclass of a library's class is not: it may be a thread or a connection."""
    bases = [each for each in kind.__mro__[:-1] if each.__module__ not in ("abc", "typing")]
    return bool(bases) and all(_is_programs(each.__module__, home) for each in bases)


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
