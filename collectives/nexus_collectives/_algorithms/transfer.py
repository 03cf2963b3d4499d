"""Moves whole regions between ranks, in chunks."""

from collections.abc import Mapping, Sequence

from nexus_trio._internal import Recv, Region, Send, Step

from .team import Steps


def transfer(
    outgoing: Sequence[tuple[Region, Sequence[int]]], incoming: Mapping[int, Region]
) -> Steps:
    """Send each of `outgoing` to its ranks, and fill each of `incoming` from its rank.

    All move abreast, a chunk of each in turn, so no order of sizes can deadlock. What is sent must
    not be written to later in the schedule.
    """
    sends = [
        [Send(chunk, tuple(dests), may_lend=True) for chunk in region.chunks()]
        for region, dests in outgoing
        if dests
    ]
    receives = [[Recv(chunk, rank) for chunk in each.chunks()] for rank, each in incoming.items()]
    unfinished: list[Sequence[Step]] = [*sends, *receives]
    turn = 0
    while unfinished:
        yield from (steps[turn] for steps in unfinished)
        turn += 1
        unfinished = [steps for steps in unfinished if len(steps) > turn]
