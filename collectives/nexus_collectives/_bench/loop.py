"""The timing loop. It knows no library, so that every library can be timed by the same code."""

import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from nexus_trio.lowlevel import Array

COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all")

Run = Callable[[], Awaitable[object]]

# Given a collective's name, its input and its output, returns the call that runs it. Reductions are
# sums and the root is 0. For all_reduce and broadcast, the input is the output.
Prepare = Callable[[str, Array, Array], Run]

_BATCHES = 5


async def time_collective(
    prepare: Prepare,
    collective: str,
    rank: int,
    size: int,
    nbytes: int,
    dtype: np.dtype[Any],
    seconds: float,
) -> float:
    """Seconds per call: the median over batches of back-to-back calls, as the slowest rank saw it.

    `nbytes` is the size of the larger of the input and the output, rounded to whole parts. Raises
    `AssertionError` if a result is wrong, before the timing or after it.
    """
    whole = max(1, nbytes // dtype.itemsize)
    part = max(1, whole // size)
    if collective in ("all_reduce", "broadcast"):
        x = out = np.empty(whole, dtype)
    else:
        x = np.empty(part if collective == "all_gather" else (size, part), dtype)
        out = np.empty((1 if collective == "reduce_scatter" else size, part), dtype)
    run = prepare(collective, x, out)
    times = np.zeros(size)
    share_times = prepare("all_reduce", times, times)
    inputs = [_input(each, x.shape) for each in range(size)]
    expected = _expected(collective, inputs, rank)

    async def check() -> None:
        out[...] = -1
        x[...] = inputs[rank]
        await run()
        if not np.array_equal(out, expected.reshape(out.shape)):
            raise AssertionError(f"{collective} of {nbytes} bytes is wrong on rank {rank}")

    async def time_batch(calls: int) -> float:
        times[:] = 0
        await share_times()  # So that all start together.
        start = time.perf_counter()
        for _ in range(calls):
            await run()
        times[rank] = (time.perf_counter() - start) / calls
        await share_times()
        return float(times.max())

    await check()
    x[...] = 0  # Any other value would overflow as it is summed over and over.
    calls = 1
    while (estimate := await time_batch(calls)) * calls < seconds / _BATCHES / 4:
        calls *= 4
    calls = max(1, round(seconds / _BATCHES / estimate))
    result = statistics.median([await time_batch(calls) for _ in range(_BATCHES)])
    await check()
    return result


def _input(rank: int, shape: tuple[int, ...]) -> Array:
    """Small whole numbers, which add up exactly in any order, with a period that fits no chunk."""
    period = np.random.default_rng(rank).integers(0, 3, 65_521, np.int8)
    return np.resize(period, shape)


def _expected(collective: str, inputs: list[Array], rank: int) -> Array:
    if collective == "broadcast":
        return inputs[0]
    if collective in ("reduce_scatter", "all_to_all"):
        inputs = [each[rank] for each in inputs]
    if collective in ("all_gather", "all_to_all"):
        return np.stack(inputs)
    return sum(inputs[1:], inputs[0].astype(np.int16))


def bus_bandwidth(collective: str, nbytes: int, size: int, latency: float) -> float:
    """By the least that a rank has to move, so that figures compare across rank counts."""
    share = (size - 1) / size
    return nbytes * {"all_reduce": 2 * share, "broadcast": 1}.get(collective, share) / latency


def format_size(nbytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes % (1 << shift) == 0:
            return f"{nbytes >> shift} {unit}"
    return f"{nbytes} B"
