"""An encrypted `Link`: frames travel in records of AES-128-GCM, in the frames of an inner link.

TLS itself is too slow for arrays, since Python's `ssl` works in records of 16 KiB and copies each
through two memory buffers. So a link uses its TLS session only to exchange a secret for each
direction. From there on it does as TLS 1.3 does (RFC 8446, sections 5.3, 7.2 and 7.3), with larger
records. Both ends count the records, and the count gives each record's key and nonce. A record that
is changed, cut, out of its place or from the other direction therefore fails its tag.

The head of an inner frame is the sizes of the outer frame's head and payload. They are the
associated data of every record, and say where the records lie:

    a small frame      sizes | payload + head, tag

    a large frame      sizes | a piece of the payload, tag
                       sizes | the last piece, tag | head, tag

The payload comes first, so that it is decrypted to the aligned start of a buffer. A large frame's
head is a record by itself, because to join it to the payload would take a copy of the payload.

No record marks the end of a link, since a killed process could not send one. The lifeline tells how
the peer has ended. docs/wire-format.md has the format in full.
"""

import secrets
import struct
from collections import deque
from collections.abc import Iterator

import numpy as np
import trio
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from .._channel import read_exactly
from .._errors import ProtocolError
from .._transport import MAX_HEAD, MAX_PAYLOAD, Link

# AES-128 takes 8% less CPU time than AES-256 on an AMD EPYC, and the cipher is most of a large
# frame's cost. It is the cipher that TLS 1.3 requires, and as strong as the handshake's Ed25519.
_KEY_SIZE = 16
_SECRET_SIZE = 32
_NONCE_SIZE = 12
_TAG_SIZE = 16

_SIZES = struct.Struct("<II")

# Up to this size, to copy the payload next to the head costs less than a second record does. The
# two costs meet at about 64 KiB.
_SMALL_PAYLOAD = 32 * 1024

# Each piece costs an inner send. Over TCP, pieces of 128 KiB take 9% more CPU time than these, and
# pieces of 64 KiB 34% more. Larger ones would save little: the largest payload takes two anyway,
# since it does not fit in one inner frame with its tag. With equal halves, the peer decrypts the
# first while this end encrypts the second.
_PIECE_SIZE = 256 * 1024

# So one key protects at most 16 GiB. RFC 8446, section 5.5, allows it 2**24.5 records of 16 KiB,
# which is 362 GiB.
_RECORDS_PER_KEY = 2**16

_CACHE_LINE = 64


async def exchange_secrets(tls: trio.abc.Stream, *, dialed: bool) -> tuple[bytes, bytes]:
    """Return the secret that this end sends with, and the one that it receives with.

    The ends take turns, so the stream need not buffer anything.
    """
    ours = secrets.token_bytes(_SECRET_SIZE)
    if not dialed:
        await tls.send_all(ours)
    theirs = await read_exactly(tls, _SECRET_SIZE)
    if dialed:
        await tls.send_all(ours)
    return ours, theirs


def _key_schedule(secret: bytes) -> Iterator[tuple[AESGCM, bytes]]:
    """The cipher and the nonce of each record in one direction. No pair comes twice."""
    while True:
        cipher = AESGCM(_expand_label(secret, b"key", _KEY_SIZE))
        iv = int.from_bytes(_expand_label(secret, b"iv", _NONCE_SIZE))
        secret = _expand_label(secret, b"traffic upd", _SECRET_SIZE)
        for count in range(_RECORDS_PER_KEY):
            yield cipher, (iv ^ count).to_bytes(_NONCE_SIZE)


def _expand_label(secret: bytes, label: bytes, size: int) -> bytes:
    """HKDF-Expand-Label of RFC 8446, section 7.1, with an empty context."""
    label = b"tls13 " + label
    info = size.to_bytes(2) + bytes([len(label)]) + label + b"\0"
    return HKDFExpand(SHA256(), size, info).derive(secret)


def _aligned_buffer(size: int) -> memoryview:
    """It costs no memory until it is used."""
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory.data[start : start + size]


