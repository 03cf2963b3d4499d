"""The caller's arguments as arrays, and results in the form in which the arguments came."""

import enum
import functools
import math
import operator
import struct
from typing import Any, NamedTuple

import msgspec
import numpy as np

from nexus_trio import NexusError
from nexus_trio.lowlevel import (
    Array,
    GpuArray,
    as_array,
    empty_on_gpu,
    is_tensor,
    named_dtype,
    to_tensor,
)

from ._blocks import native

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


_LIBRARIES = {Form.CUDA_TENSOR: "torch", Form.CUPY_ARRAY: "cupy"}
_GPU_FORMS = {library: form for form, library in _LIBRARIES.items()}


def input_array(x: Any, *, writable: bool = False) -> Array:
    """As `as_array`, but a scalar is put in a new array."""
    if isinstance(x, SCALARS):
        if isinstance(x, int) and not -(2**63) <= x < 2**63:
            raise ValueError(f"a Python int is taken as an int64, and {x} does not fit one")
        x = np.array(x)
    return as_array(x, writable=writable)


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


# The shape is in MessagePack. numpy allows 64 extents, whose product without the zeros is below
# 2**63, so few can take more than a byte.
_LAYOUT = struct.Struct("<B15p96p")
_MAX_ANNOUNCED = 2**40


class Layout(NamedTuple):
    """What a rank must be told of an array before it can receive it."""

    form: Form
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, value: object, array: Array) -> "Layout":
        form = _GPU_FORMS[array.library] if isinstance(array, GpuArray) else Form.of(value)
        return cls(form, array.dtype, array.shape)

    @staticmethod
    def blank() -> Array:
        """Room for an encoded layout."""
        return np.empty(_LAYOUT.size, np.uint8)

    @staticmethod
    def decode(encoded: Array) -> "Layout":
        return _decode(encoded.tobytes())

    def encode(self) -> Array:
        return _encode(self)

    def allocate(self, out: Any, like: Array | None) -> Array:
        """With neither `out` nor `like` it is on a GPU if the sender's array was, and can be."""
        if out is None and like is None and self.form in _LIBRARIES:
            like = empty_on_gpu(_LIBRARIES[self.form], (0,), self.dtype)
        return result_array(out, self.dtype, self.shape, like)


@functools.lru_cache(maxsize=1024)
def _encode(layout: Layout) -> Array:
    form, dtype, shape = layout
    packed = _LAYOUT.pack(form, dtype.name.encode(), msgspec.msgpack.encode(shape))
    return np.frombuffer(packed, np.uint8)


@functools.lru_cache(maxsize=1024)
def _decode(encoded: bytes) -> Layout:
    form, name, extents = _LAYOUT.unpack(encoded)
    try:
        shape = msgspec.msgpack.decode(extents, type=tuple[int, ...])
        layout = Layout(Form(form), named_dtype(name.decode() if name.isalnum() else ""), shape)
    except (msgspec.DecodeError, TypeError, ValueError):
        raise NexusError("another rank has sent a layout that makes no sense") from None
    check_announced(layout.dtype.itemsize, *shape)
    return layout


def check_announced(*factors: int) -> None:
    """Check a size in bytes that has come from another rank, before memory is taken for it."""
    if min(factors) < 0 or math.prod(factors) > _MAX_ANNOUNCED:
        size = " x ".join(map(str, factors))
        raise NexusError(f"another rank has announced {size} bytes, and the limit is 1 TiB")


def allocate_all(layouts: list[Layout], out: Any, like: Array) -> list[Array]:
    """Room for one result from each rank."""
    outs = [None] * len(layouts) if out is None else one_per_rank(out, len(layouts), "out")
    return [layout.allocate(each, like) for layout, each in zip(layouts, outs, strict=True)]


def restore_all(layouts: list[Layout], results: list[Array], out: Any) -> Any:
    if out is not None:
        return out
    return [layout.form.restore(each) for layout, each in zip(layouts, results, strict=True)]
