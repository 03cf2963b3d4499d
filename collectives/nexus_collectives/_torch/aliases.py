"""The tensors and arrays that stand for the caller's during a call, on the same memory."""

import ctypes
import functools
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils import dlpack

from nexus_trio.lowlevel import as_array


def bare(value: Any) -> Any:
    """A tensor, or each in a list, as a plain one.

    The collectives refuse subclasses. But PyTorch's calls work on the bare elements, on any
    backend. On the CPU it has a storage of its own too, since one that numpy has viewed can never
    be resized again, and FSDP resizes its own all the time.
    """
    if isinstance(value, list | tuple):
        return list(map(bare, value))
    if not isinstance(value, torch.Tensor):
        return value
    if type(value) is not torch.Tensor:
        if type(value).__name__ == "AsyncCollectiveTensor":
            return bare(value.wait())
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return value  # It has no memory of its own, as a DTensor has none, and will be refused.
        value = value.detach().as_subclass(torch.Tensor)
    if value.is_cpu and value.layout == torch.strided and not (value.is_conj() or value.is_neg()):
        if not value.untyped_storage().nbytes() and value.numel():
            raise ValueError("the tensor's storage has been freed")
        with suppress(BufferError, RuntimeError):  # The call will say what is wrong with it.
            # Detached, it keeps the storage even if the caller's tensor is given other `data`.
            return dlpack.from_dlpack(dlpack.to_dlpack(value.detach()))
    return value


def as_host_array(tensor: torch.Tensor) -> Any:
    """A numpy array where one will do, since only those have persistent requests."""
    alias = bare(tensor)
    with suppress(TypeError):
        return alias if alias.is_cuda else as_array(alias)
    return alias


def borrow(tensor: torch.Tensor) -> Any:
    """As `as_host_array` in a tenth of the time, or None. It does not keep the memory alive, and
    so is only for a call that ends before its caller goes on."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return None
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    try:
        has_memory = tensor.untyped_storage().nbytes()
        return _view(tensor.data_ptr(), tensor.shape, tensor.dtype) if has_memory else None
    except (RuntimeError, TypeError):  # It has no storage, or a dtype that numpy lacks.
        return None


@functools.lru_cache(maxsize=256)
def _view(address: int, shape: torch.Size, dtype: torch.dtype) -> Any:
    ours = as_array(torch.empty(0, dtype=dtype, device="cpu")).dtype
    memory = (ctypes.c_char * (shape.numel() * dtype.itemsize)).from_address(address)
    return np.ndarray(tuple(shape), ours, memory)
