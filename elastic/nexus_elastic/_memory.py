"""What undoing a step and filling a joiner both need to know of numpy, PyTorch and CuPy arrays."""

import sys
from typing import Any

import numpy as np

from nexus_trio._internal import is_instance
from nexus_trio.lowlevel import is_tensor

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes}) | {
    np.dtype(code).type for code in "?bBhHiIlLqQefdgFDG"
}


def is_array(value: Any) -> bool:
    """Whether it is an array whose elements lie in memory of this process, at regular strides."""
    if isinstance(value, np.ndarray):
        return True
    if not is_tensor(value):
        return is_instance(value, "cupy", "ndarray")
    torch = sys.modules["torch"]
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.layout is torch.strided and not (value.is_meta or value.is_nested)


def has_grad(value: Any) -> bool:
    """Whether a backward pass would write to its ``grad``."""
    return is_tensor(value) and value.requires_grad and value.is_leaf


def allocation(array: Any) -> tuple[int, int]:
    """The address and size of the block of memory that an array is a view of.

    Views share it, also across `torch.from_numpy` of a whole array and `Tensor.numpy`.
    """
    while isinstance(array, np.ndarray):
        if not (isinstance(array.base, np.ndarray) or is_tensor(array.base)):
            return array.ctypes.data, array.nbytes
        array = array.base
    if is_tensor(array):
        storage = array.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    whole = array if array.base is None else array.base
    return whole.data.ptr, whole.nbytes


def is_whole(array: Any) -> bool:
    """Whether it takes up all of its allocation."""
    if isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        return array.nbytes == array.base.nbytes and is_whole(array.base)
    return bool(array.nbytes == allocation(array)[1])


def is_writable(array: Any) -> bool:
    """A broadcast or expanded view is not, since its elements share their memory."""
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        return False
    strides = array.stride() if is_tensor(array) else array.strides
    return all(stride or extent < 2 for stride, extent in zip(strides, array.shape, strict=True))


def assign(target: Any, source: Any) -> None:
    """Copy the elements. Autograd does not notice, so a graph that holds `target` stays usable."""
    if is_tensor(target):
        with sys.modules["torch"].inference_mode():  # Tensors that were made in it require it.
            target.data.copy_(source)
    else:
        target[...] = source
