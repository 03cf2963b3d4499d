"""The ranks that an algorithm runs on: all of a call's, or those of one level of its network."""

import functools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs

from nexus_trio._internal import Step
from nexus_trio.lowlevel import Network

Steps: TypeAlias = Iterator[Step]

FEW_RANKS = 8  # Up to this many, each sends straight to all the others.


@attrs.frozen
class Team:
    """`ranks` are the call's numbers for its members, and this rank is at `index` among them."""

    ranks: Sequence[int]
    index: int
    network: Network  # Among the members.

    @classmethod
    def of_all(cls, network: Network, rank: int) -> "Team":
        return cls(range(len(network.hosts)), rank, network)

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def others(self) -> list[int]:
        """The indices of the other members."""
        return [each for each in range(self.size) if each != self.index]

    def at_distance(self, distance: int) -> int:
        """The rank that many places further round the ring."""
        return self.ranks[(self.index + distance) % self.size]

    def among(self, indices: Sequence[int]) -> "Team":
        """Some members, this rank among them, who all have links to each other."""
        network = _network_of(tuple(self.network.hosts[each] for each in indices))
        return Team([self.ranks[each] for each in indices], indices.index(self.index), network)


@functools.lru_cache(maxsize=256)
def ranks_by_host(network: Network) -> list[list[int]] | None:
    """None if there is only one level, or if a sparse topology must decide the paths."""
    hosts: dict[int, list[int]] = {}
    for rank, host in enumerate(network.hosts):
        hosts.setdefault(host, []).append(rank)
    two_levels = network.neighbours is None and 1 < len(hosts) < len(network.hosts)
    return list(hosts.values()) if two_levels else None


@functools.lru_cache(maxsize=256)
def _network_of(hosts: tuple[int, ...]) -> Network:
    """Trees are cached by the identity of their network, so equal ones are one object."""
    return Network(hosts)
