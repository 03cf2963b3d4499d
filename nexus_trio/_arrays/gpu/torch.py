"""PyTorch's CUDA tensors."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..dtypes import dtype_name, named_dtype
from .stream import LEGACY_STREAM, Event, Stream

# PyTorch has hardly any kernels for these. The signed type gives the same bits for `_WRAPPING`.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_WRAPPING = {"add", "subtract", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor"}
_EXTREMES = {"minimum", "maximum", "fmin", "fmax"}
_OTHERS = {"divide", "logical_and", "logical_or", "logical_xor", "logaddexp", "hypot", "gcd", "lcm"}


class TorchStream(Stream):
    library = "torch"

    def __init__(self, device: int | None = None) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._place = self._stream.device
        self.device = self._place.index
        self.handle = self._stream.cuda_stream

    @staticmethod
    def has_gpu() -> bool:
        return bool(torch.cuda.is_available())

    @staticmethod
    def current_gpu() -> int | None:
        return torch.cuda.current_device() if torch.cuda.is_initialized() else None

    @staticmethod
    def select_gpu(device: int) -> None:
        torch.cuda.set_device(device)

    @classmethod
    def take(cls, value: Any) -> tuple[Stream, Any]:
        if not isinstance(value, torch.Tensor):
            is_interface = hasattr(value, "__cuda_array_interface__")
            value = torch.as_tensor(value) if is_interface else torch.from_dlpack(value)
        if value.layout is not torch.strided or value.is_conj() or value.is_neg():
            raise TypeError("only dense tensors without a lazy conjugation or sign are supported")
        return cls(value.device.index), value.data  # Autograd sees nothing that happens to that.

    @contextmanager
    def _active(self) -> Iterator[None]:
        # Alone, `stream` ends by selecting the thread's own GPU, which makes a context on it.
        with torch.cuda.device(self._place), torch.cuda.stream(self._stream):
            yield

    def make_current(self) -> None:
        with torch.cuda.device(self._place):
            torch.cuda.set_stream(self._stream)

    def record(self) -> Event:
        event: Event = self._stream.record_event().query
        return event

    def follow(self, handle: int) -> None:
        if handle <= LEGACY_STREAM:
            other = torch.cuda.default_stream(self._place)
        else:
            other = torch.cuda.ExternalStream(handle, self._place)
        self._stream.wait_stream(other)

    def locate(self, native: Any) -> tuple[int, tuple[int, ...]]:
        size = native.element_size()
        return native.data_ptr(), tuple(size * stride for stride in native.stride())

    def dtype_of(self, native: Any) -> np.dtype[Any]:
        return _numpy_dtype(native.dtype)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        with self._active():
            return torch.empty(shape, dtype=_torch_dtype(dtype), device=self._place)

    def reinterpret(self, native: Any, dtype: np.dtype[Any]) -> Any:
        # A single element is contiguous at any stride, but `view` wants that to be 1.
        return native.as_strided(native.shape, (1,)).view(_torch_dtype(dtype))

    def assign(self, target: Any, source: Any) -> None:
        # Only in inference mode may a tensor that was made in it be written to.
        with self._active(), torch.inference_mode():
            if target.dtype is source.dtype:
                target, source = _signed(target), _signed(source)
            target.copy_(source)

    def apply(self, ufunc: np.ufunc, operands: Sequence[Any], out: Any) -> None:
        name = ufunc.__name__
        refusal = TypeError(f"PyTorch has no {name} for {out.dtype}: reduce these on the host")
        known = _WRAPPING | _EXTREMES | (set() if out.dtype in _SIGNED else _OTHERS)
        if name not in known:
            raise refusal
        with self._active(), torch.inference_mode():
            left, right = map(_signed, operands)
            if out.dtype in _SIGNED and name in _EXTREMES:
                sign = torch.iinfo(left.dtype).min  # With it flipped, signed order is unsigned.
                torch.bitwise_xor(
                    getattr(torch, name)(left ^ sign, right ^ sign), sign, out=_signed(out)
                )
                return
            try:
                getattr(torch, name)(left, right, out=_signed(out))
            except RuntimeError as error:
                if "not implemented" in str(error) or "not supported" in str(error):
                    raise refusal from error
                raise

    # PyTorch does not reuse pinned memory until the copies that it has seen use it are over.

    def upload(self, data: NDArray[np.uint8]) -> Any:
        with self._active():
            pinned = self._pinned(len(data))
            pinned.numpy()[:] = data
            return pinned.to(self._place, non_blocking=True)

    def download(self, native: Any) -> NDArray[np.uint8]:
        with self._active():
            data: NDArray[np.uint8] = (
                self._pinned(len(native)).copy_(native, non_blocking=True).numpy()
            )
        return data

    def _pinned(self, size: int) -> Any:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _signed(tensor: Any) -> Any:
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        return named_dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"tensors of dtype {dtype} are not supported") from None


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    found = getattr(torch, dtype_name(dtype), None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"PyTorch has no dtype {dtype}")
    return found
