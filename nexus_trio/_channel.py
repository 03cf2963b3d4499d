"""Control messages on a byte stream: for handshakes, the rendezvous and lifelines."""

from typing import Any, TypeVar

import msgspec
import trio

from ._errors import ProtocolError

T = TypeVar("T")

MAX_CONTROL_MESSAGE = 4 * 2**20

CHANNEL_ERRORS = (
    EOFError,
    OSError,
    ProtocolError,
    trio.BrokenResourceError,
    trio.ClosedResourceError,
)
"""All the ways in which the other end can let a channel down."""


class Channel:
    """Messages in MessagePack, each after its length. It never reads ahead, so the stream can be
    handed on to a link."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self.stream = stream

    async def send(self, message: msgspec.Struct) -> None:
        encoded = msgspec.msgpack.encode(message)
        await self.stream.send_all(len(encoded).to_bytes(4, "little") + encoded)

    async def receive(self, expected: type[T] | Any) -> T:
        size = int.from_bytes(await read_exactly(self.stream, 4), "little")
        if size > MAX_CONTROL_MESSAGE:
            raise ProtocolError(
                f"a control message of {size} bytes is over the limit of {MAX_CONTROL_MESSAGE}"
            )
        encoded = await read_exactly(self.stream, size)
        try:
            message: T = msgspec.msgpack.decode(encoded, type=expected)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"a control message cannot be decoded: {error}") from error
        return message


async def read_exactly(stream: trio.abc.Stream, count: int, data: bytearray | None = None) -> bytes:
    """With `data`, go on from the bytes in it, and keep in it what a cancellation would lose."""
    data = bytearray() if data is None else data
    while len(data) < count:
        if not (more := await stream.receive_some(count - len(data))):
            raise EOFError("the connection was closed")
        data += more
    return bytes(data)
