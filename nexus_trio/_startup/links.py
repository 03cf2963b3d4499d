"""Turns a stream that has been authenticated into a link."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, nullcontext
from math import inf

import trio

from .._config.plugin import Transport
from .._engine.links.adapted import AdaptedLink
from .._engine.links.port import is_native
from .._engine.links.streams import StreamLink
from .._security.tls import TlsStream
from .._sockets import limit_silence
from .._transport import Link


@asynccontextmanager
async def open_link(
    transport: Transport, stream: trio.abc.Stream, *, dialed: bool
) -> AsyncIterator[Link]:
    """It is encrypted if the stream is."""
    bare = stream.transport_stream if isinstance(stream, TlsStream) else stream
    secrets = None
    if isinstance(stream, TlsStream) and not transport.traits.device:
        from .._security import records  # A job on one host never pays for the import.

        secrets = await records.exchange_secrets(stream, dialed=dialed)
    limit_silence(bare, inf)  # From here on, the lifeline tells whether the peer is there.
    opening: AbstractAsyncContextManager[Link]
    if hasattr(transport, "open_link"):
        opening = transport.open_link(bare, dialed=dialed)
    else:
        opening = nullcontext(StreamLink(bare))
    async with bare, opening as link:
        if secrets is None:
            yield link
        elif is_native(link):
            with closing(AdaptedLink(records.EncryptedLink(link, *secrets))) as adapted:
                yield adapted
        else:
            yield records.EncryptedLink(link, *secrets)
