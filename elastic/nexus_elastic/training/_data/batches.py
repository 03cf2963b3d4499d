"""From places in an epoch to a batch."""

from typing import Any

import numpy as np
import trio

from nexus_trio.lowlevel import Array

from .._models.replica import Replica
from .._nested import unstack
from .._options import Options
from .._values import Batch
from .ledger import Spans


def permutation(seed: int, epoch: int, size: int) -> Array:
    """Checkpoints depend on this order, so it comes from the generator that numpy has frozen."""
    return np.random.RandomState([seed % 2**32, seed // 2**32, epoch]).permutation(size)


def dataset_size(dataset: Any) -> int:
    can_read = hasattr(dataset, "get_batch") or hasattr(dataset, "__getitem__")
    if not (can_read and hasattr(dataset, "__len__")):
        raise TypeError(
            "a dataset must have __len__, and __getitem__ or get_batch(indices). This is a "
            f"{type(dataset).__name__}."
        )
    if not (size := len(dataset)):
        raise ValueError("the dataset is empty")
    return size


def read_samples(dataset: Any, indices: list[int]) -> list[Any]:
    if hasattr(dataset, "__getitem__"):
        return [dataset[index] for index in indices]
    return unstack(dataset.get_batch(indices), len(indices))


class Loader:
    """One thread at a time uses it."""

    def __init__(self, dataset: Any, replica: Replica, options: Options) -> None:
        self.size = dataset_size(dataset)
        self._dataset = dataset
        self._replica = replica
        self._options = options
        self._orders: dict[int, Array] = {}

    @trio.lowlevel.disable_ki_protection
    def load(self, epoch: int, spans: Spans) -> Batch:
        options, order = self._options, self._order(epoch)
        places = np.concatenate([order[start:stop] for start, stop in spans])
        repeats, indices = (each.tolist() for each in np.divmod(places, self.size))
        if hasattr(self._dataset, "get_batch") and not (options.transform or options.collate_fn):
            data = self._dataset.get_batch(list(indices))
        else:
            samples = read_samples(self._dataset, indices)
            if options.transform is not None:
                samples = [
                    options.transform(sample, np.random.default_rng([*key, epoch, options.seed]))
                    for sample, *key in zip(samples, indices, repeats, strict=True)
                ]
            data = (options.collate_fn or self._replica.collate)(samples)
        return Batch(self._replica.place(data), indices)

    def _order(self, epoch: int) -> Array:
        if epoch not in self._orders:  # Prefetching may run one epoch ahead.
            self._orders = {e: order for e, order in self._orders.items() if e == epoch - 1}
            places = self.size * self._options.augment
            self._orders[epoch] = permutation(self._options.seed, epoch, places)
        return self._orders[epoch]
