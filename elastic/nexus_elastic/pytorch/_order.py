"""The order in which a `DataLoader` would give its samples to one process."""

import copy
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from ..training._data.order import Replayed
from ..training._data.watch import attributes
from ..training._digest import digest
from ..training._models.generators import Generators
from ..training._nested import copy_arrays

_DATA = (int, float, list, dict, np.ndarray, torch.Tensor)


class LoaderOrder(Replayed):
    """A sampler draws from generators, and may count or shuffle in its own attributes. So its
    *position* is what those were as an epoch began, and each draw from that gives the same order.
    The first position is that of rank 0's script.

    Attributes:
        replicas: Among how many ranks the script's `DistributedSampler` has shared the samples.
    """

    def __init__(self, loader: Any) -> None:
        batches = loader.batch_sampler
        self._loader = loader
        self._gives_batches = batches is not None and type(batches) is not BatchSampler
        sampler = loader.sampler if batches is None else batches
        sampler = batches.sampler if type(batches) is BatchSampler else sampler
        self.replicas = sampler.num_replicas if isinstance(sampler, DistributedSampler) else None
        self._sampler = sampler = _for_one_process(sampler) if self.replicas else sampler
        owned = [value for _, value in attributes([sampler])]
        found = [random, np.random, torch.default_generator, loader.generator, *owned]
        self._generators = Generators(("", each) for each in found)
        self._start = self._position(0, {})
        self._next: dict[str, Any] | None = None

        self.batch_size: int = getattr(batches, "batch_size", 1)
        self.drop_last: bool = type(batches) is BatchSampler and batches.drop_last
        if self._gives_batches:
            self.batch_size = max(map(len, self._draw()), default=1)
            self._generators.restore(self._start["generators"])

    def position(self) -> dict[str, Any]:
        return self._start

    def seek(self, position: dict[str, Any] | None) -> None:
        """One that was another kind of sampler's is of no use."""
        if position and _kinds(position) == _kinds(self._start):
            self._start, self._next = position, None

    def __call__(self, epoch: int, rng: object) -> list[Any]:
        while self._start["epoch"] < epoch:
            if self._next is None:
                self._draw()
            self.seek(self._next)
        return self._joined(self._draw()) if self._gives_batches else self._draw()

    def _position(self, epoch: int, changed: dict[str, Any]) -> dict[str, Any]:
        return {"epoch": epoch, "generators": self._generators.states(), "attributes": changed}

    def _draw(self) -> list[Any]:
        """The order of the epoch of `_start`."""
        loader, sampler = self._loader, self._sampler
        epoch, changed = self._start["epoch"], self._start["attributes"]
        self._generators.restore(self._start["generators"])
        for name, value in changed.items():
            setattr(sampler, name, copy_arrays(value))
        for each in (sampler, getattr(sampler, "sampler", None)):
            if set_epoch := getattr(each, "set_epoch", None):
                set_epoch(epoch)
        if not (epoch and loader.persistent_workers):  # It first draws a seed for its workers.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        before = copy_arrays(self._data())
        order = list(sampler)
        after = self._data()
        changed = {n: x for n, x in before.items() if digest(x) != digest(after.get(n))} | changed
        self._start = self._start | {"attributes": changed}
        self._next = self._position(epoch + 1, {n: copy_arrays(after.get(n)) for n in changed})
        return order

    def _data(self) -> dict[str, Any]:
        """The attributes that iterating might change. PyTorch's own samplers have none."""
        if type(self._sampler).__module__.startswith("torch."):
            return {}
        return {
            name: value
            for name, value in getattr(self._sampler, "__dict__", {}).items()
            if isinstance(value, _DATA) and value is not self._loader.dataset
        }

    def _joined(self, batches: Iterable[Any]) -> list[Any]:
        *sizes, last = [len(each) for each in batches] or [0]
        if set(sizes) - {self.batch_size} or last > self.batch_size:
            raise ValueError(
                "the loader's batch_sampler gives batches of different sizes, but an update always "
                "has global_batch samples. Only an epoch's last batch may be smaller."
            )
        return [index for batch in batches for index in batch]


def _for_one_process(sampler: Any) -> Any:
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(sampler.dataset)
    return whole


def _kinds(position: dict[str, Any]) -> list[type]:
    return list(map(type, position["generators"]))
