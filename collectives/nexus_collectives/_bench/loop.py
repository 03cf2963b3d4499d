"""The timing loop. It knows no library, so that every library can be timed by the same code.

A small call takes about a microsecond, and a wrapper around it would add a tenth of that. So a
library does not hand over one call. It hands over a `Repeat`: the bare ``for`` loop around the call
that its user would write.
"""

import math
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nexus_trio.lowlevel import Array

from .check import fill_input, is_right

# In a round trip, a message goes from rank 0 through each other rank in turn, and back to rank 0.
COLLECTIVES = (
    "all_reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "barrier",
    "round_trip",
)

# Makes one call for each element of the range.
Repeat = Callable[[range], Awaitable[None]]

# Takes a collective's name, its input and its output. Reductions are sums and the root is 0. For
# all_reduce and broadcast, the input is the output.
Prepare = Callable[[str, Array, Array], Repeat]

# Takes a shape and a dtype.
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]

_BATCHES = 5
_FEWEST_BATCHES = 3  # Where single calls are so long that five would overrun the time.


def cases(collectives: Iterable[str], sizes: Sequence[int]) -> Iterator[tuple[str, int]]:
    """Each collective with each size, except that a barrier has only the size 0."""
    for name in collectives:
        for nbytes in [0] if name == "barrier" else sizes:
            yield name, nbytes


async def time_collective(
    prepare: Prepare,
    collective: str,
    rank: int,
    size: int,
    nbytes: int,
    dtype: np.dtype[Any],
    seconds: float,
    allocate: Allocate = np.empty,
) -> float:
    """Seconds per call: the median over batches of back-to-back calls, as the slowest rank saw it.

    `nbytes` is the size of the larger of the input and the output, rounded to whole parts. Raises
    `AssertionError` if a result is wrong, before the timing or after it.
    """
    whole = max(1, nbytes // dtype.itemsize)
    part = max(1, whole // size)
    if collective in ("all_reduce", "broadcast", "barrier"):
        x = out = allocate((whole,), dtype)
    elif collective == "round_trip":
        x, out = allocate((whole,), dtype), allocate((whole,), dtype)
    else:
        x = allocate((part,) if collective == "all_gather" else (size, part), dtype)
        out = allocate((1 if collective == "reduce_scatter" else size, part), dtype)
    repeat = prepare(collective, x, out)
    times = np.zeros(size)
    share_times = prepare("all_reduce", times, times)

    async def check() -> None:
        if out is not x:
            out[...] = -1
        fill_input(x, rank)
        await repeat(range(1))
        if collective != "barrier" and not is_right(collective, out, rank, size):
            raise AssertionError(f"{collective} of {nbytes} bytes is wrong on rank {rank}")

    async def time_batch(calls: int) -> float:
        times[:] = 0
        await share_times(range(1))  # So that all start together.
        start = time.perf_counter()
        await repeat(range(calls))
        times[rank] = (time.perf_counter() - start) / calls
        await share_times(range(1))
        return float(times.max())

    await check()
    x[...] = 0  # Any other value would overflow as it is summed over and over.
    batches: list[float] = []
    calls, fastest, aim = 1, math.inf, seconds / _BATCHES
    while len(batches) < (_FEWEST_BATCHES if fastest > aim else _BATCHES):
        batches.append(latest := await time_batch(calls))
        # A short batch times mostly how far apart the ranks began. If an earlier one with no more
        # calls was long enough, that was only because something held it up.
        if latest * calls < aim / 4:
            batches.clear()
        fastest = min(fastest, latest)
        calls = max(1, min(16 * calls, round(aim / fastest)))
    await check()
    return statistics.median(batches)


def bus_bandwidth(collective: str, nbytes: int, size: int, latency: float) -> float:
    """By the least that a rank has to move, so that figures compare across rank counts.

    The hops of a round trip come one after another, so there it is the bandwidth of one hop.
    """
    share = (size - 1) / size
    factors = {"all_reduce": 2 * share, "broadcast": 1, "round_trip": size}
    return nbytes * factors.get(collective, share) / latency


def format_size(nbytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes and nbytes % (1 << shift) == 0:
            return f"{nbytes >> shift} {unit}"
    return f"{nbytes} B"