class EncryptedLink:
    """A `Link` that protects its frames on any other. `exchange_secrets` gives its secrets."""

    def __init__(self, inner: Link, send_secret: bytes, receive_secret: bytes) -> None:
        self.polled = inner.polled
        self._inner = inner

        self._send_keys = _key_schedule(send_secret)
        most_records = -(-MAX_PAYLOAD // _PIECE_SIZE) + 1
        self._ciphertext = _aligned_buffer(MAX_PAYLOAD + MAX_HEAD + most_records * _TAG_SIZE)
        # Inner frames that the inner link had no room for. Their nonces are spent, so they must go
        # before any other. They may lie in `_ciphertext`, so `send` takes no frame until they have.
        self._unsent: deque[tuple[bytes, memoryview]] = deque()

        self._receive_keys = _key_schedule(receive_secret)
        self._plaintext = _aligned_buffer(MAX_PAYLOAD + MAX_HEAD)
        self._decrypted = 0  # Bytes of a large payload whose last piece has not come yet.
        self._frame: tuple[bytes, memoryview] | None = None
        self._refusal: str | None = None

    # Sending

    @property
    def backlog(self) -> bool:
        return bool(self._unsent) or self._inner.backlog

    def send(self, head: bytes, payload: memoryview) -> bool:
        inner = self._inner
        if (self._unsent or inner.backlog) and not self.writable():
            return False
        size = len(payload)
        sizes = _SIZES.pack(len(head), size)
        if size > _SMALL_PAYLOAD:
            self._send_large(sizes, head, payload)
            return True
        cipher, nonce = next(self._send_keys)
        record = memoryview(cipher.encrypt(nonce, b"".join((payload, head)), sizes))
        if not inner.send(sizes, record):
            self._unsent.append((sizes, record))
        return True

    def _send_large(self, sizes: bytes, head: bytes, payload: memoryview) -> None:
        start = 0  # Of the free part of `_ciphertext`.
        for offset in range(0, len(payload), _PIECE_SIZE):
            stop = self._encrypt(payload[offset : offset + _PIECE_SIZE], sizes, start)
            if offset + _PIECE_SIZE >= len(payload):
                stop = self._encrypt(head, sizes, stop)
            # A new view each time: to a link, the same object means the same bytes.
            records = self._ciphertext[start:stop]
            if self._unsent or not self._inner.send(sizes, records):
                self._unsent.append((sizes, records))
                start = stop

    def _encrypt(self, plaintext: bytes | memoryview, sizes: bytes, start: int) -> int:
        """Put a record in `_ciphertext` at `start`, and return where it stops."""
        stop = start + len(plaintext) + _TAG_SIZE
        cipher, nonce = next(self._send_keys)
        cipher.encrypt_into(nonce, plaintext, sizes, self._ciphertext[start:stop])
        return stop

    def writable(self) -> bool:
        while (room := self._inner.writable()) and self._unsent:
            if self._inner.send(*self._unsent[0]):
                self._unsent.popleft()
        return room

    async def wait_writable(self) -> None:
        await self._inner.wait_writable()

    # Receiving

    def peek(self) -> tuple[bytes, memoryview] | None:
        inner, plaintext = self._inner, self._plaintext
        while self._frame is None:
            # A refusal is final. A second try would use the next nonce, and so skip a lost record.
            if self._refusal is not None:
                raise ProtocolError(f"encrypted data was changed on its way: {self._refusal}")
            try:
                if (arrived := inner.peek()) is None:
                    return None
                sizes, records = arrived
                if len(sizes) != _SIZES.size:
                    raise ProtocolError("a record has come without its sizes")
                head_size, size = _SIZES.unpack(sizes)
                if head_size > MAX_HEAD or size > MAX_PAYLOAD:
                    raise ProtocolError(f"a frame of {head_size} + {size} bytes is over the limit")
                stop = size + head_size
                if size <= _SMALL_PAYLOAD and not self._decrypted:
                    self._decrypt(records, sizes, 0, stop)
                else:
                    self._decrypt_large(records, sizes, size, stop)
            except ProtocolError as error:
                self._refusal = str(error)
                continue
            inner.release()
            if not self._decrypted:
                self._frame = plaintext[size:stop].tobytes(), plaintext[:size]
        return self._frame

    def _decrypt_large(self, records: memoryview, sizes: bytes, size: int, stop: int) -> None:
        """Take in the next piece of a payload of `size` bytes, and with its last piece the head."""
        start = self._decrypted
        if size <= start:
            raise ProtocolError("a frame has begun before the last one has ended")
        if size - start > _PIECE_SIZE:
            self._decrypt(records, sizes, start, start + _PIECE_SIZE)
            self._decrypted += _PIECE_SIZE
        else:
            head_record = size - start + _TAG_SIZE
            self._decrypt(records[:head_record], sizes, start, size)
            self._decrypt(records[head_record:], sizes, size, stop)
            self._decrypted = 0

    def _decrypt(self, record: memoryview, sizes: bytes, start: int, stop: int) -> None:
        """Fill a part of `_plaintext`. If this raises, that part may hold forged bytes."""
        if len(record) != stop - start + _TAG_SIZE:
            raise ProtocolError("a record has the wrong size")
        cipher, nonce = next(self._receive_keys)
        try:
            cipher.decrypt_into(nonce, record, sizes, self._plaintext[start:stop])
        except InvalidTag:
            raise ProtocolError("a record does not match its tag") from None

    def release(self) -> None:
        self._frame = None

    async def wait_readable(self) -> None:
        if self._frame is None and self._refusal is None:
            await self._inner.wait_readable()
        else:
            await trio.lowlevel.checkpoint()
