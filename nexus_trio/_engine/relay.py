"""Carries frames between ranks that are not neighbours, in order, even while relays die.

To the engine a distant peer is like any other, behind a `RelayLink`. That numbers its frames and
keeps each until the other end has read it, and takes no more than a window of unread ones. So a
relay holds at most a window for each pair, and never has to refuse a frame.

When a rank is lost, the news floods the graph, and every rank then sends again what it has kept.
A rank passes the news on before any later frame, and links keep order, so a frame never meets a
relay that knows less than its sender did. After the last loss the frames therefore take one path,
in order. The receiver only has to drop all but the next number.
"""

from collections import deque
from collections.abc import Mapping

import msgspec

from .._topology import Graph
from . import frames
from .causes import Cause
from .frames import NO_PAYLOAD, Kind
from .links import QueueLink
from .peer import Peer

_WINDOW = 4 * 2**20
_FRAME_COST = 1024


class Router:
    """Knows the first hop of a shortest path to each rank. Ranks go by their member ids."""

    def __init__(self, me: int, graph: Graph, peers: Mapping[int, Peer]) -> None:
        self.me = me
        self.links: dict[int, RelayLink] = {}
        self._graph = graph
        self._peers = peers
        self._lost: set[int] = set()
        self._hops = self._find_hops()

    def forward(self, dest: int, head: bytes, payload: memoryview = NO_PAYLOAD) -> None:
        if dest in self._hops:
            self._peers[self._hops[dest]].post(head, payload)

    def on_relayed(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        kind, source, dest, number = frames.HEAD.unpack_from(head)
        if dest != self.me:
            self.forward(dest, head, payload)
        elif kind == Kind.RELAYED:
            self.links[source].deliver(number, head[frames.HEAD.size :], payload)
        else:
            self.links[source].acknowledged(number)

    def lose(self, lost: int, cause: Cause) -> list[int]:
        """Spread the news, and go round. Return the ranks that this has cut off."""
        if lost in self._lost or lost == self.me:
            return []
        self._lost.add(lost)
        news = memoryview(msgspec.msgpack.encode(cause))
        for neighbour in sorted(self._graph[self.me] - self._lost):
            self._peers[neighbour].post(frames.head(Kind.LOST, number=lost), news)
        before, self._hops = self._hops, self._find_hops()
        for link in self.links.values():
            link.repeat()
        return [rank for rank in before if rank not in self._hops and rank != lost]

    def _find_hops(self) -> dict[int, int]:
        hops = {rank: rank for rank in sorted(self._graph[self.me] - self._lost)}
        frontier = deque(hops)
        while frontier:
            rank = frontier.popleft()
            for further in sorted(self._graph[rank] - self._lost):
                if further not in hops and further != self.me:
                    hops[further] = hops[rank]
                    frontier.append(further)
        return hops


class RelayLink(QueueLink):
    def __init__(self, router: Router, peer: int) -> None:
        super().__init__()
        router.links[peer] = self
        self._router = router
        self._peer = peer
        self._kept: deque[tuple[bytes, memoryview]] = deque()
        self._kept_cost = 0
        self._sent = 0
        self._delivered = 0
        self._unacknowledged_cost = 0

    def send(self, head: bytes, payload: memoryview) -> bool:
        if not self.writable():
            return False
        frame = (self._head(Kind.RELAYED, self._sent) + head, memoryview(bytes(payload)))
        self._sent += 1
        self._kept.append(frame)
        self._kept_cost += len(payload) + _FRAME_COST
        self._router.forward(self._peer, *frame)
        return True

    def writable(self) -> bool:
        return self._kept_cost < _WINDOW

    def acknowledged(self, count: int) -> None:
        while self._sent - len(self._kept) < count:
            self._kept_cost -= len(self._kept.popleft()[1]) + _FRAME_COST
        self._changes.unpark_all()

    def deliver(self, number: int, head: bytes, payload: memoryview) -> None:
        if number == self._delivered:
            self._delivered += 1
            self._enqueue(head, payload)

    def release(self) -> None:
        self._unacknowledged_cost += len(self._frames[0][1]) + _FRAME_COST
        super().release()
        if self._unacknowledged_cost >= _WINDOW // 4:
            self._acknowledge()

    def repeat(self) -> None:
        """Anything that was on its way may have gone with a relay."""
        self._acknowledge()
        for frame in self._kept:
            self._router.forward(self._peer, *frame)

    def _acknowledge(self) -> None:
        self._unacknowledged_cost = 0
        if read := self._delivered - len(self._frames):
            self._router.forward(self._peer, self._head(Kind.READ, read))

    def _head(self, kind: Kind, number: int) -> bytes:
        return frames.head(kind, self._router.me, self._peer, number)
