"""`rebuild_excluding`."""

import operator
from collections.abc import Iterable

from nexus_trio import Communicator


def rebuild_excluding(comm: Communicator, dead_ranks: Iterable[int]) -> Communicator:
    """The communicator of all other ranks, in their order. It sends nothing, and agrees on nothing.

    Survivors that pass the same ranks, in any order, get the same communicator. It shares its
    parent's links and relays, but none of its messages.
    """
    dead = set(map(operator.index, dead_ranks))
    if strangers := dead.difference(range(comm.size)):
        raise ValueError(f"dead ranks are from 0 to {comm.size - 1}, but got {min(strangers)}")
    if comm.rank in dead:
        raise ValueError(f"rank {comm.rank} cannot exclude itself")
    survivors = [rank for rank in range(comm.size) if rank not in dead]
    return comm.subgroup(survivors, name="nexus_elastic.rebuild_excluding")
