"""A link over a pipe, and the three tasks that make sure that it never fails in silence.

A lost message shows as a gap when the next one comes, but there may be no next one. So a while
after sending, each end says on the side channel how many of its messages have left. If they have
not all arrived a grace later, one was lost. An end that fails gives the other its reason there, and
an end that closes gives its final count, so the end of the link hides no loss either.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from nexus_trio.lowlevel import Link

from ._frames import Reader, lead
from ._pipe import DEPTH, Broken, Pipe
from ._protocols import Endpoint
from ._side import Failed, Sent, SideChannel

_REPORT_DELAY = 0.05  # One report stands for all the messages of so many seconds.
CLOSING_TIME = 0.2  # How long an end that is going waits for room on the side channel.

# The grace passes in steps, so that time in which our own loop was blocked counts once.
_GRACE_STEPS = 10
_GRACE_STEP = 0.05

_NOTHING = memoryview(b"")


def explain(error: Exception) -> str:
    plain = isinstance(error, Broken | ConnectionError)
    return str(error) if plain else f"{type(error).__name__}: {error}"


class FabricLink:
    polled = True

    def __init__(self, endpoint: Endpoint, side: SideChannel, peer_name: str) -> None:
        self._endpoint = endpoint
        self._side = side
        self._peer_name = peer_name
        self._pipe = Pipe(endpoint)
        self._frames = Reader(self._pipe)
        self._unsent = _NOTHING  # The part of the last frame that there was no room for.
        self._shrunk = False  # The backlog has, since `wait_writable` last returned.
        self._ended = False  # The fabric is used no more, but what has arrived can still be read.
        self._failure: str | None = None  # Why, unless an end has closed in good order.
        self._reader = trio.lowlevel.ParkingLot()
        self._writer = trio.lowlevel.ParkingLot()
        self._reporter = trio.lowlevel.ParkingLot()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Link]:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._pump)
            nursery.start_soon(self._audit)
            nursery.start_soon(self._report, closed := trio.Event(), nursery.cancel_scope)
            yield self
            self._advance()
            self._end("it was closed before all of its frames had left" if self.backlog else None)
            closed.set()
            nursery.cancel_scope.relative_deadline = CLOSING_TIME

    def _advance(self) -> None:
        """Take in the completions, and use the room that they make."""
        if self._ended:
            return
        pipe = self._pipe
        sent, arrived = pipe.sent, pipe.arrived
        try:
            pipe.poll()
            if self._unsent:
                self._unsent = pipe.write(b"", self._unsent)
        except Exception as error:
            self._end(explain(error))
        if pipe.arrived != arrived:
            self._reader.unpark()
        if pipe.sent != sent:
            self._shrunk = True
            self._writer.unpark()
            self._reporter.unpark()

    def _end(self, failure: str | None) -> None:
        if not self._ended:
            self._ended, self._failure = True, failure
            for sleeper in (self._reader, self._writer, self._reporter):
                sleeper.unpark()

    def _error(self, if_closed: type[Exception]) -> Exception:
        if self._failure is None:
            return if_closed(f"the link with {self._peer_name} is closed")
        return ConnectionError(f"the link with {self._peer_name} has failed: {self._failure}")

    # Writing

    @property
    def backlog(self) -> bool:
        # A send that is still held would go with this process.
        return bool(self._pipe.in_flight)

    def send(self, head: bytes, payload: memoryview) -> bool:
        if not self.writable():
            return False
        try:
            if rest := self._pipe.write(lead(head, payload), payload):
                self._unsent = memoryview(bytes(rest))
        except Exception as error:
            self._end(explain(error))
            raise self._error(BrokenPipeError) from error
        self._advance()
        return True

    def writable(self) -> bool:
        self._advance()
        if self._ended:
            raise self._error(BrokenPipeError)
        return self._pipe.in_flight < DEPTH  # While a part is unsent, it takes all the room.

    async def wait_writable(self) -> None:
        if self._shrunk or self._ended or not self.backlog:
            await trio.lowlevel.checkpoint()
        else:
            await self._writer.park()
        self._shrunk = False
        if self._ended:
            raise self._error(BrokenPipeError)

    # Reading

    def peek(self) -> tuple[bytes, memoryview] | None:
        frames, pipe = self._frames, self._pipe
        try:
            while (frame := frames.frame) is None:
                if not pipe.readable:
                    self._advance()
                    if not pipe.readable:
                        break
                frames.read(repost=not self._ended)
        except Exception as error:
            self._end(explain(error))
            raise ConnectionError(
                f"the link with {self._peer_name} has failed: {explain(error)}"
            ) from error
        if frame is None and self._ended:
            raise self._error(EOFError)
        return frame

    def release(self) -> None:
        try:
            self._frames.release(repost=not self._ended)
        except Exception as error:
            self._end(explain(error))

    async def wait_readable(self) -> None:
        if self._ended or self._pipe.readable or self._frames.frame is not None:
            await trio.lowlevel.checkpoint()
        else:
            await self._reader.park()

    # Tasks

    @trio.lowlevel.enable_ki_protection
    async def _pump(self) -> None:
        """Take in completions when nobody polls."""
        try:
            while not self._ended:
                await self._endpoint.wait()
                self._advance()
        except Exception as error:
            self._end(explain(error))

    @trio.lowlevel.enable_ki_protection
    async def _report(self, closed: trio.Event, tasks: trio.CancelScope) -> None:
        """Tell the other end what has left this one, and at last how it ended."""
        reported = 0
        while not self._ended:
            if self._pipe.sent == reported:
                await self._reporter.park()
                continue
            with trio.move_on_after(_REPORT_DELAY):
                await closed.wait()
            reported = self._pipe.sent
            await self._side.send(Sent(reported, closing=False))
        if self._failure is None:
            await self._side.send(Sent(self._pipe.sent, closing=True))
        else:
            await self._side.send(Failed.because(self._failure))
        await closed.wait()
        tasks.cancel()

    @trio.lowlevel.enable_ki_protection
    async def _audit(self) -> None:
        """Hold the other end's reports against what has arrived."""
        try:
            while not self._ended:
                report = await self._side.receive(Sent)
                await self._expect(report.count)
                if report.closing:
                    self._end(None)
        except Exception as error:
            self._advance()  # What came before the failure is still good.
            self._end(explain(error))

    async def _expect(self, count: int) -> None:
        steps = 0
        self._advance()
        while self._pipe.arrived < count and not self._ended:
            if steps == _GRACE_STEPS:
                raise Broken(f"message {self._pipe.arrived + 1} was lost: it left, and never came")
            steps += 1
            await trio.sleep(_GRACE_STEP)
            self._advance()
