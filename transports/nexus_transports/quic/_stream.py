"""One bidirectional QUIC stream, as a trio stream.

Backpressure is QUIC's own flow control. The peer's window moves as this end reads, and `send_all`
hands the library only what the peer's window has room for.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import trio

if TYPE_CHECKING:
    from ._connection import QuicConnection

_MAX_UNACKNOWLEDGED = 4 * 2**20  # However large a window the peer offers.


class QuicStream(trio.abc.HalfCloseableStream):
    """A stream of a `QuicConnection`. Closing it ends both directions and does not wait: what was
    sent goes on arriving for as long as the connection is open. But if the last `send_all` has not
    finished, ending the stream resets it, so that its reader takes no part for the whole.

    The methods that are not async are for code that must not wait, such as a `Link`.

    Attributes:
        id: Its number in QUIC.
    """

    def __init__(self, connection: "QuicConnection", stream_id: int, *, known: bool) -> None:
        self.id = stream_id
        self._connection = connection
        self._machine = connection._machine
        self._known = known  # To the library. An expected stream is not, until the peer opens it.
        self._early = bytearray()  # What was written until then.
        self._received = bytearray()
        self._window = self._limit = self._machine.configuration.max_stream_data
        self._read = 0
        self._at_end = False  # Nothing will come after `_received`.
        self._reset = False
        self._cut_short = False  # Whether the last `send_all` has not finished.
        self._eof_sent = False
        self._closed = False
        self._busy: set[str] = set()
        self._reader = trio.lowlevel.ParkingLot()

    # Sending

    @trio.lowlevel.enable_ki_protection
    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        with self._alone("sending"), memoryview(data) as view:
            rest = view.cast("B") if view.nbytes else memoryview(b"")
            self._cut_short = True
            await trio.lowlevel.checkpoint()
            self.check_sending()
            while rest:
                if (room := self._room()) > 0:
                    self.send_nowait(rest[:room])
                    rest = rest[room:]
                else:
                    await self._connection._wait_for_change()
            self._cut_short = False

    async def wait_send_all_might_not_block(self) -> None:
        with self._alone("sending"):
            await trio.lowlevel.checkpoint()
            while self._room() <= 0:
                await self._connection._wait_for_change()

    @trio.lowlevel.enable_ki_protection
    async def send_eof(self) -> None:
        with self._alone("sending"):
            await trio.lowlevel.checkpoint()
            self._check_open()
            if not self._eof_sent:
                self.check_sending()
                self._eof_sent = True
                self._tell_endings()
                self._connection._transmit()

    def send_nowait(self, *pieces: bytes | memoryview) -> None:
        """Take a copy of all the pieces, whatever room there is. The caller watches `unsent`."""
        self.check_sending()
        for piece in pieces:
            if self._known:
                self._machine.send_stream_data(self.id, piece)  # type: ignore[arg-type]
            else:
                self._early += piece
        self._connection._transmit()

    @property
    def unsent(self) -> int:
        """How many bytes have yet to leave this process, or to leave it again."""
        return len(self._early) + self._machine.unsent(self.id)

    @property
    def unacknowledged(self) -> int:
        """All but this many of the bytes that were sent are known to have arrived."""
        return len(self._early) + self._machine.unacknowledged(self.id)

    def check_sending(self) -> None:
        """Raise what sending would raise."""
        self._check_open()
        if self._eof_sent:
            raise trio.ClosedResourceError("this QUIC stream has sent its end")
        self._connection._check()
        if self._known and not self._machine.can_send_stream_data(self.id):
            raise trio.BrokenResourceError("the other end has closed the QUIC stream")

    def _room(self) -> int:
        self.check_sending()
        return min(self._machine.allowed(self.id), _MAX_UNACKNOWLEDGED - self.unacknowledged)

    # Receiving

    @trio.lowlevel.enable_ki_protection
    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if max_bytes is not None and operator.index(max_bytes) < 1:
            raise ValueError("max_bytes must be 1 or more")
        with self._alone("receiving"):
            if self._is_readable():
                await trio.lowlevel.checkpoint()
            while not self._is_readable():
                await self._reader.park()
            data = bytes(memoryview(self._received)[:max_bytes])
            self._consume(len(data))
            return data

    def receive_into_nowait(self, buffer: memoryview) -> int | None:
        """Return how many bytes it has put in `buffer`: 0 at the end, None if none have come."""
        if not self._is_readable():
            return None
        count = min(len(buffer), len(self._received))
        buffer[:count] = memoryview(self._received)[:count]
        self._consume(count)
        return count

    def _is_readable(self) -> bool:
        self._check_open()
        if self._received:
            return True
        if self._reset:
            raise trio.BrokenResourceError("the other end has reset the QUIC stream")
        if not self._at_end:
            self._connection._check()
        return self._at_end

    def _consume(self, count: int) -> None:
        del self._received[:count]
        self._read += count
        if self._read + self._window - self._limit >= self._window / 4:
            self._limit = self._read + self._window
            self._machine.allow(self.id, self._limit)
            self._connection._transmit()

    # Closing

    @trio.lowlevel.enable_ki_protection
    async def aclose(self) -> None:
        self._close()
        self._connection._transmit()
        await trio.lowlevel.checkpoint()

    def _close(self) -> None:
        if not self._closed:
            self._closed = self._eof_sent = True
            self._received.clear()
            self._tell_endings()
            self._wake()
            self._connection._changes.unpark_all()

    def _tell_endings(self) -> None:
        if not self._known:
            return
        machine = self._machine
        if self._eof_sent and machine.can_send_stream_data(self.id):
            if self._cut_short:
                machine.reset_stream(self.id, 0)
            else:
                machine.send_stream_data(self.id, b"", end_stream=True)
        if self._closed:
            if not self._at_end:
                machine.stop_stream(self.id, 0)
            machine.stream_closed(self.id)
            del self._connection._streams[self.id]

    def _check_open(self) -> None:
        if self._closed:
            raise trio.ClosedResourceError("this QUIC stream has been closed")

    @contextmanager
    def _alone(self, doing: str) -> Iterator[None]:
        if doing in self._busy:
            raise trio.BusyResourceError(f"another task is {doing} on this QUIC stream")
        self._busy.add(doing)
        try:
            yield
        finally:
            self._busy.remove(doing)

    # For the connection

    def _announced(self) -> None:
        self._known = True
        if self._early and self._machine.can_send_stream_data(self.id):
            self._machine.send_stream_data(self.id, bytes(self._early))
        self._early.clear()
        self._tell_endings()

    def _arrived(self, data: bytes | None, is_last: bool) -> None:
        if self._at_end:  # qh3 passes on what comes after a reset or an end.
            return
        if data is None:
            self._reset = True
        else:
            self._received += data
        self._at_end = is_last
        self._wake()

    def _wake(self) -> None:
        if self._reader:
            self._reader.unpark()
