"""The `Source` of a dataset that has a length, and is read by index."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from nexus_trio._internal import is_instance
from nexus_trio.lowlevel import is_tensor

from .._digest import digest
from .._models.generators import Generators
from .._nested import copy_arrays, unstack
from .._options import Options
from .ledger import Spans
from .order import LARGEST_TABLE, Cipher, Order, Replayed, own_order, permutation
from .source import Rows, Single
from .watch import attributes

# A probe covers all of an array up to so many bytes, in blocks, and all of a short list. Of any
# other dataset it takes a few samples.
_WHOLE_ARRAY, _BLOCKS, _WHOLE_LIST, _PROBES = 2**28, 256, 4096, 64
_MOST_NAMED = 256
_ABSTRACT = "Dataset.__getitem__"


def dataset_size(dataset: Any) -> int:
    can_read = hasattr(dataset, "get_batch") or hasattr(dataset, "__getitem__")
    is_stream = is_instance(dataset, "torch.utils.data", "IterableDataset")
    if is_stream or not (can_read and hasattr(dataset, "__len__")):
        raise TypeError(
            "a dataset must have __len__, and __getitem__ or get_batch(indices). This is a "
            f"{type(dataset).__name__}. If it can be iterated again and again, pass "
            "Shards([dataset], iter)."
        )
    if not (size := len(dataset)):
        raise ValueError("the dataset is empty")
    return size


def read_samples(dataset: Any, indices: list[int]) -> list[Any]:
    # PyTorch's base class has one that only raises.
    is_abstract = getattr(getattr(dataset, "__getitem__", None), "__qualname__", "") == _ABSTRACT
    if hasattr(dataset, "__getitem__") and not (is_abstract and hasattr(dataset, "get_batch")):
        return [dataset[index] for index in indices]
    return unstack(dataset.get_batch(list(indices)), len(indices))


class Indexed:
    """Without `options` the samples come in their own order, as validation takes them."""

    def __init__(self, dataset: Any, options: Options | None, generators: Generators) -> None:
        self.dataset = dataset
        self._length = dataset_size(dataset)
        self._options = options
        self._generators = generators
        self._order: Order | None = None
        self.size = self._length * (options.augment if options else 1)
        self._has_table = self.size <= LARGEST_TABLE
        if options is not None and options.order is not None:
            if options.augment != 1:
                raise ValueError("augment cannot go with an order: repeat the indices in that")
            self.size = len(first := self._own_order(options, 0))
            if not np.array_equal(first, self._own_order(options, 0)):
                raise ValueError(
                    "`order` has given two orders for one epoch, so no resume could follow it. "
                    "Draw from the generator that it is given, or from a global one."
                )

    def own_size(self) -> int:
        return self.size

    def settings(self) -> dict[str, Any]:
        assert self._options is not None
        own = {} if self._options.order is None else {"length of the order": self.size}
        options = self._options
        return {
            "seed": options.seed,
            "dataset size": self._length,
            "augment": options.augment,
        } | own

    def _own_order(self, options: Options, epoch: int) -> Any:
        own = self._generators.apart_from(x for _, x in attributes([options.order]))
        for generators in (self._generators, own):  # A sampler may draw from any of them.
            generators.seed_without_entropy(options.seed, "order", epoch)
        return own_order(options.order, options.seed, epoch, self._length)

    def prepare(self, epoch: int) -> bytes:
        self._order = None  # So that two tables are never held at once.
        if (options := self._options) is None:
            return b""
        if options.order is None:
            kind = permutation if self._has_table else Cipher
            self._order = kind(options.seed, epoch, self.size)
            return b""
        self._order = order = self._own_order(options, epoch)
        if len(order) != self.size:
            raise ValueError(
                f"the order has {len(order)} indices in epoch {epoch}, but had {self.size} at "
                "first. Every epoch must have as many, since the schedule counts on that."
            )
        return digest(order)

    def read(self, spans: Spans, left_out: Collection[int], *, whole: bool) -> Rows:
        indices, repeats = self._locate(spans, left_out)
        if whole and indices and hasattr(self.dataset, "get_batch"):
            return Rows(indices, repeats, batch=self.dataset.get_batch(list(indices)))
        return self._rows(indices, repeats)

    def one_by_one(self, spans: Spans, left_out: Collection[int]) -> Iterator[Single]:
        for index, repeat in zip(*self._locate(spans, left_out), strict=True):
            yield index, partial(self._rows, [index], [repeat])

    def _rows(self, indices: list[int], repeats: list[int]) -> Rows:
        has_loader = self._options is not None and self._options.data_loader is not None
        if indices and has_loader and getattr(self.dataset, "__getitems__", None):
            return Rows(indices, repeats, self.dataset.__getitems__(list(indices)))
        return Rows(indices, repeats, read_samples(self.dataset, indices) if indices else [])

    def _locate(self, spans: Spans, left_out: Collection[int]) -> tuple[list[int], list[int]]:
        """The indices and the repeats."""
        places = np.concatenate([np.arange(start, stop) for start, stop in spans])
        numbers = places if self._order is None else self._order[places]
        if left_out:
            numbers = numbers[~np.isin(numbers % self._length, list(left_out))]
        repeats, indices = np.divmod(numbers, self._length)
        return indices.tolist(), repeats.tolist()

    def probe(self, *, thorough: bool) -> list[Any]:
        dataset, length = self.dataset, self._length
        is_tuple = type(dataset).__name__ == "TensorDataset" and hasattr(dataset, "tensors")
        arrays = dataset.tensors if is_tuple else [dataset]
        is_whole = all(type(each) is np.ndarray or is_tensor(each) for each in arrays)
        if thorough and is_whole and sum(each.nbytes for each in arrays) <= _WHOLE_ARRAY:
            step = -(-length // _BLOCKS)
            return [[x[start : start + step] for x in arrays] for start in range(0, length, step)]
        is_short = thorough and type(dataset) in (list, tuple) and length <= _WHOLE_LIST
        count, samples = length if is_short else min(length, _PROBES), list[Any]()
        for index in (number * (length - 1) // max(count - 1, 1) for number in range(count)):
            samples.append(None)
            with suppress(Exception):  # It is named when its turn comes.
                (samples[-1],) = copy_arrays(read_samples(dataset, [index]))
        return samples

    def describe(self, indices: Sequence[int]) -> str:
        named = ", ".join(map(str, sorted(indices)[:_MOST_NAMED]))
        more = ", ..." if len(indices) > _MOST_NAMED else ""
        return f"sample{'s' if len(indices) != 1 else ''} {named}{more}"

    def state_dict(self) -> dict[str, Any]:
        order = self._options and self._options.order
        position = {"sampler": order.position()} if isinstance(order, Replayed) else {}
        return {"table": self._has_table} | position

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._has_table = state["table"]
        if isinstance(order := self._options and self._options.order, Replayed):
            order.seek(state.get("sampler"))
