"""A fabric inside one process, with faults that go by rule.

Like a device, it reads a send's frame when the message leaves and not when it is posted, and it
keeps no copy. So code that takes a frame back too early gets wrong data here too.
"""

import operator
import secrets
from collections import Counter, deque

import trio

from ._protocols import Completion, Endpoint

_Rank = int | None


class EmulatedFabric:
    """A `Fabric` between tasks of one `trio.run`. Any device name will do but the empty one.

    Messages and completions are counted from 1, over the fabric's whole life.

    Attributes:
        messages: How many have left, lost ones included, by source and destination rank.
        completions: How many there have been, of sends and receives together, by rank.
    """

    def __init__(self) -> None:
        self.messages: Counter[tuple[_Rank, _Rank]] = Counter()
        self.completions: Counter[_Rank] = Counter()
        self._endpoints: dict[bytes, _EmulatedEndpoint] = {}
        self._losses: dict[tuple[_Rank, _Rank, int], None] = {}
        self._failures: dict[tuple[_Rank, int], int] = {}

    def open(self, device: str, rank: int | None, peer: int | None) -> Endpoint:
        if not device:
            raise ValueError("the device's name is empty")
        endpoint = _EmulatedEndpoint(self, rank, peer)
        self._endpoints[endpoint.destination] = endpoint
        return endpoint

    def lose(self, source: int, dest: int, *, nth: int) -> None:
        """Lose the `nth` message from one rank to another. Its send completes as usual."""
        rule = (_at_least(0, source, "source"), _at_least(0, dest, "dest"))
        self._losses[*rule, _at_least(self.messages[rule] + 1, nth, "nth")] = None

    def fail(self, rank: int, *, nth: int, status: int) -> None:
        """Give a rank's `nth` completion that status. If it is a receive's, spoil the data too."""
        rank = _at_least(0, rank, "rank")
        nth = _at_least(self.completions[rank] + 1, nth, "nth")
        self._failures[rank, nth] = _at_least(1, status, "status")

    @property
    def unfired(self) -> list[str]:
        """The faults whose turn has not come, in words. A test should end with none."""
        return [
            *(f"lose message {nth} from rank {a} to rank {b}" for a, b, nth in self._losses),
            *(f"fail completion {nth} of rank {rank}" for rank, nth in self._failures),
        ]


def _at_least(least: int, value: int, name: str) -> int:
    if operator.index(value) < least:
        raise ValueError(f"{name} must be {least} or more, but it is {value}")
    return operator.index(value)


class _EmulatedEndpoint:
    def __init__(self, fabric: EmulatedFabric, rank: _Rank, peer: _Rank) -> None:
        self.destination = secrets.token_bytes(16)
        self._fabric = fabric
        self._rank = rank
        self._peer = peer
        self._other: _EmulatedEndpoint | None = None
        self._closed = False
        self._frames: dict[int, memoryview] = {}
        self._sends: deque[tuple[int, memoryview]] = deque()
        self._receives: deque[tuple[int, memoryview]] = deque()
        self._completions: list[Completion] = []
        self._sleepers = trio.lowlevel.ParkingLot()

    def connect(self, destination: bytes) -> None:
        self._check_open()
        if self._other is not None:
            raise ConnectionError("this endpoint is connected already")
        other = self._fabric._endpoints.get(destination)
        if other is None:
            raise ConnectionError(
                "wrong destination: this EmulatedFabric has no such endpoint. All ranks must share "
                "one, and so be in one process."
            )
        expected = (self._peer, self._rank) == (other._rank, other._peer)
        if other is self or not expected or other._other not in (None, self):
            raise ConnectionError(
                f"wrong destination: it is not the other end of this connection from rank "
                f"{self._rank} to rank {self._peer}"
            )
        self._other = other
        other._transmit()

    def register(self, frame: memoryview) -> int:
        self._check_open()
        if frame.readonly:
            raise ValueError("a frame must be writable")
        key = len(self._frames)
        self._frames[key] = frame
        return key

    def post_send(self, work_id: int, key: int, size: int) -> None:
        frame = self._frame(key)
        if self._other is None:
            raise ConnectionError("this endpoint is not connected: call connect before post_send")
        if not 0 <= size <= len(frame):
            raise ValueError(f"cannot send {size} bytes from a frame of {len(frame)}")
        self._sends.append((work_id, frame[:size]))
        self._transmit()

    def post_receive(self, work_id: int, key: int) -> None:
        self._receives.append((work_id, self._frame(key)))
        if self._other is not None:
            self._other._transmit()

    def poll(self) -> list[Completion]:
        self._check_open()
        completions, self._completions = self._completions, []
        return completions

    async def wait(self) -> None:
        self._check_open()
        if self._completions:
            await trio.lowlevel.checkpoint()
        else:
            await self._sleepers.park()

    def close(self) -> None:
        self._closed = True
        self._fabric._endpoints.pop(self.destination, None)
        for held in (self._frames, self._sends, self._receives):
            held.clear()
        self._sleepers.unpark_all()
        if self._other is not None:
            self._other._transmit()

    def _check_open(self) -> None:
        if self._closed:
            raise trio.ClosedResourceError("this endpoint is closed")

    def _frame(self, key: int) -> memoryview:
        self._check_open()
        if key not in self._frames:
            raise ValueError(f"no frame is registered with the key {key!r}")
        return self._frames[key]

    def _transmit(self) -> None:
        """Let go of the sends that need be held no longer. What goes to a closed end is lost."""
        fabric, other, path = self._fabric, self._other, (self._rank, self._peer)
        while (
            self._sends
            and other is not None
            and (other._closed or (other._other is self and other._receives))
        ):
            work_id, message = self._sends.popleft()
            fabric.messages[path] += 1
            status = 0
            if (rule := (*path, fabric.messages[path])) in fabric._losses:
                del fabric._losses[rule]
            elif not other._closed:
                status = other._accept(message)
            self._complete(work_id, len(message), status)

    def _accept(self, message: memoryview) -> int:
        """Put a message in the oldest receive. Return the status for its send."""
        work_id, frame = self._receives.popleft()
        size = len(message)
        if size > len(frame):
            self._complete(work_id, size, Completion.LENGTH_ERROR)
            return Completion.LENGTH_ERROR
        frame[:size] = message
        if self._complete(work_id, size, 0) and size:
            frame[size - 1] ^= 0xFF
        return 0

    def _complete(self, work_id: int, size: int, status: int) -> int:
        """Return the status, which a rule may have changed."""
        fabric = self._fabric
        fabric.completions[self._rank] += 1
        status = fabric._failures.pop((self._rank, fabric.completions[self._rank]), status)
        self._completions.append(Completion(work_id, size, status))
        self._sleepers.unpark_all()
        return status
