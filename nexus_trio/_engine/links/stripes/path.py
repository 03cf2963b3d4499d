"""One path of a striped link."""

import statistics
from collections import deque

import trio

from ...._errors import ProtocolError
from ...._transport import MAX_PAYLOAD, Link
from ...frames import Frame

LARGE = 32 * 1024  # Bytes of payload. The time that a smaller frame takes says little of the rate.

_SAMPLES = 16
_HOPEFUL_RATE = 1e11  # Bytes a second. It makes a path that has not been measured get a frame.


class Path:
    """Its `name` is for errors.

    Attributes:
        queue: Copies of the frames that `link` has had no room for.
        arrived: How many large frames have come on it.
        silence: Seconds for which other paths have been heard since this one was.
        end: Why nothing more can come on it.
    """

    def __init__(self, name: str, link: Link) -> None:
        self.name, self.link = name, link
        self.queue: deque[Frame] = deque()
        self.clogged = trio.lowlevel.ParkingLot()  # Its writer sleeps here.
        self.arrived = 0
        self.is_heard = False
        self.silence = 0.0
        self.end: Exception | None = None
        self._on_the_way: deque[int] = deque()  # The sizes of the large frames that are.
        self._load = 0  # Their sum.
        self._delivered = 0  # How many have been reported.
        self._busy_since = 0.0
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._rate = _HOPEFUL_RATE
        self._is_used = False

    @property
    def backlog(self) -> bool:
        return bool(self.queue) or self.link.backlog

    def send(self, head: bytes, payload: memoryview) -> None:
        if len(payload) >= LARGE:
            if not self._on_the_way:
                self._busy_since = trio.current_time()
            self._on_the_way.append(len(payload))
            self._load += len(payload)
            self._is_used = True
        if self.queue or not self.link.send(head, payload):
            self.queue.append((head, memoryview(bytes(payload))))
        self._wake_writer()

    def try_send_first(self, head: bytes) -> bool:
        """Ahead of the queue."""
        is_sent = self.link.send(head, memoryview(b""))
        self._wake_writer()
        return is_sent

    def _wake_writer(self) -> None:
        if self.backlog:
            self.clogged.unpark()

    def flush(self) -> None:
        while self.link.writable() and self.queue and self.link.send(*self.queue[0]):
            self.queue.popleft()

    # Its speed

    @property
    def is_trusted_with_more(self) -> bool:
        """Until its rate is known, it gets one more frame at a time for each sample."""
        count = len(self._samples)
        return count == _SAMPLES or self._load <= count * MAX_PAYLOAD

    def time_to_deliver(self, size: int) -> float:
        return (self._load + size) / self._rate

    def note_delivered(self, count: int) -> None:
        """`count` is the peer's `arrived`."""
        if count > self._delivered + len(self._on_the_way):
            raise ProtocolError("the peer has reported frames that were never sent")
        if count > self._delivered:
            size = sum(self._on_the_way.popleft() for _ in range(count - self._delivered))
            self._load, self._delivered = self._load - size, count
            seconds = (now := trio.current_time()) - self._busy_since
            self._busy_since = now
            self._samples.append(size / max(seconds, 1e-6))
            self._estimate()

    def age(self) -> None:
        """Forget a little if it was left out, so that a path that was slow gets another try."""
        if self._samples and not self._is_used and not self._load:
            self._samples.popleft()
            self._estimate()
        self._is_used = False

    def _estimate(self) -> None:
        """The median, since reports come in bunches, and late if either end has computed."""
        self._rate = statistics.median(self._samples or [_HOPEFUL_RATE])
