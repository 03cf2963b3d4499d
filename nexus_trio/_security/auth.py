"""The handshake that opens every stream: both ends prove that they hold the cluster key.

    dialer                                  acceptor
      greeting                       ->
                                     <-     greeting
      HMAC(key, "dialer", both)      ->
                                     <-     HMAC(key, "acceptor", both), or zeros to refuse
      TLS 1.3, if it is called for   <->
      SHA-256(both), inside TLS      <->

Each proof covers both greetings and its sender's role, so it cannot be replayed or reflected, and
nobody on the way can turn encryption off. If the transport encrypts by itself, the proofs cover its
session too. Every holder of the key shows the same certificate, so the last step ties our TLS
session to this handshake: or else it could end at any other rank. The acceptor proves nothing to a
stranger, and reads nothing of variable length before the proof. docs/wire-format.md has the layout.
"""

import hashlib
import hmac
import secrets
import ssl
import struct
from collections.abc import Callable
from typing import NamedTuple

import attrs
import trio

from .._channel import Channel, read_exactly
from .._errors import AuthError, ProtocolError
from .._fork import close_on_fork
from .._site import SITE
from .._sockets import stays_on_host
from .._transport import Traits
from .tls import Session, TlsStream

WIRE_VERSION = 3
ANYONE = bytes(16)

_MAGIC = b"nexus-trio"
_VERSION = struct.Struct("<H")
_GREETING = struct.Struct("<32s16s16s16sB")
_REFUSAL = bytes(32)
_NEVER, _BETWEEN_HOSTS, _ALWAYS = range(3)
_WRONG_KEY = (
    "the other end has a different cluster key. Make one with `nexus-trio keygen`, and give it to "
    "every host: in NEXUS_TRIO_KEY, or as the file ~/.config/nexus-trio/key."
)
_MEDDLING = (
    "the other end holds the cluster key, but TLS failed ({}). Something on the way changes the "
    "traffic."
)


class _Greeting(NamedTuple):
    nonce: bytes
    job: bytes  # A hash of the job's name.
    token: bytes  # Of the process that the dialer wants. The acceptor repeats it if it is that one.
    machine: bytes  # A hash, salted with the dialer's nonce.
    encrypt: int


