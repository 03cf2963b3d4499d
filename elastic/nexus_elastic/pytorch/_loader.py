"""What training takes from the program's `DataLoader`, and what the program gets in its place."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ..training import Shards
from ._order import LoaderOrder


def read_loader(loader: Any) -> tuple[Any, dict[str, Any]]:
    """The dataset, and the options of `open_worker` that do as the loader does."""
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise TypeError(
            f"a {type(loader).__name__} has an __iter__ of its own, which would be passed over. "
            "Use a plain DataLoader, and do the rest in its collate_fn or in the loop."
        )
    dataset, collate = loader.dataset, loader.collate_fn
    if isinstance(dataset, IterableDataset):
        dataset = Shards([dataset], iter, shuffle=0)
    order = None if isinstance(dataset, Shards) else LoaderOrder(loader)
    return dataset, {
        "data_loader": loader,
        "order": order,
        "batch_size": order.batch_size if order else loader.batch_size or 1,
        "drop_last": order.drop_last if order else loader.drop_last,
        "collate_fn": partial(_convert, collate) if loader.batch_sampler is None else collate,
        "num_workers": loader.num_workers,
        "prefetch": loader.prefetch_factor or 0,
    }


def _convert(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    """Without a batch size, each item of the dataset is a batch, and counts as one sample."""
    return convert(samples[0])


class PreparedLoader:
    """Its length is the number of updates in an epoch. Other attributes are the `DataLoader`'s."""

    def __init__(
        self, loader: Any, batches: Callable[[], Iterator[Any] | None], length: Callable[[], int]
    ) -> None:
        self._loader = loader
        self._batches = batches
        self._length = length

    def __iter__(self) -> Iterator[Any]:
        return self._batches() or iter(self._loader)

    def __len__(self) -> int:
        return self._length()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)
