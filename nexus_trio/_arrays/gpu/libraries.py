"""Recognises GPU arrays, and finds the library that will work on them."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..subclasses import is_instance
from .array import GpuArray, taken
from .stream import LEGACY_STREAM, Stream, until
from .tasks import adopt

if TYPE_CHECKING:
    from .cupy import CupyStream
    from .torch import TorchStream

LIBRARIES = ("cupy", "torch")

_DLPACK_CUDA = (2, 13)  # kDLCUDA and kDLCUDAManaged.


def is_on_gpu(value: Any) -> bool:
    if is_instance(value, "torch", "Tensor"):
        return bool(value.is_cuda)
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_CUDA
    return hasattr(value, "__cuda_array_interface__")


def view_gpu_array(value: Any) -> GpuArray:
    """For a value that `is_on_gpu`. Raises `TypeError`."""
    return taken(_view(value))


def empty_on_gpu(library: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """A `GpuArray` of that library on its current GPU, or None if this process has none."""
    kind = _load(library)
    return None if kind is None else taken(GpuArray._empty(kind(), shape, dtype))


def note_producers(arguments: Sequence[Any]) -> Callable[[], Awaitable[None]]:
    """For a call that another task or thread will make, where other streams may be current.

    Returns a function for the task that makes it. That gives the task the streams which are current
    now, so that its results come from their memory pools. Then it waits for the work which is now
    queued for the GPU arrays among `arguments`, and in the lists, tuples and dicts among them.
    """
    current = [kind(device) for kind, device in _current_gpus()]
    streams: dict[tuple[int, int], Stream] = {}
    for each in arguments:
        inside = each.values() if isinstance(each, dict) else each
        for value in inside if isinstance(each, list | tuple | dict) else (each,):
            if type(value) is np.ndarray:
                continue
            with suppress(Exception):  # It may be any object. If it is wrong, the call will say so.
                if is_on_gpu(value):
                    stream = _view(value)._stream
                    streams[stream.device, stream.handle] = stream
    events = [stream.record() for stream in streams.values()]

    async def wait() -> None:
        adopt(current)
        for event in events:
            await until(event)

    return wait


def note_current_gpu() -> Callable[[], None]:
    """For a call that another thread will make. Returns a function that selects this one's GPU.

    Each thread starts on GPU 0. There the call would make its arrays, and a context as well.
    """
    devices = _current_gpus()

    def select() -> None:
        for kind, device in devices:
            if device != kind.current_gpu():
                kind.select_gpu(device)

    return select


def _current_gpus() -> "list[tuple[type[CupyStream | TorchStream], int]]":
    """This thread's GPU, in each library that uses one."""
    devices = []
    for library in filter(sys.modules.get, LIBRARIES):
        with suppress(Exception):  # A library without a GPU, or too old, must not fail a host call.
            kind = _import(library)
            if (device := kind.current_gpu()) is not None:
                devices.append((kind, device))
    return devices


def _view(value: Any) -> GpuArray:
    if is_instance(value, "torch", "Tensor"):
        return GpuArray(*_import("torch").take(value))
    if is_instance(value, "cupy", "ndarray"):
        return GpuArray(*_import("cupy").take(value))
    by_use = sorted(LIBRARIES, key=lambda library: library not in sys.modules)
    if (kind := next(filter(None, map(_load, by_use)), None)) is None:
        raise TypeError(
            f"this {type(value).__name__} is in GPU memory, which takes CuPy or a CUDA build of "
            "PyTorch. Install one of them, or pass a copy in host memory."
        )
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return GpuArray(*kind.take(value))  # DLPack has the producer order the two streams.
    if interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask")
    address, read_only = interface["data"]
    names_its_stream = interface.get("version", 0) >= 3
    if not names_its_stream and hasattr(value, "__dlpack__"):
        # A library that is shown both protocols might take the one that orders nothing.
        only = SimpleNamespace(
            __dlpack__=value.__dlpack__, __dlpack_device__=value.__dlpack_device__
        )
        return GpuArray(*kind.take(only), writeable=not read_only)
    # Left to itself a library would block on the stream, or refuse memory that is read-only.
    plain = interface | {"data": (address, False), "stream": None}
    stream, native = kind.take(SimpleNamespace(__cuda_array_interface__=plain, owner=value))
    if 0 not in native.shape and stream.locate(native)[0] != address:
        raise TypeError(f"{stream.library} cannot view this {type(value).__name__} without a copy")
    if interface.get("stream") is not None:
        stream.follow(interface["stream"])
    elif not names_its_stream:  # Before version 3, producers were to use the default stream.
        stream.follow(LEGACY_STREAM)
    return GpuArray(stream, native, writeable=not read_only)


def _load(library: str) -> "type[CupyStream | TorchStream] | None":
    try:
        kind = _import(library)
    except ImportError:
        return None
    return kind if kind.has_gpu() else None


def _import(library: str) -> "type[CupyStream | TorchStream]":
    if library == "torch":
        from .torch import TorchStream

        return TorchStream
    from .cupy import CupyStream

    return CupyStream
