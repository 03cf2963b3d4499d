"""`StripedLink`. The package's docstring has the theory, and docs/wire-format.md the format."""

import struct
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import trio

from ...._errors import ProtocolError, summarize
from ...._transport import MAX_HEAD, MAX_PAYLOAD, Link
from ...frames import Frame
from .path import LARGE, Path

WINDOW = 16 * 2**20  # Bytes. It fills paths of 10 Gbit/s in all, whose round trip takes 13 ms.

_PREFIX = struct.Struct("<BQ")  # A kind, and a frame's number or, in a report, the bytes released.
_FRAME, _LONG_HEAD, _REPORT = range(3)
_OVERHEAD = 256  # What a frame counts for in the window, besides its head and its payload.
_LARGEST_COST = MAX_PAYLOAD + MAX_HEAD + 2 * _OVERHEAD
_PULSE = 0.5  # Seconds.
_UNANSWERED = 2  # Rounds of reports, after which it waits for a peer that computes.


@asynccontextmanager
async def open_striped_link(links: Mapping[str, Link], patience: float) -> AsyncIterator[Link]:
    """`links` are by name, in the same order at both ends. One may be silent for `patience`."""
    link = StripedLink([Path(*each) for each in links.items()])
    async with trio.open_nursery() as nursery:
        for path in link.paths:
            nursery.start_soon(link.read, path)
            nursery.start_soon(link.write, path)
        nursery.start_soon(link.pulse, patience)
        yield link
        nursery.cancel_scope.cancel()


def _cost(head: bytes, payload: memoryview) -> int:
    return len(head) + len(payload) + _OVERHEAD


