"""Ties the parts of one rank's engine together, and carries it from open to closed."""

import abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import trio

from ..._config.settings import Config
from ..._errors import NexusError, ProtocolError, summarize
from ..._fork import on_fork
from ..._site import SITE
from .. import frames
from ..causes import Cause, clip, encode_cause
from ..collectives.calls import Calls
from ..connection import Connection, Farewell, Profile
from ..failure import lifeline
from ..failure.watchdog import Watchdog
from ..frames import Frame, Kind
from ..gpu.bridge import Bridge, bridge_to
from ..links.relay import RelayLink, Router
from ..links.streams import LoopLink
from ..messages.exchange import name_exchange
from ..messages.inbox import Inbox
from ..messages.outbound import Outbound
from ..messages.tasks import Tasks
from ..peer import Peer
from ..waiting import Waiting

if TYPE_CHECKING:
    from .group import Group

Handler = Callable[[Peer, bytes, memoryview], None]


class Engine(abc.ABC):
    """One rank's messages, calls and peers. A subclass knows who the members are.

    If it `aborts`, the first failure of a member becomes its `doom` and cancels `scope`.
    """

    def __init__(self, config: Config, me: Profile, *, aborts: bool) -> None:
        self.config = config
        self.aborts = aborts
        self.scope = trio.CancelScope()
        self.doom: Cause | None = None
        self.farewell: Farewell | None = None
        self.withdrawal: NexusError | None = None  # Why it has closed before its block has ended.
        self.closed = False
        self.forked = False
        self.anyone_gone = False
        self.tag_salt = 0  # Collectives pair up only with those that have the same.
        # A call's name, or else the tag, destination and sources from which to make it.
        self.last_call: str | tuple[int, Peer | None, Sequence[Peer]] | None = None

        self.groups: dict[int, Group] = {}  # Those that are open, by context.
        self.waiting = Waiting()
        self.me = Peer(me, "loop", LoopLink(), self.waiting, self._dispatch)
        self.peers = {me.member.id: self.me}
        # These two are replaced, never changed.
        self.others: list[Peer] = []  # The other members.
        self.neighbours: list[Peer] = []  # The peers that have a link.
        self.inbox = Inbox(config.max_unread, self.groups, self.waiting)
        self.outbound = Outbound(self.waiting.notify)
        self.tasks = Tasks(self.inbox, self.waiting.notify)
        self.calls = Calls(self.me, self.doing, self.waiting.notify)
        self._router = Router(me.member.id, self.peers, self._on_garbage)
        self._watchdog = Watchdog(self)
        self._attending: trio.Nursery | None = None
        self._unattended: list[tuple[Peer, Connection]] = []
        self._handlers: dict[int, Handler] = {
            Kind.MESSAGE: self.inbox.on_begin,
            Kind.OFFER: self.inbox.on_begin,
            Kind.ACCEPT: self.outbound.on_accept,
            Kind.CHARGE: self.inbox.on_charge,
            Kind.BODY: self.inbox.on_body,
            Kind.WITHDRAW: self.inbox.on_withdraw,
            Kind.CREDIT: self.outbound.on_credit,
            Kind.CHUNK: self.calls.on_chunk,
            Kind.PROBE: self.calls.on_chunk,
            Kind.WINDOW: self.calls.on_window,
            Kind.ABORT: self.calls.on_abort,
            Kind.INQUIRE: self.calls.on_inquire,
            Kind.REPORT: self.calls.on_report,
            Kind.HEARTBEAT: self._on_heartbeat,
            Kind.LEAVE: self._on_leave,
            Kind.CALL: self.tasks.on_call,
            Kind.CANCEL: self.tasks.on_cancel,
            Kind.ENDED: self.tasks.on_ended,
            Kind.RELAYED: self._router.on_relayed,
            Kind.READ: self._router.on_relayed,
            Kind.LOST: self._on_lost,
            Kind.SLOTS: lambda peer, head, payload: bridge_to(peer).on_slots(payload),
            Kind.PLACED: self._on_placed,
            Kind.FREED: lambda peer, head, payload: bridge_to(peer).on_freed(head),
            Kind.CLOSED: self.inbox.on_closed,
            Kind.RENUMBER: self.calls.on_renumber,
        }
        on_fork(self, Engine._disown)
        SITE.get().observe(self)

    def add_peer(self, profile: Profile) -> Peer:
        """It is reached through relays until it has a `link`."""
        link = RelayLink(self._router, profile.member.id)
        peer = Peer(profile, "relay", link, self.waiting, self._dispatch)
        self.peers[profile.member.id] = peer
        self._watchdog.keep_up_with(profile.stall_timeout)
        return peer

    def link(self, peer: Peer, connection: Connection, first: Sequence[Frame]) -> None:
        # Polling for a peer in this process would only keep it from running.
        same_process = (peer.machine, peer.member.pid) == (self.me.machine, self.me.member.pid)
        pollable = connection.link.polled and not same_process
        peer.relink(connection.transport, connection.link, first, pollable=pollable)
        if connection.device_link is not None:
            peer.bridge = Bridge(peer, connection.device_link)
        self.neighbours = [*self.neighbours, peer]
        if self._attending is None:
            self._unattended.append((peer, connection))
        else:
            self._attending.start_soon(lifeline.attend, self, peer, connection)
        self.waiting.notify_all()

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        """Run the engine's tasks until `close` has been called and every peer has been told."""
        async with trio.open_nursery() as chores:
            chores.start_soon(self._watchdog.run)
            chores.start_soon(self.waiting.review_rests)
            chores.start_soon(self.me.run_reader)
            chores.start_soon(self.me.run_writer)
            async with trio.open_nursery() as self._attending:
                while self._unattended:
                    self._attending.start_soon(lifeline.attend, self, *self._unattended.pop(0))
                await self.me.parting.wait()
            chores.cancel_scope.cancel()

    async def wait(self, ready: Callable[[], object], describe: Callable[[], str] | None) -> None:
        """Wait for `ready()`, testing it after each frame from anyone. It is a checkpoint."""

        async def while_linked_to(peers: list[Peer]) -> None:
            await self.waiting.sleep(
                lambda: ready() or self.neighbours is not peers, [self.me, *peers], describe
            )

        await while_linked_to(self.neighbours)
        while not ready():
            await while_linked_to(self.neighbours)

    # Frames

    def _dispatch(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if len(head) < frames.HEAD.size or head[0] not in self._handlers:
            raise ProtocolError("a frame is of no known kind")
        self._handlers[head[0]](peer, head, payload)

    def _on_placed(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        head, piece = bridge_to(peer).unload(head)
        if head[0] == Kind.CHUNK:
            self.calls.on_chunk(peer, head, piece)
        elif head[0] == Kind.BODY:
            self.inbox.on_body(peer, head, piece)
        else:
            raise ProtocolError("a frame that has no data has come with a piece in GPU memory")

    def _on_heartbeat(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        peer.doing = head[frames.HEAD.size :].decode()

    @abc.abstractmethod
    def _on_leave(self, peer: Peer, head: bytes, payload: memoryview) -> None: ...

    @abc.abstractmethod
    def _on_lost(self, peer: Peer, head: bytes, payload: memoryview) -> None: ...

    def _on_garbage(self, peer: Peer, error: Exception) -> None:
        text = f"{peer.name} is unreachable: a relayed frame was bad ({summarize(error)})"
        self.lose(peer, Cause("unreachable", (peer.member.id,), clip(text)))

    def doing(self) -> str:
        """What this rank is doing, for other ranks' error messages."""
        last = self.last_call
        waits = (wait.describe for wait in reversed(self.waiting.asleep))
        if describe := next(filter(None, waits), None):
            text = f"waiting in {describe()}"
        elif last is None:
            text = "running its own code, and has made no call yet"
        else:
            last = last if isinstance(last, str) else name_exchange(*last)
            text = f"running its own code, and its last call was {last}"
        return clip(text, 300)

    # Peers

    @abc.abstractmethod
    def needs(self, peer: Peer) -> bool:
        """Whether it would matter if `peer` failed now."""

    @abc.abstractmethod
    def lose(self, peer: Peer, cause: Cause) -> None:
        """A peer has failed, and with it every path through it. If `cause` names this rank, the
        peer has given it up."""

    @abc.abstractmethod
    def all_have_left(self, witness: Peer) -> None:
        """A neighbour has ended well, so it has heard all leave. It relays that to us no more."""

    def tick(self) -> None:  # noqa: B027
        """The watchdog has brought the age of every wait up to date."""

    def watched(self) -> list[Peer]:
        """The peers whose silence counts against them."""
        return self.neighbours

    def parted(self, peer: Peer) -> None:  # noqa: B027
        """Our last words to a peer are on its lifeline, or that has broken."""

    def _obituary(self, id_: int, cause: Cause) -> Frame:
        return frames.head(Kind.LOST, number=id_), encode_cause(cause)

    def _abort(self, cause: Cause) -> None:
        if self.doom is None:
            self.doom = cause
            self.scope.cancel()

    def _peer_went(self, peer: Peer, cause: Cause) -> None:
        """A peer has left its block, or has failed."""
        peer.cause = cause
        self.anyone_gone = True
        if peer.failed:
            peer.disconnect()
            peer.parting.set()
            self.inbox.peer_failed(peer)
            self.tasks.peer_failed(peer)
        self.calls.peer_went(peer)
        self.waiting.notify_all()

    # Ending

    def close(self, farewell: Farewell) -> None:
        """Say `farewell` to every peer, and have `run` return."""
        self._refuse_calls()
        self.farewell = self.farewell or farewell
        for peer in self.peers.values():
            peer.parting.set()

    def _refuse_calls(self) -> None:
        """Also ends the calls of any tasks that the user has let outlive the block."""
        self.closed = True
        self.calls.fail_all(lifeline.left(self.me))
        self.waiting.notify_all()

    def check_open(self) -> None:
        if self.forked:
            raise NexusError(
                f"this process is a fork of {self.me.name}, and cannot use its parent's world: "
                "communicate in the parent"
            )
        if self.withdrawal is not None:
            raise self.withdrawal.with_traceback(None)
        if self.closed:
            raise trio.ClosedResourceError("the open_world block of this communicator has ended")

    def _disown(self) -> None:
        self.closed = self.forked = True
        for peer in self.peers.values():
            peer.disown()
