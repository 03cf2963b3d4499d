"""The standard library's containers that MessagePack lacks, each as a name and a list of parts.

Only the classes that are listed here, and named tuples, are ever built. No code of the program's
runs for that, and none of its modules is imported.
"""

import functools
import sys
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

from .subclasses import refusal

_T = TypeVar("_T")

_FACTORIES: dict[str | None, type | None] = {None: None} | {
    each.__name__: each
    for each in (
        *(bool, int, float, complex, str, bytes, bytearray, list, tuple, dict, set, frozenset),
        *(Counter, OrderedDict, deque),
    )
}


class _Container(NamedTuple):
    """The *head* is what it has besides its items. A mapping's items are its keys and values."""

    head: Callable[[Any], Any]
    items: Callable[[Any], Iterable[Any]]
    build: Callable[[Any, list[Any]], Any]  # From the head and the items.


def _no_head(value: object) -> None:
    return None


def _attributes(value: Any) -> dict[str, Any] | None:
    """Such as the `_metadata` of a PyTorch state dict."""
    return vars(value) or None


def _factory_name(value: defaultdict[Any, Any]) -> str | None:
    for name, factory in _FACTORIES.items():
        if value.default_factory is factory:
            return name
    raise TypeError(
        f"the default_factory of this defaultdict, {value.default_factory!r}, cannot be sent: "
        "only a built-in type can. If its contents are all that you need, pass dict(x)"
    )


def _keys_and_values(value: dict[Any, Any]) -> Iterable[Any]:
    return chain.from_iterable(value.items())


def _as_dict(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _with_attributes(kind: type, attributes: dict[str, Any] | None, items: list[Any]) -> Any:
    value = kind(_as_dict(items))
    vars(value).update(attributes or {})
    return value


_CONTAINERS: dict[type, _Container] = {
    set: _Container(_no_head, iter, lambda _, items: set(items)),
    frozenset: _Container(_no_head, iter, lambda _, items: frozenset(items)),
    range: _Container(
        _no_head, lambda x: (x.start, x.stop, x.step), lambda _, items: range(*items)
    ),
    deque: _Container(lambda x: x.maxlen, iter, lambda maxlen, items: deque(items, maxlen)),
    ChainMap: _Container(_no_head, lambda x: x.maps, lambda _, items: ChainMap(*items)),
    Counter: _Container(
        _attributes, _keys_and_values, functools.partial(_with_attributes, Counter)
    ),
    OrderedDict: _Container(
        _attributes, _keys_and_values, functools.partial(_with_attributes, OrderedDict)
    ),
    defaultdict: _Container(
        _factory_name,
        _keys_and_values,
        lambda factory, items: defaultdict(_FACTORIES[factory], _as_dict(items)),
    ),
}
_BY_NAME = {kind.__name__: container for kind, container in _CONTAINERS.items()}

CONTAINERS = (list, tuple, dict, *_CONTAINERS)


def take_apart(value: Any) -> tuple[str, Any, Iterable[Any]]:
    """The name, the head and the items of an instance of one of `CONTAINERS`, other than an exact
    list, tuple or dict. Raises `TypeError` for a subclass that cannot be built again."""
    kind = type(value)
    if (container := _CONTAINERS.get(kind)) is not None:
        return kind.__name__, container.head(value), container.items(value)
    if kind is getattr(sys.modules.get("torch"), "Size", None):
        return "Size", None, value
    if _is_plain_named_tuple(kind):
        return "namedtuple", [kind.__module__, kind.__qualname__, *kind._fields], value
    if isinstance(value, deque | ChainMap):
        raise refusal(value, "list(x)" if isinstance(value, deque) else "dict(x)")
    raise refusal(value)


class Builder:
    """Builds the containers of one message. Raises `LookupError`, `TypeError` or `ValueError`."""

    def __init__(self) -> None:
        self._named_tuples: dict[tuple[str, ...], type] = {}

    def build(self, name: str, head: Any, items: list[Any]) -> Any:
        if name == "Size":
            return _to_size(items)
        if name != "namedtuple":
            return _BY_NAME[name].build(head, items)
        module, qualname, *fields = key = tuple(map(str.__str__, head))
        if len(fields) != len(items):
            raise ValueError(f"a named tuple of {len(fields)} fields has {len(items)} items")
        if key not in self._named_tuples:
            self._named_tuples[key] = _find_named_tuple(module, qualname, tuple(fields))
        return tuple.__new__(self._named_tuples[key], items)


def contents(value: Any) -> Iterable[Any]:
    """All that one of `CONTAINERS` holds."""
    if type(value) in (list, tuple):
        return value  # type: ignore[no-any-return]
    if type(value) is dict:
        return _keys_and_values(value)
    _, head, items = take_apart(value)
    return chain(head.values() if type(head) is dict else (), items)


def _to_size(items: list[int]) -> Any:
    """A tuple where PyTorch is not installed, as a tensor is an array there."""
    try:
        import torch
    except ImportError:
        return tuple(items)
    return torch.Size(items)


# Named tuples


class _Example(NamedTuple, Generic[_T]):
    field: _T


_GENERATED = frozenset(vars(_Example)) - {"field"}


def _is_plain_named_tuple(kind: type[Any]) -> bool:
    """Whether it is a named tuple that has nothing of its own but fields."""
    names = vars(kind).keys()
    return kind.__base__ is tuple and "_fields" in names and names - kind._fields <= _GENERATED


def _find_named_tuple(module: str, qualname: str, fields: tuple[str, ...]) -> type:
    """The class that this process has defined last under that name, or else one just like it."""
    for kind in reversed(tuple.__subclasses__()):
        if (
            (kind.__qualname__, kind.__module__) == (qualname, module)
            and _is_plain_named_tuple(kind)
            and vars(kind)["_fields"] == fields
        ):
            return kind
    return _define_named_tuple(module, qualname, fields)


@functools.lru_cache(maxsize=256)
def _define_named_tuple(module: str, qualname: str, fields: tuple[str, ...]) -> type:
    name = qualname.rpartition(".")[2]
    kind: type = namedtuple(name, fields, rename=True)  # type: ignore[misc]
    kind.__module__, kind.__qualname__ = module, qualname
    return kind
