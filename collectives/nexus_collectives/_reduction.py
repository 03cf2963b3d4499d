"""Operators: what they mean for a dtype, and how freely an algorithm may apply them."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from nexus_trio.lowlevel import Array

from ._blocks import native

try:
    from ._sums import add as _add
except ImportError:  # It is built only where there is a compiler.
    _ADDED_IN_C: tuple[str, ...] = ()
else:
    _ADDED_IN_C = ("float32", "float16", "bfloat16")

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


@attrs.frozen
class Reduction:
    name: str
    ufunc: np.ufunc
    accumulator: np.dtype[Any]  # The dtype of partial results.
    divisor: int | None
    # Whether ranks may be combined in any order.
    commutes: bool
    # Whether two ranks that compute the same thing are sure to get the same bytes. That is not so
    # where numpy's code differs by processor, or where the dtype has padding.
    reproducible: bool
    in_c: bool  # Whether the C module can do it.

    def combine(self, operands: list[Array], result: Array) -> None:
        """`fold` and `finish`, where all have one dtype. `result` may be any operand."""
        if self.in_c and type(result) is np.ndarray:
            _add(operands, result, self.divisor or 1)
        elif result.dtype == self.accumulator and (
            len(operands) <= 2 or not any(np.may_share_memory(x, result) for x in operands[2:])
        ):
            self.finish(self.fold(operands, result))
        else:
            total = np.empty(len(result), self.accumulator, like=result)
            self.finish(self.fold(operands, total))
            result[...] = total

    def fold(self, operands: Sequence[Array], total: Array) -> Array:
        """Combine `operands` from the left into `total`, which may be one of the first two."""
        partial = operands[0]
        if len(operands) == 1 or partial.dtype != total.dtype:
            total[...] = partial
            partial = total
        for operand in operands[1:]:
            if len(total) == 1:  # In place, numpy would use another loop, which gives other bits.
                total[...] = self.ufunc(partial, operand)
            else:
                self.ufunc(partial, operand, out=total)
            partial = total
        return total

    def identity(self) -> Array:
        """The combination of no ranks at all."""
        dtype, value = self.accumulator, self.ufunc.identity
        if self.ufunc in (np.minimum, np.maximum, np.fmin, np.fmax):
            if dtype.kind in "iu":
                low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            else:
                low, high = _EXTREMES.get(dtype.kind, _EXTREMES["f"])
            return np.array(high if self.ufunc in (np.minimum, np.fmin) else low, dtype)
        if value is None:
            raise ValueError(f"op {self.name!r} has no identity to give rank 0")
        return np.array(value).astype(dtype)  # A cast, so that -1 sets every bit.

    def finish(self, total: Array) -> None:
        """Turn the combination of all ranks into the result, in place."""
        if self.divisor is not None:
            np.divide(total, self.divisor, out=total)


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
    in_c = ufunc is np.add and dtype.name in _ADDED_IN_C
    return Reduction(name, ufunc, accumulator, divisor, standard, standard and plain, in_c)
