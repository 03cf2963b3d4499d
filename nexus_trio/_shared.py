"""`shared_zeros`: arrays that the other ranks of a host can read where they lie."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike

from ._arrays.dtypes import check_dtype
from ._arrays.host import Array
from ._communicator import Communicator
from ._engine.worlds.group import Group

_allocations = WeakValueDictionary[int, Array]()  # By their ids.


def shared_zeros(comm: Communicator, shape: int | Sequence[int], dtype: DTypeLike = float) -> Array:
    """As `numpy.zeros`, in memory that this rank's peers on `shm` can read where it lies.

    Collectives on such an array, or on a contiguous view or a tensor of it, save a copy of all
    that they send within the host. Peers only read it, and only during such a call. It sends
    nothing, and each rank may choose for itself. Without a peer on `shm` it is a plain array.

    Raises:
        TypeError: If `dtype` holds objects.
        trio.ClosedResourceError: If `comm` is closed.
    """
    return _allocate(comm, shape, dtype, is_inherited=True)


def shared_scratch(comm: Communicator, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
    """As `shared_zeros`, but a fork does not pay for a copy: the child may find zeros."""
    return _allocate(comm, shape, dtype, is_inherited=False)


def _allocate(
    comm: Communicator, shape: int | Sequence[int], dtype: DTypeLike, *, is_inherited: bool
) -> Array:
    if not hasattr(comm, "open_call"):
        raise TypeError(f"the first argument must be a communicator, not {type(comm).__name__}")
    plain = np.zeros(shape, dtype)  # It checks both, and takes no memory until it is used.
    check_dtype(plain.dtype)
    if isinstance(comm, Group):
        comm.check_open()
        for peer in comm.others if plain.nbytes else ():
            if (memory := peer.driver.allocate_shared(plain.nbytes, is_inherited)) is not None:
                _allocations[id(memory)] = memory
                return memory.view(plain.dtype).reshape(plain.shape)
    return plain


def is_shared(array: Array) -> bool:
    """Whether a numpy array lies in one from `shared_zeros`."""
    return any(np.may_share_memory(array, each) for each in list(_allocations.values()))
