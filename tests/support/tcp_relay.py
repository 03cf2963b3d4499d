"""Someone on the path between two ranks: a TCP relay on loopback that records and changes bytes."""

from contextlib import asynccontextmanager, suppress

import trio

from nexus_transports.tcp import TcpTransport
from nexus_trio import Traits
from nexus_trio._site import SITE, Site
from nexus_trio.lowlevel import join_address, split_address

HOST = "127.0.0.1"


class PlainStreams:
    """A plugin that gives only streams, between any hosts, and knows nothing of encryption."""

    api_version = 1
    traits = Traits(lifeline=True)

    def __init__(self, config):
        tcp = TcpTransport(config)
        self.listen, self._connect = tcp.listen, tcp.connect

    def connect(self, address):
        return self._connect(address)


class OwnMachine(Site):
    """Has the ranks of one process take each other for ranks on other hosts."""

    def __init__(self, name):
        self._name = name

    @property
    def machine(self):
        return self._name

    def enter(self):
        """For the rest of the calling task."""
        SITE.set(self)


async def carry(source, sink, change=bytes):
    with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
        async for data in source:
            await sink.send_all(change(data))
    await sink.aclose()


async def splice(one, other, onward=bytes, back=bytes):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(carry, one, other, onward)
        nursery.start_soon(carry, other, one, back)


class Tap:
    """Keeps all that passes. `change`, once set, is applied to it."""

    def __init__(self):
        self.streams = []  # One for each direction of each connection.
        self.change = bytes

    def saw(self, data):
        return any(data in each for each in self.streams)

    def _recorder(self):
        self.streams.append(seen := bytearray())
        return lambda data: seen.extend(data) or self.change(data)

    @asynccontextmanager
    async def before(self, address):
        """Gives an address that leads through this tap to `address`."""

        async def relay(front):
            with suppress(OSError):
                async with await trio.open_tcp_stream(*split_address(address)) as back:
                    await splice(front, back, self._recorder(), self._recorder())

        (listener,) = await trio.open_tcp_listeners(0, host=HOST)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.serve_listeners, relay, [listener])
            yield join_address(*listener.socket.getsockname())
            nursery.cancel_scope.cancel()

    def on(self, transport):
        """`transport`, with each connection that it makes tapped."""
        tap = self

        class Tapped(transport):
            @asynccontextmanager
            async def connect(self, address):
                async with tap.before(address) as detour, super().connect(detour) as stream:
                    yield stream

        return Tapped
