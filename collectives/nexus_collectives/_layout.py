"""What ranks tell each other of arrays whose shapes may differ, and room for such arrays."""

import functools
import math
import struct
from typing import Any, NamedTuple

import msgspec
import numpy as np

from nexus_trio import NexusError
from nexus_trio._internal import DType, native, parse_dtype, spell_dtype
from nexus_trio.lowlevel import Array, GpuArray, empty_on_gpu

from ._arguments import Form, extent, one_per_rank, result_array

_LIBRARIES = {Form.CUDA_TENSOR: "torch", Form.CUPY_ARRAY: "cupy"}
_GPU_FORMS = {library: form for form, library in _LIBRARIES.items()}

# The form, the dtype's spelling, the size of the appendix, and the shape in MessagePack. numpy
# allows 64 extents, whose product without the zeros is below 2**63, so few take more than a byte.
_LAYOUT = struct.Struct("<B21pI86p")
_MAX_ANNOUNCED = 2**40


class Layout(NamedTuple):
    """What a rank must be told of an array before it can receive it.

    Those of records are never cached, since the names of their fields can be changed in place.
    """

    form: Form
    dtype: DType
    shape: tuple[int, ...]

    @property
    def extent(self) -> tuple[int, DType]:
        return extent(math.prod(self.shape), self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @classmethod
    def of(cls, value: object, array: Array) -> "Layout":
        form = _GPU_FORMS[array.library] if isinstance(array, GpuArray) else Form.of(value)
        return cls(form, native(array.dtype), array.shape)

    @staticmethod
    def blanks(count: int) -> Array:
        """Room for that many encoded layouts, a row for each."""
        return np.empty((count, _LAYOUT.size), np.uint8)

    def encode(self) -> Array:
        return (_encode if self.dtype.names is None else _encode.__wrapped__)(self)

    @staticmethod
    def decode(encoded: Array, appendix: bytes = b"") -> "Layout":
        if appendix_size(encoded):
            return _decode.__wrapped__(encoded.tobytes(), appendix)
        return _decode(encoded.tobytes(), b"")

    @property
    def appendix(self) -> bytes:
        """The spelling of a record's dtype, which may have any length and so travels apart."""
        return b"" if self.dtype.names is None else spell_dtype(self.dtype).encode()

    def allocate(self, out: Any, like: Array | None) -> Array:
        """With neither `out` nor `like` it is on a GPU if the sender's array was, and can be."""
        if out is None and like is None and self.form in _LIBRARIES:
            like = empty_on_gpu(_LIBRARIES[self.form], (0,), self.dtype)
        return result_array(out, self.dtype, self.shape, like)


def appendix_size(encoded: Array) -> int:
    """That of the `Layout.appendix` which belongs to an encoded layout."""
    return int(_LAYOUT.unpack(encoded.data)[2])


@functools.lru_cache(maxsize=1024)
def _encode(layout: Layout) -> Array:
    form, dtype, shape = layout
    spelling = b"" if layout.appendix else spell_dtype(dtype).encode()
    packed = _LAYOUT.pack(form, spelling, len(layout.appendix), msgspec.msgpack.encode(shape))
    return np.frombuffer(packed, np.uint8)


@functools.lru_cache(maxsize=1024)
def _decode(encoded: bytes, appendix: bytes) -> Layout:
    form, spelling, _, extents = _LAYOUT.unpack(encoded)
    try:
        shape = msgspec.msgpack.decode(extents, type=tuple[int, ...])
        layout = Layout(Form(form), parse_dtype((appendix or spelling).decode()), shape)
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
