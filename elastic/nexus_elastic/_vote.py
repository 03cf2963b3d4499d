"""The round of votes that ends a step."""

import numpy as np

from nexus_trio import Communicator

_BALLOTS = (np.zeros(1, np.uint8), np.ones(1, np.uint8))


async def vote(comm: Communicator, signature: str, news: bool) -> bool:
    """Return, once every rank has voted, whether any has news.

    It is a dissemination barrier that carries one bit: log p steps.
    """
    async with comm.open_call(0) as call:
        await call.begin(signature)
        distance = 1
        while distance < call.size:
            await call.send(_BALLOTS[news], (call.rank + distance) % call.size)
            heard = await call.recv((call.rank - distance) % call.size, _BALLOTS[0])
            news = news or bool(heard[0])
            distance *= 2
    return news
