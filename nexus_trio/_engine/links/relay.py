"""Carries frames between ranks that have no link, in order, even while relays die.

To the engine a distant peer is like any other, behind a `RelayLink`. That numbers its frames and
keeps each until the other end has read it, and takes no more than a window of unread ones. So a
relay holds at most a window for each pair, and never has to refuse a frame.

When the graph changes, the news floods it, and every rank then sends again what it has kept. A rank
passes the news on before any later frame, and links keep order, so a frame never meets a relay that
knows less than its sender did. After the last change the frames therefore take one path, in order.
The receiver only has to drop all but the next number.

A pair that gets a link of its own sends what it has kept over that, and so loses and reorders
nothing either.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, NoReturn, Protocol, TypeVar

import trio

from .. import frames
from ..frames import NO_PAYLOAD, Frame, Kind
from .driver import LinkDriver

_WINDOW = 4 * 2**20
_FRAME_COST = 1024


class _Driven(Protocol):
    driver: LinkDriver


P = TypeVar("P", bound=_Driven)  # The engine's `Peer`.


class Router(Generic[P]):
    """Knows the first hop of a shortest path to each rank. Ranks go by their member ids."""

    def __init__(
        self, me: int, peers: Mapping[int, P], on_garbage: Callable[[P, Exception], None]
    ) -> None:
        self.me = me
        self._on_garbage = on_garbage
        self.links: dict[int, RelayLink] = {}
        self.hops: dict[int, int] = {}
        self._peers = peers
        self._stranded: dict[int, list[Frame]] = {}  # By the hop whose link is still to come.

    def reroute(self, graph: Mapping[int, Collection[int]], lost: Collection[int] = ()) -> None:
        """The caller has passed the news on."""
        hops = self.hops = {id_: id_ for id_ in sorted(graph.get(self.me, ())) if id_ not in lost}
        frontier = deque(hops)
        while frontier:
            near = frontier.popleft()
            for further in sorted(graph.get(near, ())):
                if further not in hops and further not in lost and further != self.me:
                    hops[further] = hops[near]
                    frontier.append(further)
        self._stranded.clear()
        for link in self.links.values():
            link.repeat()

    def bypass(self, id_: int) -> list[Frame]:
        """A peer has got a link. Return what must go first on it."""
        return self._stranded.pop(id_, []) + self.links[id_].retire()

    def forward(self, dest: int, head: bytes, payload: memoryview = NO_PAYLOAD) -> None:
        if (hop := self.hops.get(dest)) is None:
            return
        if self.links[hop].retired:
            self._peers[hop].driver.post(head, payload)
        elif hop != dest or frames.HEAD.unpack_from(head)[1] != self.me:  # Ours are kept anyway.
            self._stranded.setdefault(hop, []).append((head, memoryview(bytes(payload))))

    def on_relayed(self, via: P, head: bytes, payload: memoryview) -> None:
        kind, source, dest, number = frames.HEAD.unpack_from(head)
        if dest != self.me:
            self.forward(dest, head, payload)
        elif source in self.links:
            link, peer = self.links[source], self._peers[source]
            if kind == Kind.READ:
                link.acknowledged(number)
                peer.driver.flush()
            elif link.is_next(number, payload):
                try:
                    peer.driver.handle(head[frames.HEAD.size :], payload)
                except Exception as error:  # The relay is not to blame.
                    self._on_garbage(peer, error)
            peer.driver.notify()


class RelayLink:
    """Only sends. The router hands incoming frames straight to the peer, which needs no tasks."""

    polled = False
    backlog = False

    def __init__(self, router: Router[Any], peer: int) -> None:
        router.links[peer] = self
        self.retired = False
        self._router = router
        self._peer = peer
        self._kept: list[Frame] = []
        self._kept_cost = 0
        self._sent = 0
        self._read = 0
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
        done = max(0, count - (self._sent - len(self._kept)))
        self._kept_cost -= sum(len(payload) + _FRAME_COST for _, payload in self._kept[:done])
        del self._kept[:done]

    def is_next(self, number: int, payload: memoryview) -> bool:
        """If an incoming frame is the next, count it as read."""
        if number != self._read:
            return False
        self._read += 1
        self._unacknowledged_cost += len(payload) + _FRAME_COST
        if self._unacknowledged_cost >= _WINDOW // 4:
            self._acknowledge()
        return True

    def repeat(self) -> None:
        """Anything that was on its way may have gone with a relay."""
        self._acknowledge()
        for frame in self._kept:
            self._router.forward(self._peer, *frame)

    def retire(self) -> list[Frame]:
        self.retired = True
        kept, self._kept = self._kept, []
        return kept

    def _acknowledge(self) -> None:
        self._unacknowledged_cost = 0
        if self._read and not self.retired:
            self._router.forward(self._peer, self._head(Kind.READ, self._read))

    def _head(self, kind: Kind, number: int) -> bytes:
        return frames.head(kind, self._router.me, self._peer, number)

    # The rest of `Link`

    def peek(self) -> None:
        return None

    def release(self) -> None:
        raise AssertionError("nothing was lent")

    async def wait_readable(self) -> NoReturn:
        await trio.sleep_forever()

    wait_writable = wait_readable
