"""The links that the core provides: over a plugin's stream, and from a rank to itself."""

from collections import deque

import trio

from ..._transport import MAX_PAYLOAD
from .framing import Framer


class StreamLink:
    """A `Link` over any `trio.abc.Stream`. Its ``wait_`` methods do the I/O."""

    polled = False

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream
        self._unsent = bytearray()
        self._framer = Framer()
        self.peek = self._framer.peek
        self.release = self._framer.release
        self.backlog = False

    def send(self, head: bytes, payload: memoryview) -> bool:
        if not self.writable():
            return False
        self._unsent += Framer.prefix(head, payload)
        self._unsent += payload
        self.backlog = True
        return True

    def writable(self) -> bool:
        return len(self._unsent) < 2 * MAX_PAYLOAD

    async def wait_writable(self) -> None:
        unsent, self._unsent = self._unsent, bytearray()
        await self._stream.send_all(unsent)
        self.backlog = bool(self._unsent)

    async def wait_readable(self) -> None:
        if self.peek() is not None:
            await trio.lowlevel.checkpoint()
            return
        space = self._framer.space()
        received = await self._stream.receive_some(len(space))
        space[: len(received)] = received
        self._framer.fill(len(received))


class LoopLink:
    """Receives what it sends, so that messages to oneself are no special case."""

    polled = False
    backlog = False

    def __init__(self) -> None:
        self._frames: deque[tuple[bytes, memoryview]] = deque()
        self._changes = trio.lowlevel.ParkingLot()

    def send(self, head: bytes, payload: memoryview) -> bool:
        if room := self.writable():
            self._frames.append((head, memoryview(bytes(payload))))
            self._changes.unpark_all()
        return room

    def writable(self) -> bool:
        return len(self._frames) < 8

    def peek(self) -> tuple[bytes, memoryview] | None:
        return self._frames[0] if self._frames else None

    def release(self) -> None:
        self._frames.popleft()
        self._changes.unpark_all()

    async def wait_writable(self) -> None:
        await self._wait_unless(self.writable())

    async def wait_readable(self) -> None:
        await self._wait_unless(bool(self._frames))

    async def _wait_unless(self, ready: bool) -> None:
        if ready:
            await trio.lowlevel.checkpoint()
        else:
            await self._changes.park()
