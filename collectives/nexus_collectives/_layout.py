"""What ranks tell each other of arrays whose shapes may differ, and room for such arrays."""

import functools
import math
import struct
from typing import Any, NamedTuple

import msgspec
import numpy as np

from nexus_trio import NexusError
from nexus_trio.lowlevel import Array, GpuArray, empty_on_gpu, named_dtype

from ._arguments import Form, one_per_rank, result_array

_LIBRARIES = {Form.CUDA_TENSOR: "torch", Form.CUPY_ARRAY: "cupy"}
_GPU_FORMS = {library: form for form, library in _LIBRARIES.items()}

# The shape is in MessagePack. numpy allows 64 extents, whose product without the zeros is below
# 2**63, so few can take more than a byte.
_LAYOUT = struct.Struct("<B15p96p")
_MAX_ANNOUNCED = 2**40


class Layout(NamedTuple):
    """What a rank must be told of an array before it can receive it."""

    form: Form
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def length(self) -> int:
        return math.prod(self.shape)

    @classmethod
    def of(cls, value: object, array: Array) -> "Layout":
        form = _GPU_FORMS[array.library] if isinstance(array, GpuArray) else Form.of(value)
        return cls(form, array.dtype, array.shape)

    @staticmethod
    def blanks(count: int) -> Array:
        """Room for that many encoded layouts, a row for each."""
        return np.empty((count, _LAYOUT.size), np.uint8)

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
