"""`barrier`."""

from nexus_trio import Communicator
from nexus_trio.lowlevel import Call

from ._blocks import NOTHING
from ._trees import report_up, stream_down, tree_for


async def barrier(comm: Communicator, *, tag: int = 0) -> None:
    """Return once every rank has called this.

    Dissemination: each rank signals the one at distance 1, 2, 4 and so on. log p steps, no bytes.
    On a sparse topology, the word goes up a tree of direct links and down again.
    """
    async with comm.open_call(tag) as call:
        await call.begin("barrier()")
        await hear_from_all(call)


async def hear_from_all(call: Call) -> None:
    if call.network.neighbours is not None:
        node = tree_for(0, call, 0)
        await report_up(call, node)
        await stream_down(call, node)
        return
    distance = 1
    while distance < call.size:
        await call.send(NOTHING, (call.rank + distance) % call.size)
        await call.recv((call.rank - distance) % call.size, NOTHING)
        distance *= 2
