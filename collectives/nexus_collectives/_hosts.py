"""The two levels of a communicator whose ranks share hosts: within each host, and between them."""

import functools
from collections.abc import Sequence

from nexus_trio.lowlevel import Array, Call, Network


@functools.lru_cache(maxsize=256)
def ranks_by_host(network: Network) -> list[list[int]] | None:
    """None if there is only one level, or if a sparse topology must decide the paths."""
    hosts: dict[int, list[int]] = {}
    for rank, host in enumerate(network.hosts):
        hosts.setdefault(host, []).append(rank)
    two_levels = network.neighbours is None and 1 < len(hosts) < len(network.hosts)
    return list(hosts.values()) if two_levels else None


@functools.lru_cache(maxsize=256)
def spans_hosts(network: Network) -> bool:
    return len(set(network.hosts)) > 1


class Among:
    """Some ranks' view of a call that has begun, so that an algorithm can run on them alone."""

    def __init__(self, call: Call, ranks: Sequence[int]) -> None:
        self.rank = ranks.index(call.rank)
        self.size = len(ranks)
        self.network = _network_among(call.network, tuple(ranks))
        self.begin = call.begin
        self._call = call
        self._ranks = ranks

    @property
    def number(self) -> int:
        return self._call.number

    async def send(self, chunk: Array, *dests: int) -> None:
        await self._call.send(chunk, *[self._ranks[dest] for dest in dests])

    async def recv(self, source: int, like: Array) -> Array:
        return await self._call.recv(self._ranks[source], like)

    async def recv_each(self, sources: Sequence[int], likes: Sequence[Array]) -> list[Array]:
        return await self._call.recv_each([self._ranks[source] for source in sources], likes)


@functools.lru_cache(maxsize=256)
def _network_among(network: Network, ranks: tuple[int, ...]) -> Network:
    return Network(tuple(network.hosts[rank] for rank in ranks))


@functools.lru_cache(maxsize=256)
def flat_network(size: int) -> Network:
    return Network((0,) * size)
