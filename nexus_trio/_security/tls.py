"""One TLS session, which starts on a transport's stream and may go on over that transport's link.

`trio.SSLStream` would not do. It reads ahead, so its stream could not be handed on. And it takes
an end without TLS's own goodbye for damage, whereas that is how a lifeline shows a killed process.
"""

import ssl
from collections import deque

import trio

from .._channel import read_exactly
from .._engine.links.framing import Framer
from .._errors import ProtocolError
from .._transport import MAX_PAYLOAD, Link

_RECORD_HEAD = 5  # Its last two bytes are the size of the rest (RFC 8446, 5.1).
_RECORD_DATA = 2**14
_PIECE = MAX_PAYLOAD // 4  # So that the peer decrypts one piece while this end encrypts the next.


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


class TlsLink:
    """A `Link` whose frames travel as a TLS byte stream, in the payloads of another link."""

    def __init__(self, link: Link, session: Session) -> None:
        self.polled = link.polled
        self._link = link
        self._session = session
        self._unsent: deque[memoryview] = deque()
        self._framer = Framer()
        self.release = self._framer.release

    @property
    def backlog(self) -> bool:
        return bool(self._unsent) or self._link.backlog

    def send(self, head: bytes, payload: memoryview) -> bool:
        if self.backlog and not self.writable():
            return False
        write, prefix = self._session.tls.write, Framer.prefix(head, payload)
        if len(payload) < _RECORD_DATA:
            write(prefix + payload)
            self._pass_on()
            return True
        write(prefix)
        for start in range(0, len(payload), _PIECE):
            write(payload[start : start + _PIECE])
            self._pass_on()
        return True

    def _pass_on(self) -> None:
        records = memoryview(self._session.outgoing.read())
        if self._unsent or not self._link.send(b"", records):
            self._unsent.append(records)

    def writable(self) -> bool:
        while (room := self._link.writable()) and self._unsent:
            if self._link.send(b"", self._unsent[0]):
                self._unsent.popleft()
        return room

    async def wait_writable(self) -> None:
        await self._link.wait_writable()

    def peek(self) -> tuple[bytes, memoryview] | None:
        framer, incoming, tls = self._framer, self._session.incoming, self._session.tls
        while (frame := framer.peek()) is None:
            if not (incoming.pending or tls.pending()):
                if (records := self._link.peek()) is None:
                    return None
                incoming.write(records[1])
                self._link.release()
            space, count = framer.space(), 0
            try:
                while count < len(space) and (incoming.pending or tls.pending()):
                    # With a buffer, `read` returns a count.
                    more: int = tls.read(len(space) - count, space[count:])  # type: ignore
                    if not more:
                        raise EOFError
                    count += more
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as error:
                raise ProtocolError(f"encrypted data was changed on its way: {error}") from None
            if count:
                framer.fill(count)
        return frame

    async def wait_readable(self) -> None:
        if self.peek() is None:
            await self._link.wait_readable()
        else:
            await trio.lowlevel.checkpoint()
