"""The values that MessagePack lacks, each as a name, a head and a list of items.

Only the classes that `standard` lists, those that the program has registered, and plain named
tuples are ever built. None of the program's modules is imported for that.
"""

import functools
from collections import ChainMap, deque, namedtuple
from collections.abc import Iterable
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

from .registry import REGISTERED, build_registered
from .standard import CONTAINER_CODECS, VALUE_CODECS, keys_and_values
from .subclasses import is_class, refusal

_T = TypeVar("_T")

CONTAINERS = (list, tuple, dict, *CONTAINER_CODECS)

_STANDARD = CONTAINER_CODECS | VALUE_CODECS
_BY_NAME = {codec.name: codec for codec in _STANDARD.values()}


def has_parts(value: object) -> bool:
    """Whether it is for `take_apart`, unless it is an exact list, tuple or dict."""
    return isinstance(value, CONTAINERS) or type(value) in REGISTERED or type(value) in VALUE_CODECS


def take_apart(value: Any) -> tuple[str, Any, Iterable[Any]]:
    """Its name, its head and its items. Raises `TypeError` for a subclass that cannot be built."""
    kind = type(value)
    if (codec := _STANDARD.get(kind)) is not None:
        return codec.name, codec.head(value), codec.items(value)
    if (codec := REGISTERED.get(kind)) is not None:
        return "registered", [codec.name, codec.head(value)], codec.items(value)
    if is_class(kind, "torch", "Size"):
        return "Size", None, value
    if _is_plain_named_tuple(kind):
        return "namedtuple", [kind.__module__, kind.__qualname__, *kind._fields], value
    if isinstance(value, deque | ChainMap):
        raise refusal(value, "list(x)" if isinstance(value, deque) else "dict(x)")
    raise refusal(value)


class Builder:
    """Builds the values of one message. Raises one of `BAD_PARTS`, such as `CannotBuild`."""

    def __init__(self) -> None:
        self._named_tuples: dict[tuple[str, ...], type] = {}

    def build(self, name: str, head: Any, items: list[Any]) -> Any:
        if name == "Size":
            return _to_size(items)
        if name == "registered":
            return build_registered(str.__str__(head[0]), head[1], items)
        if name != "namedtuple":
            return _BY_NAME[name].build(head, items)
        module, qualname, *fields = key = tuple(map(str.__str__, head))
        if len(fields) != len(items):
            raise ValueError(f"a named tuple of {len(fields)} fields has {len(items)} items")
        if key not in self._named_tuples:
            self._named_tuples[key] = _find_named_tuple(module, qualname, tuple(fields))
        return tuple.__new__(self._named_tuples[key], items)


# `UUID` asserts that it is given bytes.
BAD_PARTS = (ArithmeticError, AssertionError, LookupError, TypeError, ValueError)


def contents(value: Any) -> Iterable[Any]:
    """All that one of `CONTAINERS` holds. No code of the program's runs for that."""
    if type(value) in (list, tuple):
        return value  # type: ignore[no-any-return]
    if type(value) is dict:
        return keys_and_values(value)
    if type(value) in REGISTERED:
        return ()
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
