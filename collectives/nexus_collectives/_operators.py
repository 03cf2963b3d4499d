"""Operators: what they mean for a dtype, and how freely an algorithm may apply them."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from nexus_trio._internal import Reduction, is_numeric, native
from nexus_trio.lowlevel import Array

Function: TypeAlias = Callable[[Any, Any], Any]
Operator: TypeAlias = str | np.ufunc | Function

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


def is_function(op: object) -> TypeGuard[Function]:
    """Whether it takes whole arrays, and so cannot run chunk by chunk. See `_functions.py`."""
    if isinstance(op, np.ufunc):
        return op.signature is not None  # Such as `numpy.matmul`.
    return callable(op)


def identity_of(reduction: Reduction) -> Array:
    """The combination of no ranks at all."""
    dtype, ufunc = reduction.accumulator, reduction.ufunc
    if ufunc in (np.minimum, np.maximum, np.fmin, np.fmax):
        if dtype.kind in "mM":
            low, high = -(2**63) + 1, 2**63 - 1  # The least of all stands for NaT.
        elif dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        else:
            low, high = _EXTREMES.get(dtype.kind, _EXTREMES["f"])
        return np.array(high if ufunc in (np.minimum, np.fmin) else low).astype(dtype)
    if ufunc.identity is None:
        raise ValueError(f"op {reduction.name!r} has no identity to give rank 0")
    return np.array(ufunc.identity).astype(dtype)  # A cast, so that -1 sets every bit.


def operator_name(op: object) -> str:
    """Raises `TypeError` or `ValueError` if `op` is not an operator."""
    if isinstance(op, str):
        if op not in _OPERATORS:
            known = ", ".join(_OPERATORS)
            raise ValueError(f"op must be a function or one of {known}, not {op!r}")
        return op
    if not isinstance(op, np.ufunc):
        raise TypeError(f"op must be a str or a function of two arrays, not {type(op).__name__}")
    if (op.nin, op.nout, op.signature) != (2, 1, None):
        raise TypeError(f"op must take two arrays and give one, and {op.__name__} does not")
    return _NAMES.get(op, op.__name__)


def resolve_reduction(op: Operator, dtype: np.dtype[Any], count: int) -> Reduction:
    """How to combine `count` arrays of `dtype`. Raises `TypeError` or `ValueError`."""
    return _resolve(operator_name(op), op, native(dtype), count)


@functools.lru_cache(maxsize=1024)
def _resolve(name: str, op: str | np.ufunc, dtype: np.dtype[Any], count: int) -> Reduction:
    ufunc = _OPERATORS[op] if isinstance(op, str) else op
    if not (is_numeric(dtype) or dtype.kind in "mM"):
        raise TypeError(f"op {name!r} does not combine {dtype} values: pass a function that does")
    if name == "mean" and dtype.kind in "bium":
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
