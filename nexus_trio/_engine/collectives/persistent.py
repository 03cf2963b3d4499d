"""Makes a persistent request of a collective call. `_engine/persistent.py` explains those."""

from functools import partial
from typing import Any

import numpy as np
import trio

from ..._arrays.host import Array
from ..._communicator import Call
from ..._schedule.interpreter import resume_schedule
from ..._schedule.program import program_for
from ..._schedule.steps import Schedule
from ..persistent import RequestKind
from .call import TRIES, CollectiveCall, new_windows
from .protocols import CallGroup

# A request keeps its schedule and its scratch buffer, and a call that is larger gains nothing.
_MOST_STEPS = 256
_MOST_SCRATCH = 32 * 1024


def persist(call: Call, schedule: Schedule, array: Array | None, *options: object) -> None:
    """`schedule` was all of this call. Let `repeat` make it again, for its tag and `options`.

    The schedule is run on the array and on `out`, for which the array stands in if there is none.
    """
    if type(call) is not CollectiveCall:
        return
    group, tag, options = call.group, call.state.tag, (call.tag, *options)
    if not group.persistent_requests.wants(array, options) or group.closed:
        return
    is_salted = tag.key[1] != call.tag
    if is_salted or len(schedule.steps) > _MOST_STEPS or schedule.scratch.nbytes > _MOST_SCRATCH:
        return
    engine, signature = group.engine, (call.state.signature or b"").decode()
    windows, scratch = new_windows(group.size), bytearray(schedule.scratch.nbytes)
    group.persistent_requests.add(
        RequestKind.COLLECTIVE,
        array,
        options,
        conditions=[
            (engine.lifecycle, "closed"),
            (engine.peers, "anyone_gone"),
            (engine.calls, "tag_salt"),
            (engine.waiting, "clogged"),
            (tag, "states"),  # No other call is open, and no frame has come early.
            (tag, "leads"),
        ],
        description=signature,
        head=call.head,
        tries=TRIES,
        resume=partial(_resume, call.tag, signature, schedule, windows, scratch),
        details=(tag, program_for(schedule), group.ports, windows.obj, scratch),
    )


@trio.lowlevel.enable_ki_protection
async def _resume(
    tag: int,
    signature: str,
    schedule: Schedule,
    windows: memoryview,
    scratch: bytearray,
    group: CallGroup,
    array: Any,
    out: Any,
    step: int,
    has_polled: bool,
    interruption: BaseException | None,
) -> None:
    async with CollectiveCall(group, tag, queued=False, is_counted=True) as call:
        await call.take_over(signature, schedule, windows, has_polled, interruption)
        arrays: tuple[Array, ...] = () if array is None else (array, array if out is None else out)
        arrays = (*arrays, np.frombuffer(scratch, schedule.scratch.dtype))
        await resume_schedule(call, schedule, arrays, step)
