"""Inputs whose right result is known, and the check of that result.

Each row of an input repeats a short pattern, and so does each row of the result. Only the patterns
are computed, so a check costs one pass over the arrays and no memory of their size.
"""

import numpy as np

from nexus_trio.lowlevel import Array

_PERIOD = 65_521  # A prime, so that a chunk in the wrong place does not match.


def fill_input(x: Array, rank: int) -> None:
    for index, row in enumerate(np.atleast_2d(x)):
        pattern = _pattern(rank, index).astype(x.dtype)
        for block in _blocks(row):
            block[:] = pattern[: len(block)]


def is_right(collective: str, out: Array, rank: int, size: int) -> bool:
    """Whether `out` is this rank's result, if every rank's input came from `fill_input`."""
    index = rank if collective in ("reduce_scatter", "all_to_all") else 0
    patterns = [_pattern(source, index) for source in range(size)]
    if collective in ("all_reduce", "reduce_scatter"):
        patterns = [np.sum(patterns, axis=0)]
    elif collective not in ("all_gather", "all_to_all"):
        patterns = patterns[:1]
    return all(
        np.array_equal(block, pattern[: len(block)])
        for row, pattern in zip(np.atleast_2d(out), np.array(patterns, out.dtype), strict=True)
        for block in _blocks(row)
    )


def _pattern(rank: int, row: int) -> Array:
    """Small whole numbers, which add up exactly in any order."""
    pattern = np.random.default_rng([rank, row]).integers(0, 3, _PERIOD, np.int8)
    pattern[0] = 1 + (rank + row) % 2  # Or else the shortest inputs could be all zeros.
    return pattern


def _blocks(row: Array) -> list[Array]:
    return [row[start : start + _PERIOD] for start in range(0, len(row), _PERIOD)]
