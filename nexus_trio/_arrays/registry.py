"""`register_type`: the program's own classes as plain data.

A value travels under the name of its class. The receiver only looks that name up here: it imports
nothing, and runs no code that its own program has not registered.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any, NamedTuple, TypeVar

import attrs
import numpy as np

from .standard import CONTAINER_CODECS, VALUE_CODECS, Codec, no_head
from .subclasses import is_class

T = TypeVar("T")

_SCRIPTS = ("__main__", "__mp_main__")
_BUILT_IN = (type(None), bool, int, float, complex, str, bytes, bytearray, list, tuple, dict)


class Registration(NamedTuple):
    """The arguments of a call of `register_type`."""

    cls: type
    encode: Callable[[Any], Any] | None
    decode: Callable[[Any], Any] | None
    name: str


class CannotBuild(ValueError):
    """A value is whole, but this program lacks its class, or has a different one."""


REGISTERED: dict[type, Codec] = {}
_latest: dict[str, Registration] = {}  # By name.


def register_type(
    cls: type[T],
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
    *,
    name: str | None = None,
) -> type[T]:
    """Admit the instances of `cls` to messages, remote calls, `state` and checkpoints.

    Call it in every process that sends or receives one. It returns `cls`, and so may decorate it.
    A subclass needs a call of its own.

    Args:
        cls: By itself, a dataclass, an attrs class, a named tuple or an enum. Its attributes are
            carried as they are, so neither ``__init__`` nor a converter runs on them again.
        encode: For any other class: turns an instance into plain data, which may hold arrays and
            other registered types.
        decode: Turns that into an instance again.
        name: What it is called on the wire and in checkpoints. The default is ``module:Class``.
            Give the old name to a class that has moved.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class, not an instance of {type(cls).__name__}")
    if _is_plain_data(cls):
        raise TypeError(f"a {cls.__name__} is plain data already, and cannot be registered")
    if name is None:
        name = f"{cls.__module__}:{cls.__qualname__}"
    elif not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    elif name in _latest and _full_name(other := _latest[name].cls) != _full_name(cls):
        raise ValueError(f"the name {name!r} is taken by {'.'.join(_full_name(other))}")
    if encode is None and decode is None:
        codec = _derive_codec(cls, name)
    elif callable(encode) and callable(decode):
        codec = Codec(name, no_head, lambda value: [encode(value)], lambda _, items: decode(*items))
    else:
        raise TypeError("register_type takes both functions, encode and decode, or neither")
    REGISTERED[cls], _latest[name] = codec, Registration(cls, encode, decode, name)
    return cls


def registrations() -> list[Registration]:
    return list(_latest.values())


def _full_name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


def _is_plain_data(cls: type) -> bool:
    if cls in (*_BUILT_IN, *CONTAINER_CODECS, *VALUE_CODECS, np.ndarray):
        return True
    return is_class(cls, "torch", "Tensor") or (
        issubclass(cls, np.generic) and cls.__module__ == "numpy"
    )


def build_registered(name: str, head: Any, items: list[Any]) -> Any:
    """Raises `CannotBuild`."""
    codec = REGISTERED[_find(name).cls]
    try:
        return codec.build(head, items)
    except Exception as error:
        raise CannotBuild(f"a {name} cannot be built: {type(error).__name__}: {error}") from error


def _find(name: str) -> Registration:
    """A script's classes are in ``__main__``, but in its own module for whoever imports it."""
    if name in _latest:
        return _latest[name]
    module, _, qualname = name.partition(":")
    alike = [
        registration
        for other, registration in _latest.items()
        if other.partition(":")[2] == qualname != ""
        and (module in _SCRIPTS or other.partition(":")[0] in _SCRIPTS)
    ]
    if len(alike) != 1:
        raise CannotBuild(
            f"it holds a {name:.200}, which this process has not registered. Call "
            f"nexus_trio.register_type({qualname or '...':.200}) here too, or give that name to "
            "the class that has taken its place"
        )
    return alike[0]


# Classes that need no functions


def _derive_codec(cls: Any, name: str) -> Codec:
    if issubclass(cls, enum.Enum):
        return _of_enum(cls, name)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Codec(name, lambda _: list(cls._fields), iter, functools.partial(_build_tuple, cls))
    if hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__attrs_attrs__"):
        with suppress(TypeError):  # It is a dict too, say, and so holds more than its attributes.
            object.__new__(cls)
            return _of_attributes(cls, name)
    raise TypeError(
        f"{cls.__name__} is not simply a dataclass, an attrs class, a named tuple or an enum. Call "
        "register_type(cls, encode, decode), with functions to and from plain data"
    )


def _of_enum(cls: Any, name: str) -> Codec:
    """By name, since the numbers of `enum.auto` shift. A combination of flags has none."""

    def head(member: enum.Enum) -> str | None:
        return member.name if cls.__members__.get(member.name) is member else None

    return Codec(
        name,
        head,
        lambda member: [] if head(member) else [member.value],
        lambda member, items: cls(*items) if member is None else cls[member],
    )


def _build_tuple(cls: Any, fields: list[str], items: list[Any]) -> Any:
    _check_fields(fields, list(cls._fields))
    return tuple.__new__(cls, [item for _, item in zip(fields, items, strict=True)])


def _check_fields(theirs: list[str], ours: list[str]) -> None:
    if theirs != ours:
        raise TypeError(f"it comes with the fields {theirs}, and the class here has {ours}")


def _of_attributes(cls: Any, name: str) -> Codec:
    """The head has the names of the fields, and then those of the attributes that are set."""
    fields = attrs.fields(cls) if attrs.has(cls) else dataclasses.fields(cls)
    names = sorted(each.name for each in fields)

    def build(head: list[list[str]], items: list[Any]) -> Any:
        _check_fields(head[0], names)
        return set_attributes(object.__new__(cls), dict(zip(head[1], items, strict=True)))

    return Codec(
        name,
        lambda value: [names, list(attributes_of(value))],
        lambda value: attributes_of(value).values(),
        build,
    )


def is_record(value: object) -> bool:
    """Whether it is of a registered class whose `attributes_of` are all that is sent."""
    codec = REGISTERED.get(type(value))
    return (
        codec is not None and codec.head is not no_head and not isinstance(value, tuple | enum.Enum)
    )


def attributes_of(value: Any) -> dict[str, Any]:
    """Those that ``__post_init__`` has added too, but nothing that is only cached."""
    kind: Any = type(value)
    found = {}
    for name, slot in slots_of(kind).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    for name, each in getattr(value, "__dict__", {}).items():
        if not isinstance(getattr(kind, name, None), functools.cached_property):
            found[name] = each
    found.pop("__orig_class__", None)  # Of a generic class.
    if "_attrs_cached_hash" in found:  # That of a str differs from process to process.
        found["_attrs_cached_hash"] = None
    return found


def set_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    """Give it these and no others, even if it is frozen. No property runs. Returns `value`."""
    kind: Any = type(value)
    slots = slots_of(kind)
    getattr(value, "__dict__", {}).clear()
    for name, each in attributes.items():
        if name in slots:
            slots[name].__set__(value, each)
        else:
            vars(value)[str.__str__(name)] = each
    return value


@functools.lru_cache(maxsize=1024)
def slots_of(kind: Any) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }
