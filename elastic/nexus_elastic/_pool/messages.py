"""What a submitter and a worker say to each other.

    submitter           worker
    A watch
                    <-  [the names of its handlers, its number of slots]
                    <-  [the ids of members that have gone], to a client: now, and at each change
                    <-  CLOSING
    A visit
      KNOCK         ->                          unless it expects a free slot
                    <-  READY
      KNOCK_ALONE   ->                          for a task's last run
                    <-  READY
      [name, rows]  ->
                    <-  [outcomes, how many rows it gives back, seconds], once or twice

A worker without room for a batch just ends the visit. One that is closing already tells a new
watch that it has no slots, and ends it.

A *row* is one task's arguments, and an *outcome* its result or its mishap. Each is sealed by itself
as soon as it exists. So the program may change its objects afterwards, a task that runs again
starts from the same values, and one that cannot be sent fails alone.
"""

from contextlib import suppress
from itertools import chain
from typing import Any, TypeAlias

import msgspec
import numpy as np

from nexus_trio._internal import Mishap, decode_mishap
from nexus_trio.lowlevel import Array, decode_value, encode_value

WATCH, VISIT = "watch the pool's worker", "visit the pool's worker"
KNOCK, KNOCK_ALONE, READY, CLOSING = "knock", "knock alone", "ready", "closing"

LARGE_BATCH = 2**20  # Bytes of rows or of outcomes, after which a batch takes no more.

Row: TypeAlias = bytes | Array

NUMBERS = frozenset({type(None), bool, int, float})  # As outcomes, these stand for themselves.
_ATOMS = NUMBERS | {str, bytes}  # MessagePack keeps these as they are, if it takes them at all.

_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.decode


def seal_row(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Row:
    if not kwargs and _ATOMS.issuperset(map(type, args)):
        try:
            return _encode(args)
        except OverflowError:
            pass
    return encode_value([list(args), kwargs])


def seal_numbers(arguments: list[tuple[Any, ...]]) -> list[Row] | None:
    """The same for many tasks at once, if all their arguments are numbers."""
    with suppress(OverflowError):
        if NUMBERS.issuperset(map(type, chain.from_iterable(arguments))):
            return list(map(_encode, arguments))
    return None


def call_with_row(handler: Any, row: Row) -> Any:
    if type(row) is bytes:
        return handler(*_decode(row))
    args, kwargs = decode_value(np.asarray(row))
    return handler(*args, **kwargs)


def seal_result(result: Any) -> Row:
    """For one that is not in `NUMBERS`."""
    return _encode(result) if type(result) in _ATOMS else encode_value(result)


def seal_mishap(mishap: Mishap) -> list[bytes]:
    return [mishap.encode()]


def open_outcome(outcome: Any) -> Any:
    """The result, or a `Mishap`. Raises `NexusError` if its type is not registered here."""
    if type(outcome) is list:
        return decode_mishap(outcome[0])
    if type(outcome) is bytes:
        return _decode(outcome)
    return decode_value(outcome) if type(outcome) is np.ndarray else outcome
