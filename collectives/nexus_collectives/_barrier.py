"""`barrier`, and the vote, which is a barrier that carries one bit."""

import numpy as np
import trio

from nexus_trio import Communicator
from nexus_trio._internal import persist, repeat, run_schedule
from nexus_trio.lowlevel import Call

from ._algorithms.barrier import barrier_schedule, vote_schedule


@trio.lowlevel.enable_ki_protection
async def barrier(comm: Communicator, *, tag: int = 0) -> None:
    """Return once every rank has called this.

    Dissemination: each rank signals the one at distance 1, 2, 4 and so on. log p steps, no bytes.
    On a sparse topology, the word goes up a tree of direct links and down again.
    """
    if repeated := repeat(comm, None, None, tag, "barrier"):
        await repeated
        return
    async with comm.open_call(tag) as call:
        await call.begin("barrier()")
        schedule = barrier_schedule(call.network, call.rank)
        await run_schedule(call, schedule)
        persist(call, schedule, None, "barrier")


@trio.lowlevel.enable_ki_protection
async def vote(comm: Communicator, signature: str, ballot: bool) -> bool:
    """A call on tag 0 that returns whether any rank's `ballot` is true. log p steps."""
    result = np.array(ballot)
    if repeated := repeat(comm, result, None, 0, "vote", signature):
        await repeated
        return bool(result)
    async with comm.open_call(0) as call:
        await call.begin(signature)
        outcome = await vote_within(call, ballot)
        persist(call, vote_schedule(call.size, call.rank), result, "vote", signature)
    return outcome


async def vote_within(call: Call, ballot: bool) -> bool:
    """The same in a call that has begun."""
    result = np.array(ballot)
    await run_schedule(call, vote_schedule(call.size, call.rank), result)
    return bool(result)
