"""What ranks and the rendezvous say to each other.

    rank                        rendezvous
      RankInfo              ->
                        <-      Waiting, whenever someone else has come or gone
                        <-      Roster, once all are there
      (the ranks connect to each other)
      Connected         ->
                        <-      Go, once all have connected
      Heard             ->      so that the rendezvous may close
      Blame             ->      much later, and only if the rank's block fails
      Over              ->      when an elastic world has ended well

Either side may send a `Refusal` in place of anything before `Go`, and that ends start-up for all.
Once an elastic world has formed, the answer to a `RankInfo` is `Formed`. Any member gives that too.
A `RankInfo` for an earlier run is refused, and one for a later run waits.

A beacon opens with `Running`, and repeats it at each change of members. The world's home answers
`Heard`. It sends a `Refusal` to the beacons and members of a world that must end for an older one.
A launcher opens with `Inquiry`, and `nexus_trio._launcher.lines` shows the rest. An operator's
command sends `Locate`, to a rendezvous or to any rank, and is answered with `Located`.

Two ranks connect by two streams. Each opens with a `Hello` and its `Answer`. The first is the
lifeline, on which the dialer says `Chosen` once it has a link that works. A device link takes a
third stream, and a striped link one for each of its paths.
"""

from typing import Annotated, Literal

import msgspec

from .._engine.connection import Profile
from .._errors import (
    CollectiveTimeout,
    ConfigError,
    Evicted,
    NexusError,
    PeerFailed,
    TransportUnavailable,
)
from .._member import Member
from .._printable import printable

MONITOR = "its monitor"  # In `RankInfo.addresses`, in place of a transport's name.

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Origin(msgspec.Struct, frozen=True, array_like=True):
    """What tells one elastic world from another."""

    token: bytes  # Of its first rank 0.
    born: float  # By the clock at its home.
    beacons: bool  # Whether its home may be restarted, so that its members must keep beacons.


class Participant(msgspec.Struct, frozen=True, array_like=True):
    token: bytes
    host: str
    pid: int
    rank: int
    slot: int | None = None  # Its `RANK`.

    @property
    def process(self) -> tuple[str, int]:
        return self.host, self.pid


class Previous(msgspec.Struct, frozen=True):
    """The last epoch in which a process was a member."""

    run: _Count
    origin: Origin
    epoch: int
    token: bytes  # The one that the process had then.
    members: list[Participant]
    ended: bool = False  # Whether it saw that world end well.


class RankInfo(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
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
    is_client: bool = False  # It only makes remote calls.
    # The rest is for elastic worlds.
    run: _Count = 0  # How many of them the job has had before.
    homes: list[str] = []  # The addresses by which this rank reaches the place where they form.
    origin: Origin | None = None  # As a member.
    previous: Previous | None = None  # Until it is a member.
    needs_state: bool = False  # Of a founder whose state may be older than another founder's.

    @property
    def has_moved_on(self) -> bool:
        """Whether it has been a member of an earlier run."""
        return self.previous is not None and self.previous.run < self.run

    @property
    def profile(self) -> Profile:
        member = Member(self.id, printable(self.host), self.pid)
        return Profile(
            member, self.machine, self.max_unread, self.stall_timeout, "shm" in self.addresses
        )

    def disagreement(self, other: "RankInfo") -> str | None:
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
    run: int | None = None  # An earlier one, which must end first.


class Roster(msgspec.Struct, frozen=True, tag=True):
    rank: int
    infos: list[RankInfo]

    def __post_init__(self) -> None:
        if not 0 <= self.rank < len(self.infos) or any(
            info.id != rank for rank, info in enumerate(self.infos)
        ):
            raise ValueError("the ranks do not fit their descriptions")


class Formed(msgspec.Struct, frozen=True, tag=True):
    """You are a joiner. Ask these members, some of whom may have gone."""

    infos: Annotated[list[RankInfo], msgspec.Meta(min_length=1)]
    at_home: bool = False  # Whether a rendezvous says so, and not a member.


class Running(msgspec.Struct, frozen=True, tag=True):
    """These are members of a world that is running: all of them, if it names an epoch."""

    origin: Origin
    epoch: int | None
    infos: Annotated[list[RankInfo], msgspec.Meta(min_length=1)]


class Inquiry(msgspec.Struct, frozen=True, tag=True):
    process: tuple[str, int] | None = None
    is_guest: bool = False  # It is from ``run --join``.


class Locate(msgspec.Struct, frozen=True, tag=True):
    pass


class Located(msgspec.Struct, frozen=True, tag=True):
    infos: list[RankInfo]  # Some may have gone.
    is_launcher: bool = False  # Whether it takes an `Inquiry`.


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
    # "over": the rank's run has ended. "late": and a later one has begun. "again": the rank is to
    # hang up and call again. "superseded": the world of which it is a member must end.
    kind: Literal["config", "transport", "exited", "timeout", "over", "late", "again", "superseded"]
    text: str
    ranks: list[int] = []

    def as_error(self, who: str) -> NexusError:
        if self.kind == "superseded":
            return Evicted(f"{who} cannot go on: {self.text}")
        message = f"start-up failed on {who}: {self.text}"
        if self.kind == "late":
            return PeerFailed(message, kind="late")
        if self.kind in ("exited", "over", "again"):
            return PeerFailed(message, ranks=self.ranks)
        if self.kind == "timeout":
            return CollectiveTimeout(message, missing=self.ranks)
        return (ConfigError if self.kind == "config" else TransportUnavailable)(message)


AGAIN = Refusal("again", "the rendezvous has started over")


def too_late(run: int, current: int | None) -> Refusal:
    """For a process that has come for `run`, when the job is at run `current` or between two."""
    if current is None:
        news = "the job's elastic world has ended"
    else:
        news = f"the job has gone on to run {current}"
    return Refusal(
        "over" if current is None else "late",
        f"it has come for run {run}, but {news}. A process counts its calls of open_elastic_world, "
        "open_pool, open_run, open_worker and train from 0, and joins only the run with that "
        "number. Catch PeerFailed and go on to the next call, or say which run this call belongs "
        "to with `run=`.",
    )


class Hello(msgspec.Struct, frozen=True, tag=True):
    dialer: RankInfo
    lifeline: bool
    path: int | None = None


class Answer(msgspec.Struct, frozen=True):
    # "crossed": both ends have dialed, and the acceptor's call goes ahead.
    # "full": the acceptor has too few descriptors for another neighbour.
    verdict: Literal["welcome", "crossed", "unwanted", "full"]


class Chosen(msgspec.Struct, frozen=True):
    transport: str
    device_transport: str | None = None
    paths: list[int] = []  # Those over which the link is striped.
