"""The ``quic`` transport, and the trio adapter for aioquic and qh3 that it is built on.

Importing this imports neither library: the first connection does.
"""

from ._connection import QuicConnection, QuicOptions
from ._endpoints import QuicListener, connect, listen
from ._stream import QuicStream
from ._transport import QuicTransport

__all__ = [
    "QuicConnection",
    "QuicListener",
    "QuicOptions",
    "QuicStream",
    "QuicTransport",
    "connect",
    "listen",
]
