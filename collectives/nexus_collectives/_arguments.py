"""The caller's arguments as arrays, and results in the form in which the arguments came."""

import enum
import operator
from typing import Any

import numpy as np

from nexus_trio._internal import BYTE, DType, NotAnArray, check_scalar, is_numeric, native
from nexus_trio.lowlevel import Array, GpuArray, as_array, footprint, is_tensor, to_tensor

SCALARS = (int, float, complex, np.generic)


class Form(enum.IntEnum):
    ARRAY = 0
    TENSOR = 1
    NUMPY_SCALAR = 2
    PYTHON_SCALAR = 3
    CUDA_TENSOR = 4
    CUPY_ARRAY = 5

    @classmethod
    def of(cls, value: object) -> "Form":
        if isinstance(value, SCALARS):
            return cls.NUMPY_SCALAR if isinstance(value, np.generic) else cls.PYTHON_SCALAR
        return cls.TENSOR if is_tensor(value) else cls.ARRAY

    def restore(self, array: Array) -> Any:
        if isinstance(array, GpuArray):
            return array.native
        if self is Form.ARRAY or self is Form.CUPY_ARRAY:
            return array
        if self is Form.TENSOR or self is Form.CUDA_TENSOR:
            return to_tensor(array)
        return array[()] if self is Form.NUMPY_SCALAR else array.item()


def input_array(x: Any, *, writable: bool = False) -> Array:
    """As `as_array`, but a scalar is put in a new array."""
    if isinstance(x, SCALARS):
        check_scalar(x)
        if isinstance(x, int) and not -(2**63) <= x < 2**63:
            raise ValueError(f"this call takes a Python int as an int64, and {x} does not fit one")
        return as_array(np.array(x))
    try:
        return as_array(x, writable=writable)
    except NotAnArray as error:
        raise TypeError(f"{error}. Calls that end in _value or _values take other data") from None


def extent(length: int, dtype: DType) -> tuple[int, DType]:
    """The length and the dtype of a region that only moves so many elements."""
    return (length, native(dtype)) if is_numeric(dtype) else (length * dtype.itemsize, BYTE)


def result_array(
    out: Any, dtype: np.dtype[Any], shape: tuple[int, ...], like: Array | None
) -> Array:
    """A view of `out`, which must have that dtype and shape; or a new array if it is None.

    It is in the same memory as `like`, if there is one.
    """
    if out is None:
        return np.empty(shape, native(dtype), like=like)
    result = as_array(out, writable=True)
    if like is not None:
        check_together([like, result])
    if result.shape != shape:
        raise ValueError(f"out has shape {result.shape}, but the result has {shape}")
    if result.dtype != dtype and native(result.dtype) != native(dtype):
        raise TypeError(f"out has dtype {result.dtype}, but the result has {dtype}")
    return result


def all_reduce_target(source: Array, out: Any) -> Array:
    """A view of `out`, or `source` itself if that is the same memory."""
    result = result_array(out, source.dtype, source.shape, source)
    if not np.may_share_memory(source, result):
        return result
    layouts = [(footprint(each).ctypes.data, each.strides, each.dtype) for each in (source, result)]
    if layouts[0] == layouts[1]:
        return source
    if np.shares_memory(source, result):
        raise ValueError("out overlaps x: pass a separate array, or none to reduce in place")
    return result


def check_together(arrays: list[Any]) -> None:
    if GpuArray not in map(type, arrays):
        return
    places = {
        f"{each.library} on GPU {each.gpu}" if isinstance(each, GpuArray) else "host memory"
        for each in arrays
    }
    if len(places) > 1:
        found = " and ".join(sorted(places))
        raise TypeError(f"a rank's arrays in one call must be in one place, not in {found}")


def apart_from(source: Array, *results: Array) -> Array:
    """`source`, or a copy of it if writing the results could change it."""
    return source.copy() if any(np.may_share_memory(source, each) for each in results) else source


def check_root(root: Any, size: int) -> int:
    if isinstance(root, bool) or not hasattr(root, "__index__"):
        raise TypeError(f"root must be an int, not {type(root).__name__}")
    if not 0 <= root < size:
        raise ValueError(f"root must be from 0 to {size - 1}, but is {root}")
    return operator.index(root)


def one_per_rank(values: Any, size: int, what: str) -> list[Any]:
    """The items of a list, or the views along the first axis of an array."""
    if isinstance(values, list | tuple):
        items = list(values)
    else:
        whole = values if is_tensor(values) else as_array(values)
        items = [whole[index, ...] for index in range(len(whole) if whole.ndim else 0)]
    if len(items) != size:
        raise ValueError(f"{what} must hold one array for each of {size} ranks, not {len(items)}")
    return items
