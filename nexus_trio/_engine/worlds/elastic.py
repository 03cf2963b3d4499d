"""The engine of an elastic world, whose peers come and go.

The *roster* names the members of an epoch. Whoever learns a new one passes it to all its links
before any later frame, so no frame from an epoch reaches a rank that has not heard of that epoch.
A peer that has a link but is not on the roster is a *guest*: it wants to join, or has just left.

On a sparse topology the graph is drawn over the members that have not failed. So it heals as soon
as the news of a failure has spread, and the agreement that follows always has a path.

It passes no verdict. It tells its observer of every sign that a peer is lost, and cuts a peer off
only when it is told to.
"""

from collections.abc import Sequence
from typing import Protocol

from ..._config.settings import Config
from ..._member import name_rank
from ..._topology import build_graph
from .. import contexts, frames
from ..causes import Cause, clip, decode_cause, encode_cause
from ..connection import Connection, Profile
from ..frames import Frame, Kind
from ..peer import Handler, Peer
from .engine import Engine
from .group import Group


class Observer(Protocol):
    def on_loss(self, id_: int, cause: Cause, *, hearsay: bool) -> None:
        """If `cause` names this rank, the peer has given it up. It may come again, with proof."""

    def on_cut(self, id_: int) -> None:
        """Follows `cut`, once our notice is on the peer's lifeline if it needs one."""

    def on_links_changed(self) -> None: ...

    def on_tick(self) -> None: ...


