"""The ``quic`` transport, and worlds whose links and lifelines are on it alone."""

import os
import signal
import socket
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
import trio

from nexus_collectives import all_reduce, barrier, broadcast
from nexus_transports.quic import QuicTransport
from nexus_trio import (
    AuthError,
    CollectiveMismatch,
    Config,
    ConfigError,
    PeerFailed,
    RemoteError,
    call,
    open_world,
    run_local,
    serve,
)
from nexus_trio._security.auth import Credentials
from nexus_trio._startup.endpoints import listen_at
from nexus_trio._startup.messages import Go
from nexus_trio._startup.rendezvous import Rendezvous, open_rendezvous
from nexus_trio.lowlevel import join_address, split_address
from support import KEY, MiB, until
from support.marks import exhaustive
from support.processes import finish, peak_memory
from support.quic_libraries import machine as machine_class
from support.quic_libraries import needs_qh3
from support.transports import config_for

from .marks import on_one_library
from .udp_relay import HOST, Path, open_relay

BULK_STREAM = 8  # The third that a client opens.

pytestmark = pytest.mark.usefixtures("quic_library")


def through(path):
    class Relayed(QuicTransport):
        @asynccontextmanager
        async def connect(self, address):
            async with (
                open_relay(split_address(address)[1], path) as port,
                super().connect(join_address(HOST, port)) as stream,
            ):
                yield stream

    return Relayed


def unused_port():
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind((HOST, 0))
        return sock.getsockname()[1]


# The transport


@on_one_library
def test_a_job_that_does_not_use_it_imports_no_library(processes):
    async def main():
        import psutil

        async with open_world() as comm:
            await barrier(comm)
            assert psutil.Process().net_connections("udp")
        assert not [name for name in sys.modules if name.startswith(("aioquic", "qh3"))]

    processes.check(2, main, fresh=True)


async def test_it_carries_the_data_when_it_comes_before_tcp():
    async def main(comm):
        return comm.stats()[1 - comm.rank].transport

    assert await run_local(2, main, config=config_for("quic")) == ["quic", "quic"]


@on_one_library
async def test_it_listens_on_the_configured_port_and_names_one_that_is_busy():
    address = join_address(HOST, unused_port())
    transport = QuicTransport(Config(listen=address, advertise="elsewhere.invalid"))
    async with transport.listen(HOST) as (bound, _):
        assert bound == address
        with pytest.raises(ConfigError, match=f"quic cannot listen on {address}: .*in use"):
            await AsyncExitStack().enter_async_context(transport.listen(HOST))


async def test_connecting_to_a_closed_port_takes_no_time(mock_clock):
    connecting = QuicTransport(Config()).connect(join_address(HOST, unused_port()))
    with pytest.raises(ConnectionRefusedError):
        await AsyncExitStack().enter_async_context(connecting)


async def test_a_relay_that_ends_tls_with_its_own_certificate_is_refused():
    async def forward(source, sink):
        async for data in source:
            await sink.send_all(data)

    async def refused(stream, dialed):
        with pytest.raises(AuthError):
            await Credentials(KEY).authenticate(stream, transport.traits, dialed=dialed)

    transport = QuicTransport(Config())
    async with (
        transport.listen(HOST) as (address, listener),
        transport.listen(HOST) as (relay_address, relay),
        transport.connect(relay_address) as dialed,
        transport.connect(address) as onward,
        trio.open_nursery() as relaying,
    ):
        intercepted, accepted = await relay.accept(), await listener.accept()
        relaying.start_soon(forward, intercepted, onward)
        relaying.start_soon(forward, onward, intercepted)
        async with trio.open_nursery() as ends:
            ends.start_soon(refused, dialed, True)
            ends.start_soon(refused, accepted, False)
        relaying.cancel_scope.cancel()


async def test_its_streams_are_half_closeable_streams():
    transport = QuicTransport(Config())
    async with transport.listen(HOST) as (address, listener), AsyncExitStack() as stack:

        async def make():
            return await nursery.start(dial), await listener.accept()

        async def dial(task_status):
            async with transport.connect(address) as stream:
                task_status.started(stream)
                await trio.sleep_forever()

        nursery = await stack.enter_async_context(trio.open_nursery())
        await trio.testing.check_half_closeable_stream(make, None)
        nursery.cancel_scope.cancel()


@on_one_library
@pytest.mark.parametrize("value", ["1199", "16384", "large"])
def test_a_bad_datagram_size_is_a_config_error(monkeypatch, value):
    monkeypatch.setenv("NEXUS_TRIO_QUIC_MAX_DATAGRAM", value)
    with pytest.raises(ConfigError, match="from 1200 to 16383"):
        QuicTransport(Config())


