"""One TLS session on a transport's stream, which may then be handed on to that transport's link.

`trio.SSLStream` would not do. It reads ahead, so its stream could not be handed on. And it takes
an end without TLS's own goodbye for damage, whereas that is how a lifeline shows a killed process.
"""

import ssl

import trio

from .._channel import read_exactly

_RECORD_HEAD = 5  # Its last two bytes are the size of the rest (RFC 8446, 5.1).
_RECORD_DATA = 2**14


class Session:
    def __init__(self, context: ssl.SSLContext, *, dialed: bool) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing, server_side=not dialed)


class TlsStream(trio.abc.Stream):
    """Takes whole records from its stream, and only those that it needs."""

    def __init__(self, stream: trio.abc.Stream, session: Session) -> None:
        self.transport_stream = stream
        self.session = session
        self._record = bytearray()

    async def shake_hands(self) -> None:
        """Raises `ssl.SSLError` if the other end does not hold the certificate."""
        while True:
            try:
                self.session.tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                await self._read_record()
            else:
                await self._flush()
                return

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()  # A record that is made must be sent.
        self.session.tls.write(data)
        await self.transport_stream.send_all(self.session.outgoing.read())

    async def wait_send_all_might_not_block(self) -> None:
        await self.transport_stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        while True:
            try:
                return self.session.tls.read(min(max_bytes or _RECORD_DATA, _RECORD_DATA))
            except ssl.SSLWantReadError:
                try:
                    await self._read_record()
                except EOFError:
                    return b""

    async def aclose(self) -> None:
        await self.transport_stream.aclose()

    async def _flush(self) -> None:
        if self.session.outgoing.pending:
            await self.transport_stream.send_all(self.session.outgoing.read())

    async def _read_record(self) -> None:
        record = self._record
        await read_exactly(self.transport_stream, _RECORD_HEAD, record)
        self.session.incoming.write(
            await read_exactly(
                self.transport_stream, _RECORD_HEAD + int.from_bytes(record[3:5]), record
            )
        )
        record.clear()
