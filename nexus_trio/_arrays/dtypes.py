"""The dtypes that can be sent, and their names."""

import functools
from typing import Any

import numpy as np

NUMERIC = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefdgFDG")


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # Only on demand: it takes longer to import than all the rest together.

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """``dtype.name``, which numpy takes microseconds to work out each time."""
    return dtype.name


def named_dtype(name: str) -> np.dtype[Any]:
    """The inverse of `dtype_name`, in native byte order. Raises `TypeError`."""
    if name == "bfloat16":
        return bfloat16()
    check_dtype(dtype := np.empty(0, name).dtype)
    return dtype


def check_dtype(dtype: np.dtype[Any]) -> None:
    if dtype.type not in NUMERIC and dtype.type.__name__ != "bfloat16":
        raise TypeError(f"arrays of dtype {dtype} are not supported: only numbers and bool are")
