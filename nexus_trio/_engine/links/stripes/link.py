"""`StripedLink`. The package's docstring has the theory, and docs/wire-format.md the format."""

import struct
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import trio

from ...._errors import ProtocolError, summarize
from ...._transport import MAX_HEAD, MAX_PAYLOAD, Link
from ...frames import Frame
from .path import REPORT_AFTER, Path

WINDOW = 16 * 2**20  # Bytes. It fills paths of 10 Gbit/s in all, whose round trip takes 13 ms.

_PREFIX = struct.Struct("<BQ")  # A kind, and a frame's number or, in a report, the bytes released.
_FRAME, _LONG_HEAD, _REPORT = range(3)
_OVERHEAD = 256  # What a frame counts for in the window, besides its head and its payload.
_LARGEST_COST = MAX_PAYLOAD + MAX_HEAD + 2 * _OVERHEAD
_PULSE = 0.5  # Seconds.
_UNANSWERED = 2  # Rounds of reports, after which it waits for a peer that computes.


@asynccontextmanager
async def open_striped_link(
    usual: Link, paths: Mapping[str, Link], patience: float
) -> AsyncIterator[Link]:
    """`usual` carries only reports. `paths` are by name, in the same order at both ends, and each
    outlasts an outage of `patience` seconds."""
    link = StripedLink(Path("the usual route", usual), [Path(*each) for each in paths.items()])
    async with trio.open_nursery() as nursery:
        for path in link.routes:
            nursery.start_soon(link.read, path)
            nursery.start_soon(link.write, path)
        nursery.start_soon(link.pulse, patience)
        yield link
        nursery.cancel_scope.cancel()


def _cost(head: bytes, payload: memoryview) -> int:
    return len(head) + len(payload) + _OVERHEAD


class StripedLink:
    """A `Link`, which needs the tasks of `open_striped_link`."""

    def __init__(self, usual: Path, paths: list[Path]) -> None:
        self.paths, self.routes = paths, [*paths, usual]
        self._usual = usual
        self.polled = all(path.link.polled for path in paths)
        self._counts = struct.Struct(f"<{len(paths)}Q")

        self._numbered = 0
        self._charged = 0  # The cost of all frames that have been sent,
        self._credited = 0  # and of those that the peer has released.
        self._was_busy = False  # Since the last pulse.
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
        return any(path.backlog for path in self.routes)

    def send(self, head: bytes, payload: memoryview) -> bool:
        if not self.writable():
            return False
        path = self._best_for(_cost(head, payload))
        if len(head) > MAX_HEAD - _PREFIX.size:
            self._put(path, _LONG_HEAD, b"", memoryview(head))
            head = b""
        self._put(path, _FRAME, head, payload)
        return True

    def _best_for(self, cost: int) -> Path:
        return min(self.paths, key=lambda path: (path.is_on_trial, path.time_to_deliver(cost)))

    def _put(self, path: Path, kind: int, head: bytes, payload: memoryview) -> None:
        path.send(_PREFIX.pack(kind, self._numbered) + head, payload, cost := _cost(head, payload))
        self._numbered += 1
        self._charged += cost

    def writable(self) -> bool:
        if not self._has_room():
            self._take_in()
        for path in self.routes:
            if path.backlog:
                self._flush(path)
        self._check_writing()
        return self._has_room()

    def _has_room(self) -> bool:
        is_in_window = self._charged - self._credited + _LARGEST_COST <= WINDOW
        return is_in_window and self._best_for(MAX_PAYLOAD).is_trusted_with_more

    def _flush(self, path: Path) -> None:
        try:
            path.flush()
        except Exception as error:
            self._break(path, error)
        self._report_if_due()
        if not path.backlog:
            self._note_progress()

    def _note_progress(self) -> None:
        self._has_progressed = True
        self._writer.unpark()

    def _break(self, path: Path, error: Exception) -> None:
        """Reading goes on. The peer may have closed all paths, with frames still to come."""
        path.trouble = path.trouble or error
        self._stop_writing(error)

    def _stop_writing(self, error: Exception) -> None:
        error = BrokenPipeError() if isinstance(error, EOFError) else error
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
        for path in self.routes:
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
        self._received += (cost := _cost(head, payload))
        if self._received - self._released > WINDOW:
            raise ProtocolError("the peer has sent more than its window")
        self._held[number] = kind, head, memoryview(bytes(payload))
        path.arrived += cost
        self._owes_report |= path.arrived - path.reported >= REPORT_AFTER

    def _end(self, path: Path, error: Exception) -> None:
        path.end = path.end or error
        self._break(path, error)
        if isinstance(error, ProtocolError):
            self._fail(error)
        elif all(ends := [each.end for each in self.routes]):
            self._fail(next((end for end in ends if end and type(end) is not EOFError), error))

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._reader.unpark()
        self._stop_writing(error)

    # Reports

    def _note_report(self, released: int, *totals: int) -> None:
        self._credited = max(self._credited, min(released, self._charged))
        for path, total in zip(self.paths, totals, strict=True):
            self._was_busy |= path.note_delivered(total)
        self._note_progress()

    def _report_if_due(self) -> None:
        if self._owes_report:
            self._report_on(self._usual)

    def _report_on(self, path: Path) -> None:
        """If it has room."""
        totals = self._counts.pack(*(each.arrived for each in self.paths))
        try:
            is_sent = not self._write_error and path.try_send_first(
                _PREFIX.pack(_REPORT, self._released) + totals
            )
        except Exception as error:
            self._break(path, error)
            return
        if is_sent and path is self._usual:
            self._owes_report, self._reported = False, self._released
            for each in self.paths:
                each.reported = each.arrived

    # Tasks

    @trio.lowlevel.enable_ki_protection
    async def read(self, path: Path) -> None:
        while path.end is None:
            try:
                await path.link.wait_readable()
                path.is_heard = True  # On a slow path, a whole frame may take a long time.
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
                self._break(path, error)
            self._flush(path)

    @trio.lowlevel.enable_ki_protection
    async def pulse(self, patience: float) -> None:
        """Silence is counted in pulses, so time in which this loop was blocked counts once."""
        interval, unanswered = min(_PULSE, patience / 4), 0
        while self._failure is None:
            await trio.sleep(interval)
            if is_peer_awake := any(path.is_heard for path in self.routes):
                unanswered = 0
            for path in self.routes:
                if path.is_heard:
                    path.is_heard, path.silence = False, 0.0
                elif is_peer_awake or path.trouble:
                    path.silence += interval
                    self._judge(path, patience)
                if unanswered < _UNANSWERED:
                    self._report_on(path)
                if self._was_busy:
                    path.age(interval)
            unanswered, self._was_busy = unanswered + 1, False

    def _judge(self, path: Path, patience: float) -> None:
        """TCP doubles its pauses, so after an outage it may rest for as long again."""
        if path.trouble is not None and path.silence >= patience:
            self._fail(ConnectionError(f"{path.name} has broken: {summarize(path.trouble)}"))
        elif path.silence >= 2 * patience:
            text = f"{path.name} is cut: the peer is awake, but silent on it for {2 * patience:g} s"
            self._fail(ConnectionError(text))
