"""The sending half of point-to-point messages. `inbox` explains credit and offers.

Nothing here waits or does I/O.
"""

import bisect
import itertools
from collections.abc import Callable, Hashable

from ..._arrays.gpu.array import GpuArray
from ..._arrays.values import Packed
from .. import frames
from ..frames import Kind
from ..peer import Handler, Peer
from .inbox import cost


class Outbound:
    def __init__(self, notify: Callable[[Hashable], None]) -> None:
        self.offers: dict[int, Send] = {}  # By id, the sends that wait for a receive or credit.
        self.ids = itertools.count()
        self._notify = notify

    def handlers(self) -> dict[int, Handler]:
        return {
            Kind.ACCEPT: self.on_accept,
            Kind.CREDIT: self.on_credit,
        }

    def on_credit(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        account = peer.account
        account.credit += frames.HEAD.unpack_from(head)[3]
        while account.offered and account.offered[0][0] <= account.credit:
            send = self.offers[account.offered[0][1]]
            send.charge()
            self._notify(send)

    def on_accept(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        # The offer may have been withdrawn, or have gone ahead on credit, in the meantime.
        if (send := self.offers.get(frames.HEAD.unpack_from(head)[3])) is not None:
            send.end_offer()
            self._notify(send)


class Send:
    """One send, which begins when it is made. `advance` it whenever it is `ready`."""

    def __init__(self, outbound: Outbound, peer: Peer, key: tuple[int, int], value: Packed) -> None:
        self.peer = peer
        self.size = value.size
        self.on_credit = False
        self.spilling = False
        self._outbound = outbound
        self._id = next(outbound.ids)
        self._cost = cost(value.data_size, len(value.envelope))
        self._pieces = value.pieces()
        first = next(self._pieces)
        self._piece: memoryview | GpuArray | None = first

        kind = Kind.MESSAGE if self._spend() else Kind.OFFER
        head = frames.head(kind, *key, self._id)
        head += frames.OUTLINE.pack(value.data_size, len(value.envelope), value.fit)
        if not self.on_credit:
            outbound.offers[self._id] = self
            bisect.insort(peer.account.offered, (self._cost, self._id))
        if self.on_credit and isinstance(first, memoryview) and len(first) == self.size:
            self._piece = None
            peer.driver.post(head, first)
        else:
            # The body comes apart, so that a waiting receive can first say where it goes.
            peer.driver.post(head)

    @property
    def done(self) -> bool:
        return self._piece is None

    @property
    def offered(self) -> bool:
        """Whether it waits for a receive or for credit."""
        return self._id in self._outbound.offers

    @property
    def on_gpu(self) -> GpuArray | None:
        """The next piece, if it is due and is in GPU memory. The caller must `move` it."""
        return self._piece if isinstance(self._piece, GpuArray) and not self.offered else None

    @property
    def head(self) -> bytes:
        return frames.head(Kind.BODY, number=self._id)

    def move(self, copy: memoryview | None) -> None:
        """The piece `on_gpu` has been copied to host memory, or else has been sent."""
        self._piece = next(self._pieces, None) if copy is None else copy

    def ready(self) -> bool:
        return not (self.offered or self.done) and self.peer.driver.flush()

    @property
    def line(self) -> Hashable:
        """Where to wait until it is `ready`, or no longer `offered`."""
        return self if self.offered else self.peer.driver.room_line

    def charge(self) -> None:
        """Let an offer go ahead, on credit that has come since."""
        self._spend()
        self.end_offer()
        self.peer.driver.post(frames.head(Kind.CHARGE, number=self._id))

    def end_offer(self) -> None:
        if self._outbound.offers.pop(self._id, None) is not None:
            offered = self.peer.account.offered
            del offered[bisect.bisect_left(offered, (self._cost, self._id))]

    def advance(self) -> bool:
        """Send a few pieces, as far as the link takes them. Return whether it is done."""
        if self.offered:
            return False
        head = self.head
        for _ in range(4):
            if not isinstance(self._piece, memoryview) or not self.peer.driver.try_send(
                head, self._piece
            ):
                break
            self._piece = next(self._pieces, None)
        return self.done

    def spill(self) -> None:
        """Finish a send that is on credit, by copying what the link has not taken.

        It stops at a piece in GPU memory. What follows that is `spilling` too.
        """
        self.spilling = True
        while isinstance(self._piece, memoryview):
            self.peer.driver.post(self.head, self._piece)
            self._piece = next(self._pieces, None)

    def abandon(self) -> None:
        """Unless it is done, have the receiver forget it."""
        if not self.done:
            self.end_offer()
            self.peer.driver.post(frames.head(Kind.WITHDRAW, number=self._id))

    def _spend(self) -> bool:
        if self.peer.account.credit >= self._cost:
            self.peer.account.credit -= self._cost
            self.on_credit = True
        return self.on_credit