class ElasticEngine(Engine):
    def __init__(self, config: Config, me: Profile, observer: Observer, *, aborts: bool) -> None:
        super().__init__(config, me, aborts=aborts)
        self.epoch = -1
        self.roster: dict[int, None] = {}
        self.departed: dict[int, Cause] = {}  # Every peer that has ever been cut off here.
        self._observer = observer
        self._announcement: Frame | None = None
        self._unnoticed: set[Peer] = set()
        self._serving: set[int] = set()  # Former members that have remote calls of ours to finish.
        self._handlers[Kind.LINKED] = self._on_linked

    def handle(self, kind: Kind, handler: Handler) -> None:
        self._handlers[kind] = handler

    @property
    def is_member(self) -> bool:
        return self.me.member.id in self.roster

    @property
    def is_sparse(self) -> bool:
        return self.config.topology != "full_mesh"

    # Epochs

    def install(self, epoch: int, profiles: Sequence[Profile], announcement: Frame) -> Group | None:
        """Begin an epoch. Return its communicator, if this rank is a member."""
        was_member, former = self.is_member, self.peers.others
        self.epoch, self._announcement = epoch, announcement
        self.roster = dict.fromkeys(profile.member.id for profile in profiles)
        if was_member or self.is_member:
            for peer in self.peers.neighbours:
                for frame in self._news():
                    peer.driver.post(*frame)
        if not self.is_member:
            self.peers.others = []
            self._reroute()
            return None

        peers = [self._member(profile) for profile in profiles]
        self.peers.others = [peer for peer in peers if peer is not self.me]
        for rank, peer in enumerate(peers):
            peer.name = name_rank(rank, peer.member.host, peer.member.pid)
            if not peer.failed:
                peer.cause = None
        for peer in former:
            if peer.member.id not in self.roster and peer not in self.peers.neighbours:
                if self.tasks.awaits(peer) and not peer.failed:
                    self._serving.add(peer.member.id)  # Nobody relays for it, so it gets a link.
                else:
                    self.lose(peer, _gone(peer))
        self._reroute()
        graph = build_graph(self.config.topology, len(peers))
        group = Group(self, peers, contexts.world_context(epoch), graph=graph)
        self.groups[group.context] = group
        self.waiting.notify_all()
        return group

    def retire(self, epoch: int) -> None:
        """Close the communicators of all earlier epochs, and drop what is left of their traffic."""
        for context in [each for each in self.groups if contexts.is_before(each, epoch)]:
            self.groups[context].retire()
        self.calls.retire(epoch)
        self.inbox.retire(epoch)
        self.peers.anyone_gone = any(peer.cause for peer in self.peers.others)

    def stand_aside(self, cause: Cause) -> None:
        """Until the next epoch, fail the calls that wait for this rank with `cause`."""
        self.me.cause = cause
        for peer in self.peers.others:
            peer.driver.post(frames.head(Kind.LEAVE, number=self.epoch), encode_cause(cause))

    def _on_leave(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if frames.HEAD.unpack_from(head)[3] == self.epoch:
            self._peer_went(peer, decode_cause(payload))

    def _member(self, profile: Profile) -> Peer:
        if (cause := self.departed.get(profile.member.id)) is None:
            return self.peers.by_id.get(profile.member.id) or self.add_peer(profile)
        peer = self.add_peer(profile)
        peer.cause, self.peers.anyone_gone = cause, True
        peer.driver.disconnect()
        self._forget(peer)
        return peer

    # Links

    def attach(self, connection: Connection, *, founding: bool = False) -> None:
        id_ = connection.profile.member.id
        peer = self.peers.by_id.get(id_)
        if (
            self.lifecycle.close_notice
            or id_ in self.departed
            or peer in self.peers.neighbours
            or peer is self.me
        ):
            connection.released.set()
            return
        peer = peer or self.add_peer(connection.profile)
        peer.liveness.vouched = founding
        news = self._news() if self.is_member else []
        linked = (frames.head(Kind.LINKED), frames.NO_PAYLOAD)
        self.link(peer, connection, [*news, *self._router.bypass(id_), linked])
        self._observer.on_links_changed()

    def _on_linked(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        peer.liveness.vouched = True

    def unlinked(self) -> list[Peer]:
        """The members that should be neighbours, and are not yet."""
        hops, links = self._router.hops, self._router.links
        return [
            self.peers.by_id[id_] for id_ in hops if hops[id_] == id_ and not links[id_].retired
        ]

    def tick(self) -> None:
        self._observer.on_tick()

    def watched(self) -> list[Peer]:
        return self.peers.neighbours + self.unlinked()

    def _news(self) -> list[Frame]:
        assert self._announcement is not None
        lost = [id_ for id_ in self.roster if id_ in self.departed] if self.is_sparse else []
        return [self._announcement, *(self._loss_notice(id_, self.departed[id_]) for id_ in lost)]

    def _reroute(self) -> None:
        living = [id_ for id_ in self.roster if id_ not in self.departed] if self.is_member else []
        me = self.me.member.id
        if (graph := build_graph(self.config.topology, len(living))) is None:
            near = {me: [id_ for id_ in living if id_ != me]}
        else:
            lists = ([living[rank] for rank in ranks] for ranks in graph)
            near = dict(zip(living, lists, strict=True))
        self._router.reroute(near | {me: [*near.get(me, ()), *self._serving]})
        self._observer.on_links_changed()

    # Failures

    def needs(self, peer: Peer) -> bool:
        return not (self.lifecycle.close_notice or peer.failed)

    def _on_lost(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        id_ = frames.HEAD.unpack_from(head)[3]
        is_news = id_ in self.roster and id_ in self.peers.by_id and id_ != self.me.member.id
        if (
            is_news
            and self.is_member
            and peer.member.id in self.roster
            and not self.lifecycle.close_notice
        ):
            self._observer.on_loss(id_, decode_cause(payload), hearsay=True)

    def all_have_left(self, witness: Peer) -> None:
        self.lose(witness, _gone(witness))

    def lose(self, peer: Peer, cause: Cause) -> None:
        if self.needs(peer) or (cause.is_exit and not self.lifecycle.close_notice):
            self._observer.on_loss(peer.member.id, cause, hearsay=False)

    def cut(self, id_: int, cause: Cause) -> None:
        """Talk to a process no more, and fail every call that needs it."""
        if self.lifecycle.close_notice:
            return
        peer, matters = self.peers.by_id.get(id_), self.is_member and id_ in self.roster
        if matters and self.lifecycle.aborts:
            self.lifecycle.abort(cause)
        if self.me.member.id in cause.members and peer is not None:
            text = f"{peer.name} has given up {self.me.name}, since {cause.text}"
            cause = Cause("unreachable", (id_,), clip(text))
        self.departed[id_] = cause
        self._serving.discard(id_)
        needs_notice = peer in self.peers.neighbours and not cause.is_exit
        if peer is not None:
            self._peer_went(peer, cause)
            self._forget(peer)
        if matters:
            for other in self.peers.neighbours if self.is_sparse else ():
                other.driver.post(*self._loss_notice(id_, cause))
            self._reroute()
        else:  # New routes would drop frames, which only a change that all hear of sends again.
            self._router.hops.pop(id_, None)
            self._observer.on_links_changed()
        if peer is not None and needs_notice:
            self._unnoticed.add(peer)
        else:
            self._observer.on_cut(id_)

    def parted(self, peer: Peer) -> None:
        if peer in self._unnoticed:
            self._unnoticed.remove(peer)
            self._observer.on_cut(peer.member.id)

    def _forget(self, peer: Peer) -> None:
        del self.peers.by_id[peer.member.id], self._router.links[peer.member.id]
        self.peers.neighbours = [each for each in self.peers.neighbours if each is not peer]


def _gone(peer: Peer) -> Cause:
    return Cause("exited", (peer.member.id,), f"{peer.name} has left the world", proven=True)
