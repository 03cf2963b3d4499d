"""A quick hash of arrays and plain data, to see whether two ranks or moments have the same."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from nexus_trio._internal import REGISTERED, native, read_bytes, take_apart
from nexus_trio.lowlevel import Array, as_array, is_tensor

from ._nested import on_host


def digest(value: Any) -> bytes:
    """It goes by the bits, so a NaN equals itself. The order of a dict does not count."""
    hasher = xxhash.xxh3_64()
    _feed(hasher, value)
    return hasher.digest()


def bytes_of(array: Array) -> memoryview:
    if array.dtype.names is not None:  # Without whatever lies between its fields.
        return read_bytes(array, native(array.dtype), 0, array.nbytes).data
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _feed(hasher: xxhash.xxh3_64, value: Any) -> None:
    if is_tensor(value):
        value = as_array(on_host(value))
    if type(value) in REGISTERED:
        _, (_, head), items = take_apart(value)
        _feed(hasher, [head, *items])
    elif isinstance(value, np.ndarray):
        hasher.update(repr(value.shape).encode())
        hasher.update(bytes_of(value))
    elif isinstance(value, Mapping):
        _feed(hasher, sorted(value.items(), key=lambda item: repr(item[0])))
    elif isinstance(value, list | tuple | deque):
        hasher.update(b"[%d" % len(value))
        for item in value:
            _feed(hasher, item)
    elif isinstance(value, set | frozenset):
        _feed(hasher, sorted(map(repr, value)))
    else:
        hasher.update(f"{value!r},".encode())
