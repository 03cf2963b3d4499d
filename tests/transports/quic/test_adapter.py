"""The trio adapter, by itself and on each library, on real sockets."""

import asyncio
import itertools
import queue
import random
import shutil
import socket
import ssl
import subprocess
import time
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress

import aioquic.asyncio
import psutil
import pytest
import trio
import trio.testing
from aioquic.quic.connection import QuicConnection

from nexus_transports.quic import QuicOptions, _machine, connect, listen
from support import MiB, until
from support.docs_code import code_blocks, write_files
from support.processes import finish
from support.quic_libraries import client, machine, server

from .marks import on_one_library
from .udp_relay import HOST, Path, open_relay

NOISE = random.Random(0).randbytes(MiB + MiB // 4)  # More than a default window.

pytestmark = pytest.mark.usefixtures("quic_library")


def port_of(listener):
    return listener.socket.getsockname()[1]


@asynccontextmanager
async def open_pair(path=None, options=None, **settings):
    """The client's end of a connection, and the server's."""
    options = options or QuicOptions()
    async with AsyncExitStack() as stack:
        listener = await stack.enter_async_context(listen(HOST, 0, server(**settings), options))
        port = port_of(listener)
        if path is not None:
            port = await stack.enter_async_context(open_relay(port, path))
        near = await stack.enter_async_context(connect(HOST, port, client(**settings), options))
        async with await listener.accept() as far:
            yield near, far


async def streams_of(near, far):
    return await near.open_stream(), await far.accept_stream()


async def read_all(stream):
    return b"".join([data async for data in stream])


async def carry(near, far, data=NOISE):
    """Send `data` on a new stream, and check what arrives."""
    sender, receiver = await streams_of(near, far)

    async def send():
        async with sender:
            await sender.send_all(data)

    async with receiver, trio.open_nursery() as nursery:
        nursery.start_soon(send)
        assert await read_all(receiver) == data


def first_datagram():
    """What a client opens with."""
    quic = QuicConnection(configuration=client("aioquic"))
    quic.connect((HOST, 1), 0.0)
    return quic.datagrams_to_send(0.0)[0][0]


def udp_socket():
    return socket.socket(type=socket.SOCK_DGRAM)


# Streams


async def test_streams_are_half_closeable_streams():
    async with open_pair(max_stream_data=4096) as (near, far):

        async def make():
            return await streams_of(near, far)

        async def make_clogged():
            streams = await make()
            for stream in streams:
                await stream.send_all(bytes(4096))
            await near.flush()
            await far.flush()
            return streams

        await trio.testing.check_half_closeable_stream(make, make_clogged)


async def test_the_end_that_accepts_a_stream_may_speak_first():
    async with open_pair() as ends:
        for near, far in itertools.permutations(ends):
            expected = far._expect_stream()
            expected.send_nowait(b"early")
            await expected.aclose()
            assert await read_all(await near.open_stream()) == b"early"


async def test_a_sender_gets_one_window_ahead_of_its_reader_and_other_streams_go_on():
    async with open_pair(max_stream_data=MiB // 4) as (near, far), trio.open_nursery() as nursery:
        sender, receiver = await streams_of(near, far)
        sent = 0

        async def flood():
            nonlocal sent
            while True:
                await sender.send_all(bytes(1024))
                sent += 1024

        nursery.start_soon(flood)
        for limit in (MiB // 4, MiB // 2):
            await until(lambda limit=limit: sent >= limit)
            await carry(near, far)
            await near.flush()
            assert sent == limit
            assert len(await receiver.receive_some()) == MiB // 4
        nursery.cancel_scope.cancel()


async def test_a_peer_opens_only_max_streams_until_one_is_closed():
    async with open_pair(options=QuicOptions(max_streams=2)) as (near, far):
        for _ in range(2):
            await (await near.open_stream()).aclose()
        await near.flush()
        with trio.move_on_after(0.1):
            await near.open_stream()
            pytest.fail("a third stream was opened")
        for _ in range(2):
            await (await far.accept_stream()).aclose()
        for _ in range(10):
            await carry(near, far, b"again")


# Closing


@pytest.mark.parametrize("closer", [0, 1], ids=["client", "server"])
async def test_closing_delivers_what_was_sent_and_then_the_end(closer):
    async with open_pair(path := Path(), QuicOptions(max_datagram=1200)) as ends:
        sender, receiver = await streams_of(ends[closer], ends[1 - closer])
        path.loss = 0.05
        sender.send_nowait(NOISE[: MiB // 8])
        assert sender.unsent
        await ends[closer].aclose()
        assert await read_all(receiver) == NOISE[: MiB // 8]
        assert path.dropped


async def test_so_it_does_on_a_stream_that_the_peer_has_yet_to_open():
    async with open_pair() as (near, far), trio.open_nursery() as nursery:
        far._expect_stream().send_nowait(b"early")
        nursery.start_soon(far.aclose)
        await trio.testing.wait_all_tasks_blocked()
        assert await read_all(await near.open_stream()) == b"early"


async def test_closing_gives_up_on_a_silent_peer(autojump_clock):
    autojump_clock.autojump_threshold = 0.001
    async with open_pair(path := Path(), QuicOptions(linger=3)) as (near, far):
        sender, _ = await streams_of(near, far)
        path.loss, cut = 1, trio.current_time()
        await sender.send_all(b"lost")
        await near.aclose()
        assert trio.current_time() - cut == pytest.approx(3)


async def test_a_stream_that_is_cut_short_does_not_look_whole():
    async with open_pair() as (near, far):
        sender, receiver = await streams_of(near, far)
        sender.send_nowait(NOISE)
        await trio.aclose_forcefully(near)
        with pytest.raises(trio.BrokenResourceError):
            await read_all(receiver)
        for call in (far.accept_stream, far.open_stream):
            with pytest.raises(trio.BrokenResourceError):
                await call()
        with pytest.raises(trio.ClosedResourceError):
            await near.open_stream()


@pytest.mark.parametrize("block", ["connect", "listen", "accept"])
async def test_a_block_that_raises_ends_no_stream(block):
    async def hold(name, manager, task_status):
        with suppress(KeyError):
            async with manager as value:
                task_status.started(value)
                await (failing if name == block else trio.Event()).wait()
                raise KeyError

    failing = trio.Event()
    async with trio.open_nursery() as nursery:
        listener = await nursery.start(hold, "listen", listen(HOST, 0, server()))
        near = await nursery.start(hold, "connect", connect(HOST, port_of(listener), client()))
        far = await nursery.start(hold, "accept", await listener.accept())
        sender, receiver = await streams_of(*((near, far) if block == "connect" else (far, near)))
        await sender.send_all(b"the first half")
        assert await receiver.receive_some() == b"the first half"
        failing.set()
        with pytest.raises(trio.BrokenResourceError):
            await receiver.receive_some()
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("ending", ["aclose", "send_eof"])
async def test_a_stream_that_ends_after_a_cancelled_send_does_not_look_whole(ending):
    async with open_pair(max_stream_data=4096) as (near, far):
        sender, receiver = await streams_of(near, far)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(sender.send_all, NOISE)
            await receiver.receive_some(1)
            nursery.cancel_scope.cancel()
        await getattr(sender, ending)()
        with pytest.raises(trio.BrokenResourceError, match="reset"):
            await read_all(receiver)
        await carry(near, far, b"the others go on")


async def test_an_exception_leaves_the_blocks_as_itself_and_closes_their_sockets():
    before = psutil.Process().num_fds()
    with pytest.raises(KeyError):
        async with (
            listen(HOST, 0, server()) as listener,
            connect(HOST, port_of(listener), client()),
        ):
            raise KeyError
    assert psutil.Process().num_fds() == before


async def test_connections_outlive_their_listener():
    async with (
        listen(HOST, 0, server()) as listener,
        connect(HOST, port := port_of(listener), client()) as near,
    ):
        far = await listener.accept()
        await listener.aclose()
        with pytest.raises(trio.ClosedResourceError):
            await listener.accept()
        with pytest.raises(ConnectionRefusedError):
            await AsyncExitStack().enter_async_context(connect(HOST, port, client()))
        await carry(near, far, b"still there")


# Addresses


@on_one_library
def test_a_server_answers_from_the_address_that_was_dialed(processes):
    async def main(*cases):
        from nexus_transports.quic import connect, listen
        from support.quic_libraries import client, server

        for bound, dialed in cases:
            async with listen(bound, 0, server()) as listener:
                port = listener.socket.getsockname()[1]
                async with connect(dialed, port, client()) as near:
                    far = await listener.accept()
                    assert far.socket.getsockname()[0].endswith(near.socket.getpeername()[0])
                    await (await near.open_stream()).send_all(b"there")
                    assert await (await far.accept_stream()).receive_some() == b"there"

    wildcards = [("0.0.0.0", "127.0.0.2"), ("::", "127.0.0.2")]
    in_a_namespace(processes, main, *wildcards, ("::1", "::1"), ("localhost", "localhost"))


def in_a_namespace(processes, main, *args):
    """Run `main` where there is only a loopback device, which it may change."""
    under = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*under, "true"]).returncode:
        pytest.skip("this user cannot make network namespaces")
    result = finish(processes.start(processes.script(main, *args), under=under))
    assert result.returncode == 0, result.stderr


async def test_a_port_in_use_is_refused_to_a_second_listener():
    async with listen(HOST, 0, server()) as listener:
        with pytest.raises(OSError, match="in use"):
            await AsyncExitStack().enter_async_context(listen(HOST, port_of(listener), server()))


async def test_a_certificate_is_checked_unless_the_configuration_says_not_to():
    async with listen(HOST, 0, server()) as listener:
        careful = type(client())(verify_mode=ssl.CERT_REQUIRED)
        with pytest.raises(ConnectionAbortedError, match=r"certificate|hostname|subjectAltName"):
            await AsyncExitStack().enter_async_context(connect(HOST, port_of(listener), careful))


async def test_bad_arguments():
    with pytest.raises(ValueError, match="load_cert_chain"):
        await AsyncExitStack().enter_async_context(listen(HOST, 0, type(client())()))
    for size in (1199, 16_384):
        with pytest.raises(ValueError, match="max_datagram"):
            QuicOptions(max_datagram=size)


@pytest.mark.skipif(not shutil.which("openssl"), reason="it needs the openssl command")
def test_the_example_in_the_docs_works(processes, quic_library):
    (command,) = code_blocks("quic.md", "sh")
    subprocess.run(command, shell=True, cwd=processes.folder, check=True, capture_output=True)
    (name,) = write_files("quic.md", processes.folder)
    script = processes.folder / name
    script.write_text(script.read_text().replace("from aioquic.", f"from {quic_library}."))
    result = finish(processes.start(script))
    assert (result.stdout, result.stderr) == ("b'HELLO'\n", "")


# Strangers


async def test_junk_harms_no_connection():
    dice, genuine = random.Random(0), first_datagram()
    junk = [b"", *(dice.randbytes(dice.choice([1, 30, 1200, 9000])) for _ in range(60))]
    junk += [genuine[:cut] for cut in range(0, 1200, 100)]
    junk += [genuine[:at] + bytes([genuine[at] ^ 4]) + genuine[at + 1 :] for at in range(40)]
    async with listen(HOST, 0, server(), QuicOptions(max_handshakes=1)) as listener:
        address = (HOST, port_of(listener))
        with udp_socket() as stranger:
            for datagram in junk:
                stranger.sendto(datagram, address)
        async with connect(*address, client()) as near:
            far = await listener.accept()
            for datagram in junk:  # These come from the peer's own address.
                await near.socket.send(datagram)
                await far.socket.send(datagram)
            await carry(near, far)


async def test_clients_that_fall_silent_keep_nobody_out_and_are_dropped_after_10_s(mock_clock):
    mock_clock.rate = 1
    async with listen(HOST, 0, server(), QuicOptions(max_handshakes=3)) as listener:
        address = (HOST, port_of(listener))
        with ExitStack() as stack:
            for _ in range(10):
                stack.enter_context(udp_socket()).sendto(first_datagram(), address)
            async with connect(*address, client()) as near, await listener.accept() as far:
                await carry(near, far, b"let in")
            await until(lambda: len(listener._connections) == 2)
            mock_clock.jump(10)
            await until(lambda: not listener._connections)


async def test_a_connection_takes_no_descriptor_at_the_server_until_it_is_accepted():
    descriptors = psutil.Process().num_fds
    async with listen(HOST, 0, server()) as listener, AsyncExitStack() as stack:
        before = descriptors()
        for _ in range(5):
            near = await stack.enter_async_context(connect(HOST, port_of(listener), client()))
            await (await near.open_stream()).send_all(b"early")
            await near.flush()
        assert descriptors() == before + 5  # The clients' own.
        far = await listener.accept()
        assert descriptors() == before + 6
        assert await (await far.accept_stream()).receive_some() == b"early"


async def test_a_listener_that_does_not_accept_refuses_those_past_its_limit():
    async with (
        listen(HOST, 0, server(), QuicOptions(max_handshakes=1)) as listener,
        connect(HOST, port := port_of(listener), client()) as near,
    ):
        await (await near.open_stream()).send_all(b"handshake done")
        await near.flush()
        with pytest.raises(ConnectionRefusedError, match="wait to be accepted"):
            await AsyncExitStack().enter_async_context(connect(HOST, port, client()))
        assert (await listener.accept()).channel_binding == near.channel_binding


# Time


async def test_connect_gives_up_on_a_silent_port_by_trios_clock(autojump_clock):
    with udp_socket() as silent:
        silent.bind((HOST, 0))
        with pytest.raises(TimeoutError):
            await AsyncExitStack().enter_async_context(connect(*silent.getsockname(), client()))
    assert trio.current_time() == 10


async def test_pings_keep_an_idle_connection_open_until_the_path_is_cut(autojump_clock):
    autojump_clock.autojump_threshold = 0.001
    async with open_pair(path := Path(), idle_timeout=5) as (near, far):
        _, receiver = await streams_of(near, far)
        await trio.sleep(30)
        await carry(near, far, b"still there")
        path.loss, cut = 1, trio.current_time()
        with pytest.raises(trio.BrokenResourceError, match="Idle timeout"):
            await receiver.receive_some()
        assert 4 < trio.current_time() - cut < 7


async def test_minutes_of_computing_do_not_slow_the_next_transfer(autojump_clock):
    autojump_clock.autojump_threshold = 0.001
    async with open_pair(idle_timeout=1000) as (near, far):
        sender, _ = await streams_of(near, far)
        await near.flush()
        sender.send_nowait(bytes(100_000))
        autojump_clock.jump(280)
        await carry(near, far, NOISE[:MiB])
        assert trio.current_time() < 285


async def test_an_idle_connection_takes_under_two_percent_of_a_core():
    async with open_pair() as (near, far):
        await carry(near, far)
        start = time.process_time()
        await trio.sleep(2.5)
        assert time.process_time() - start < 0.02 * 2.5


# Bad paths


async def test_bytes_survive_loss_and_reordering_and_a_change_of_keys(monkeypatch):
    monkeypatch.setattr(_machine, "PACKETS_PER_KEY", 25)
    updates = []
    request = machine().request_key_update
    monkeypatch.setattr(machine(), "request_key_update", lambda self: updates.append(request(self)))
    async with open_pair(path := Path(loss=0.05, reordering=0.1)) as (near, far):
        binding = near.channel_binding
        await carry(near, far, NOISE[: MiB // 2])
        await carry(far, near, NOISE[: MiB // 2])
        assert near.channel_binding == far.channel_binding == binding
    assert path.dropped and path.held and len(updates) >= 2


async def test_a_burst_of_small_sends_survives_the_loss_of_half_of_them(mock_clock):
    mock_clock.rate = 1
    async with open_pair(path := Path()) as (near, far):
        await carry(near, far, NOISE[:MiB])  # It opens the congestion window.
        sender, receiver = await streams_of(near, far)
        path.loss = 0.5
        for index in range(400):
            mock_clock.jump(0.001)  # So that pacing lets each go in a datagram of its own.
            sender.send_nowait(NOISE[index : index + 1])
        await sender.send_eof()
        await until(lambda: path.dropped > 200 or not sender.unacknowledged)
        path.loss = 0
        assert await read_all(receiver) == NOISE[:400]


async def keep_sending_until(near, far, done):
    """aioquic probes for a size only once its congestion window has grown to hold the probe."""
    while not done():
        await carry(near, far, NOISE[:50_000])


@pytest.mark.parametrize("mtu", [1200, 1472, 8972, 65_000])
async def test_datagrams_grow_to_what_the_path_carries(quic_library, mtu):
    least = min(mtu, 16_383) - 16
    if quic_library == "aioquic" and mtu < 16_383:  # The route allows more than this path carries.
        least = min(mtu, 1452)
    async with open_pair(path := Path(mtu=mtu)) as (near, far):
        await keep_sending_until(near, far, lambda: near.datagram_size >= least)
        await keep_sending_until(far, near, lambda: far.datagram_size >= least)
        path.seen = []
        await carry(near, far, NOISE[:50_000])
        assert least <= near.datagram_size <= mtu
        assert near.datagram_size in map(len, path.seen)


@pytest.mark.parametrize("chatter", [False, True], ids=["alone", "among small datagrams"])
async def test_datagrams_shrink_when_the_path_silently_stops_carrying_them(chatter):
    async def chat(stream):
        while chatter:
            await stream.send_all(b".")
            await trio.sleep(0.003)

    async with open_pair(path := Path()) as (near, far), trio.open_nursery() as nursery:
        await keep_sending_until(near, far, lambda: near.datagram_size == 16_383)
        nursery.start_soon(chat, (await streams_of(near, far))[0])
        path.mtu = 1472
        await keep_sending_until(near, far, lambda: 1452 <= near.datagram_size <= 1472)
        nursery.cancel_scope.cancel()


def test_datagrams_follow_the_devices_mtu(processes):
    async def main():
        from nexus_transports.quic import connect, listen
        from support.quic_libraries import client, server

        async with listen("127.0.0.1", 0, server()) as listener:
            address = listener.socket.getsockname()
            async with connect(*address, client()) as near:
                stream = await near.open_stream()
                for mtu in (9000, 1500):
                    await trio.run_process(["ip", "link", "set", "lo", "mtu", str(mtu)])
                    await stream.send_all(bytes(200_000))
                    await near.flush()
                    await until(lambda mtu=mtu: near.datagram_size == mtu - 28)

    in_a_namespace(processes, main)


# aioquic's own asyncio ends


async def test_aioquics_client_talks_to_our_server():
    async def ask(port):
        async with aioquic.asyncio.connect(HOST, port, configuration=client("aioquic")) as peer:
            reader, writer = await peer.create_stream()
            writer.write(NOISE)
            writer.write_eof()
            return await reader.read()

    async def reverse():
        async with await listener.accept() as connection:
            stream = await connection.accept_stream()
            await stream.send_all((await read_all(stream))[::-1])

    async with listen(HOST, 0, server()) as listener, trio.open_nursery() as nursery:
        nursery.start_soon(reverse)
        assert await trio.to_thread.run_sync(asyncio.run, ask(port_of(listener))) == NOISE[::-1]


@pytest.mark.parametrize("retry", [False, True], ids=["plain", "with a retry"])
async def test_our_client_talks_to_aioquics_server(retry):
    ports = queue.Queue()

    async def reverse():
        loop, streams = asyncio.get_running_loop(), asyncio.Queue()
        transport, _ = await loop.create_datagram_endpoint(
            lambda: aioquic.asyncio.server.QuicServer(
                configuration=server("aioquic"),
                retry=retry,
                stream_handler=lambda *ends: streams.put_nowait(ends),
            ),
            local_addr=(HOST, 0),
        )
        ports.put(transport.get_extra_info("sockname")[1])
        reader, writer = await streams.get()
        writer.write((await reader.read())[::-1])
        writer.write_eof()
        await writer.transport._protocol.wait_closed()
        transport.close()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.to_thread.run_sync, asyncio.run, asyncio.wait_for(reverse(), 60))
        async with connect(HOST, await trio.to_thread.run_sync(ports.get), client()) as connection:
            stream = await connection.open_stream()
            await stream.send_all(NOISE)
            await stream.send_eof()
            assert await read_all(stream) == NOISE[::-1]
