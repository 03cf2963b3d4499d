"""Which ranks have links to which."""

import functools
import re
from typing import TypeAlias

import attrs

Graph: TypeAlias = tuple[frozenset[int], ...]  # The neighbours of each rank.


@attrs.frozen(eq=False)
class Network:
    """How the ranks of a communicator are connected. It is the same on all of them.

    Attributes:
        hosts: A number for each rank, which is equal for ranks on one host.
        neighbours: For each rank, those that it reaches without a relay. None if that is all.
        shares_memory: Whether all are on one host and offer `shm`, where to send a small chunk
            costs far less than to wait for one.
    """

    hosts: tuple[int, ...]
    neighbours: Graph | None = None
    shares_memory: bool = False


def canonical_topology(text: str) -> str:
    """The name as `build_graph` takes it. Case, spaces, hyphens and underscores do not matter."""
    match = re.fullmatch(
        "(fullmesh|hypercube)|kregular[:=]?([2-9]|[1-9][0-9]+)",
        re.sub(r"(?<=[a-z])[\s_-]+|(?<=[:=])\s+", "", text.strip().lower()),
    )
    if match is None:
        raise ValueError("expected full_mesh, hypercube, or k_regular:K with K of 2 or more")
    return f"k_regular:{match[2]}" if match[2] else match[1].replace("fullmesh", "full_mesh")


@functools.lru_cache(maxsize=16)
def build_graph(topology: str, size: int) -> Graph | None:
    """None stands for a full mesh."""
    if topology == "full_mesh" or size <= 2:
        return None
    if topology == "hypercube":
        bits = [1 << bit for bit in range(size.bit_length())]
        return tuple(frozenset(r ^ bit for bit in bits if r ^ bit < size) for r in range(size))
    degree = int(topology.partition(":")[2])
    return None if degree >= size - 1 else _circulant(degree, size)


def subgraph(graph: Graph, ranks: list[int]) -> Graph | None:
    """The links among some ranks, which are numbered anew. None stands for a full mesh."""
    new = {old: rank for rank, old in enumerate(ranks)}
    links = tuple(frozenset(new[near] for near in graph[old] if near in new) for old in ranks)
    return None if all(len(each) == len(ranks) - 1 for each in links) else links


def _circulant(degree: int, size: int) -> Graph:
    """A ring, with chords whose lengths grow geometrically so that paths are short.

    An odd degree adds a link across the ring. If the size is odd too, the last rank lacks that.
    """
    count, across = divmod(degree, 2)
    longest = size // 2 - 1 if across else (size - 1) // 2
    lengths = [1]
    for index in range(1, count):
        ideal = max(round(size ** (index / count)), lengths[-1] + 1)
        lengths.append(min(ideal, longest - (count - 1 - index)))
    graph = [{(r + way * each) % size for each in lengths for way in (1, -1)} for r in range(size)]
    for rank in range(size // 2 if across else 0):
        graph[rank].add(rank + size // 2)
        graph[rank + size // 2].add(rank)
    return tuple(map(frozenset, graph))
