"""What the links of shm and tcp promise beyond `TransportTests`."""

import socket
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from nexus_transports.shm import ShmTransport
from nexus_transports.tcp import TcpTransport
from nexus_trio import Config
from nexus_trio.lowlevel import MAX_PAYLOAD


@asynccontextmanager
async def open_streams(near, far):
    async with (
        far.listen("127.0.0.1") as (address, listener),
        near.connect(address) as dialed,
        await listener.accept() as accepted,
    ):
        yield dialed, accepted


@asynccontextmanager
async def open_links(near, far):
    """Give both ends, and a function that closes the near one."""
    links = {}
    async with (
        open_streams(near, far) as streams,
        AsyncExitStack() as one,
        AsyncExitStack() as other,
    ):

        async def upgrade(stack, transport, dialed):
            opening = transport.open_link(streams[not dialed], dialed=dialed)
            links[dialed] = await stack.enter_async_context(opening)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(upgrade, one, near, True)
            nursery.start_soon(upgrade, other, far, False)
        yield links[True], links[False], one.aclose


async def receive(link):
    while (frame := link.peek()) is None:
        await link.wait_readable()
    head, payload = frame[0], bytes(frame[1])
    link.release()
    return head, payload


async def test_a_shared_slot_lasts_until_its_slowest_reader_has_read_it():
    hub = ShmTransport(Config())
    async with (
        open_links(hub, ShmTransport(Config())) as (to_quick, quick, _),
        open_links(hub, ShmTransport(Config())) as (to_slow, slow, close_to_slow),
    ):
        shared = memoryview(b"s" * MAX_PAYLOAD)
        assert to_quick.send(b"h", shared)
        assert to_slow.send(b"h", shared)
        assert await receive(quick) == (b"h", shared)
        await close_to_slow()
        for index in range(1000):  # More than the pool has slots.
            assert to_quick.send(b"h", memoryview(bytes([index % 100]) * 20_000))
            assert (await receive(quick))[1][-1] == index % 100
        assert await receive(slow) == (b"h", shared)


async def test_a_shuttle_is_written_again_only_by_who_has_released_it():
    one, other = (memoryview(bytes([value]) * MAX_PAYLOAD) for value in (1, 2))
    async with open_links(ShmTransport(Config()), ShmTransport(Config())) as (near, far, _):
        for _ in range(3):
            assert near.send(b"h", one)
            lent = far.peek()[1]
            for link in (near, far, far, far):
                assert link.send(b"h", other)
            assert lent == one
            far.release()
            for link in (far, near, near, near):
                assert await receive(link) == (b"h", other)


async def test_only_tcp_lifelines_have_a_user_timeout():
    def options(sock):
        timeout = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
        return timeout, sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)

    transport = TcpTransport(Config(unreachable_timeout=4))
    async with open_streams(transport, transport) as streams:
        assert [options(stream.socket) for stream in streams] == [(4000, 1)] * 2
        with streams[0].socket.dup() as same:
            async with transport.open_link(streams[0], dialed=True):
                assert options(same) == (0, 0)
