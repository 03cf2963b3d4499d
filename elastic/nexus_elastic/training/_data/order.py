"""Which sample is at each place of an epoch.

A checkpoint's position means nothing without these orders, so they must never change. They draw
only from the generator that numpy has frozen.
"""

import abc
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from nexus_trio.lowlevel import Array

LARGEST_TABLE = 2**22  # It takes 32 MiB.

_ROUNDS = 8


class Order(Protocol):
    def __getitem__(self, places: Array, /) -> Array: ...


class Replayed(abc.ABC):
    """An `order` that follows from that of the epoch before, so that checkpoints must hold it."""

    @abc.abstractmethod
    def position(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def seek(self, position: dict[str, Any] | None) -> None: ...


def frozen_generator(seed: int, *more: int) -> np.random.RandomState:
    return np.random.RandomState([seed % 2**32, seed // 2**32, *more])


def permutation(seed: int, epoch: int, size: int) -> Array:
    return frozen_generator(seed, epoch).permutation(size)


class Cipher:
    """A permutation that is computed place by place, and takes no memory.

    It is a Feistel network on the least even number of bits that will do. A result past the end is
    put through again until it is within ("cycle walking"), in under four passes on average.
    """

    def __init__(self, seed: int, epoch: int, size: int) -> None:
        self._size = size
        self._half = ((size - 1).bit_length() + 1) // 2
        self._keys = np.frombuffer(frozen_generator(seed, epoch).bytes(8 * _ROUNDS), "<u8")

    def __getitem__(self, places: Array) -> Array:
        values = self._encrypt(places.astype(np.uint64))
        while (outside := values >= self._size).any():
            values[outside] = self._encrypt(values[outside])
        return values.astype(np.int64)

    def _encrypt(self, values: Array) -> Array:
        mask = (1 << self._half) - 1
        left, right = values >> self._half, values & mask
        for key in self._keys:
            mixed = (right + key) * 0xBF58476D1CE4E5B9  # The multipliers are those of SplitMix64.
            mixed = (mixed ^ (mixed >> 29)) * 0x94D049BB133111EB
            left, right = right, left ^ ((mixed >> 32) & mask)
        return (left << self._half) | right


def own_order(order: Any, seed: int, epoch: int, size: int) -> Array:
    """The indices that the program's function or sampler gives for a dataset of that `size`."""
    if callable(order):
        order = order(epoch, np.random.default_rng([epoch, seed]))
    elif hasattr(order, "set_epoch"):
        order.set_epoch(epoch)
    if not isinstance(order, Iterable):
        raise TypeError(
            "order must be a sampler, a list of indices, or a function of (epoch, rng) that gives "
            f"one of those, not {type(order).__name__}"
        )
    given: Any = order if hasattr(order, "__array__") else list(order)
    if not len(given):
        raise ValueError(f"the order of epoch {epoch} is empty")
    if np.ndim(given[0]) or (indices := np.asarray(given)).dtype.kind not in "iu":
        raise TypeError(
            f"order must give one integer for each sample, but begins with {given[0]!r:.60}. Join "
            "any batches into one list: consecutive indices are trained on together."
        )
    if indices.min() < 0 or indices.max() >= size:
        bad = indices.min() if indices.min() < 0 else indices.max()
        raise ValueError(f"the order has the index {bad}, but the dataset has {size} samples")
    return indices.astype(np.int64)
