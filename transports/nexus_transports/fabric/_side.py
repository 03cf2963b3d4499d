"""The side channel: what two ends say to each other on a reliable stream, beside the fabric."""

from contextlib import suppress
from typing import TypeVar

import msgspec
import trio

from nexus_trio.lowlevel import printable

T = TypeVar("T")

_MAX_NOTE = 8192
_MAX_REASON = 1000


class _Note(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Hello(_Note, frozen=True):
    rank: int | None


class Destination(_Note, frozen=True):
    destination: bytes


class Ready(_Note, frozen=True):
    """This end is connected, and has posted its receives."""


class Sent(_Note, frozen=True):
    """So many messages have left this end. If it is `closing`, no more will."""

    count: int
    closing: bool


class Failed(_Note, frozen=True):
    reason: str

    @classmethod
    def because(cls, reason: str) -> "Failed":
        return cls(reason[:_MAX_REASON].encode(errors="replace").decode())


_decode = msgspec.msgpack.Decoder(Hello | Destination | Ready | Sent | Failed).decode


class SideChannel:
    """Notes in MessagePack, each after its length. Every failure is a `ConnectionError`."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream

    async def send(self, note: _Note) -> None:
        """If the stream is broken, the next `receive` says so, or finds the reason there."""
        encoded = msgspec.msgpack.encode(note)
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            await self._stream.send_all(len(encoded).to_bytes(4, "little") + encoded)

    async def receive(self, expected: type[T]) -> T:
        size = int.from_bytes(await self._read(4), "little")
        if size > _MAX_NOTE:
            raise ConnectionError(f"a note of {size} bytes on the side channel is over the limit")
        try:
            note = _decode(await self._read(size))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            reason = printable(str(error))  # It may quote the note.
            raise ConnectionError(f"a note on the side channel is malformed: {reason}") from None
        if isinstance(note, Failed):
            raise ConnectionError(f"at the other end, {printable(note.reason)}")
        if not isinstance(note, expected):
            raise ConnectionError(f"{note} came out of turn on the side channel")
        return note

    async def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            try:
                more = await self._stream.receive_some(count - len(data))
            except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
                raise ConnectionError(f"the side channel broke: {error}") from None
            if not more:
                raise ConnectionError("the side channel was closed without a word")
            data += more
        return data
