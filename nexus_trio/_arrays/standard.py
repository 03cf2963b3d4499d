"""The standard library's types that MessagePack lacks, and how each is taken apart."""

import functools
import os
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from operator import attrgetter
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

_FACTORIES: dict[str | None, type | None] = {None: None} | {
    each.__name__: each
    for each in (
        *(bool, int, float, complex, str, bytes, bytearray, list, tuple, dict, set, frozenset),
        *(Counter, OrderedDict, deque),
    )
}
_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond", "tzinfo")


class Codec(NamedTuple):
    """How the values of one class become a *head* and *items*, and are built from them again.

    The head is what a value has besides its items. A mapping's items are its keys and values.
    """

    name: str
    head: Callable[[Any], Any]
    items: Callable[[Any], Iterable[Any]]
    build: Callable[[Any, list[Any]], Any]  # From the head and the items.


def no_head(value: object) -> None:
    return None


def _of_arguments(kind: type, arguments: Callable[[Any], Iterable[Any]]) -> Codec:
    """For a class whose items are the arguments of its constructor."""
    return Codec(kind.__name__, no_head, arguments, lambda _, items: kind(*items))


# Containers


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


def keys_and_values(value: dict[Any, Any]) -> Iterable[Any]:
    return chain.from_iterable(value.items())


def _as_dict(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _with_attributes(kind: type, attributes: dict[str, Any] | None, items: list[Any]) -> Any:
    value = kind(_as_dict(items))
    vars(value).update(attributes or {})
    return value


def _of_dict_with_attributes(kind: type) -> Codec:
    build = functools.partial(_with_attributes, kind)
    return Codec(kind.__name__, _attributes, keys_and_values, build)


CONTAINER_CODECS: dict[type, Codec] = {
    set: Codec("set", no_head, iter, lambda _, items: set(items)),
    frozenset: Codec("frozenset", no_head, iter, lambda _, items: frozenset(items)),
    range: _of_arguments(range, attrgetter("start", "stop", "step")),
    deque: Codec("deque", attrgetter("maxlen"), iter, lambda maxlen, items: deque(items, maxlen)),
    ChainMap: _of_arguments(ChainMap, attrgetter("maps")),
    Counter: _of_dict_with_attributes(Counter),
    OrderedDict: _of_dict_with_attributes(OrderedDict),
    defaultdict: Codec(
        "defaultdict",
        _factory_name,
        keys_and_values,
        lambda factory, items: defaultdict(_FACTORIES[factory], _as_dict(items)),
    ),
}


# Single values


def _of_clock(kind: type, *fields: str) -> Codec:
    """The `fold` tells the two times apart that a clock shows twice when it is put back."""
    head, items = attrgetter("fold"), attrgetter(*fields)
    return Codec(kind.__name__, head, items, lambda fold, items: kind(*items, fold=fold))


def _of_path(kind: type) -> Codec:
    """As bytes, since a file's name need not be valid text."""
    return Codec(
        kind.__name__,
        no_head,
        lambda path: [os.fsencode(path)],
        lambda _, items: kind(os.fsdecode(*items)),
    )


def _zone_key(zone: ZoneInfo) -> list[str]:
    if zone.key is None:
        raise TypeError("a ZoneInfo that was read from a file has no key: pass ZoneInfo(key)")
    return [zone.key]


def _zone(_: None, items: list[str]) -> ZoneInfo:
    try:
        return ZoneInfo(*items)
    except (KeyError, OSError):
        raise ValueError(f"this host has no time zone {items[0]!r}: install tzdata") from None


def _fraction(_: None, items: list[int]) -> Fraction:
    numerator, denominator = items  # With one argument it would parse text, at any cost.
    return Fraction(numerator, denominator)


VALUE_CODECS: dict[type, Codec] = {
    date: _of_arguments(date, attrgetter(*_DATE)),
    time: _of_clock(time, *_TIME),
    datetime: _of_clock(datetime, *_DATE, *_TIME),
    timedelta: _of_arguments(timedelta, attrgetter("days", "seconds", "microseconds")),
    timezone: _of_arguments(timezone, lambda zone: zone.__getinitargs__()),
    ZoneInfo: Codec("ZoneInfo", no_head, _zone_key, _zone),
    Decimal: _of_arguments(Decimal, lambda number: [str(number)]),
    Fraction: Codec("Fraction", no_head, Fraction.as_integer_ratio, _fraction),
    UUID: Codec("UUID", no_head, lambda x: [x.bytes], lambda _, items: UUID(bytes=items[0][:])),
    **{kind: _of_path(kind) for kind in (PosixPath, PurePosixPath, PureWindowsPath)},
}
