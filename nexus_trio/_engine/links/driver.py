"""Drives one peer's link, with two tasks that move its frames when nobody else does."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import trio

from ..._arrays.host import Array
from ..._transport import Link
from ..frames import NO_PAYLOAD, Frame, Kind
from .lanes import LaneLink
from .port import Port, is_native

_BATCH = 32  # Frames that the reader handles before it lets other tasks run.


class Watcher(Protocol):
    def review(self) -> None:
        """Wake the task if its wait is over."""


class Waits(Protocol):
    """The part of `Waiting` that the drivers of one rank share."""

    clogged: dict["LinkDriver", None]
    resting: dict["LinkDriver", None]

    def notify(self, line: Hashable) -> None: ...

    def rest(self, driver: "LinkDriver") -> None: ...


def _ignore(head: bytes, payload: memoryview) -> None:
    pass


class LinkDriver:
    """Any task may send and receive here; nothing blocks.

    The *reader* handles incoming frames, and the *writer* sends what the link had no room for.
    While a task polls the link the reader would only get in its way, so then it rests.

    A link's errors end here. Whoever waits for the peer is told by the verdict in `Peer.cause`,
    which the lifeline brings.
    """

    __slots__ = ("__dict__", "__weakref__", "sleepers")  # For persistent requests to read.

    def __init__(
        self,
        transport: str,
        link: Link,
        waiting: Waits,
        dispatch: Callable[[bytes, memoryview], None],
    ) -> None:
        self.port = Port()
        self.ended = trio.Event()  # No more frames will come.
        self.error: Exception | None = None

        self.sleepers = 0  # The tasks that depend on the reader.
        self.watchers: dict[Watcher, None] = {}  # Those of them whose wait any frame may end.
        self.room_line = object()  # Of those that wait for `flush`,
        self.flushed_line = object()  # and for `is_flushed`.
        # The heads of the chunks that tasks wait for, each with the line of its task.
        self.wanted: dict[bytes, Hashable] = {}

        self._waiting = waiting
        self._dispatch = dispatch
        self._outbox: deque[Frame] = deque()
        self._use(transport, link)
        self._reading = True
        self._writing = True
        self._frame: Frame | None = None  # What the link last showed.
        # Handling or sending a frame may test sleepers' conditions, which come back to this peer.
        # These two keep them from seeing the same frame again.
        self._lent = False  # The link's first frame is with a call or a handler.
        self._flushing = False
        self._lent_head = b""
        self._reader_rest = trio.lowlevel.ParkingLot()
        self._writer_rest = trio.lowlevel.ParkingLot()

    def _use(self, transport: str, link: Link) -> None:
        self.transport = transport
        self._link = link
        self.is_native = is_native(link)
        self.port.attach(link.native_capsule() if is_native(link) else None)
        self._lender: Any = link if self.is_native and hasattr(link, "revoke") else None
        # A `LaneLink` keeps what it has no room for by itself, and knows its backlog by topic.
        lanes = link if isinstance(link, LaneLink) else None
        # With lanes or loans, one call's frames may have gone while an earlier call's have not.
        self.flushes_in_order = lanes is None and self._lender is None
        self._queue: Callable[[Frame], None] = lanes._queue if lanes else self._outbox.append
        self._lanes = lanes

    def relink(self, transport: str, link: Link, first: Sequence[Frame], *, pollable: bool) -> None:
        """Go over from relays to a link, before the reader and the writer have started."""
        later, sent = list(self._outbox), self.port.bytes_sent
        self._outbox.clear()
        self._use(transport, link)
        self.port.pollable = pollable
        for frame in [*first, *later]:
            self.post(*frame)
        self.port.bytes_sent = sent
        self.flush()

    def notify(self) -> None:
        """Wake the tasks whose wait is over. Follows every change that could end one."""
        for wait in self.watchers:
            wait.review()
        if self.sleepers:
            self._waiting.notify(self.room_line)
            self._waiting.notify(self.flushed_line)

    def disconnect(self) -> None:
        """Never touch the link again."""
        self.disown()
        self._stop_writing()

    def disown(self) -> None:
        """The same, but wake no task: a forked child may have no event loop."""
        self._reading = self._writing = False
        self._frame = None
        self.port.attach(None)
        self._dispatch = _ignore  # It holds the peer, which would then wait for the collector.

    # The executor, and shared arrays

    @property
    def holds_up_executor(self) -> bool:
        """Whether frames wait here, which the executor's would overtake."""
        return self.is_native and bool(self._outbox)

    def settle(self) -> None:
        """Give the writer and the reader any work that the executor has left for them."""
        if self.port.is_unsettled:
            self.flush()
        if self.port.is_unsettled:
            self._peek()  # A link wakes its reader when another task finds a frame.

    def revoke(self, head: bytes) -> None:
        """Take back the memory that frames with this head have lent to the peer."""
        if self._lender is not None:
            self._lender.revoke(head)

    def allocate_shared(self, nbytes: int, is_inherited: bool) -> Array | None:
        """Zeroed bytes that the link could lend, if it has any."""
        lender = self._lender if self._writing else None
        return lender.allocate_shared(nbytes, is_inherited) if lender else None

    # Sending

    @property
    def backlog(self) -> bool:
        """Whether frames are stuck in this process, and would stay so if it began to compute."""
        return self._writing and (bool(self._outbox) or self._link.backlog)

    def holds(self, head: bytes) -> bool:
        """Whether the backlog may have a frame of the call whose chunks have this head."""
        if self._lanes is not None:
            return self._lanes._holds(head)
        return self._lender is None or bool(self._outbox) or self._lender.has_lent(head)

    def is_flushed(self) -> bool:
        return not self.backlog

    def try_send(self, head: bytes, payload: memoryview) -> bool:
        """Send a frame, if the link has room for it now."""
        if not self._writing or (self._outbox and not self.flush()):
            return False
        try:
            sent = self._link.send(head, payload)
        except Exception as error:
            self._stop_writing(error)
            return False
        if sent:
            self.port.bytes_sent += len(payload)
        if not sent or self._link.backlog:
            self._clog()
        return sent

    def post(self, head: bytes, payload: memoryview = NO_PAYLOAD) -> None:
        """Send a frame now, or a copy of it later. The caller bounds how much it posts."""
        if not self.try_send(head, payload) and self._writing:
            self._queue((head, memoryview(bytes(payload))))
            self.port.bytes_sent += len(payload)

    def flush(self) -> bool:
        """Move the backlog along. Return whether `try_send` would succeed."""
        if not self._writing or self._flushing:
            return False
        link = self._link
        self._flushing = True
        try:
            while (room := link.writable()) and self._outbox:
                if link.send(*self._outbox[0]):
                    self._outbox.popleft()
        except Exception as error:
            self._stop_writing(error)
            return False
        finally:
            self._flushing = False
        if not room or link.backlog:
            self._clog()
        elif self in self._waiting.clogged:
            del self._waiting.clogged[self]
            self.notify()
        return room

    def _clog(self) -> None:
        self._waiting.clogged[self] = None
        self._writer_rest.unpark()

    def _stop_writing(self, error: Exception | None = None) -> None:
        # Reading goes on: what the peer sent before it closed the link is still good.
        self._writing = False
        self.port.attach(None)
        self._outbox.clear()
        self._waiting.clogged.pop(self, None)
        self.error = self.error or error
        self.resume_reader()
        self.notify()

    @trio.lowlevel.enable_ki_protection
    async def run_writer(self) -> None:
        while self._writing:
            self.flush()
            self.notify()
            if self not in self._waiting.clogged:
                await self._writer_rest.park()
                continue
            try:
                await self._link.wait_writable()
            except Exception as error:
                self._stop_writing(error)

    # Receiving

    def has_next(self, head: bytes) -> bool:
        frame = self._frame or self._peek()
        return frame is not None and frame[0] == head

    def borrow(self) -> memoryview:
        """Lend the payload of the frame that `has_next` found, until `give_back`."""
        assert self._frame is not None
        (self._lent_head, payload), self._frame = self._frame, None
        self._lent = self.port.heard = True
        self.port.bytes_received += len(payload)
        return payload

    def give_back(self) -> None:
        self._release(self._lent_head)
        if self.sleepers or not self.port.pollable:
            self.resume_reader()

    def step(self) -> bool | None:
        """Handle the next frame. Return None if there is none, and False if it is a wanted chunk,
        which stays in the link for its call to borrow."""
        frame = self._peek()
        if frame is None:
            return None
        head, payload = frame
        if head in self.wanted:
            self._waiting.notify(self.wanted[head])
            return False
        self._frame = None
        self._lent = self.port.heard = True
        self.port.bytes_received += len(payload)
        try:
            self._dispatch(head, payload)
            self._release(head)
        except Exception as error:
            self._stop_reading(error)
        return True

    def _release(self, head: bytes) -> None:
        self._lent = False
        link: Any = self._link
        if self._reading and link.release() and self._lender is not None:
            self._dispatch(bytes([Kind.REVOKED]) + head[1:], NO_PAYLOAD)

    def handle(self, head: bytes, payload: memoryview) -> None:
        """Handle a frame that has come through relays."""
        if self._reading:
            self.port.heard = True
            self.port.bytes_received += len(payload)
            self._dispatch(head, payload)

    def _peek(self) -> Frame | None:
        if self._frame is None and self._reading and not self._lent:
            try:
                self._frame = self._link.peek()
            except Exception as error:
                self._stop_reading(error)
        return self._frame

    def _stop_reading(self, error: Exception) -> None:
        self._reading = False
        self._frame = None
        self.port.attach(None)
        self.error = error
        self.ended.set()

    def resume_reader(self) -> None:
        if self in self._waiting.resting:
            del self._waiting.resting[self]
            self._reader_rest.unpark()

    @trio.lowlevel.enable_ki_protection
    async def run_reader(self) -> None:
        while self._reading:
            for _ in range(_BATCH):
                if not (handled := self.step()):
                    break
            self.notify()
            if handled is False or self._lent or (self.port.polled and not self.sleepers):
                self._waiting.rest(self)
                await self._reader_rest.park()
            elif self._reading:
                try:
                    await self._link.wait_readable()
                except Exception as error:
                    self._stop_reading(error)
