"""A link's frames in a pipe's messages.

Each frame begins a message, with its sizes and its head. Once the pipe has grown it also fits in
that message, and is then lent to the reader where the device has put it.
"""

import struct

from nexus_trio.lowlevel import MAX_HEAD, MAX_PAYLOAD

from ._pipe import Broken, Pipe

_SIZES = struct.Struct("<II")
_ALIGNMENT = 16  # Of the payload.


def lead(head: bytes, payload: memoryview) -> bytes:
    """The bytes to send before `payload`."""
    padding = -(_SIZES.size + len(head)) % _ALIGNMENT
    return _SIZES.pack(len(head), len(payload)) + head + bytes(padding)


class Reader:
    """`repost` is False once the fabric is used no more."""

    def __init__(self, pipe: Pipe) -> None:
        self.frame: tuple[bytes, memoryview] | None = None
        self._pipe = pipe
        self._pieces = bytearray()  # Of a frame that takes several messages.

    def read(self, *, repost: bool) -> None:
        """Take in the pipe's next message, which may complete `frame`."""
        message = self._pipe.peek()
        if not self._pieces and (frame := _parse(message)) is not None:
            self.frame = frame
            return
        self._pieces += message
        self._pipe.release(repost=repost)
        self.frame = _parse(memoryview(self._pieces))

    def release(self, *, repost: bool) -> None:
        self.frame = None
        if self._pieces:
            self._pieces = bytearray()
        else:
            self._pipe.release(repost=repost)


def _parse(data: memoryview) -> tuple[bytes, memoryview] | None:
    if len(data) < _SIZES.size:
        raise Broken("a frame has come without its sizes")
    head_size, size = _SIZES.unpack_from(data)
    head_stop = _SIZES.size + head_size
    start = head_stop + -head_stop % _ALIGNMENT
    if head_size > MAX_HEAD or size > MAX_PAYLOAD or len(data) > start + size:
        raise Broken(f"a frame of {head_size} + {size} bytes is malformed")
    if len(data) < start + size:
        return None
    return bytes(data[_SIZES.size : head_stop]), data[start:]
