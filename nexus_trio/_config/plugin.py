"""What a transport plugin implements. `nexus_trio._transport` has the links that it may give."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import trio

from .._transport import Traits
from .settings import Config

API_VERSION = 1


class Transport(Protocol):
    """A way to open byte streams between ranks.

    The core authenticates each stream and frames its traffic. A transport that wants to avoid the
    copies which that takes has one more method::

        @asynccontextmanager
        async def open_link(self, stream, *, dialed):
            yield link

    Both ends call it with a stream that has just been authenticated, and from then on the core uses
    only the `Link`. `dialed` is true at the end that called `connect`. A transport with the trait
    `device` must have that method, and yields a `DeviceLink` from it.

    If it has a method ``describe()``, ``nexus-trio doctor`` shows the text that this returns.
    """

    api_version: int
    """The version of this interface that it is written for, which is 1."""
    traits: Traits
    """What the core may assume about it."""

    def __init__(self, config: Config) -> None:
        """Raises `TransportUnavailable`, with the reason, where the transport cannot run."""

    def listen(self, host: str) -> AbstractAsyncContextManager[tuple[str, trio.abc.Listener[Any]]]:
        """Listen on `host`, if that means anything here. Gives the address for peers too.

        On a network that is `join_address(host, port)`, with the port in ``config.listen`` if there
        is one. The core moves a `trio.SocketListener` on TCP to that port by itself.
        """

    def connect(self, address: str) -> AbstractAsyncContextManager[trio.abc.Stream]:
        """Open a stream to an address that `listen` gave. Raises `OSError`."""
