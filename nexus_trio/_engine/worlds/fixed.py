"""The engine of a world whose members are known from the start."""

import logging
from collections.abc import Sequence

import trio

from ..._config.settings import Config
from ..._topology import build_graph
from .. import frames
from ..causes import Cause, clip, decode_cause
from ..connection import Connection, Profile
from ..failure import lifeline
from ..frames import Kind
from ..peer import Peer
from .engine import Engine
from .group import Group

logger = logging.getLogger("nexus_trio")


class FixedEngine(Engine):
    """A member's id is its rank."""

    def __init__(
        self,
        config: Config,
        me: Profile,
        profiles: Sequence[Profile],
        connections: Sequence[Connection],
        *,
        aborts: bool,
    ) -> None:
        super().__init__(config, me, aborts=aborts)
        peers = [self.me if each == me else self.add_peer(each) for each in profiles]
        self.peers.others = [peer for peer in peers if peer is not self.me]
        for connection in connections:
            id_ = connection.profile.member.id
            self.link(peers[id_], connection, self._router.bypass(id_))
        self._distant = {
            peer: None for peer in self.peers.others if peer not in self.peers.neighbours
        }
        graph = build_graph(config.topology, len(peers))
        self._graph = dict(enumerate(graph or ()))
        self._lost: set[int] = set()
        self._router.reroute(self._graph)
        self.world = self.groups[0] = Group(self, peers, graph=graph)

    def _on_leave(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        self._peer_went(peer, lifeline.left(peer))

    def _on_lost(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        # A neighbour's last messages may still be in its link, so its lifeline has the last word.
        lost = self.peers.by_id[frames.HEAD.unpack_from(head)[3]]
        self.lose(lost, decode_cause(payload), judged=lost in self._distant)

    def needs(self, peer: Peer) -> bool:
        if self.lifecycle.close_notice or peer.failed:
            return False
        if peer.cause is None or self.me.cause is None:
            return True
        # Both have left, but the peer may be a relay for those that have not.
        return bool(self._graph) and not all(other.cause for other in self.peers.others)

    def lose(self, peer: Peer, cause: Cause, *, judged: bool = True) -> None:
        if self.me.member.id in cause.members:
            # It is this rank that was given up, so it accuses no one.
            for other in filter(self.needs, self.peers.others):
                self._fail(other, cause)
            return
        cut_off = self._go_round(peer, cause)
        if judged and self.needs(peer):
            self._fail(peer, cause)
        for beyond in filter(self.needs, cut_off):
            text = f"{beyond.name} is unreachable: no path is left, since {cause.text}"
            own = Cause("unreachable", (beyond.member.id,), clip(text))
            self._fail(beyond, cause if self.lifecycle.aborts else own)

    def _fail(self, peer: Peer, cause: Cause) -> None:
        if self.lifecycle.aborts:
            self.lifecycle.abort(cause)
        self._peer_went(peer, cause)

    def _go_round(self, lost: Peer, cause: Cause) -> list[Peer]:
        """Spread the news of a failure, and find new paths. Return the peers that have none."""
        id_ = lost.member.id
        if not self._graph or self.lifecycle.close_notice or id_ in self._lost or lost is self.me:
            return []
        self._lost.add(id_)
        for peer in self.peers.neighbours:
            if peer.member.id not in self._lost:
                peer.driver.post(*self._loss_notice(id_, cause))
        before = self._router.hops
        self._router.reroute(self._graph, self._lost)
        return [
            self.peers.by_id[each]
            for each in before
            if each not in self._router.hops and each != id_
        ]

    def all_have_left(self, witness: Peer) -> None:
        for peer in [witness, *self._distant]:
            if peer.cause is None:
                self._peer_went(peer, lifeline.left(peer))

    @trio.lowlevel.enable_ki_protection
    async def leave(self) -> None:
        """Tell the others that this rank is done, and wait until each of them is, or has failed."""
        self.me.cause = lifeline.left(self.me)
        self._refuse_calls()
        for peer in self.peers.others:
            peer.driver.post(frames.head(Kind.LEAVE))

        def describe() -> str:
            staying = ", ".join(peer.name for peer in self.peers.others if peer.cause is None)
            return f"the end of its open_world block, for {staying}"

        await self.waiting.sleep(
            lambda: all(peer.cause for peer in self.peers.others), self.peers.others, describe
        )
        if self.lifecycle.fatal_cause is None and (unread := self.inbox.messages()):
            logger.warning(
                "%s leaves %d message(s) unread, among them one from %s with tag %d",
                self.me.name,
                len(unread),
                unread[0].peer.name,
                unread[0].key[1],
            )
