"""One other process as this rank knows it, with a part for each subsystem."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import attrs
import trio

from .._member import name_member
from .._transport import Link
from .causes import Cause
from .connection import Profile
from .gpu.channel import GpuChannel
from .links.driver import LinkDriver, Waits

Handler: TypeAlias = Callable[["Peer", bytes, memoryview], None]  # Takes a head and a payload.


@attrs.define
class Account:
    """The credit for messages, both ways. `messages/inbox.py` explains it."""

    credit: int  # What this rank may still send.
    unread: int = 0  # The credit that the peer has spent and not got back.
    owed: int = 0  # The part of it that has been read.
    offers: int = 0
    # The cost and the id of each send that waits for credit or a receive, the cheapest first.
    offered: list[tuple[int, int]] = attrs.Factory(list)


@attrs.define
class Liveness:
    """The evidence from which `failure/` gives its verdict on a peer."""

    silence: float = 0.0  # Seconds for which this rank has listened and heard no frame.
    vouched: bool = True  # Its engine knows of our lifeline, and would leave a notice on it.
    awaits_verdict: bool = False  # It has a lifeline, whose end has not been judged yet.
    doing: str = ""  # According to its last heartbeat.


class Peer:
    """Who it is and whether it has gone. All other state belongs to one of its four parts."""

    __slots__ = ("__dict__", "__weakref__", "cause")  # For persistent requests to read.

    def __init__(
        self, profile: Profile, transport: str, link: Link, waiting: Waits, dispatch: Handler
    ) -> None:
        self.member = profile.member
        self.machine = profile.machine
        self.offers_shm = profile.offers_shm
        self.name = name_member(profile.member)
        self.is_outsider = False  # It is a client, or this process is.
        self.cause: Cause | None = None  # Set once it has left or failed.
        self.parting = trio.Event()  # It is time to send the close notice, and to close.

        self.driver = LinkDriver(transport, link, waiting, partial(dispatch, self))
        self.account = Account(profile.max_unread)
        self.liveness = Liveness()
        self.gpu_channel: GpuChannel | None = None

    @property
    def failed(self) -> bool:
        return self.cause is not None and self.cause.is_fatal

    @property
    def is_gone(self) -> bool:
        """Whether it has failed or left. One that has only given up a step still serves calls."""
        return self.cause is not None and self.cause.kind != "aborted"


class Peers:
    """The peers of one rank."""

    __slots__ = ("__dict__", "anyone_gone")  # For persistent requests to read.

    def __init__(self, me: Peer) -> None:
        self.by_id = {me.member.id: me}
        # These two are replaced, never changed.
        self.others: list[Peer] = []  # The other members.
        self.neighbours: list[Peer] = []  # The peers that have a link.
        # The links between a member and the clients of its world. Their ends are in no list above.
        self.outsiders: dict[Peer, None] = {}
        self.anyone_gone = False
        self.any_is_native = False  # Whether the executor can use any of their links.
