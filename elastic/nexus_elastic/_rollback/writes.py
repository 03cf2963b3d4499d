"""The copies of what an attempt's calls have overwritten.

A step may reduce any number of arrays of its own making. To keep them all, each with its copy,
could take any amount of memory. So a copy is dropped when its array is freed, where that shows.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from nexus_trio.lowlevel import Array, GpuArray, footprint, is_tensor

from .._memory import allocation, assign, is_writable
from .copies import duplicate, save


class Writes:
    def __init__(self) -> None:
        self.undo: dict[Hashable, Callable[[], object]] = {}  # Oldest first.
        self._owners: dict[int, weakref.ref[Any] | None] = {}  # By the allocation's address.

    def note_use(self, array: Any) -> None:
        """Needless for a numpy array."""
        address = allocation(array)[0]
        if self._owner(address) is None:
            self._owners[address] = _watch_owner(array)

    def used(self) -> set[int]:
        """Without the allocations that have been freed: another array may lie there by now."""
        return {at for at, owner in self._owners.items() if owner is None or owner() is not None}

    def save(self, value: Any, array: Array, address: int) -> None:
        """Unless the same elements have been saved before."""
        key = (footprint(array).ctypes.data, array.shape, array.strides, array.itemsize)
        if key in self.undo:
            return
        owner = value if type(value) is np.ndarray and value.flags.owndata else self._owner(address)
        if owner is value:
            self._save_weakly(key, value, owner, lambda array: array)
        elif is_tensor(value) and owner is value.untyped_storage():
            empty, layout = value.new_empty(0), _layout(value)
            self._save_weakly(
                key, value, owner, lambda storage: empty.clone().set_(storage, *layout)
            )
        else:
            self.undo[key] = save(array.native if isinstance(array, GpuArray) else array)

    def _owner(self, address: int) -> Any:
        return (watch := self._owners.get(address)) and watch()

    def _save_weakly(
        self, key: Hashable, value: Any, owner: object, view: Callable[[Any], Any]
    ) -> None:
        """`view` makes `value` of its `owner` again."""
        copy, writes = duplicate(value), weakref.ref(self)  # A cycle would keep the copies alive.

        def forget(_: object) -> None:
            if (this := writes()) is not None:
                this.undo.pop(key, None)

        def put_back() -> None:
            if (alive := watch()) is not None and is_writable(target := view(alive)):
                assign(target, copy)

        watch = weakref.ref(owner, forget)
        self.undo[key] = put_back


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _watch_owner(array: Any) -> weakref.ref[Any] | None:
    """A reference to a tensor's storage, if that lives exactly as long as the memory.

    It may only borrow its memory, as from numpy, and then it cannot be resized. Nor
    can any once numpy has viewed it, so this must be asked before `as_array` does that.
    """
    is_own = is_tensor(array) and array.untyped_storage().resizable()
    return weakref.ref(array.untyped_storage()) if is_own else None
