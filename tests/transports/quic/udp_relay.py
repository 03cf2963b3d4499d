"""A UDP relay on loopback that loses, delays and records datagrams."""

import math
import random
import socket
from contextlib import asynccontextmanager, suppress

import attrs
import trio

HOST = "127.0.0.1"


@attrs.define
class Path:
    """What happens to datagrams, in both directions. It may be changed at any time."""

    loss: float = 0.0
    reordering: float = 0.0  # The share that is held back, and so overtaken.
    mtu: float = math.inf
    dice: random.Random = attrs.Factory(lambda: random.Random(0))
    dropped: int = 0
    held: int = 0
    seen: list[bytes] | None = None


@asynccontextmanager
async def open_relay(port, path):
    """Carry one client's datagrams to `port` and back. Gives the port that the client dials."""
    client = None

    async def send(sock, datagram, address, delay=None):
        if delay:
            await trio.sleep(delay)
        with suppress(OSError):
            await sock.sendto(datagram, address)

    async def carry(source, sink):
        nonlocal client
        while True:
            datagram, sender = await source.recvfrom(65_535)
            if source is front:
                client = sender
            address = (HOST, port) if source is front else client
            if path.seen is not None:
                path.seen.append(datagram)
            if len(datagram) > path.mtu or path.dice.random() < path.loss:
                path.dropped += 1
            elif path.dice.random() < path.reordering:
                path.held += 1
                nursery.start_soon(send, sink, datagram, address, path.dice.uniform(0.001, 0.01))
            else:
                await send(sink, datagram, address)

    with (
        trio.socket.socket(type=socket.SOCK_DGRAM) as front,
        trio.socket.socket(type=socket.SOCK_DGRAM) as back,
    ):
        for sock in (front, back):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * 2**20)
            await sock.bind((HOST, 0))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(carry, front, back)
            nursery.start_soon(carry, back, front)
            yield front.getsockname()[1]
            nursery.cancel_scope.cancel()
