"""Operators: what they mean for a dtype, and how freely an algorithm may apply them."""

from typing import Any

import attrs
import numpy as np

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

    def finish(self, total: Array) -> None:
        """Turn the combination of all ranks into the result, in place."""
        if self.divisor is not None:
            np.divide(total, self.divisor, out=total)


def resolve_reduction(op: str | np.ufunc, dtype: np.dtype[Any], size: int) -> Reduction:
    """`dtype` is in native byte order. Raises `TypeError` or `ValueError`."""
    if isinstance(op, np.ufunc):
        if (op.nin, op.nout, op.signature) != (2, 1, None):
            raise TypeError(f"op must take two arrays and give one, and {op.__name__} does not")
        name, ufunc = _NAMES.get(op, op.__name__), op
    elif op not in _OPERATORS:
        raise ValueError(f"op must be a binary ufunc or one of {', '.join(_OPERATORS)}, not {op!r}")
    else:
        name, ufunc = op, _OPERATORS[op]

    if name == "mean" and dtype.kind in "biu":
        raise TypeError(f"the mean of {dtype} values is not {dtype}: sum them, or use floats")
    standard = ufunc in _NAMES
    accumulator = np.dtype(np.float32) if standard and dtype.name in _HALVES else dtype
    try:
        ufunc.resolve_dtypes((accumulator, accumulator, accumulator), casting="same_kind")
    except TypeError:
        raise TypeError(f"op {name!r} does not turn two {dtype} values into one") from None
    divisor = size if name == "mean" and size > 1 else None
    plain = dtype.char not in "gG" and (dtype.kind != "c" or name == "sum")
    return Reduction(name, ufunc, accumulator, divisor, standard, standard and plain)
