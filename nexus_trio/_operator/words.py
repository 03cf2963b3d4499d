"""Times, sizes and lists of ranks as text."""

import os
from collections.abc import Iterable
from itertools import groupby

from .._monitor.messages import Frame


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.{int(seconds < 9.95)}f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def ranges(ranks: Iterable[int]) -> str:
    """As in ``0-3, 5``."""
    runs = groupby(enumerate(sorted(set(ranks))), lambda pair: pair[1] - pair[0])
    lists = ([rank for _, rank in run] for _, run in runs)
    return ", ".join(
        f"{each[0]}-{each[-1]}" if len(each) > 2 else ", ".join(map(str, each)) for each in lists
    )


def name_group(ranks: Iterable[int]) -> str:
    ranks = set(ranks)
    return f"rank{'s' * (len(ranks) != 1)} {ranges(ranks)}"


def name_frame(frame: Frame) -> str:
    return f"{frame.function} ({os.path.basename(frame.file)}:{frame.line})"
