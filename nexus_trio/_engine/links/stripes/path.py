"""One path of a striped link."""

import statistics
from collections import deque

import trio

from ...._errors import ProtocolError
from ...._transport import MAX_PAYLOAD, Link
from ...frames import Frame

REPORT_AFTER = 32 * 1024  # Bytes that have come on one path.

_SAMPLES = 16
_HOPEFUL_RATE = 1e11  # Bytes a second. It makes a path that has not been measured get a frame.
_LONGEST_BAN = 50  # Times what a frame takes on it. So trials of a slow path cost 2% of the time.


class Path:
    """Its `name` is for errors. It counts frames by their cost in the window.

    Attributes:
        queue: Copies of the frames that `link` has had no room for.
        arrived: How much has come on it, of which the peer knows what has been `reported`.
        silence: Seconds for which it should have been heard, and was not.
        end: Why nothing more can come on it.
        trouble: That, or why nothing more can be sent on it.
    """

    def __init__(self, name: str, link: Link) -> None:
        self.name, self.link = name, link
        self.queue: deque[Frame] = deque()
        self.clogged = trio.lowlevel.ParkingLot()  # Its writer sleeps here.
        self.arrived = self.reported = 0
        self.is_heard = False
        self.silence = 0.0
        self.end: Exception | None = None
        self.trouble: Exception | None = None
        self._sent = self._delivered = 0
        self._busy_since = 0.0
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._rate = _HOPEFUL_RATE
        self._left_out = 0.0  # Seconds for which other paths have been busy, since its last sample.
        self._ban = 1

    @property
    def backlog(self) -> bool:
        return bool(self.queue) or self.link.backlog

    def send(self, head: bytes, payload: memoryview, cost: int) -> None:
        if self._load < REPORT_AFTER:  # So little may have arrived long ago, without a report.
            self._busy_since = trio.current_time()
        self._sent += cost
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
    def _load(self) -> int:
        return self._sent - self._delivered

    @property
    def is_trusted_with_more(self) -> bool:
        """Until its rate is well known, it gets one more frame at a time for each sample."""
        count = len(self._samples)
        return count == _SAMPLES or self._load < (count + 1) * MAX_PAYLOAD

    @property
    def is_on_trial(self) -> bool:
        """It has had its first frame, and nothing is known of it yet."""
        return not (self._samples or self.is_trusted_with_more)

    def time_to_deliver(self, cost: int) -> float:
        return (self._load + cost) / self._rate

    def note_delivered(self, total: int) -> bool:
        """`total` is the peer's `arrived`. Return whether it was busy enough to give a sample."""
        if total > self._sent:
            raise ProtocolError("the peer has reported frames that were never sent")
        if total <= self._delivered:
            return False
        size, was_busy = total - self._delivered, self._load >= 2 * REPORT_AFTER
        seconds = (now := trio.current_time()) - self._busy_since
        self._delivered, self._busy_since = total, now
        if was_busy:
            # The median, since reports come in bunches, and late if either end has computed.
            self._samples.append(size / max(seconds, 1e-6))
            self._rate, self._left_out = statistics.median(self._samples), 0.0
        return was_busy

    def age(self, seconds: float) -> None:
        """Other paths have been busy. One that is left out gets a new trial: soon at first, since
        its sample may have been spoilt by a peer that computed, and then ever more rarely."""
        self._left_out += seconds
        if (
            self._samples
            and self._load < REPORT_AFTER
            and self._left_out > self._ban * MAX_PAYLOAD / self._rate
        ):
            self._ban = 1 if len(self._samples) == _SAMPLES else min(4 * self._ban, _LONGEST_BAN)
            self._samples.clear()
            self._rate = _HOPEFUL_RATE
