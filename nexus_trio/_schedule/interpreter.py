"""Runs a schedule on any `Call`: over plugins and relays, on GPU arrays, with any operator.

Where the call offers the C executor, that takes every step that it can. The interpreter takes the
step at which the executor has stopped, with all the waiting and failing that this may mean, and
then hands back.
"""

from collections.abc import Awaitable, Sequence

import numpy as np

from .._arrays.gpu.array import GpuArray
from .._arrays.host import Array
from .._communicator import Call
from .buffers import Buffers, is_plain
from .reduction import Reduction
from .steps import NOTHING, Copy, Recv, Reduce, Schedule, Send, Step

_NO_SCRATCH = np.empty(0, NOTHING.dtype)


def run_schedule(call: Call, schedule: Schedule, *arrays: Array) -> Awaitable[None]:
    """Take all its steps, in a call that has begun. The result must be awaited."""
    return resume_schedule(call, schedule, (*arrays, _scratch_for(schedule, arrays)), 0)


async def resume_schedule(
    call: Call, schedule: Schedule, arrays: tuple[Array, ...], index: int
) -> None:
    """Take the steps from number `index` on. The last of `arrays` is the scratch buffer."""
    # By the type, since a wrapper that passes attributes on must still see every chunk.
    execute = getattr(type(call), "execute", None) if _suits_executor(arrays) else None
    steps, buffers = schedule.steps, None
    while True:
        if execute is not None:
            index = await execute(call, schedule, arrays, index)
        if index == len(steps):
            return
        buffers = buffers or Buffers(arrays)
        await _take(steps[index], call, buffers, schedule.reduction)
        index += 1


def _suits_executor(arrays: Sequence[Array]) -> bool:
    for each in arrays:  # noqa: SIM110 (A generator would take twice as long.)
        if type(each) is not np.ndarray or not is_plain(each):
            return False
    return True


def _scratch_for(schedule: Schedule, arrays: Sequence[Array]) -> Array:
    if not schedule.scratch.length:
        return _NO_SCRATCH
    return np.empty(schedule.scratch.length, schedule.scratch.dtype, like=arrays[0])


async def _take(step: Step, call: Call, buffers: Buffers, reduction: Reduction | None) -> None:
    if isinstance(step, Send):
        await call.send(buffers.read(step.region), *step.dests)
        return
    target = buffers.room(step.target)
    if isinstance(step, Recv):
        target[...] = await call.recv(step.source, target)
    elif isinstance(step, Copy):
        with np.errstate(all="ignore"):  # As in C, a total that is too large becomes infinite.
            target[...] = buffers.read(step.region)
    else:
        assert reduction is not None
        await _reduce(step, call, buffers, reduction, target)
    buffers.keep(step.target, target)


async def _reduce(
    step: Reduce, call: Call, buffers: Buffers, reduction: Reduction, target: Array
) -> None:
    own = [buffers.read(each) for each in step.operands if not isinstance(each, int)]
    total = target
    if step.is_replicated and isinstance(target, GpuArray):
        # A GPU may differ from a CPU in subnormal numbers, the sign of zero and the bits of a NaN.
        own = [await each.download() for each in own]
        total = np.empty(len(target), target.dtype)
    sources = step.sources
    theirs = await call.recv_each(sources, [total] * len(sources)) if sources else []
    operands = [(theirs if isinstance(each, int) else own).pop(0) for each in step.operands]
    reduction.combine(operands, total, finish=step.finish)
    if total is not target:
        target[...] = total
