"""Every call to the CUDA driver, each as thin as it can be. Addresses and events are ints.

Apart from `why_unavailable`, all are made inside `using`. Those that say so may wait for the GPU,
and belong in a thread. A failure is an `OSError`.
"""

import ctypes
import functools
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_HANDLE_SIZE = 64  # CU_IPC_HANDLE_SIZE
_LEGACY_STREAM = 1  # CU_STREAM_LEGACY. What 0 means depends on how cuda-bindings is set up.


def why_unavailable() -> str | None:
    """This neither imports cuda-bindings nor initialises the driver, which would rule out forks."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver: libcuda.so.1 cannot be loaded"
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        return "cuda-bindings is not installed: pip install 'nexus-trio[cuda]'"
    return None


@functools.cache
def _cuda() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise OSError(f"cuda-bindings cannot be imported: {error}") from error
    return driver


def _call(name: str, *arguments: object) -> Any:
    try:
        status, *results = getattr(_cuda(), name)(*arguments)
    except RuntimeError as error:  # The driver, or this function of it, is missing.
        raise OSError(f"{name} failed: {error}") from error
    if status != _cuda().CUresult.CUDA_SUCCESS:
        raise OSError(f"{name} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def _primary_context(device: int) -> Any:
    """The one that PyTorch and CuPy use. Like them, this never lets go of it."""
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device))


@contextmanager
def using(device: int) -> Iterator[None]:
    """The first use of a device may wait."""
    _call("cuCtxPushCurrent", _primary_context(device))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


# Memory. All of these but `copy` may wait.


def allocate(size: int) -> int:
    return int(_call("cuMemAlloc", size))


def free(address: int) -> None:
    """Every other process must have closed it."""
    _call("cuMemFree", address)


def export_memory(address: int) -> bytes:
    """`address` is one that `allocate` gave, with no offset."""
    return _to_bytes(_call("cuIpcGetMemHandle", address))


def open_memory(handle: bytes) -> int:
    """Not in the process that exported it. It fails between GPUs that have no peer access."""
    flags = _cuda().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    return int(_call("cuIpcOpenMemHandle", _fill(_cuda().CUipcMemHandle(), handle), int(flags)))


def close_memory(address: int) -> None:
    _call("cuIpcCloseMemHandle", address)


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Queue a copy between two places in GPU memory."""
    _call("cuMemcpyAsync", target, source, size, stream or _LEGACY_STREAM)


# Events


def create_event(*, interprocess: bool) -> int:
    flags = _cuda().CUevent_flags
    shared = flags.CU_EVENT_INTERPROCESS if interprocess else 0
    return int(_call("cuEventCreate", int(flags.CU_EVENT_DISABLE_TIMING | shared)))


def destroy_event(event: int) -> None:
    """For one that was opened too. An exported one must be in use in no other process."""
    _call("cuEventDestroy", event)


def export_event(event: int) -> bytes:
    return _to_bytes(_call("cuIpcGetEventHandle", event))


def open_event(handle: bytes) -> int:
    return int(_call("cuIpcOpenEventHandle", _fill(_cuda().CUipcEventHandle(), handle)))


def record(event: int, stream: int) -> None:
    """Both belong to the device in use."""
    _call("cuEventRecord", event, stream or _LEGACY_STREAM)


def is_done(event: int) -> bool:
    """Whether the work before its last `record` has finished. True if there has been none."""
    results = _cuda().CUresult
    (status,) = _cuda().cuEventQuery(event)
    if status not in (results.CUDA_SUCCESS, results.CUDA_ERROR_NOT_READY):
        raise OSError(f"cuEventQuery failed with {status.name}")
    return bool(status == results.CUDA_SUCCESS)


# Not every release of cuda-bindings shows a handle's `reserved` field, but all give its address.


def _to_bytes(handle: Any) -> bytes:
    return ctypes.string_at(handle.getPtr(), _HANDLE_SIZE)


def _fill(handle: Any, contents: bytes) -> Any:
    if len(contents) != _HANDLE_SIZE:
        raise OSError(f"an IPC handle has {_HANDLE_SIZE} bytes, not {len(contents)}")
    ctypes.memmove(handle.getPtr(), contents, _HANDLE_SIZE)
    return handle
