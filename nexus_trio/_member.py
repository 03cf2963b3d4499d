"""Who takes part in a world."""

from collections.abc import Iterable

import attrs

FIRST_JOINER_ID = 2**32


@attrs.frozen
class Member:
    """One participant in a world. Its rank depends on the communicator; its `id` does not.

    No id is used twice in the life of a world. `host` and `pid` say which process it is.
    """

    id: int
    host: str
    pid: int


def name_rank(rank: int, host: str, pid: int) -> str:
    """The words by which every message refers to a rank."""
    return f"rank {rank} (host {host}, pid {pid})"


def name_member(member: Member) -> str:
    """A founder goes by the rank with which it started."""
    if member.id < FIRST_JOINER_ID:
        return name_rank(member.id, member.host, member.pid)
    return f"a joiner (host {member.host}, pid {member.pid})"


def name_client(client: Member) -> str:
    return f"a client (host {client.host}, pid {client.pid})"


def name_ranks(ranks: Iterable[int]) -> str:
    """For ranks of which nothing is known but the number."""
    numbers = [str(rank) for rank in ranks]
    return f"rank{'' if len(numbers) == 1 else 's'} {', '.join(numbers)}"
