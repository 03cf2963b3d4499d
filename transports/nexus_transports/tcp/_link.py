"""A link on a TCP socket. `_frames.c` moves the frames, and this waits for the socket."""

import socket
from typing import Any

import trio

from ._frames import Socket


class TcpLink:
    """A `NativeLink`."""

    polled = True

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        frames = self._frames = Socket(sock.fileno())
        self._sleep = trio.CancelScope()
        self.send, self.writable, self.close = frames.send, frames.writable, frames.close
        self.release: Any = frames.release

    @property
    def backlog(self) -> bool:
        return self._frames.backlog

    def native_capsule(self) -> object:
        return self._frames.capsule()

    async def wait_writable(self) -> None:
        await trio.lowlevel.wait_writable(self._socket)

    def peek(self) -> tuple[bytes, memoryview] | None:
        frame = self._frames.peek()
        if frame is not None and self._frames.reader_is_asleep:
            self._frames.reader_is_asleep = False
            self._sleep.cancel()  # What has left the socket would never wake it.
        return frame

    async def wait_readable(self) -> None:
        if self._frames.has_frame():
            await trio.lowlevel.checkpoint()
            return
        self._frames.reader_is_asleep = True
        try:
            with trio.CancelScope() as self._sleep:
                await trio.lowlevel.wait_readable(self._socket)
        finally:
            self._frames.reader_is_asleep = False