class StripedLink:
    """A `Link`, which needs the tasks of `open_striped_link`."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.polled = all(path.link.polled for path in paths)
        self._counts = struct.Struct(f"<{len(paths)}Q")

        self._numbered = 0
        self._charged = 0  # The cost of all frames that have been sent,
        self._credited = 0  # and of those that the peer has released.
        self._has_moved_bulk = False  # Since the last pulse.
        self._has_progressed = False  # Since `wait_writable` last returned.
        self._write_error: Exception | None = None
        self._writer = trio.lowlevel.ParkingLot()

        self._held: dict[int, tuple[int, bytes, memoryview]] = {}  # By number, with the kind.
        self._next = 0
        self._long_head = b""
        self._received = self._released = self._reported = 0  # Costs too.
        self._owes_report = False
        self._failure: Exception | None = None
        self._reader = trio.lowlevel.ParkingLot()

    # Sending

    @property
    def backlog(self) -> bool:
        return any(path.backlog for path in self.paths)

    def send(self, head: bytes, payload: memoryview) -> bool:
        if not self.writable():
            return False
        size = len(payload)
        paths = (path for path in self.paths if size < LARGE or path.is_trusted_with_more)
        path = min(paths, key=lambda path: path.time_to_deliver(size))
        if len(head) > MAX_HEAD - _PREFIX.size:
            self._put(path, _LONG_HEAD, b"", memoryview(head))
            head = b""
        self._put(path, _FRAME, head, payload)
        self._has_moved_bulk |= size >= LARGE
        return True

    def _put(self, path: Path, kind: int, head: bytes, payload: memoryview) -> None:
        path.send(_PREFIX.pack(kind, self._numbered) + head, payload)
        self._numbered += 1
        self._charged += _cost(head, payload)

    def writable(self) -> bool:
        if not self._has_room():
            self._take_in()
        for path in self.paths:
            if path.backlog:
                self._flush(path)
        self._check_writing()
        return self._has_room()

    def _has_room(self) -> bool:
        is_in_window = self._charged - self._credited + _LARGEST_COST <= WINDOW
        return is_in_window and any(path.is_trusted_with_more for path in self.paths)

    def _flush(self, path: Path) -> None:
        self._report_if_due()
        try:
            path.flush()
        except Exception as error:
            self._stop_writing(error)
        if not path.backlog:
            self._note_progress()

    def _note_progress(self) -> None:
        self._has_progressed = True
        self._writer.unpark()

    def _stop_writing(self, error: Exception) -> None:
        self._write_error = self._write_error or error
        self._note_progress()

    def _check_writing(self) -> None:
        if self._write_error is not None:
            raise self._write_error.with_traceback(None)

    async def wait_writable(self) -> None:
        if self._has_progressed or self._write_error or (self._has_room() and not self.backlog):
            await trio.lowlevel.checkpoint()
        else:
            await self._writer.park()
        self._has_progressed = False
        self._check_writing()

    # Receiving

    def peek(self) -> Frame | None:
        if self._next not in self._held:
            self._take_in()
        while (held := self._held.get(self._next)) is not None:
            kind, head, payload = held
            if kind == _FRAME:
                return self._long_head or head, payload
            self.release()
            self._long_head = bytes(payload)
        if self._failure is not None:
            raise self._failure.with_traceback(None)
        return None

    def release(self) -> None:
        _, head, payload = self._held.pop(self._next)
        self._next, self._long_head = self._next + 1, b""
        self._released += _cost(head, payload)
        self._owes_report |= self._released - self._reported >= WINDOW // 8
        self._report_if_due()

    async def wait_readable(self) -> None:
        if self._next in self._held or self._failure is not None:
            await trio.lowlevel.checkpoint()
        else:
            await self._reader.park()

    def _take_in(self) -> None:
        """All that has come on any path."""
        reports: list[tuple[int, ...]] = []
        for path in self.paths:
            try:
                while path.end is None and (frame := path.link.peek()) is not None:
                    self._accept(path, *frame, reports)
                    path.link.release()
            except Exception as error:
                self._end(path, error)
        try:
            if reports:  # They may have overtaken each other, and each has totals.
                self._note_report(*map(max, zip(*reports, strict=True)))
        except ProtocolError as error:
            self._fail(error)
        self._report_if_due()
        if self._next in self._held:
            self._reader.unpark()

    def _accept(
        self, path: Path, head: bytes, payload: memoryview, reports: list[tuple[int, ...]]
    ) -> None:
        path.is_heard = True
        if len(head) < _PREFIX.size:
            raise ProtocolError("a frame has come without its number")
        (kind, number), head = _PREFIX.unpack_from(head), head[_PREFIX.size :]
        if kind == _REPORT and len(head) == self._counts.size:
            reports.append((number, *self._counts.unpack(head)))
            return
        if kind not in (_FRAME, _LONG_HEAD) or number < self._next or number in self._held:
            raise ProtocolError(f"frame {number} is malformed, or has come twice")
        self._received += _cost(head, payload)
        if self._received - self._released > WINDOW:
            raise ProtocolError("the peer has sent more than its window")
        self._held[number] = kind, head, memoryview(bytes(payload))
        if len(payload) >= LARGE:
            path.arrived += 1
            self._owes_report = True

    def _end(self, path: Path, error: Exception) -> None:
        """The others may still bring frames that the peer has sent before it closed them all."""
        path.end = path.end or error
        if isinstance(error, ProtocolError):
            self._fail(error)
        elif all(ends := [each.end for each in self.paths]):
            self._fail(next((end for end in ends if end and type(end) is not EOFError), error))

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._reader.unpark()
        self._stop_writing(BrokenPipeError() if isinstance(error, EOFError) else error)

    # Reports

    def _note_report(self, released: int, *counts: int) -> None:
        self._credited = max(self._credited, min(released, self._charged))
        for path, count in zip(self.paths, counts, strict=True):
            path.note_delivered(count)
        self._note_progress()

    def _report_if_due(self) -> None:
        if self._owes_report:
            paths = sorted(self.paths, key=lambda path: path.time_to_deliver(0))
            self._owes_report = not any(map(self._report_on, paths))

    def _report_on(self, path: Path) -> bool:
        """Return whether it had room."""
        counts = self._counts.pack(*(each.arrived for each in self.paths))
        try:
            if self._write_error or path.try_send_first(
                _PREFIX.pack(_REPORT, self._released) + counts
            ):
                self._reported = self._released
                return True
        except Exception as error:
            self._stop_writing(error)
        return False

    # Tasks

    @trio.lowlevel.enable_ki_protection
    async def read(self, path: Path) -> None:
        while path.end is None:
            try:
                await path.link.wait_readable()
            except Exception as error:
                self._end(path, error)
            self._take_in()

    @trio.lowlevel.enable_ki_protection
    async def write(self, path: Path) -> None:
        while self._write_error is None:
            if not path.backlog:
                await path.clogged.park()
                continue
            try:
                await path.link.wait_writable()
            except Exception as error:
                self._stop_writing(error)
            self._flush(path)

    @trio.lowlevel.enable_ki_protection
    async def pulse(self, patience: float) -> None:
        """Silence is counted in pulses, so time in which this loop was blocked counts once."""
        interval, unanswered = min(_PULSE, patience / 4), 0
        while self._failure is None:
            await trio.sleep(interval)
            if any(path.is_heard for path in self.paths):
                unanswered = 0
                self._count_silence(interval, patience)
            if unanswered < _UNANSWERED:
                unanswered += 1
                for path in self.paths:
                    self._report_on(path)
            if self._has_moved_bulk:
                self._has_moved_bulk = False
                for path in self.paths:
                    path.age()

    def _count_silence(self, seconds: float, patience: float) -> None:
        for path in self.paths:
            path.silence = 0.0 if path.is_heard else path.silence + seconds
            path.is_heard = False
            if path.silence >= patience:
                how = summarize(path.end) if path.end else f"silent for {patience:g} s"
                self._fail(ConnectionError(f"{path.name} is cut, while others work: {how}"))
