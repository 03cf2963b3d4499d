"""The links of shm and tcp, with no engine above them."""

import random
import socket
from collections import deque
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trio

from nexus_transports.shm import ShmTransport
from nexus_transports.tcp import TcpTransport
from nexus_trio import Config
from nexus_trio.lowlevel import MAX_HEAD, MAX_PAYLOAD

each_plugin = pytest.mark.parametrize("plugin", [ShmTransport, TcpTransport])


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


@each_plugin
async def test_frames_of_any_size_arrive_whole_and_in_order(plugin):
    dice = random.Random(0)
    noise = dice.randbytes(2 * MAX_PAYLOAD)
    sizes = [0, 1, 63, 64, 5000, 16_384, 16_385, MAX_PAYLOAD - 1, MAX_PAYLOAD]
    frames = [
        (
            dice.randbytes(dice.choice([1, 52, MAX_HEAD])),
            memoryview(noise)[i:][: dice.choice(sizes)],
        )
        for i in range(1500)
    ]

    async def send_all(link):
        for head, payload in frames:
            while not link.send(head, payload):
                await link.wait_writable()
        while link.backlog:
            await link.wait_writable()
            link.writable()

    async with open_links(plugin(Config()), plugin(Config())) as (near, far, _):  # noqa: SIM117
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send_all, near)
            for head, payload in frames:
                assert await receive(far) == (head, bytes(payload))


@each_plugin
async def test_a_link_fills_up_and_keeps_no_hold_on_what_it_took(plugin):
    async with open_links(plugin(Config()), plugin(Config())) as (near, far, _):
        buffer, taken = bytearray(MAX_PAYLOAD), deque()
        while near.send(b"h", memoryview(buffer)):
            taken.append(bytes(buffer))
            buffer[:] = bytes([len(taken)]) * MAX_PAYLOAD
        assert len(taken) >= 2
        assert not near.writable()
        while taken:
            near.writable()
            if far.peek() is not None:
                assert await receive(far) == (b"h", taken.popleft())
        assert near.writable()


@each_plugin
async def test_the_last_frames_come_before_the_end(plugin):
    async with open_links(plugin(Config()), plugin(Config())) as (near, far, close_near):
        assert near.send(b"last", memoryview(bytes(20_000)))
        await close_near()
        assert await receive(far) == (b"last", bytes(20_000))
        with pytest.raises(EOFError):
            await receive(far)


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


@each_plugin
async def test_a_sleeping_reader_wakes_for_frames_that_another_task_has_peeked_at(plugin):
    async with open_links(plugin(Config()), plugin(Config())) as (near, far, _):
        with trio.fail_after(30):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(far.wait_readable)
                await trio.testing.wait_all_tasks_blocked()
                near.send(b"h", memoryview(b""))
                while far.peek() is None:
                    pass