@attrs.frozen
class Credentials:
    """What one end brings to its handshakes. `job` and `encrypt` are as in `Config`."""

    key: str = attrs.field(repr=False)
    job: str | None = None
    encrypt: bool | None = None
    token: bytes = attrs.Factory(lambda: SITE.get().new_token())
    machine: str = attrs.Factory(lambda: SITE.get().machine)
    guest_job: str | None = None  # Another, whose calls are accepted too.
    _contexts: dict[bool, ssl.SSLContext] = attrs.field(factory=dict, init=False)

    async def authenticate(
        self,
        stream: trio.abc.Stream,
        traits: Traits,
        *,
        dialed: bool,
        wanted: bytes = ANYONE,
        on_greeting: Callable[[], object] = lambda: None,
    ) -> Channel:
        """Raises `AuthError`, or one of `CHANNEL_ERRORS` if the other end is not the one meant."""
        close_on_fork(stream)
        nonce, encrypt = secrets.token_bytes(32), self._when_to_encrypt(stream, traits)
        if dialed:
            ours = self._greeting(nonce, nonce, wanted, encrypt)
            await stream.send_all(_pack(ours))
        if (version := await _receive_version(stream)) != WIRE_VERSION:
            if not dialed:
                await stream.send_all(_MAGIC + _VERSION.pack(WIRE_VERSION))
                await stream.receive_some()  # To close with unread data would discard the answer.
            raise AuthError(
                f"the other end speaks wire version {version}, and this one {WIRE_VERSION}. "
                "Install the same nexus-trio for every rank."
            )
        theirs = _Greeting(*_GREETING.unpack(await read_exactly(stream, _GREETING.size)))
        on_greeting()
        if not dialed:
            token = self.token if theirs.token == self.token else ANYONE
            ours = self._greeting(nonce, theirs.nonce, token, encrypt)
            if self.guest_job is not None and theirs.job == _hash(b"job", self.guest_job):
                ours = ours._replace(job=theirs.job)
            await stream.send_all(_pack(ours))
        if ours.token != theirs.token:
            raise ProtocolError("another process has that address")
        if ours.job != theirs.job and ANYONE not in (ours.job, theirs.job):
            raise ProtocolError("the other end belongs to another job")

        transcript = _pack(ours) + _pack(theirs) if dialed else _pack(theirs) + _pack(ours)
        await self._prove(stream, transcript + _channel_binding(stream, traits), dialed)
        threshold = _ALWAYS if ours.machine == theirs.machine else _BETWEEN_HOSTS
        if max(ours.encrypt, theirs.encrypt) >= threshold:
            stream = await self._encrypt(stream, transcript, dialed)
        return Channel(stream)

    def _when_to_encrypt(self, stream: trio.abc.Stream, traits: Traits) -> int:
        if traits.encrypted or traits.same_host or self.encrypt is False:
            return _NEVER
        # Two ends on one host may still talk over the network: someone there can turn a call back.
        return _BETWEEN_HOSTS if not self.encrypt and stays_on_host(stream) else _ALWAYS

    def _greeting(self, nonce: bytes, salt: bytes, token: bytes, encrypt: int) -> _Greeting:
        job = ANYONE if self.job is None else _hash(b"job", self.job)
        return _Greeting(nonce, job, token, _hash(salt, self.machine), encrypt)

    async def _prove(self, stream: trio.abc.Stream, transcript: bytes, dialed: bool) -> None:
        dialer, acceptor = (
            hmac.digest(_encode(self.key), role + transcript, "sha256")
            for role in (b"dialer", b"acceptor")
        )
        if dialed:
            await stream.send_all(dialer)
        proof = await read_exactly(stream, len(_REFUSAL))
        genuine = hmac.compare_digest(proof, acceptor if dialed else dialer)
        if not dialed:
            await stream.send_all(acceptor if genuine else _REFUSAL)
        if not genuine:
            raise AuthError(_WRONG_KEY)

    async def _encrypt(self, stream: trio.abc.Stream, transcript: bytes, dialed: bool) -> TlsStream:
        if dialed not in self._contexts:
            from .certificate import make_context  # A job on one host never pays for the import.

            self._contexts[dialed] = make_context(_encode(self.key), dialed=dialed)
        encrypted = TlsStream(stream, Session(self._contexts[dialed], dialed=dialed))
        digest = hashlib.sha256(transcript).digest()
        try:
            await encrypted.shake_hands()
            if dialed:  # The ends take turns, so the stream need not buffer anything.
                await encrypted.send_all(digest)
            if await read_exactly(encrypted, len(digest)) != digest:
                raise AuthError(_MEDDLING.format("it belongs to another handshake"))
            if not dialed:
                await encrypted.send_all(digest)
        except ssl.SSLError as error:
            raise AuthError(_MEDDLING.format(error.reason)) from None
        return encrypted


def _pack(greeting: _Greeting) -> bytes:
    return _MAGIC + _VERSION.pack(WIRE_VERSION) + _GREETING.pack(*greeting)


async def _receive_version(stream: trio.abc.Stream) -> int:
    if await read_exactly(stream, len(_MAGIC)) != _MAGIC:
        raise ProtocolError("the other end is not nexus-trio")
    return int(_VERSION.unpack(await read_exactly(stream, _VERSION.size))[0])


def _channel_binding(stream: trio.abc.Stream, traits: Traits) -> bytes:
    return bytes(getattr(stream, "channel_binding", b"")) if traits.encrypted else b""


def _hash(salt: bytes, text: str) -> bytes:
    return hashlib.sha256(salt + _encode(text)).digest()[:16]


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
