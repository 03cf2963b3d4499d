"""The timing loop. It knows no library, so that every library can be timed by the same code."""

import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from nexus_trio.lowlevel import Array

# Given an array, returns the call that sums it over all ranks in place.
Prepare = Callable[[Array], Callable[[], Awaitable[object]]]

_BATCHES = 5
_CHECK_BLOCK = 2**20


async def time_all_reduce(
    prepare: Prepare, rank: int, size: int, nbytes: int, dtype: np.dtype[Any], seconds: float
) -> float:
    """Seconds per call: the median over batches of back-to-back calls, as the slowest rank saw it.

    Raises `AssertionError` if a result is wrong, before the timing or after it.
    """
    x = np.empty(max(1, nbytes // dtype.itemsize), dtype)
    all_reduce = prepare(x)
    times = np.zeros(size)
    share_times = prepare(times)

    async def time_batch(calls: int) -> float:
        times[:] = 0
        await share_times()  # So that all start together.
        start = time.perf_counter()
        for _ in range(calls):
            await all_reduce()
        times[rank] = (time.perf_counter() - start) / calls
        await share_times()
        return float(times.max())

    await _check(x, all_reduce, rank, size)
    x[:] = 0  # Any other value would overflow as it is summed over and over.
    calls = 1
    while (estimate := await time_batch(calls)) * calls < seconds / _BATCHES / 4:
        calls *= 4
    calls = max(1, round(seconds / _BATCHES / estimate))
    result = statistics.median([await time_batch(calls) for _ in range(_BATCHES)])
    await _check(x, all_reduce, rank, size)
    return result


async def _check(
    x: Array, all_reduce: Callable[[], Awaitable[object]], rank: int, size: int
) -> None:
    # Small whole numbers, which add up exactly in any order, with a period that fits no chunk.
    pattern = np.arange(min(x.size, _CHECK_BLOCK - 1)) % 251 % 3
    starts = range(0, x.size, len(pattern))
    for start in starts:
        x[start : start + len(pattern)] = (pattern + rank % 2)[: x.size - start]
    await all_reduce()
    expected = (size * pattern + size // 2).astype(x.dtype)
    for start in starts:
        if not np.array_equal(x[start : start + len(pattern)], expected[: x.size - start]):
            raise AssertionError(f"the sum of {x.nbytes} bytes is wrong on rank {rank}")


def format_size(nbytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes % (1 << shift) == 0:
            return f"{nbytes >> shift} {unit}"
    return f"{nbytes} B"
