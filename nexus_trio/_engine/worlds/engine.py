"""Ties the parts of one rank's engine together, and carries it from open to closed."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import trio

from ..._config.settings import Config
from ..._errors import ProtocolError, summarize
from ..._fork import on_fork
from ..._site import SITE
from .. import frames
from ..activity import Activity
from ..causes import Cause, clip, encode_cause
from ..collectives.calls import Calls
from ..connection import CloseNotice, Connection, Profile
from ..failure import lifeline
from ..failure.lifeline import Lifelines
from ..failure.watchdog import Watchdog
from ..frames import Frame, Kind
from ..gpu.channel import GpuChannel
from ..gpu.handlers import gpu_handlers
from ..lifecycle import Lifecycle
from ..links.relay import RelayLink, Router
from ..links.streams import LoopLink
from ..messages.inbox import Inbox
from ..messages.outbound import Outbound
from ..messages.tasks import Tasks
from ..peer import Handler, Peer, Peers
from ..waiting import Waiting


class OpenGroup(Protocol):
    """A `Group`, as far as its engine uses it."""

    def retire(self) -> None: ...


class Engine(abc.ABC):
    """Owns one rank's subsystems, and passes each its frames. A subclass knows the members."""

    def __init__(self, config: Config, me: Profile, *, aborts: bool) -> None:
        self.config = config
        self.waiting = Waiting()
        self.me = Peer(me, "loop", LoopLink(), self.waiting, self._dispatch)
        self.peers = Peers(self.me)
        self.lifecycle = Lifecycle(self.me, aborts=aborts)
        self.activity = Activity(self.waiting, keeps_record=bool(config.monitor))
        self.groups: dict[int, OpenGroup] = {}  # By context.

        self.inbox = Inbox(config.max_unread, self.groups, self.waiting)
        self.outbound = Outbound(self.waiting.notify)
        self.tasks = Tasks(self.inbox, self.waiting.notify)
        self.calls = Calls(self.me, self.activity.describe, self.waiting.notify)
        self._router = Router(me.member.id, self.peers.by_id, self._on_garbage)
        self._watchdog = Watchdog(self)
        self._lifelines = Lifelines(self)
        self._handlers: dict[int, Handler] = {
            **self.inbox.handlers(),
            **self.outbound.handlers(),
            **self.tasks.handlers(),
            **self.calls.handlers(),
            **self._watchdog.handlers(),
            **gpu_handlers(self.calls.on_chunk, self.inbox.on_body),
            Kind.RELAYED: self._router.on_relayed,
            Kind.READ: self._router.on_relayed,
            Kind.LEAVE: self._on_leave,
            Kind.LOST: self._on_lost,
        }
        on_fork(self, Engine._disown)
        SITE.get().observe(self)

    def add_peer(self, profile: Profile) -> Peer:
        """It is reached through relays until it has a `link`."""
        link = RelayLink(self._router, profile.member.id)
        peer = Peer(profile, "relay", link, self.waiting, self._dispatch)
        self.peers.by_id[profile.member.id] = peer
        self._watchdog.keep_up_with(profile.stall_timeout)
        return peer

    def link(self, peer: Peer, connection: Connection, first: Sequence[Frame]) -> None:
        # Polling for a peer in this process would only keep it from running.
        same_process = (peer.machine, peer.member.pid) == (self.me.machine, self.me.member.pid)
        pollable = connection.link.polled and not same_process
        peer.driver.relink(connection.transport, connection.link, first, pollable=pollable)
        self.peers.any_is_native |= peer.driver.is_native
        if connection.device_link is not None:
            peer.gpu_channel = GpuChannel(peer, connection.device_link)
        self.peers.neighbours = [*self.peers.neighbours, peer]
        self._lifelines.add(peer, connection)
        self.waiting.notify_all()

    def link_outsider(self, connection: Connection, name: str) -> Peer:
        """Link a client and a member, for remote calls alone. Neither's end concerns the world."""
        profile = connection.profile
        peer = Peer(profile, connection.transport, connection.link, self.waiting, self._dispatch)
        peer.name, peer.is_outsider = name, True
        if self.lifecycle.close_notice:
            connection.released.set()
            return peer
        self.peers.outsiders[peer] = None
        self._watchdog.keep_up_with(profile.stall_timeout)
        self._lifelines.add(peer, connection)
        return peer

    def drop(self, outsider: Peer, cause: Cause) -> None:
        """It has failed, or has ended its block."""
        if outsider in self.peers.outsiders:
            del self.peers.outsiders[outsider]
            outsider.cause = cause
            self._cut_off(outsider)
            self.waiting.notify_all()

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        """Run the engine's tasks until `close` has been called and every peer has been told."""
        async with trio.open_nursery() as chores:
            chores.start_soon(self._watchdog.run)
            chores.start_soon(self.waiting.review_rests)
            chores.start_soon(self.me.driver.run_reader)
            chores.start_soon(self.me.driver.run_writer)
            await self._lifelines.run()
            chores.cancel_scope.cancel()

    async def wait(
        self, ready: Callable[[], object], describe: Callable[[], str] | None, line: Hashable = None
    ) -> None:
        """Wait for `ready()`, testing it after each frame from a member, and when `line` is
        notified. It is a checkpoint."""
        lines = () if line is None else (line,)

        async def while_linked_to(peers: list[Peer]) -> None:
            await self.waiting.sleep(
                lambda: ready() or self.peers.neighbours is not peers,
                [self.me, *peers],
                describe,
                lines=lines,
                watching=True,
            )

        await while_linked_to(self.peers.neighbours)
        while not ready():
            await while_linked_to(self.peers.neighbours)

    # Frames

    def _dispatch(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if len(head) < frames.HEAD.size or head[0] not in self._handlers:
            raise ProtocolError("a frame is of no known kind")
        self._handlers[head[0]](peer, head, payload)

    @abc.abstractmethod
    def _on_leave(self, peer: Peer, head: bytes, payload: memoryview) -> None: ...

    @abc.abstractmethod
    def _on_lost(self, peer: Peer, head: bytes, payload: memoryview) -> None: ...

    def _on_garbage(self, peer: Peer, error: Exception) -> None:
        text = f"{peer.name} is unreachable: a relayed frame was bad ({summarize(error)})"
        self.lose(peer, Cause("unreachable", (peer.member.id,), clip(text)))

    # What the site may ask

    @property
    def is_closing(self) -> bool:
        return self.lifecycle.close_notice is not None

    def doing(self) -> str:
        return self.activity.describe()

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
        """`witness` closed normally, which it does only after every rank has sent LEAVE.

        It will not relay those frames now, so mark the ranks behind it as left.
        """

    def tick(self) -> None:  # noqa: B027
        """The watchdog has brought the age of every wait up to date."""

    def watched(self) -> list[Peer]:
        """The peers whose silence counts against them."""
        return self.peers.neighbours

    def parted(self, peer: Peer) -> None:  # noqa: B027
        """Our close notice to a peer is on its lifeline, or that has broken."""

    def _loss_notice(self, id_: int, cause: Cause) -> Frame:
        return frames.head(Kind.LOST, number=id_), encode_cause(cause)

    def _peer_went(self, peer: Peer, cause: Cause) -> None:
        """A peer has left its block, or has failed."""
        peer.cause = cause
        self.peers.anyone_gone = True
        if peer.failed:
            self._cut_off(peer)
        self.calls.peer_went(peer)
        self.waiting.notify_all()

    def _cut_off(self, peer: Peer) -> None:
        peer.driver.disconnect()
        peer.parting.set()
        self.inbox.peer_failed(peer)
        self.tasks.peer_failed(peer)

    # Ending

    def close(self, notice: CloseNotice) -> None:
        """Send `notice` to every peer, and have `run` return."""
        self._refuse_calls()
        self.lifecycle.close_notice = self.lifecycle.close_notice or notice
        for peer in [*self.peers.by_id.values(), *self.peers.outsiders]:
            peer.parting.set()

    def _refuse_calls(self) -> None:
        """Also ends the calls of any tasks that the user has let outlive the block."""
        self.lifecycle.closed = True
        self.calls.fail_all(lifeline.left(self.me))
        self.waiting.notify_all()

    def _disown(self) -> None:
        self.lifecycle.closed = self.lifecycle.forked = True
        for peer in [*self.peers.by_id.values(), *self.peers.outsiders]:
            peer.driver.disown()
