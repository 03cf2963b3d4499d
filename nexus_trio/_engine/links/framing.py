"""Frames on a byte stream, without I/O.

A frame is the sizes of its head and payload, the head, padding up to a multiple of 64 bytes, and
the payload.
"""

import struct

import numpy as np

from ..._errors import ProtocolError
from ..._transport import MAX_HEAD, MAX_PAYLOAD

_SIZES = struct.Struct("<II")
_ALIGNMENT = 64  # A cache line. The `tcp` transport's _frames.c says why.

# Reading past the end of a frame saves system calls, but what is read must later be moved.
_READ_AHEAD = 16 * 1024


class Framer:
    """Cuts a byte stream into frames, in one buffer that it lends out: the core of a `Link`."""

    def __init__(self) -> None:
        capacity = _SIZES.size + MAX_HEAD + _ALIGNMENT + MAX_PAYLOAD + _READ_AHEAD
        self._buffer = np.empty(capacity, np.uint8).data  # Costs no memory until it is used.
        self._start = 0  # Of the next frame.
        self._stop = 0  # Of the next frame, once its sizes are known.
        self._filled = 0

    @staticmethod
    def prefix(head: bytes, payload: memoryview) -> bytes:
        """The bytes to send before `payload`."""
        padding = -(_SIZES.size + len(head)) % _ALIGNMENT
        return _SIZES.pack(len(head), len(payload)) + head + bytes(padding)

    def space(self) -> memoryview:
        """Where to put the stream's next bytes, after `peek` has returned None."""
        if start := self._start:
            self._buffer[: self._filled - start] = self._buffer[start : self._filled]
            self._start = 0
            self._stop -= start
            self._filled -= start
        return self._buffer[self._filled : self._stop + _READ_AHEAD]

    def fill(self, count: int) -> None:
        """Note that `count` bytes were put in `space`. 0 means that the stream has ended."""
        if not count:
            raise EOFError
        self._filled += count

    def peek(self) -> tuple[bytes, memoryview] | None:
        """As `Link.peek`."""
        head = self._start + _SIZES.size
        if self._filled < head:
            return None
        head_size, payload_size = _SIZES.unpack_from(self._buffer, self._start)
        if head_size > MAX_HEAD or payload_size > MAX_PAYLOAD:
            raise ProtocolError(f"a frame of {head_size} + {payload_size} bytes is over the limit")
        payload = head + head_size + -(_SIZES.size + head_size) % _ALIGNMENT
        self._stop = stop = payload + payload_size
        if self._filled < stop:
            return None
        return bytes(self._buffer[head : head + head_size]), self._buffer[payload:stop]

    def release(self) -> None:
        """As `Link.release`."""
        self._start = self._stop