async def test_no_payload_shows_on_the_wire_and_no_datagram_passes_the_set_size(monkeypatch):
    monkeypatch.setenv("NEXUS_TRIO_QUIC_MAX_DATAGRAM", "1400")
    secret, path = b"a known payload" * 5000, Path(seen=[])

    async def main(comm):
        assert await comm.sendrecv(secret, 1 - comm.rank, 1 - comm.rank) == secret

    await run_local(2, main, config=Config(transports=[through(path)]))
    assert max(map(len, path.seen)) == 1400
    assert not any(secret[:15] in datagram for datagram in path.seen)


# Bad paths


@pytest.mark.parametrize(("size", "topology"), [(2, "full_mesh"), exhaustive(4, "k_regular:2")])
async def test_the_engine_keeps_its_promises_under_loss_and_reordering(size, topology):
    lengths = [1, 3000, 2, 3, 70_000, 0, 1000, 4, 5000, 5]  # Up to two frames of int64.

    async def messages(comm, other):
        async def send(tag):
            for index, length in enumerate(lengths):
                await comm.send(np.full(length, index), other, tag=tag)
                with trio.CancelScope() as scope:  # One that is withdrawn.
                    scope.relative_deadline = 0.001
                    await comm.send(bytes(2 * MiB + 1), other, tag=9)

        async with trio.open_nursery() as nursery:
            for tag in (1, 2):
                nursery.start_soon(send, tag)
            for tag in (2, 1):
                for index, length in enumerate(lengths):
                    assert np.array_equal(await comm.recv(other, tag=tag), np.full(length, index))

    async def collectives(comm):
        for length in (1, 70_000, 3):
            assert (await all_reduce(comm, np.full(length, 2.0)) == 2 * size).all()
            with pytest.raises(CollectiveMismatch):
                await broadcast(comm, np.zeros(length + comm.rank))

    async def main(comm):
        other = (comm.rank + size // 2) % size  # In the ring, it is behind a relay.
        async with serve(comm, {"negate": np.negative}):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(messages, comm, other)
                nursery.start_soon(collectives, comm)
                assert (await call(comm, other, "negate", np.ones(20_000)) == -1).all()
                with pytest.raises(RemoteError, match="no handler"):
                    await call(comm, other, "absent", np.ones(20_000))
            await barrier(comm)
        if comm.rank < other:
            await comm.send(np.ones(50_000), other)
        else:
            assert len(await comm.recv(other)) == 50_000  # Its LEAVE has not overtaken this.
            with pytest.raises(PeerFailed, match="has left"):
                await comm.recv(other)

    path = Path(loss=0.03, reordering=0.1)
    config = Config(transports=[through(path)], topology=topology, max_unread=2 * MiB)
    await run_local(size, main, config=config)
    assert path.dropped and path.held


@pytest.mark.parametrize("transfer", ["on credit", "offered", "collective"])
async def test_a_stalled_transfer_holds_up_no_barrier_and_no_small_message(monkeypatch, transfer):
    allow, withheld, flowing = machine_class().allow, {}, trio.Event()

    def allow_all_but_bulk(machine, stream_id, offset):
        if stream_id == BULK_STREAM and not flowing.is_set():
            withheld[machine] = offset
        else:
            allow(machine, stream_id, offset)

    async def move(comm):
        x = np.full(4 * MiB, comm.rank, np.uint8)
        if transfer == "collective":
            await broadcast(comm, x, tag=1)
        else:
            await (comm.recv_into(x, 0, tag=1) if comm.rank else comm.send(x, 1, tag=1))
        assert not x.any()
        assert flowing.is_set() or comm.rank == 0

    async def main(comm):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(move, comm)
            await until(lambda: withheld)
            with trio.fail_after(20):
                # Until the lane is full, and for long enough that a send on credit copies the rest.
                for _ in range(10):
                    await trio.sleep(0.02)
                    await barrier(comm)
                    assert await comm.sendrecv("small", 1 - comm.rank, 1 - comm.rank) == "small"
                await barrier(comm)
            flowing.set()
            while withheld:
                machine, offset = withheld.popitem()
                allow(machine, BULK_STREAM, offset)
            await barrier(comm)

    monkeypatch.setattr(machine_class(), "allow", allow_all_but_bulk)
    max_unread = MiB if transfer == "offered" else 16 * MiB
    await run_local(2, main, config=Config(transports="quic", max_unread=max_unread))


# The rendezvous


@pytest.fixture
def lost_words(monkeypatch):
    """The rendezvous's last words to rank 1 are lost the first time that they are sent."""
    inform, lost = Rendezvous._inform, []

    async def inform_and_lose(rendezvous, channel, round_, seat):
        async def send(message):
            with monkeypatch.context() as patch:
                if seat.rank == 1 and message is round_.outcome:
                    patch.setattr(channel.stream.connection._udp, "send_together", lambda *_: None)
                    lost.append(message)
                await channel.send(message)

        await inform(rendezvous, SimpleNamespace(send=send), round_, seat)

    monkeypatch.setattr(Rendezvous, "_inform", inform_and_lose)
    return lost


def meeting_on_quic():
    return Config(rendezvous=f"quic://{HOST}:{unused_port()}", size=2, key=KEY, transports="quic")


async def test_rank_0_keeps_its_rendezvous_open_until_each_rank_has_heard_go(lost_words):
    config, sums = meeting_on_quic(), []

    async def main(rank):
        async with open_world(attrs.evolve(config, rank=rank)) as comm:
            sums.append(await all_reduce(comm, 1))

    async with trio.open_nursery() as nursery:
        for rank in range(2):
            nursery.start_soon(main, rank)
    assert (sums, lost_words) == ([2, 2], [Go()])


async def test_a_rank_hears_why_from_a_rendezvous_that_closes(lost_words):
    config = meeting_on_quic()

    async def be_refused():
        with pytest.raises(PeerFailed, match="rank 0 crashed before the world had formed"):
            async with open_world(attrs.evolve(config, rank=1)):
                pass

    async with trio.open_nursery() as nursery:
        nursery.start_soon(be_refused)
        async with listen_at(config) as bound, open_rendezvous(bound, 2, KEY) as rendezvous:
            await until(lambda: rendezvous._rounds[0].seats)
            rendezvous.rank_exited(0, "crashed")
            await rendezvous.wait_until_heard()
    assert len(lost_words) == 1


# Processes


@pytest.mark.parametrize(
    ("quic_library", "host"),
    [("aioquic", "rank 0"), pytest.param("qh3", "the command", marks=needs_qh3)],
    indirect=["quic_library"],
)
def test_a_job_runs_on_quic_alone_with_its_rendezvous(processes, host):
    async def main():
        import socket

        def refuse_tcp(event, args):
            if event in ("socket.bind", "socket.connect"):
                assert args[0].type != socket.SOCK_STREAM or args[0].family == socket.AF_UNIX, args

        sys.addaudithook(refuse_tcp)
        async with open_world() as comm:
            assert (await all_reduce(comm, np.ones(100_000)) == 3).all()
            assert {each.transport for each in comm.stats().values()} == {"quic"}

    address = f"quic://{HOST}:{unused_port()}"
    settings = {"RENDEZVOUS": address, "SIZE": "3", "KEY": KEY, "TRANSPORTS": "quic"}
    env = {f"NEXUS_TRIO_{name}": value for name, value in settings.items()}
    if host == "the command":
        rendezvous = processes.start("-m", "nexus_trio", "rendezvous", env=env)
        assert address in rendezvous.stdout.readline()
    script = processes.script(main)
    ranks = [processes.start(script, env=env | {"NEXUS_TRIO_RANK": rank}) for rank in "210"]
    for result in map(finish, ranks):
        assert (result.returncode, result.stderr) == (0, "")


def test_a_killed_rank_is_unreachable_as_soon_as_its_host_says_so(processes):
    async def main():
        import pytest

        async with open_world(Config(transports="quic"), on_failure="manual") as comm:
            await barrier(comm)
            if comm.rank == 1:  # It has dialed one of the others, and accepted the other.
                if os.fork() == 0:
                    time.sleep(600)  # The child stays until the launcher ends it.
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(PeerFailed, match="refused") as caught:
                await comm.recv(1)
            assert caught.value.kind == "unreachable"

    processes.check(3, main, options=["--min", "2"])


def test_memory_is_bounded_at_both_ends_while_the_reader_computes(processes):
    async def main():
        config = Config(transports="quic", max_unread=4 * MiB)
        async with open_world(config) as comm:
            x = np.ones(MiB, np.uint8)
            await barrier(comm)
            before = peak_memory()
            if comm.rank == 1:
                time.sleep(1)
            for _ in range(32):
                await (comm.recv_into(x, 0) if comm.rank else comm.send(x, 1))
            assert peak_memory() - before < 24 * MiB

    processes.check(2, main)


async def test_ranks_that_compute_side_by_side_for_a_day_stay_connected(mock_clock):
    mock_clock.rate = 1

    async def main(comm):
        await barrier(comm)
        if comm.rank == 0:
            mock_clock.jump(86_400)
        return await all_reduce(comm, 1)

    assert await run_local(2, main, config=Config(transports="quic")) == [2, 2]


def test_a_process_that_ends_well_closes_its_connections(processes):
    async def dial(address):
        from nexus_transports.quic import QuicTransport

        async with QuicTransport(Config()).connect(address) as stream:
            await stream.send_all(b"goodbye")

    async def main():
        # With no pings, only the other process can tell this one of the end.
        async with QuicTransport(Config(unreachable_timeout="inf")).listen(HOST) as (address, ear):
            process = processes.start(processes.script(dial, address))
            stream = await ear.accept()
            assert b"".join([data async for data in stream]) == b"goodbye"
            await until(lambda: stream.socket.fileno() == -1)
            assert process.wait() == 0

    trio.run(main)
