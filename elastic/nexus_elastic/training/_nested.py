"""Samples, batches and states are arrays inside dicts, lists and tuples. This walks them."""

import copy
import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from nexus_trio._internal import REGISTERED, Builder, take_apart
from nexus_trio.lowlevel import Array, as_array, is_tensor, to_tensor


def map_leaves(fn: Callable[[Any], Any], value: Any, whole: Container[type] = ()) -> Any:
    """Containers keep their types. Those of the `whole` types count as leaves."""
    if type(value) in whole:
        return fn(value)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_leaves(fn, item, whole)
        return mapped
    if isinstance(value, list | tuple):
        return _like(value, (map_leaves(fn, item, whole) for item in value))
    return fn(value)


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each with its path, such as ``['x'][0]``, in the order of `map_leaves`."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{path}[{key!r}]")
    else:
        yield path, value


def copy_arrays(value: Any) -> Any:
    """New containers and dataclasses, with a copy of each array. Other leaves are shared."""
    return map_leaves(_copy_array, value)


def snapshot(value: Any, copy_array: Callable[[Array], Array] = np.ndarray.copy) -> Any:
    """A copy of a state that shares nothing with it, and has all its tensors on the host."""

    def copy_leaf(leaf: Any) -> Any:
        if type(leaf) in REGISTERED:
            name, head, items = take_apart(leaf)
            return Builder().build(name, head, snapshot(list(items), copy_array))
        if is_tensor(leaf):
            return to_tensor(copy_array(as_array(on_host(leaf))))
        return copy_array(leaf) if isinstance(leaf, np.ndarray) else copy.deepcopy(leaf)

    return map_leaves(copy_leaf, value, REGISTERED)


def on_host(value: Any) -> Any:
    """With every tensor dense, on the host and outside autograd. It copies only for that."""

    def move(leaf: Any) -> Any:
        if type(leaf) in REGISTERED:  # Its tensors move as it is encoded.
            return leaf
        return leaf.detach().to_dense().cpu() if is_tensor(leaf) else leaf

    return map_leaves(move, value, REGISTERED)


def _copy_array(leaf: Any) -> Any:
    if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        leaf = copy.copy(leaf)
        for field in dataclasses.fields(leaf):
            object.__setattr__(leaf, field.name, copy_arrays(getattr(leaf, field.name, None)))
    if is_tensor(leaf):
        return leaf.clone()
    return leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf


def stack(samples: list[Any]) -> Any:
    """Make a batch of numpy arrays, with the structure of one sample."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: stack([each[key] for each in samples]) for key in first}
    if isinstance(first, list | tuple):
        return _like(first, (stack(list(column)) for column in zip(*samples, strict=True)))
    return samples if isinstance(first, str | bytes) else np.stack(samples)


def unstack(batch: Any, size: int) -> list[Any]:
    """The inverse of `stack`, for tensors too."""
    if isinstance(batch, Mapping):
        rows = zip(*(unstack(column, size) for column in batch.values()), strict=True)
        return [dict(zip(batch, row, strict=True)) for row in rows]
    if isinstance(batch, list | tuple) and not isinstance(batch[0], str | bytes | int | float):
        rows = zip(*(unstack(column, size) for column in batch), strict=True)
        return [_like(batch, row) for row in rows]
    if not hasattr(batch, "__len__") or len(batch) != size:
        raise ValueError(
            f"a batch of {size} cannot be cut into samples: it holds a {type(batch).__name__} "
            "that is not of that length"
        )
    return list(batch)


def _like(sequence: list[Any] | tuple[Any, ...], items: Iterable[Any]) -> Any:
    return getattr(sequence, "_make", type(sequence))(list(items))  # Named tuples have `_make`.
