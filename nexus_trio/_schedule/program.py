"""Encodes a schedule as the words that `executor.c` reads. Its struct `Step` has their meaning."""

from array import array
from collections.abc import Sequence
from typing import Any

from .._arrays.dtypes import dtype_name
from .._compiled import native
from .steps import Copy, Recv, Reduce, Region, Schedule, Send

_INTERPRET, _SEND, _COPY, _REDUCE, _WIDEN, _NARROW = range(6)


def program_for(schedule: Schedule) -> Any:
    """The executor's form of it. It is run on the scratch buffer and then the caller's arrays."""
    if schedule.program is None:
        words = array("q")
        for step in schedule.steps:
            match step:
                case Send(region, dests, may_lend):
                    _add(words, _SEND, region, dests, may_lend)
                case Recv(target, source):
                    _add(words, _COPY, target, [source])
                case Copy(target, region) if target.dtype == region.dtype:
                    _add(words, _COPY, target, [region])
                case Copy(target, region):
                    is_widening = target.dtype.itemsize > region.dtype.itemsize
                    half = (region if is_widening else target).dtype
                    kernel = native.find_kernel("sum", dtype_name(half))
                    _add(words, _WIDEN if is_widening else _NARROW, target, [region], kernel)
                case Reduce(target, operands, finish):
                    assert schedule.reduction is not None
                    if (kernel := schedule.reduction.kernel(target.dtype)) is None:
                        _add(words, _INTERPRET, target, [])
                    else:
                        divisor = schedule.reduction.divisor_for(finish=finish)
                        _add(words, _REDUCE, target, operands, kernel, divisor)
        schedule.program = native.Program(words)
    return schedule.program


def _add(
    words: "array[int]",
    kind: int,
    region: Region,
    others: Sequence[Region | int],
    argument: int = 0,
    divisor: int = 1,
) -> None:
    words.extend((kind, argument, divisor, region.nbytes, *_place(region), len(others)))
    for each in others:
        words.extend(_place(each))


def _place(where: Region | int) -> tuple[int, int]:
    if isinstance(where, int):
        return -1 - where, 0
    return where.buffer + 1, where.start * where.dtype.itemsize if where.length else 0
