"""`broadcast`."""

import operator
from typing import Any, TypeVar

from nexus_trio import Communicator
from nexus_trio.lowlevel import MAX_PAYLOAD, as_array, describe_array

from ._blocks import NOTHING, blocks, native

T = TypeVar("T")


async def broadcast(comm: Communicator, x: T, root: int = 0, *, tag: int = 0) -> T:
    """Copy the root's `x` into `x` on every other rank, and return `x`.

    If the call fails or is cancelled, `x` is undefined except at the root.

    Ranks report up a tree that they are there, and chunks stream down it. For p ranks and n bytes,
    a binomial tree takes 2 log p steps and its root sends n log p bytes. An array of p chunks or
    more goes down a chain instead: 2(p - 1) steps until the first chunk is through, and n bytes.
    """
    async with comm.open_call(tag) as call:
        size = call.size
        root = _check_root(root, size)
        array = as_array(x, writable=call.rank != root)
        await call.begin(f"broadcast({describe_array(array)}, root={root})")

        tree = _chain if array.nbytes >= size * MAX_PAYLOAD else _binomial
        above, below = tree((call.rank - root) % size, size)
        parent = None if above is None else (above + root) % size
        children = [(place + root) % size for place in below]
        for child in reversed(children):
            await call.recv(child, NOTHING)
        if parent is not None:
            await call.send(NOTHING, parent)

        length = MAX_PAYLOAD // array.itemsize
        is_root = parent is None
        for chunk in blocks(array, native(array.dtype), length, load=is_root, store=not is_root):
            if parent is not None:
                chunk[...] = await call.recv(parent, chunk)
            await call.send(chunk, *children)
    return x


def _check_root(root: Any, size: int) -> int:
    if isinstance(root, bool) or not hasattr(root, "__index__"):
        raise TypeError(f"root must be an int, not {type(root).__name__}")
    if not 0 <= root < size:
        raise ValueError(f"root must be from 0 to {size - 1}, but is {root}")
    return operator.index(root)


# A tree gives the parent and the children of a place, with the root at place 0.


def _chain(place: int, size: int) -> tuple[int | None, list[int]]:
    return (place - 1 if place else None), ([place + 1] if place + 1 < size else [])


def _binomial(place: int, size: int) -> tuple[int | None, list[int]]:
    """The child with the largest subtree comes first."""
    span = place & -place if place else 1 << (size - 1).bit_length()
    children = [place + (span >> shift) for shift in range(1, span.bit_length())]
    return (place - span if place else None), [child for child in children if child < size]
