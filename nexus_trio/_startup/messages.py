"""What ranks and the rendezvous say to each other.

    rank                        rendezvous
      Card              ->
                        <-      Waiting, whenever someone else has come or gone
                        <-      Roster, once all are there
      (the ranks connect to each other)
      Connected         ->
                        <-      Go, once all have connected
      Blame             ->      much later, and only if the rank's block fails

Either side may send a `Refusal` in place of anything before `Go`, and that ends start-up for all.
"""

from typing import Literal

import msgspec

from .._errors import (
    CollectiveTimeout,
    ConfigError,
    NexusError,
    PeerFailed,
    TransportUnavailable,
)


class Card(msgspec.Struct, frozen=True, tag=True):
    """How a rank introduces itself."""

    rank: int | None
    size: int | None
    host: str
    pid: int
    machine: str
    max_unread: int
    stall_timeout: float
    topology: str
    addresses: dict[str, str]  # By transport.


class Waiting(msgspec.Struct, frozen=True, tag=True):
    missing: list[int]


class Roster(msgspec.Struct, frozen=True, tag=True):
    world: bytes  # Random, so that a rank of another world is never taken for a peer.
    rank: int
    cards: list[Card]


class Connected(msgspec.Struct, frozen=True, tag=True):
    pass


class Go(msgspec.Struct, frozen=True, tag=True):
    pass


class Blame(msgspec.Struct, frozen=True, tag=True):
    """Where the trouble began, as this rank sees it. A launcher reports the first cause by it."""

    rank: int


class Refusal(msgspec.Struct, frozen=True, tag=True):
    kind: Literal["config", "transport", "exited", "timeout"]
    text: str
    ranks: list[int] = []

    def as_error(self, who: str) -> NexusError:
        message = f"start-up failed on {who}: {self.text}"
        if self.kind == "exited":
            return PeerFailed(message, ranks=self.ranks)
        if self.kind == "timeout":
            return CollectiveTimeout(message, missing=self.ranks)
        return (ConfigError if self.kind == "config" else TransportUnavailable)(message)


class Hello(msgspec.Struct, frozen=True):
    """Opens a stream between two ranks, which is a link or a lifeline. The acceptor echoes it."""

    world: bytes
    dialer: int
    acceptor: int
    link_transport: str
    lifeline: bool
