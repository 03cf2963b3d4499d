"""The `Compressor` protocol, and the compressors that come with it."""

import math
import numbers
from typing import Any, Protocol

import attrs
import numpy as np

from nexus_trio.lowlevel import Array


class Compressor(Protocol):
    """A lossy code for flat arrays of float32 or wider floats. Use one object for each array.

    `all_reduce_compressed` keeps in `residual` what the code has left out so far, and adds it to
    the next input. So nothing is lost, only late.
    """

    residual: Array | None

    def compress(self, values: Array) -> Any:
        """Return a payload: anything that `Communicator.send` takes. Leave `values` as it is."""

    def add_to(self, total: Array, payload: Any) -> None:
        """Add the values for which any rank's payload stands to `total`."""


def _check_fraction(compressor: object, field: object, fraction: float) -> None:
    if not isinstance(fraction, numbers.Real):
        raise TypeError(f"fraction must be a number, not {type(fraction).__name__}")
    if not 0 < float(fraction) <= 1:
        raise ValueError(f"fraction must be above 0 and at most 1, but is {fraction}")


def _check_seed(compressor: object, field: object, seed: int) -> None:
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an int, not {type(seed).__name__}")
    if int(seed) < 0:
        raise ValueError(f"seed must be at least 0, but is {seed}")


def _count(fraction: float, length: int) -> int:
    return min(length, math.ceil(round(fraction * length, 6)) or 1)


@attrs.define(eq=False)
class TopK:
    """Sends the `fraction` of the values that is largest in magnitude, with their indices."""

    fraction: float = attrs.field(validator=_check_fraction)
    residual: Array | None = attrs.field(default=None, init=False, repr=False)

    def compress(self, values: Array) -> Any:
        skipped = len(values) - _count(self.fraction, len(values))
        order = np.argpartition(np.abs(values), skipped) if skipped else np.arange(len(values))
        indices = order[skipped:]
        return indices.astype(np.min_scalar_type(len(values))), values[indices]

    def add_to(self, total: Array, payload: Any) -> None:
        indices, values = payload
        total[indices] += values


@attrs.define(eq=False)
class RandomK:
    """Sends a random `fraction` of the values. `seed` and a count stand for their indices."""

    fraction: float = attrs.field(validator=_check_fraction)
    seed: int = attrs.field(default=0, kw_only=True, validator=_check_seed)
    residual: Array | None = attrs.field(default=None, init=False, repr=False)
    _calls: int = attrs.field(default=0, init=False, repr=False)

    def compress(self, values: Array) -> Any:
        self._calls += 1
        seed = [self.seed, self._calls]
        return seed, values[self._choose(seed, len(values), _count(self.fraction, len(values)))]

    def add_to(self, total: Array, payload: Any) -> None:
        seed, values = payload
        total[self._choose(seed, len(total), len(values))] += values

    @staticmethod
    def _choose(seed: list[int], length: int, count: int) -> Array:
        return np.random.default_rng(seed).choice(length, count, replace=False, shuffle=False)


@attrs.define(eq=False)
class Quantize8:
    """Sends each value as one byte, with a scale for every 256 of them."""

    residual: Array | None = attrs.field(default=None, init=False, repr=False)

    def compress(self, values: Array) -> Any:
        groups = np.pad(values, (0, -len(values) % 256)).reshape(-1, 256)
        limit = np.nextafter(np.finfo(values.dtype).max / 127, 0)  # 127 of these are finite.
        scales = np.minimum(np.abs(groups).max(axis=1, keepdims=True) / 127, limit)
        levels = np.divide(groups, scales, out=np.zeros_like(groups), where=scales > 0)
        return scales, np.rint(levels).clip(-127, 127).astype(np.int8)

    def add_to(self, total: Array, payload: Any) -> None:
        scales, levels = payload
        total += (levels * scales).ravel()[: len(total)]
