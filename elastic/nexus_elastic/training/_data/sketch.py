"""A few numbers by which ranks can tell whether their datasets differ.

Hosts may round differently as they decode or normalise. So floats are compared by a projection, up
to a tolerance, and all else by its hash.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from nexus_trio.lowlevel import Array, as_array, is_tensor

from .._digest import digest
from .._nested import leaves, on_host

Sketch: TypeAlias = dict[str, tuple[bytes, Array]]
"""For each field of a sample: a hash, and for each float array its projection and its norm."""

_WEIGHTS = np.cos(np.arange(1021.0) ** 2)
_TOLERANCE = 1e-5


def sketch(samples: Iterable[Any]) -> Sketch:
    exact, floats = defaultdict[str, list[bytes]](list), defaultdict[str, list[Any]](list)
    for sample in samples:
        for path, leaf in leaves(sample):
            value = _comparable(leaf)
            if isinstance(value, np.ndarray) and value.dtype.kind not in "biu":
                floats[path].append(_project(value))
                value = value.shape
            exact[path].append(digest(value))
    return {path: (digest(exact[path]), np.reshape(floats[path], (-1, 2))) for path in exact}


def differences(one: Sketch, other: Sketch) -> set[str]:
    """The fields in which they differ."""
    return {path for path in one | other if not _agree(one.get(path), other.get(path))}


def _agree(one: tuple[bytes, Array] | None, other: tuple[bytes, Array] | None) -> bool:
    if one is None or other is None or one[0] != other[0]:
        return False
    return bool((abs(one[1] - other[1]) <= _TOLERANCE * one[1][:, 1:]).all())


def _comparable(leaf: Any) -> Any:
    if isinstance(leaf, str | bytes | int):
        return leaf
    try:
        return as_array(on_host(leaf) if is_tensor(leaf) else np.asarray(leaf))
    except (TypeError, ValueError):
        return type(leaf).__name__


def _project(array: Array) -> tuple[float, float]:
    real = array.real + array.imag if array.dtype.kind == "c" else array
    flat = np.nan_to_num(real.astype(np.float64).reshape(-1), copy=False, posinf=1, neginf=-1)
    with np.errstate(over="ignore", invalid="ignore"):
        pair = flat @ np.resize(_WEIGHTS, flat.size), np.sqrt(flat @ flat)
    projection, norm = np.nan_to_num(pair, posinf=0, neginf=0).tolist()
    return projection, norm
