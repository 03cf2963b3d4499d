"""The handshake that opens every stream: both ends prove that they hold the cluster key.

    dialer                                  acceptor
      magic, version, nonce          ->
                                     <-     magic, version, nonce
      HMAC(key, "dialer", both)      ->
                                     <-     HMAC(key, "acceptor", both), or zeros to refuse

Each proof covers both greetings and its sender's role, so it cannot be replayed or reflected. The
acceptor proves nothing to a stranger, and nothing of variable length is read before the end.
"""

import hmac
import logging
import secrets
import struct
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from .._channel import Channel, read_exactly
from .._errors import AuthError, ProtocolError, summarize, ungrouped
from .._fork import close_on_fork

WIRE_VERSION = 1
HANDSHAKE_TIMEOUT = 30.0

_MAGIC = b"nexus-trio"
_GREETING = struct.Struct(f"<{len(_MAGIC)}sH32s")
_REFUSAL = bytes(32)
_WRONG_KEY = "the other end has a different cluster key. Give every rank the same NEXUS_TRIO_KEY."

logger = logging.getLogger("nexus_trio")


async def authenticate(stream: trio.abc.Stream, key: str, *, dialed: bool) -> Channel:
    """Raises `AuthError`, or one of `CHANNEL_ERRORS` if the other end is not nexus-trio at all."""
    close_on_fork(stream)
    ours = _GREETING.pack(_MAGIC, WIRE_VERSION, secrets.token_bytes(32))
    if dialed:
        await stream.send_all(ours)
    if await read_exactly(stream, len(_MAGIC)) != _MAGIC:
        raise ProtocolError("the other end is not nexus-trio")
    theirs = _MAGIC + await read_exactly(stream, _GREETING.size - len(_MAGIC))
    if not dialed:
        await stream.send_all(ours)
    if (version := _GREETING.unpack(theirs)[1]) != WIRE_VERSION:
        raise AuthError(
            f"the other end speaks wire version {version}, and this one {WIRE_VERSION}. Install "
            "the same nexus-trio for every rank."
        )

    greetings = ours + theirs if dialed else theirs + ours
    dialer, acceptor = (
        hmac.digest(key.encode(errors="surrogateescape"), role + greetings, "sha256")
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
    return Channel(stream)


async def serve_authenticated(
    listener: trio.abc.Listener[Any], key: str, handler: Callable[[Channel], Awaitable[None]]
) -> None:
    """Call `handler` for everyone who connects and holds the key. The rest harm nothing."""

    @trio.lowlevel.enable_ki_protection
    async def attend(stream: trio.abc.Stream) -> None:
        try:
            with ungrouped():
                async with stream:
                    with trio.fail_after(HANDSHAKE_TIMEOUT):
                        channel = await authenticate(stream, key, dialed=False)
                    await handler(channel)
        except AuthError as error:
            logger.warning("refused a connection: %s", error)
        except Exception:
            logger.debug("dropped a connection", exc_info=True)

    close_on_fork(listener)
    async with trio.open_nursery() as nursery:
        pause = 0.05
        while True:
            try:
                nursery.start_soon(attend, await listener.accept())
                pause = 0.05
            except Exception as error:  # Out of descriptors, say. Those we have must go on.
                logger.warning("cannot accept a connection: %s", summarize(error))
                await trio.sleep(pause := 2 * pause)
