"""The self-test of a transport. Each trial returns whether the right bytes arrived.

Traffic in both directions hides many faults: a frame one way can be what frees a frame the other
way, and a reader that keeps up never closes its window. So each trial has new connections, and all
but the first use them in one direction only.
"""

import random
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import attrs
import trio

from ..._communicator import Communicator
from ..._config.registry import load_transports
from ..._config.settings import Config
from ..._local import run_local
from .frames import Frame, attend, next_frame, numbered, send
from .sides import open_pair

_SIZES = (0, 1, 2**20)
_MAX_UNREAD_FRAMES = 64
_STANDSTILL = 0.1  # A sender that gets nothing more out in so many seconds is held up.


async def both_ways(config: Config) -> bool:
    async def main(comm: Communicator) -> bool:
        peer = 1 - comm.rank
        mine, theirs = random.Random(comm.rank), random.Random(peer)
        received = [await comm.sendrecv(mine.randbytes(size), peer, peer) for size in _SIZES]
        return received == [theirs.randbytes(size) for size in _SIZES]

    return all(await run_local(2, main, config=config))


async def one_way(config: Config, sender: int) -> bool:
    messages = [random.Random(size).randbytes(size) for size in (1, 100_000)]
    received: list[bytes] = []
    finished = trio.Event()

    async def main(comm: Communicator) -> None:
        if comm.rank == sender:
            for message in messages:
                await comm.send(message, 1 - sender)
            await finished.wait()  # To leave would send more.
        else:
            received.extend([await comm.recv(sender) for _ in messages])
            finished.set()

    await run_local(2, main, config=config)
    return received == messages


async def late_reader(config: Config, sender: int) -> bool:
    """The engine would read ahead, so this works on a bare link."""
    begun, reading = 0, False

    def frames() -> Iterator[Frame]:
        nonlocal begun
        while not reading and begun < _MAX_UNREAD_FRAMES:
            begun += 1
            yield numbered(begun - 1)

    (acceptor,), (dialer,) = (
        load_transports(attrs.evolve(config, rank=rank)).values() for rank in range(2)
    )
    async with open_pair(acceptor, dialer) as pair, trio.open_nursery() as nursery:
        links = (await pair.links())[::-1]  # By rank: the higher one dials.
        nursery.start_soon(attend, links[sender])
        nursery.start_soon(send, links[sender], frames())
        while not reading:
            before = begun
            await trio.sleep(_STANDSTILL)
            reading = begun == before
        intact = True
        for head, payload in map(numbered, range(begun)):
            frame = await next_frame(links[1 - sender])
            intact &= (frame[0], bytes(frame[1])) == (head, bytes(payload))
            links[1 - sender].release()
        nursery.cancel_scope.cancel()
    return intact


TRIALS: dict[str, Callable[[Config], Awaitable[bool]]] = {
    "both ranks send": both_ways,
    "only rank 0 sends": partial(one_way, sender=0),
    "only rank 1 sends": partial(one_way, sender=1),
    "rank 0 reads late": partial(late_reader, sender=1),
    "rank 1 reads late": partial(late_reader, sender=0),
}
