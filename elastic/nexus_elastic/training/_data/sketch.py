"""A few numbers that tell whether datasets differ, between ranks or over a resume.

Hosts may round differently as they decode or normalise. So floats are compared by a projection, up
to a tolerance, and all else by its hash.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from nexus_trio.lowlevel import Array, as_array, is_tensor

from .._digest import digest
from .._nested import leaves, on_host

Sketch: TypeAlias = dict[str, tuple[bytes, list[float]]]
"""For each field of a sample: a hash, and for each float array its projection and its norm."""

Portrait: TypeAlias = list[Sketch | None]
"""Of each of a few samples, or None if it cannot be read."""

_WEIGHTS = np.cos(np.arange(1021.0) ** 2)
_TOLERANCE = 1e-5
_MOST_FIELDS = 8


def sketch(samples: Iterable[Any]) -> Sketch:
    exact, floats = defaultdict[str, list[bytes]](list), defaultdict[str, list[Any]](list)
    for sample in samples:
        for path, leaf in leaves(_with_arrays(sample)):
            value = _comparable(leaf)
            if isinstance(value, np.ndarray) and value.dtype.kind not in "biu":
                floats[path] += _project(value)
                value = value.shape
            exact[path].append(digest(value))
    return {path: (digest(exact[path]), floats[path]) for path in exact}


def differences(one: Sketch, other: Sketch) -> set[str]:
    """The fields in which they differ."""
    return {path for path in one | other if not _agree(one.get(path), other.get(path))}


def _agree(one: tuple[bytes, list[float]] | None, other: tuple[bytes, list[float]] | None) -> bool:
    if one is None or other is None or one[0] != other[0]:
        return False
    ours, theirs = (np.reshape(each[1], (-1, 2)) for each in (one, other))
    return bool((abs(ours - theirs) <= _TOLERANCE * ours[:, 1:]).all())


def _with_arrays(value: Any) -> Any:
    """A long list of numbers, as of tokens, is one field."""
    if isinstance(value, Mapping):
        return {key: _with_arrays(each) for key, each in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if len(value) > _MOST_FIELDS and set(map(type, value)) in ({int}, {float}):
        return np.asarray(value)
    return list(map(_with_arrays, value))


def _comparable(leaf: Any) -> Any:
    if isinstance(leaf, str | bytes | int):
        return leaf
    if isinstance(leaf, os.PathLike):
        return os.fspath(leaf)
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "USOT":
        return [_comparable(each) for each in leaf.reshape(-1).tolist()]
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


def is_another(before: Portrait, now: Portrait, again: Portrait) -> bool:
    """Whether so many samples differ that it is not the same dataset with a few of them mended.

    A field that differs in a second reading, `again`, is noise.
    """
    if len(before) != len(now):  # One has a fingerprint, as a way to vouch for it.
        return False
    verdicts = [
        bool(differences(old, new) - differences(new, second or new))
        for old, new, second in zip(before, now, again, strict=True)
        if old is not None and new is not None
    ]
    return 4 * sum(verdicts) > len(verdicts) and (sum(verdicts) > 1 or len(before) == 1)
