"""A second communicator, on memory channels: the proof that collectives need only the protocol.

It is strict where the real one might forgive: a channel holds just the two chunks that algorithms
may count on, a lent chunk is spoilt when its loan ends, and no call may end before it has heard
from every rank.
"""

from collections import Counter, defaultdict
from contextlib import asynccontextmanager

import numpy as np
import trio

from nexus_trio.lowlevel import MAX_PAYLOAD, Network


class MemoryCommunicator:
    def __init__(self, rank, network, channels, traffic, name=()):
        self.rank, self.size, self.network = rank, len(network.hosts), network
        self.channels, self.traffic, self.name = channels, traffic, name
        self._counts = Counter()

    def subgroup(self, ranks, *, name=""):
        network = Network(tuple(self.network.hosts[rank] for rank in ranks))
        name = (self.name, tuple(ranks), name)
        return MemoryCommunicator(ranks.index(self.rank), network, self.channels, Counter(), name)

    def open_call(self, tag, *, queued=False):
        self._counts[tag] += 1
        return MemoryCall(self, tag, self._counts[tag] - 1).run()


class MemoryCall:
    def __init__(self, comm, tag, number):
        self.rank, self.size, self.network, self.number = comm.rank, comm.size, comm.network, number
        self._comm, self._key = comm, (comm.name, tag, number)
        self._heard, self._lent = {comm.rank}, []

    @asynccontextmanager
    async def run(self):
        yield self
        self._end_loans()
        assert len(self._heard) == self.size, f"{self._signature} did not hear from every rank"

    async def begin(self, signature):
        self._signature = signature
        await trio.lowlevel.checkpoint()

    async def send(self, chunk, *dests):
        self._end_loans()
        assert chunk.ndim == 1
        assert chunk.flags.c_contiguous
        assert chunk.nbytes <= MAX_PAYLOAD
        for dest in dests:
            self._comm.traffic[self.rank, dest] += chunk.nbytes
            frame = (self._signature, set(self._heard), chunk.copy())
            await self._comm.channels[self._key, self.rank, dest][0].send(frame)

    async def recv(self, source, like):
        return (await self.recv_each([source], [like]))[0]

    async def recv_each(self, sources, likes):
        self._end_loans()
        for source, like in zip(sources, likes, strict=True):
            channel = self._comm.channels[self._key, source, self.rank][1]
            signature, heard, chunk = await channel.receive()
            assert (signature, chunk.dtype, chunk.shape) == (
                self._signature,
                like.dtype,
                like.shape,
            )
            self._heard |= heard
            self._lent.append(chunk)
        return list(self._lent)

    def _end_loans(self):
        while self._lent:
            self._lent.pop().view(np.uint8)[:] = 0xA5


async def run_in_memory(network, async_fn):
    """Return the bytes that each rank sent to each other."""
    channels, traffic = defaultdict(lambda: trio.open_memory_channel(2)), Counter()
    async with trio.open_nursery() as nursery:
        for rank in range(len(network.hosts)):
            nursery.start_soon(async_fn, MemoryCommunicator(rank, network, channels, traffic))
    assert not any(sender.statistics().current_buffer_used for sender, _ in channels.values())
    return traffic
