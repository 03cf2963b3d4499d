"""The sending half of point-to-point messages. `inbox` explains credit and offers.

Nothing here waits or does I/O.
"""

import itertools

from .._gpu.array import GpuArray
from .._values import Packed
from . import frames
from .frames import Kind
from .inbox import cost
from .peer import Peer


class Outbound:
    def __init__(self) -> None:
        self.offers: set[int] = set()  # The ids of the sends that wait for a receive or credit.
        self.ids = itertools.count()

    def on_credit(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        peer.account.credit += frames.HEAD.unpack_from(head)[3]

    def on_accept(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        # The offer may have been withdrawn, or have gone ahead on credit, in the meantime.
        self.offers.discard(frames.HEAD.unpack_from(head)[3])


class Send:
    """One send, which begins when it is made. `advance` it whenever it is `ready`."""

    def __init__(
        self, outbound: Outbound, peer: Peer, key: tuple[int, int], generation: int, value: Packed
    ) -> None:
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
        head += frames.OUTLINE.pack(generation, value.data_size, len(value.envelope), value.fit)
        if not self.on_credit:
            outbound.offers.add(self._id)
        if self.on_credit and isinstance(first, memoryview) and len(first) == self.size:
            self._piece = None
            peer.post(head, first)
        else:
            # The body comes apart, so that a waiting receive can first say where it goes.
            peer.post(head)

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
        if self.offered:
            return self.peer.account.credit >= self._cost
        return not self.done and self.peer.flush()

    def advance(self) -> bool:
        """Send a few pieces, as far as the link takes them. Return whether it is done."""
        if self.offered:
            if not self._spend():
                return False
            self._outbound.offers.remove(self._id)
            self.peer.post(frames.head(Kind.CHARGE, number=self._id))
        head = self.head
        for _ in range(4):
            if not isinstance(self._piece, memoryview) or not self.peer.try_send(head, self._piece):
                break
            self._piece = next(self._pieces, None)
        return self.done

    def spill(self) -> None:
        """Finish a send that is on credit, by copying what the link has not taken.

        It stops at a piece in GPU memory. What follows that is `spilling` too.
        """
        self.spilling = True
        while isinstance(self._piece, memoryview):
            self.peer.post(self.head, self._piece)
            self._piece = next(self._pieces, None)

    def abandon(self) -> None:
        """Unless it is done, have the receiver forget it."""
        if not self.done:
            self._outbound.offers.discard(self._id)
            self.peer.post(frames.head(Kind.WITHDRAW, number=self._id))

    def _spend(self) -> bool:
        if self.peer.account.credit >= self._cost:
            self.peer.account.credit -= self._cost
            self.on_credit = True
        return self.on_credit
