"""Keeps schedules for their next use, in bounded memory."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from nexus_trio._internal import Schedule

P = ParamSpec("P")

_MOST_STEPS = 20_000  # For each builder: some 10 MB, or an all-reduce of 4 GiB on four ranks.


def cached(build: Callable[P, Schedule]) -> Callable[P, Schedule]:
    """Schedules differ in size by thousands, so the limit is on steps. Past it, all are dropped."""
    steps = 0

    @functools.wraps(build)
    def build_and_count(*args: P.args, **options: P.kwargs) -> Schedule:
        nonlocal steps
        schedule = build(*args, **options)
        if steps > _MOST_STEPS:
            cache.cache_clear()
            steps = 0
        steps += len(schedule.steps) + 4  # Even an empty one takes memory.
        return schedule

    cache: Any = functools.cache(build_and_count)
    return cache  # type: ignore[no-any-return]
