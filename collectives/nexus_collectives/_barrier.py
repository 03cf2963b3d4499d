"""`barrier`."""

from nexus_trio import Communicator

from ._blocks import NOTHING


async def barrier(comm: Communicator, *, tag: int = 0) -> None:
    """Return once every rank has called this.

    Dissemination: each rank signals the one at distance 1, 2, 4 and so on. log p steps, no bytes.
    """
    async with comm.open_call(tag) as call:
        await call.begin("barrier()")
        distance = 1
        while distance < call.size:
            await call.send(NOTHING, (call.rank + distance) % call.size)
            await call.recv((call.rank - distance) % call.size, NOTHING)
            distance *= 2
