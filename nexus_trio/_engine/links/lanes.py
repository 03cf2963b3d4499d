"""A link on three streams, so that a slow transfer holds up neither a barrier nor a heartbeat.

Each lane keeps its own order. Between lanes, this is all that may be overtaken:

control   HEARTBEAT, CREDIT, ACCEPT, WINDOW, INQUIRE, REPORT. Each only grants or reports, and
          means the same whenever it comes. It may overtake any frame. The exception is that WINDOW
          and INQUIRE wait for an earlier RENUMBER, which changes what their numbers mean.
small     Frames of up to `SMALL` bytes that have a *topic*. One may overtake control frames, and
          bulk frames that are neither on its topic nor *fences*. If such a frame is on its way,
          the small one goes behind it in the bulk lane, and so keeps the small lane free.
bulk      All the rest. It overtakes nothing.

The topics are the orders that the engine relies on:

- The messages of a context, whatever their tags, since a receive may take any: MESSAGE and OFFER.
- Those of one remote call, each way. CALL and CANCEL belong with the caller's and ENDED with the
  callee's, since the last two discard what has come before them.
- The collective calls of a context and tag: CHUNK and PROBE.
- What is relayed from one rank to another: RELAYED and READ.

BODY, CHARGE and WITHDRAW have no topic. They are bulk, so they follow their message's beginning and
each other. Later messages may pass them, because a message's place is fixed when it begins.

Every other kind is a fence: a bulk frame that only control frames overtake. LEAVE comes after a
rank's last messages, ABORT before what it does next, and LOST before what it relays next. So a new
kind of frame keeps its order until it is listed here.

On the wire, each frame comes after a *ticket*: a frame whose head says how many frames of each lane
must be delivered first. A ticket counts only frames that were sent before it, so the oldest frame
of all can always be delivered.
"""

import struct
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Protocol

import trio

from ..._errors import ProtocolError
from ..._transport import MAX_PAYLOAD
from ..contexts import REPLIES, REQUESTS
from ..frames import HEAD, NO_PAYLOAD, Kind
from .framing import Framer

SMALL = 16 * 1024

_TICKET = struct.Struct("<QQQ")
_MAX_UNSENT = MAX_PAYLOAD  # A lane takes another frame while it holds less than this.

_CONTROL = {Kind.HEARTBEAT, Kind.CREDIT, Kind.ACCEPT, Kind.WINDOW, Kind.INQUIRE, Kind.REPORT}
_RENUMBER = bytes([Kind.RENUMBER])
_FENCE, _NO_TOPIC = "fence", "no topic"


def _topic(head: bytes) -> Hashable:
    if len(head) < HEAD.size:
        return _FENCE
    kind, context, tag, number = HEAD.unpack_from(head)
    match kind:
        case Kind.MESSAGE | Kind.OFFER:
            return Kind.MESSAGE, context, tag if context in (REQUESTS, REPLIES) else None
        case Kind.CALL | Kind.CANCEL:
            return Kind.MESSAGE, REQUESTS, number
        case Kind.ENDED:
            return Kind.MESSAGE, REPLIES, number
        case Kind.CHUNK | Kind.PROBE:
            return Kind.CHUNK, context, tag
        case Kind.RELAYED | Kind.READ:
            return Kind.RELAYED, context, tag
        case Kind.BODY | Kind.CHARGE | Kind.WITHDRAW:
            return _NO_TOPIC
    return _FENCE


class LaneStream(Protocol):
    """A byte stream that never blocks, and that moves while the others of its link are stuck."""

    @property
    def unsent(self) -> int:
        """How many bytes have yet to leave this process."""

    @property
    def unacknowledged(self) -> int:
        """All but this many of the bytes that were sent are known to have arrived."""

    def check_sending(self) -> None:
        """Raise what sending would raise."""

    def send_nowait(self, *pieces: bytes | memoryview) -> None:
        """Take a copy of all the pieces."""

    def receive_into_nowait(self, buffer: memoryview) -> int | None:
        """Return how many bytes it has put in `buffer`: 0 at the end, None if none have come."""


class _Lane:
    def __init__(self, stream: LaneStream) -> None:
        self.stream = stream
        self.sent = 0  # Frames.
        self.written = 0  # Bytes.
        self.delivered = 0
        self.ticket: tuple[int, ...] | None = None  # Of the next frame.
        self.ending: Exception | None = None
        self._framer = Framer()

    def send(self, ticket: tuple[int, int, int], head: bytes, payload: memoryview) -> None:
        prefix = Framer.prefix(_TICKET.pack(*ticket), NO_PAYLOAD) + Framer.prefix(head, payload)
        self.stream.send_nowait(prefix, payload)
        self.sent += 1
        self.written += len(prefix) + len(payload)

    def peek(self) -> tuple[bytes, memoryview] | None:
        if self.ticket is None:
            if (frame := self._next()) is None:
                return None
            if len(frame[0]) != _TICKET.size:
                raise ProtocolError("a frame has come without its ticket")
            self.ticket = _TICKET.unpack(frame[0])
            self._framer.release()
        return self._next()

    def release(self) -> None:
        self._framer.release()
        self.ticket = None
        self.delivered += 1

    def _next(self) -> tuple[bytes, memoryview] | None:
        while (frame := self._framer.peek()) is None and self.ending is None:
            try:
                if (count := self.stream.receive_into_nowait(self._framer.space())) is None:
                    break
                self._framer.fill(count)
            except Exception as error:  # The other lanes may still hold frames.
                self.ending = error
        return frame


