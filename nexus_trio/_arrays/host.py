"""Sees the caller's arrays as numpy arrays, and walks through them in bounded pieces.

Elements are always numbered in C order, whatever the strides, so that they pair up across ranks by
index and not by address.
"""

import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .dtypes import BYTE, DType, bfloat16, check_dtype, dtype_name
from .gpu.array import GpuArray
from .gpu.libraries import is_on_gpu, view_gpu_array
from .journal import JOURNALS
from .subclasses import check_array

Array: TypeAlias = NDArray[Any]
"""The type of a numpy array of any dtype, and of a `GpuArray` in its place."""


class NotAnArray(TypeError):
    """It is no kind of array at all."""


def as_array(value: Any, *, writable: bool = False) -> Array:
    """A numpy view of an array, a PyTorch tensor, or any DLPack or buffer object. Never a copy.

    For GPU memory it is a `GpuArray`, which takes a numpy array's place in all of `lowlevel`.

    Raises `TypeError` for anything else, for dtypes that hold objects, and for
    subclasses other than memory maps and `nn.Parameter`. Raises `ValueError` if the array has to be
    `writable` and is not. Ask for that before any write: an elastic step then saves the contents,
    to put them back if it has to run again.
    """
    for journal in (journals := JOURNALS.get()):
        journal.before_use(value)
    array = value if type(value) is np.ndarray else _view(value)
    check_dtype(array.dtype)
    if writable:
        for journal in journals:
            journal.before_write(value, array)
        flags = array.flags
        if not flags.writeable:
            raise ValueError("a read-only array cannot take a result: pass a writable one")
        if not flags.c_contiguous and any(
            stride == 0 and extent > 1
            for stride, extent in zip(array.strides, array.shape, strict=True)
        ):
            raise ValueError("a broadcast or expanded view cannot take a result: pass a copy")
    return array


def is_tensor(value: object) -> bool:
    """Whether it is a PyTorch tensor. This does not import PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_tensor(array: Array) -> Any:
    """A PyTorch tensor on the memory of `array`; or `array`, where PyTorch is not installed."""
    try:
        import torch
    except ImportError:
        return array
    if array.dtype.type.__name__ == "bfloat16":  # `dtype.name` takes longer than all the rest.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _view(value: Any) -> Any:
    check_array(value)
    if is_tensor(value):
        return view_gpu_array(value) if value.is_cuda else _view_tensor(value)
    if isinstance(value, GpuArray):
        return value
    if is_on_gpu(value):
        return view_gpu_array(value)
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError) as error:
            raise TypeError(f"this {type(value).__name__} cannot be viewed: {error}") from error
    if not isinstance(value, np.generic):
        try:
            return np.asarray(memoryview(value))
        except TypeError:
            pass
    raise NotAnArray(
        f"expected an array, a tensor, or a DLPack or buffer object, not {type(value).__name__}"
    )


def _view_tensor(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    try:
        tensor = tensor.detach()
        if tensor.dtype is torch.bfloat16:
            array = tensor.view(torch.int16).numpy().view(bfloat16())
        else:
            array = tensor.numpy()
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"only dense CPU and CUDA tensors are supported: {error}") from error
    return np.asarray(array)


def describe_array(array: Array) -> str:
    """Such as ``float32(2, 3)``. Byte order and strides are left out: ranks may differ in them."""
    return f"{dtype_name(array.dtype)}{array.shape}"


def read_elements(array: Array, start: int, out: Array) -> None:
    """Fill the flat array `out` with the elements of `array` from number `start` on."""
    for box, flat in _boxes(array, start, out):
        np.copyto(flat, box, casting="unsafe")


def write_elements(array: Array, start: int, values: Array) -> None:
    """Store the flat array `values` in the elements of `array` from number `start` on."""
    for box, flat in _boxes(array, start, values):
        np.copyto(box, flat, casting="unsafe")


def read_bytes(array: Array, dtype: DType, start: int, count: int) -> Array:
    """Some of the bytes that its elements would have as a flat array of `dtype`. Gaps are zeros."""
    return _covering(array, dtype, start, count)[1]


def write_bytes(array: Array, dtype: DType, start: int, data: Array) -> None:
    """The inverse of `read_bytes`. It leaves gaps alone, and may begin or end within an element."""
    if start % dtype.itemsize or len(data) % dtype.itemsize:
        elements, part = _covering(array, dtype, start, len(data))
        part[...] = data
    else:
        elements = data.view(dtype)
    write_elements(array, start // dtype.itemsize, elements)


def _covering(array: Array, dtype: DType, start: int, count: int) -> tuple[Array, Array]:
    """A copy of the elements that those bytes belong to, and a view of the bytes in it."""
    first, skipped = divmod(start, dtype.itemsize)
    elements = np.zeros(-(-(skipped + count) // dtype.itemsize), dtype)
    read_elements(array, first, elements)
    return elements, elements.view(BYTE)[skipped : skipped + count]


def _boxes(array: Array, start: int, flat: Array) -> Iterator[tuple[Array, Array]]:
    """Cut a run of elements into a few rectangular views, each with its share of `flat`."""
    if array.ndim <= 1 or array.flags.c_contiguous:
        yield array.reshape(-1)[start : start + flat.size], flat
        return
    row_size = array.size // len(array)
    while flat.size:
        row, offset = divmod(start, row_size)
        if offset or flat.size < row_size:
            count = min(row_size - offset, flat.size)
            yield from _boxes(array[row], offset, flat[:count])
        else:
            rows = array[row : row + flat.size // row_size]
            count = rows.size
            yield rows, flat[:count].reshape(rows.shape)
        start, flat = start + count, flat[count:]
