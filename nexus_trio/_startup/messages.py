"""What ranks and the rendezvous say to each other.

    rank                        rendezvous
      Card              ->
                        <-      Waiting, whenever someone else has come or gone
                        <-      Roster, once all are there
      (the ranks connect to each other)
      Connected         ->
                        <-      Go, once all have connected
      Heard             ->      so that the rendezvous may close
      Blame             ->      much later, and only if the rank's block fails
      Over              ->      when an elastic world has ended well

Either side may send a `Refusal` in place of anything before `Go`, and that ends start-up for all.
Once an elastic world has formed, the answer to a `Card` is `Formed`. Any member gives that too.

Two ranks connect by two streams. Each opens with a `Hello` and its `Answer`. The first is the
lifeline, on which the dialer says `Chosen` once it has a link that works. A device link takes a
third stream.
"""

from typing import Annotated, Literal

import msgspec

from .._engine.connection import Profile
from .._errors import (
    CollectiveTimeout,
    ConfigError,
    NexusError,
    PeerFailed,
    TransportUnavailable,
)
from .._member import Member
from .._printable import printable

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Card(msgspec.Struct, frozen=True, tag=True):
    """How a rank introduces itself."""

    rank: _Count | None
    size: _Count | None
    host: str
    pid: int
    machine: str
    max_unread: _Count
    stall_timeout: Annotated[float, msgspec.Meta(gt=0)]
    topology: str
    elastic: bool
    token: bytes  # Random, so that no other process is ever taken for this one.
    addresses: dict[str, Annotated[list[str], msgspec.Meta(min_length=1)]]  # By transport.
    id: int = -1  # As a member.

    @property
    def profile(self) -> Profile:
        member = Member(self.id, printable(self.host), self.pid)
        return Profile(member, self.machine, self.max_unread, self.stall_timeout)

    def disagreement(self, other: "Card") -> str | None:
        """Why this rank cannot be in a world with `other`."""
        if self.topology != other.topology:
            return (
                f"its topology is {self.topology}, but another rank's is {other.topology}. Give "
                "every rank the same NEXUS_TRIO_TOPOLOGY."
            )
        if self.elastic != other.elastic:
            return "some ranks have called open_world, and others open_elastic_world"
        return None


class Waiting(msgspec.Struct, frozen=True, tag=True):
    missing: list[int]


class Roster(msgspec.Struct, frozen=True, tag=True):
    rank: int
    cards: list[Card]

    def __post_init__(self) -> None:
        if not 0 <= self.rank < len(self.cards) or any(
            card.id != rank for rank, card in enumerate(self.cards)
        ):
            raise ValueError("the ranks do not fit the cards")


class Formed(msgspec.Struct, frozen=True, tag=True):
    """You are a joiner. Ask these members, some of whom may have gone."""

    cards: list[Card]


class Over(msgspec.Struct, frozen=True, tag=True):
    pass


class Connected(msgspec.Struct, frozen=True, tag=True):
    pass


class Go(msgspec.Struct, frozen=True, tag=True):
    pass


class Heard(msgspec.Struct, frozen=True, tag=True):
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


class Hello(msgspec.Struct, frozen=True, tag=True):
    dialer: Card
    lifeline: bool


class Answer(msgspec.Struct, frozen=True):
    # "crossed": both ends have dialed, and the acceptor's call goes ahead.
    # "full": the acceptor has too few descriptors for another neighbour.
    verdict: Literal["welcome", "crossed", "unwanted", "full"]


class Chosen(msgspec.Struct, frozen=True):
    transport: str
    device_transport: str | None = None