class LaneLink:
    """A `Link` that keeps only the orders that the engine needs.

    `wait_for_change` returns once any of the streams may have received, sent or ended.
    """

    polled = False

    def __init__(
        self,
        control: LaneStream,
        small: LaneStream,
        bulk: LaneStream,
        wait_for_change: Callable[[], Awaitable[None]],
    ) -> None:
        self._lanes = (_Lane(control), _Lane(small), _Lane(bulk))
        self._control, self._small, self._bulk = self._lanes
        self._wait_for_change = wait_for_change
        self._on_the_way: deque[tuple[int, Hashable]] = deque()  # Bulk frames: end and topic.
        self._topics: dict[Hashable, int] = {}  # Of those, each with the end of its last frame.
        self._renumbered = 0  # The count of bulk frames up to the last RENUMBER.
        self._shown: _Lane | None = None

    # Sending

    @property
    def backlog(self) -> bool:
        return any(lane.stream.unsent for lane in self._lanes)

    def send(self, head: bytes, payload: memoryview) -> bool:
        lane = self._choose(head, len(payload))
        if room := self._has_room(lane):
            self._put(lane, head, payload)
        return room

    # A `Link`'s room and backlog are one for all frames, so by those alone a full bulk lane would
    # still hold up the rest. `LinkDriver` therefore uses these two as well.

    def _queue(self, frame: tuple[bytes, memoryview]) -> None:
        """Take a frame that `send` has just refused. In a queue above, it would block all lanes."""
        head, payload = frame
        self._put(self._choose(head, len(payload)), head, payload)

    def _holds(self, head: bytes) -> bool:
        """Whether the backlog may have a frame on the topic of `head`."""
        left = self._bulk.written - self._bulk.stream.unsent
        return bool(self._small.stream.unsent) or self._topics.get(_topic(head), 0) > left

    def _put(self, lane: _Lane, head: bytes, payload: memoryview) -> None:
        if lane is self._control:
            names_a_call = head[0] in (Kind.WINDOW, Kind.INQUIRE)
            lane.send((0, 0, self._renumbered if names_a_call else 0), head, payload)
        elif lane is self._small:
            # Bulk frames that have arrived may yet be unread, and may be on this frame's topic.
            lane.send((0, 0, self._bulk.sent - len(self._on_the_way)), head, payload)
        else:
            lane.send((self._control.sent, self._small.sent, 0), head, payload)
            self._on_the_way.append((lane.written, topic := _topic(head)))
            self._topics[topic] = lane.written
            if head[:1] == _RENUMBER:
                self._renumbered = lane.sent

    def writable(self) -> bool:
        return all(map(self._has_room, self._lanes))

    async def wait_writable(self) -> None:
        await self._wait_unless(not self.backlog)

    def _has_room(self, lane: _Lane) -> bool:
        lane.stream.check_sending()
        return lane.stream.unsent < _MAX_UNSENT

    def _choose(self, head: bytes, size: int) -> _Lane:
        if len(head) >= HEAD.size and head[0] in _CONTROL:
            return self._control
        self._forget_arrived()
        topic = _topic(head)
        if size > SMALL or topic in (_FENCE, _NO_TOPIC):
            return self._bulk
        return self._bulk if topic in self._topics or _FENCE in self._topics else self._small

    def _forget_arrived(self) -> None:
        arrived = self._bulk.written - self._bulk.stream.unacknowledged
        while self._on_the_way and self._on_the_way[0][0] <= arrived:
            end, topic = self._on_the_way.popleft()
            if self._topics[topic] == end:
                del self._topics[topic]

    # Receiving

    def peek(self) -> tuple[bytes, memoryview] | None:
        if self._shown is not None:
            return self._shown.peek()
        for lane in self._lanes:
            if (frame := lane.peek()) is not None and self._is_due(lane):
                self._shown = lane
                return frame
        self._check_ended()
        return None

    def release(self) -> None:
        assert self._shown is not None
        self._shown.release()
        self._shown = None

    async def wait_readable(self) -> None:
        await self._wait_unless(self.peek() is not None)

    def _is_due(self, lane: _Lane) -> bool:
        assert lane.ticket is not None
        return all(each.delivered >= n for each, n in zip(self._lanes, lane.ticket, strict=True))

    def _check_ended(self) -> None:
        """Raise if no lane can ever give another frame."""
        if all(lane.ending or lane.peek() for lane in self._lanes):
            endings = [lane.ending for lane in self._lanes if lane.ending]
            endings.sort(key=lambda ending: isinstance(ending, EOFError))
            raise endings[0] if endings else ProtocolError("every lane waits for another")

    async def _wait_unless(self, ready: bool) -> None:
        if ready:
            await trio.lowlevel.checkpoint()
        else:
            await self._wait_for_change()
