"""Ties the parts of one rank's engine together, and carries it from open to closed."""

import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import trio

from .._config import Config
from .._errors import NexusError, ProtocolError
from .._fork import on_fork
from .._site import SITE
from .._topology import build_graph
from .._transport import Link
from . import frames, lifeline
from .calls import Calls
from .causes import Cause, clip, decode_cause
from .connection import Connection, Farewell, Profile
from .exchange import name_exchange
from .frames import Kind
from .inbox import Inbox
from .links import LoopLink
from .outbound import Outbound
from .peer import Peer
from .relay import RelayLink, Router
from .tasks import Tasks
from .waiting import Waiting
from .watchdog import Watchdog

if TYPE_CHECKING:
    from .group import Group

logger = logging.getLogger("nexus_trio")


class Engine:
    """One rank's messages, calls and peers.

    If it `aborts`, the first failure of a peer becomes its `doom` and cancels `scope`.
    """

    def __init__(
        self,
        config: Config,
        me: Profile,
        profiles: Sequence[Profile],
        connections: Sequence[Connection],
        *,
        aborts: bool,
    ) -> None:
        self.config = config
        self.aborts = aborts
        self.scope = trio.CancelScope()
        self.doom: Cause | None = None
        self.farewell: Farewell | None = None
        self.closed = False
        self.forked = False
        self.anyone_gone = False
        # A call's name, or else the tag, destination and sources from which to make it.
        self.last_call: str | tuple[int, Peer | None, Sequence[Peer]] | None = None

        self.groups: dict[int, Group] = {}  # Subgroups, by context.
        self.waiting = Waiting()
        self.inbox = Inbox(config.max_unread)
        self.outbound = Outbound()
        self.tasks = Tasks(self.inbox)
        self.me = self._add_peer(me, "loop", LoopLink(), me)
        self._connections = {
            self._add_peer(each.profile, each.transport, each.link, me): each
            for each in connections
        }
        self.neighbours = list(self._connections)
        self.peers = {peer.member.id: peer for peer in [self.me, *self.neighbours]}
        self.graph = build_graph(config.topology, len(profiles))
        self._router = self.graph and Router(me.member.id, self.graph, self.peers)
        self._distant = [
            self._add_peer(each, "relay", RelayLink(self._router, each.member.id), me)
            for each in profiles
            if self._router and each.member.id not in self.peers
        ]
        self.others = self.neighbours + self._distant
        self.peers |= {peer.member.id: peer for peer in self._distant}
        self.calls = Calls(self.me, self.doing, self.waiting.notify_all)
        self._watchdog = Watchdog(self, min(each.stall_timeout for each in profiles))
        self._handlers: dict[int, Callable[[Peer, bytes, memoryview], None]] = {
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
        }
        if self._router:
            self._handlers[Kind.RELAYED] = self._handlers[Kind.READ] = self._router.on_relayed
            self._handlers[Kind.LOST] = self._on_lost
        on_fork(self, Engine._disown)
        SITE.get().observe(self)

    def _add_peer(self, profile: Profile, transport: str, link: Link, me: Profile) -> Peer:
        # Polling for a peer in this process would only keep it from running.
        same_process = (profile.machine, profile.member.pid) == (me.machine, me.member.pid)
        peer = Peer(
            profile.member,
            profile.machine,
            transport,
            link,
            pollable=link.polled and not same_process,
            waiting=self.waiting,
            dispatch=self._dispatch,
        )
        self.inbox.add_peer(peer)
        self.outbound.add_peer(peer, profile.max_unread)
        return peer

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        """Run the engine's tasks until `close` has been called and every peer has been told."""
        async with trio.open_nursery() as chores:
            chores.start_soon(self._watchdog.run)
            chores.start_soon(self.waiting.review_rests)
            for peer in [self.me, *self._distant]:
                chores.start_soon(peer.run_reader)
                chores.start_soon(peer.run_writer)
            async with trio.open_nursery() as nursery:
                for peer, connection in self._connections.items():
                    nursery.start_soon(lifeline.attend, self, peer, connection)
            await self.me.parting.wait()
            chores.cancel_scope.cancel()

    # Frames

    def _dispatch(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if len(head) < frames.HEAD.size or head[0] not in self._handlers:
            raise ProtocolError("a frame is of no known kind")
        self._handlers[head[0]](peer, head, payload)

    def _on_heartbeat(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        peer.doing = head[frames.HEAD.size :].decode()

    def _on_leave(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        self._peer_went(peer, lifeline.left(peer))

    def _on_lost(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        lost, cause = self.peers[frames.HEAD.unpack_from(head)[3]], decode_cause(payload)
        # A neighbour's last messages may still be in its link, so its lifeline has the last word.
        distant = lost in self._distant
        while distant and lost.step():
            pass
        self.lose(lost, cause, judged=distant)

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

    def needs(self, peer: Peer) -> bool:
        """Whether it would matter if `peer` failed now."""
        if self.farewell or peer.failed:
            return False
        if peer.cause is None or self.me.cause is None:
            return True
        # Both have left, but the peer may be a relay for those that have not.
        return self._router is not None and not all(other.cause for other in self.others)

    def lose(self, peer: Peer, cause: Cause, *, judged: bool = True) -> None:
        """A peer has failed, and with it every path through it."""
        if self.me.member.id in cause.members:
            # It is this rank that was given up, so it accuses no one.
            for other in filter(self.needs, self.others):
                self._peer_went(other, cause)
            return
        router = None if self.farewell else self._router
        cut_off = router.lose(peer.member.id, cause) if router else []
        if judged and self.needs(peer):
            self._peer_went(peer, cause)
        for beyond in (self.peers[each] for each in cut_off):
            if self.needs(beyond):
                text = f"{beyond.name} is unreachable: no path is left, since {cause.text}"
                why = (
                    cause if self.aborts else Cause("unreachable", (beyond.member.id,), clip(text))
                )
                self._peer_went(beyond, why)

    def all_have_left(self, witness: Peer) -> None:
        """A neighbour has ended well, so it has heard all leave. It relays that to us no more."""
        for peer in [witness, *self._distant]:
            if peer.cause is None:
                self._peer_went(peer, lifeline.left(peer))

    def _peer_went(self, peer: Peer, cause: Cause) -> None:
        """A peer has left its block, or has failed."""
        peer.cause = cause
        self.anyone_gone = True
        if peer.failed:
            if self.aborts and self.doom is None:
                self.doom = cause
                self.scope.cancel()
            peer.disconnect()
            peer.parting.set()
            self.inbox.drop_incomplete(peer)
            self.tasks.peer_failed(peer)
        self.calls.peer_went(peer)
        self.waiting.notify_all()

    # Ending

    @trio.lowlevel.enable_ki_protection
    async def leave(self) -> None:
        """Tell the others that this rank is done, and wait until each of them is, or has failed."""
        self.me.cause = lifeline.left(self.me)
        self._refuse_calls()
        for peer in self.others:
            peer.post(frames.head(Kind.LEAVE))

        def describe() -> str:
            staying = ", ".join(peer.name for peer in self.others if peer.cause is None)
            return f"the end of its open_world block, for {staying}"

        await self.waiting.sleep(
            lambda: all(peer.cause for peer in self.others), self.others, describe
        )
        if self.doom is None and (unread := self.inbox.messages()):
            logger.warning(
                "%s leaves %d message(s) unread, among them one from %s with tag %d",
                self.me.name,
                len(unread),
                unread[0].peer.name,
                unread[0].key[1],
            )

    def close(self, farewell: Farewell) -> None:
        """Say `farewell` to every peer, and have `run` return."""
        self._refuse_calls()
        self.farewell = farewell
        for peer in [self.me, *self.others]:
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
        if self.closed:
            raise trio.ClosedResourceError("the open_world block of this communicator has ended")

    def _disown(self) -> None:
        self.closed = self.forked = True
        for peer in self.others:
            peer.disown()
