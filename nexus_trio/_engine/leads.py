"""Compares a count of this rank's with each peer's, in memory that is free while they are equal."""

from collections.abc import Iterable

from .peer import Peer


class Leads(dict[Peer, int]):
    """By how much each peer's count is ahead of this rank's. It has no entry for a lead of 0."""

    __slots__ = ()

    def peer_counts(self, peer: Peer, amount: int) -> None:
        if lead := self.pop(peer, 0) + amount:
            self[peer] = lead

    def we_count(self, others: Iterable[Peer], amount: int) -> None:
        for peer in others:
            if not peer.failed:  # It would never catch up.
                self.peer_counts(peer, -amount)
