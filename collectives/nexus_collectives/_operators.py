"""Operators: what they mean for a dtype, and how freely an algorithm may apply them."""

import functools
from typing import Any

import numpy as np

from nexus_trio._internal import Reduction
from nexus_trio.lowlevel import Array

_OPERATORS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_NAMES = {ufunc: name for name, ufunc in _OPERATORS.items() if name != "mean"}
_EXTREMES: dict[str, tuple[Any, Any]] = {
    "b": (False, True),
    "f": (-np.inf, np.inf),
    "c": (complex(-np.inf, -np.inf), complex(np.inf, np.inf)),
}
_HALVES = ("float16", "bfloat16")


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder()


def identity_of(reduction: Reduction) -> Array:
    """The combination of no ranks at all."""
    dtype, ufunc = reduction.accumulator, reduction.ufunc
    if ufunc in (np.minimum, np.maximum, np.fmin, np.fmax):
        if dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        else:
            low, high = _EXTREMES.get(dtype.kind, _EXTREMES["f"])
        return np.array(high if ufunc in (np.minimum, np.fmin) else low, dtype)
    if ufunc.identity is None:
        raise ValueError(f"op {reduction.name!r} has no identity to give rank 0")
    return np.array(ufunc.identity).astype(dtype)  # A cast, so that -1 sets every bit.


def operator_name(op: object) -> str:
    """Raises `TypeError` or `ValueError` if `op` is not an operator."""
    if isinstance(op, str):
        if op not in _OPERATORS:
            known = ", ".join(_OPERATORS)
            raise ValueError(f"op must be a binary ufunc or one of {known}, not {op!r}")
        return op
    if not isinstance(op, np.ufunc):
        raise TypeError(f"op must be a str or a binary ufunc, not {type(op).__name__}")
    if (op.nin, op.nout, op.signature) != (2, 1, None):
        raise TypeError(f"op must take two arrays and give one, and {op.__name__} does not")
    return _NAMES.get(op, op.__name__)


def resolve_reduction(op: str | np.ufunc, dtype: np.dtype[Any], count: int) -> Reduction:
    """How to combine `count` arrays of `dtype`. Raises `TypeError` or `ValueError`."""
    return _resolve(operator_name(op), op, native(dtype), count)


@functools.lru_cache(maxsize=1024)
def _resolve(name: str, op: str | np.ufunc, dtype: np.dtype[Any], count: int) -> Reduction:
    ufunc = _OPERATORS[op] if isinstance(op, str) else op
    if name == "mean" and dtype.kind in "biu":
        raise TypeError(f"the mean of {dtype} values is not {dtype}: sum them, or use floats")
    standard = ufunc in _NAMES
    accumulator = np.dtype(np.float32) if standard and dtype.name in _HALVES else dtype
    try:
        ufunc.resolve_dtypes((accumulator, accumulator, accumulator), casting="same_kind")
    except TypeError:
        raise TypeError(f"op {name!r} does not turn two {dtype} values into one") from None
    divisor = count if name == "mean" and count > 1 else None
    plain = dtype.char not in "gG" and (dtype.kind != "c" or name == "sum")
    return Reduction(name, ufunc, accumulator, divisor, standard, standard and plain)
