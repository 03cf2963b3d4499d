"""`GpuArray`: as much of numpy's interface as messages and collectives use, on GPU memory.

numpy hands ufuncs, `copyto`, ``empty(like=)`` and a few more functions over to it. So each
algorithm is written once, for numpy, and host arrays pay nothing.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import trio
from numpy.typing import NDArray

from .stream import Stream, note_use

_BYTE = np.dtype(np.uint8)
_MIXED = "the arrays of one call must all be in host memory, or all be one library's on one GPU"


class Flags(NamedTuple):
    """`c_contiguous` and `writeable` are as in numpy."""

    c_contiguous: bool
    writeable: bool


class GpuArray:
    """What `as_array` gives for GPU memory. Operations are queued on its stream, and never wait.

    `dtype`, `shape`, `ndim`, `size`, `itemsize`, `nbytes`, `strides`, `flags`, `reshape`, `ravel`,
    `astype`, `copy` and indexing are as in numpy.

    Attributes:
        native: The PyTorch tensor or CuPy array.
    """

    __slots__ = ("_stream", "_writeable", "dtype", "native", "shape")

    def __init__(self, stream: Stream, native: Any, *, writeable: bool = True) -> None:
        self._stream = stream
        self.native = native
        self.dtype = stream.dtype_of(native)
        self.shape: tuple[int, ...] = tuple(native.shape)
        self._writeable = writeable

    @classmethod
    def _empty(cls, stream: Stream, shape: int | Sequence[int], dtype: Any) -> "GpuArray":
        extents = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        return cls(stream, stream.empty(extents, np.dtype(dtype).newbyteorder("=")))

    @classmethod
    def _upload(cls, stream: Stream, values: NDArray[Any]) -> "GpuArray":
        if not values.size:
            return cls._empty(stream, values.shape, values.dtype)
        flat = values.astype(values.dtype.newbyteorder("="), copy=False).ravel()
        return cls(stream, stream.upload(flat.view(_BYTE))).view(flat.dtype).reshape(values.shape)

    @property
    def library(self) -> str:
        """``"torch"`` or ``"cupy"``."""
        return self._stream.library

    @property
    def gpu(self) -> int:
        """The ordinal of its device."""
        return self._stream.device

    async def download(self) -> NDArray[Any]:
        """A copy in pinned host memory."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        data = self._stream.download(self.ravel().view(_BYTE).native)
        await self._stream.finish()
        return data.view(self.dtype).reshape(self.shape)

    async def store(self, values: NDArray[Any]) -> None:
        """Fill the array from host memory, and wait for that. It cannot be cancelled."""
        self[...] = values
        with trio.CancelScope(shield=True):
            await self._stream.finish()

    def __repr__(self) -> str:
        return f"<{self.library} {self.dtype}{self.shape} on GPU {self.gpu}>"

    # Layout

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def _address(self) -> int:
        return self._stream.locate(self.native)[0]

    @property
    def strides(self) -> tuple[int, ...]:
        return self._stream.locate(self.native)[1]

    @property
    def flags(self) -> Flags:
        step = self.itemsize
        for extent, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if extent > 1 and stride != step:
                return Flags(not self.size, self._writeable)
            step *= extent
        return Flags(True, self._writeable)

    # Views and copies

    def _view(self, native: Any) -> "GpuArray":
        return GpuArray(self._stream, native, writeable=self._writeable)

    def __getitem__(self, index: Any) -> "GpuArray":
        return self if index is ... else self._view(self.native[index])

    def reshape(self, shape: int | tuple[int, ...]) -> "GpuArray":
        shape = (self.size,) if shape == -1 else shape
        if shape == self.shape:
            return self
        # The library would make a copy too, but maybe on another stream.
        whole = self if self.flags.c_contiguous else self.copy()
        return whole._view(whole.native.reshape(shape))

    def ravel(self) -> "GpuArray":
        return (self if self.flags.c_contiguous else self.copy()).reshape(-1)

    def view(self, dtype: Any) -> "GpuArray":
        """Of a flat, contiguous array. A GPU cannot read what is not aligned, so that is copied."""
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if not self.size:
            return self._empty(self._stream, 0, dtype)
        aligned = self.copy() if self._address % dtype.itemsize else self
        return aligned._view(self._stream.reinterpret(aligned.native, dtype))

    def astype(self, dtype: Any, *, copy: bool = True) -> "GpuArray":
        if dtype == self.dtype and not copy:
            return self
        result = self._empty(self._stream, self.shape, dtype)
        result._assign(self)
        return result

    def copy(self) -> "GpuArray":
        return self.astype(self.dtype)

    # Writing

    def __setitem__(self, index: Any, values: Any) -> None:
        target = self[index]
        if not isinstance(values, GpuArray):
            values = self._upload(self._stream, np.asarray(values))
        elif np.may_share_memory(footprint(target), footprint(values)):
            values = values.copy()
        target._assign(values)

    def _assign(self, values: "GpuArray") -> None:
        with self._reading([values]):
            self._stream.assign(self.native, values.native)

    @contextmanager
    def _reading(self, sources: Sequence["GpuArray"]) -> Iterator[None]:
        """Order work on this array's stream among that on the streams of its sources."""
        if not all(self._stream.shares_arrays_with(each._stream) for each in sources):
            raise TypeError(_MIXED)
        others = [each._stream for each in sources if each._stream.handle != self._stream.handle]
        for other in others:
            self._stream.follow(other.handle)
        yield
        for other in others:  # It may reuse a source's memory next.
            other.follow(self._stream.handle)

    # numpy's protocols

    def __array__(self, *args: object, **options: object) -> NoReturn:
        raise TypeError(_MIXED)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, out: tuple[Any] | None = None
    ) -> Any:
        if method != "__call__" or len(inputs) != 2:
            return NotImplemented
        # A number goes up as an array: PyTorch would divide by it as a product with its inverse.
        operands = [
            self._upload(self._stream, np.array(each, self.dtype)) if type(each) is int else each
            for each in inputs
        ]
        if not all(isinstance(each, GpuArray) for each in (*operands, *(out or ()))):
            raise TypeError(_MIXED)
        result = out[0] if out else self._empty(self._stream, self.shape, self.dtype)
        with result._reading(operands):
            result._stream.apply(ufunc, [each.native for each in operands], result.native)
        return result

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Any, options: dict[str, Any]
    ) -> Any:
        if function is np.empty:
            return self._empty(self._stream, *args)
        if function in (np.may_share_memory, np.shares_memory):
            return function(*map(footprint, args))
        if function is np.copyto:
            target, source = args
            target[...] = source
            return None
        if function is np.concatenate:  # With axis=None and an `out`.
            start = 0
            for each in args[0]:
                options["out"][start : start + each.size].reshape(each.shape)[...] = each
                start += each.size
            return options["out"]
        return NotImplemented


def taken(array: GpuArray) -> GpuArray:
    """An array of the caller's, for whose work the call will wait at its end."""
    note_use(array._stream)
    return array


class _Footprint(np.ndarray[Any, Any]):
    def __repr__(self) -> str:
        return f"<the addresses of a GPU array {self.shape}>"

    __str__ = __repr__


def footprint(array: Any) -> NDArray[Any]:
    """A numpy array at the same addresses, to test for overlap. Reading it may crash the process.

    The host and the GPUs of a process share one address space, so any two can be compared.
    """
    if not isinstance(array, GpuArray):
        host: NDArray[Any] = array
        return host
    if not array.size:
        return np.empty(array.shape, array.dtype)
    address, strides = array._stream.locate(array.native)
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": array.shape,
        "strides": strides,
        "typestr": f"|V{array.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(_Footprint)
