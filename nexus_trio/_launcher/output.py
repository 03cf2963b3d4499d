"""Merges the output of the ranks, a whole line at a time."""

import os
import re
import select
from collections import deque
from contextlib import suppress

import trio

STDOUT, STDERR = 1, 2

_MAX_LINE = 16 * 2**20  # A longer line is broken, so that memory stays bounded.
_LINE = re.compile(rb"[^\r\n]*(?:\r*\n|\r+(?=[^\r\n]))")
_LINGER = 0.5
_TRACEBACK = re.compile(rb"(  \+ Exception Group )?Traceback \(most recent call last\)")
_CHAINED = (b"The above exception", b"During handling of the above")
_ERASE = b"\r\x1b[K"


class Console:
    """The launcher's own output. One write at a time, since both streams may be one pipe.

    Writes happen in a thread, so that a reader who is slow holds up the ranks but not signals.
    """

    def __init__(self) -> None:
        self._lock = trio.Lock()
        self._provisional = False  # Whether the terminal shows a line that is to be replaced.

    async def write(self, stream: int, prefix: bytes, lines: list[bytes]) -> None:
        """A line that ends in a carriage return, as a progress bar's does, gives way to the next
        on a terminal. Elsewhere it stands as a line of its own."""
        async with self._lock:
            await trio.to_thread.run_sync(
                self._write, stream, prefix, lines, abandon_on_cancel=True
            )

    def _write(self, stream: int, prefix: bytes, lines: list[bytes]) -> None:
        with suppress(OSError):  # Nobody reads any more, as after `| head`. The job goes on.
            terminal = os.isatty(stream)
            merged = bytearray()
            for line in lines:
                if not line.strip(b"\r"):
                    continue
                if terminal and self._provisional:
                    merged += _ERASE
                    self._provisional = False
                merged += prefix + line.rstrip(b"\r")
                if line.endswith(b"\r") and terminal:
                    self._provisional = True
                elif not line.endswith(b"\n"):
                    merged += b"\n"
            view = memoryview(merged)
            while view:
                try:
                    view = view[os.write(stream, view) :]
                except BlockingIOError:
                    select.select([], [stream], [])


class Relay:
    """Carries one pipe of one rank to the console, and remembers its last lines."""

    def __init__(
        self, pipe: trio.abc.ReceiveStream, console: Console, stream: int, prefix: bytes
    ) -> None:
        self._tail: deque[bytes] = deque(maxlen=200)
        self._console = console
        self._stream = stream
        self._prefix = prefix
        self._pipe = pipe
        self._reading = trio.CancelScope()
        self._reads_left: int | None = None

    def finish(self) -> None:
        """Stop once the pipe is empty. It may never close, if the rank has left a daemon behind."""
        self._reads_left = 64
        self._reading.deadline = trio.current_time() + _LINGER

    async def _read(self) -> bytes | bytearray:
        self._reading = trio.CancelScope()
        if self._reads_left is not None:
            self._reads_left -= 1
            self._reading.deadline = trio.current_time() + (_LINGER if self._reads_left else 0)
        with self._reading:
            return await self._pipe.receive_some()
        return b""

    async def run(self) -> None:
        pending = bytearray()
        while data := await self._read():
            searched = max(len(pending) - 1, 0)
            pending += data
            lines, position = [], 0
            if re.search(rb"[\r\n]", pending[searched:]):
                while match := _LINE.match(pending, position):
                    lines.append(bytes(match[0]))
                    position = match.end()
            if len(pending) - position > _MAX_LINE:
                lines.append(bytes(pending[position:]))
                position = len(pending)
            del pending[:position]
            await self._emit(lines)
        await self._pipe.aclose()
        await self._emit([bytes(pending.rstrip(b"\r"))] if pending else [])

    def last_lines(self) -> list[bytes]:
        """The last traceback, with those that it is chained to; or else the last few lines."""
        lines = list(self._tail)
        start = max(len(lines) - 10, 0)
        for index in reversed(range(len(lines))):
            if _TRACEBACK.match(lines[index]):
                start = index
                if index < 2 or not lines[index - 2].startswith(_CHAINED):
                    break
        return lines[start:]

    async def _emit(self, lines: list[bytes]) -> None:
        if lines:
            self._tail.extend(line[:2000] for line in lines)
            await self._console.write(self._stream, self._prefix, lines)
