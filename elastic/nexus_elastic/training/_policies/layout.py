"""How the gradients are cut into all-reduces.

A large one is summed from where the backward pass has left it, since to copy it would take half as
long as the sum. Small ones are packed. All results go into one buffer.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nexus_trio import Communicator
from nexus_trio.lowlevel import Array

from .flat import Flat

# In elements. On one host a piece is summed and measured in one go, while it is in the cache.
# Between hosts each call costs round trips, so a bucket is larger, and is one piece.
PIECE = 2**20
_BUCKET_ON_ONE_HOST, _BUCKET_BETWEEN_HOSTS = 2**18, 2**22


class Bucket(NamedTuple):
    """One large gradient, or several small ones."""

    names: list[str]
    total: Array


class _Setting(NamedTuple):
    is_one_host: bool
    ranks: int  # 1, 2, or 3 for more. A rank without a peer has no shared memory either.


class Layout:
    """For gradients in the shapes of `arrays`.

    Attributes:
        buckets: In the order in which a backward pass usually fills them: last first.
    """

    def __init__(self, arrays: Mapping[str, Array], comm: Communicator | None) -> None:
        self.names = list(arrays)
        self._setting = _setting_of(comm)
        full = _BUCKET_ON_ONE_HOST if self._setting.is_one_host else _BUCKET_BETWEEN_HOSTS
        groups = _grouped(arrays, full)
        self.total = Flat({name: arrays[name] for names in groups for name in names}, comm)
        self.buckets: list[Bucket] = []
        stop = 0
        for names in groups:
            start, stop = stop, stop + sum(arrays[name].size for name in names)
            self.buckets.append(Bucket(names, self.total.array[start:stop]))
        self.buckets.reverse()
        packed = max((each.total.size for each in self.buckets if len(each.names) > 1), default=0)
        self._packed = np.empty(packed, self.total.array.dtype)

    def suits(self, names: Sequence[str], comm: Communicator) -> bool:
        return names == self.names and _setting_of(comm) == self._setting

    def pieces(
        self, bucket: Bucket, gradients: Mapping[str, Array]
    ) -> Iterator[tuple[Array, Array, str]]:
        """The terms, the total and the algorithm of each all-reduce. A missing gradient is 0."""
        terms, total = self._terms(bucket, gradients), bucket.total
        is_one_host, size = self._setting
        length = PIECE if is_one_host else max(total.size, 1)
        # Two ranks would swap copies, which is slower where the result does not replace the terms.
        is_direct = is_one_host and size == 2 and total.size >= _BUCKET_ON_ONE_HOST
        for start in range(0, total.size, length):
            piece = slice(start, start + length)
            yield terms[piece], total[piece], "direct" if is_direct else "auto"

    def _terms(self, bucket: Bucket, gradients: Mapping[str, Array]) -> Array:
        (first, *others), total = bucket
        if not others and first in gradients:
            return np.ascontiguousarray(gradients[first], total.dtype).reshape(-1)
        terms, start = self._packed[: total.size] if others else np.empty_like(total), 0
        for name in bucket.names:
            part = self.total.parts[name]
            terms[start : start + part.size].reshape(part.shape)[...] = gradients.get(name, 0)
            start += part.size
        return terms


def _grouped(arrays: Mapping[str, Array], full: int) -> list[list[str]]:
    """Small ones share a group even across large ones, or each bias would take a call of its own.
    A group stands where its first member does."""
    groups: list[list[str]] = []
    small, size = list[str](), full
    for name, each in arrays.items():
        if each.size >= full:
            groups.append([name])
            continue
        if size >= full:
            groups.append(small := [])
            size = 0
        small.append(name)
        size += each.size
    return groups


def _setting_of(comm: Communicator | None) -> _Setting:
    if comm is None:
        return _Setting(True, 0)
    return _Setting(len({member.host for member in comm.members}) == 1, min(comm.size, 3))
