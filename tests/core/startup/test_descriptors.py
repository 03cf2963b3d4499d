"""A job takes the descriptors that it may, says when they run out, and gives strangers few."""

import socket
from contextlib import ExitStack, asynccontextmanager

import psutil
import pytest
import trio
from aioquic.quic.connection import QuicConnection

from nexus_collectives import barrier
from nexus_transports.shm import ShmTransport
from nexus_trio import Config, NexusError, open_world, run_local
from support import KEY, wait_until
from support.processes import finish
from support.quic_libraries import client

RUN_OUT = "has run out of file descriptors"


async def rank(free, hard, elastic):
    """With `free`, only so many descriptors are left to start with."""
    import os
    import resource

    from nexus_elastic import open_elastic_world

    if free is not None:
        used = set(map(int, os.listdir("/dev/fd")))
        limit = [number for number in range(1000) if number not in used][free - 1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit if hard else 1000))
    try:
        if elastic:
            async with open_elastic_world({}) as world:
                print("member", flush=True)
                while True:
                    await world.step(barrier)
                    await trio.sleep(0.05)
        async with open_world() as comm:
            print(*{each.transport for each in comm.stats().values()})
    except NexusError as error:
        print(error)


@pytest.fixture
def start(processes, free_address):
    def start(number, size, free=None, *, hard=True, elastic=False, **settings):
        settings = {"rendezvous": free_address, "key": KEY, "rank": number, "size": size} | settings
        env = {f"NEXUS_TRIO_{k.upper()}": str(v) for k, v in settings.items() if v is not None}
        return processes.start(processes.script(rank, free, hard, elastic), env=env)

    return start


async def transport_of(comm):
    return comm.stats()[1 - comm.rank].transport


# Having enough


def test_the_soft_limit_is_raised(start):
    ranks = [start(number, 3, 3, hard=False) for number in range(3)]
    assert [finish(each).stdout for each in ranks] == ["shm\n"] * 3


def test_a_shm_peer_takes_two_descriptors_even_at_start_up(start):
    ranks = [start(number, 8, None if number != 4 else 10 + 2 * 7) for number in range(8)]
    assert [finish(each).stdout for each in ranks] == ["shm\n"] * 8


# Running out


@pytest.mark.parametrize("number", [0, 1], ids=["accepting", "dialing"])
def test_with_any_number_left_a_world_forms_on_shm_or_every_rank_says_why_not(
    processes, start, free_address, number
):
    command = ["-m", "nexus_trio", "rendezvous", "-n", 2, free_address]
    assert "listening" in processes.start(*command, env={"NEXUS_TRIO_KEY": KEY}).stdout.readline()
    for free in range(4, 20):
        ranks = [start(each, 2, free if each == number else None) for each in range(2)]
        outputs = [finish(each).stdout for each in ranks]
        if outputs == ["shm\n"] * 2:
            break
        assert all(RUN_OUT in each for each in outputs), outputs
    assert 6 < free < 19


def test_a_rank_that_cannot_even_call_says_why(start):
    assert RUN_OUT in finish(start(1, 2, 1)).stdout


def test_a_rendezvous_that_cannot_seat_every_rank_tells_those_that_it_has_seated(
    processes, start, free_address
):
    def main(address):
        import os
        import resource
        import sys

        from nexus_trio._cli.main import main

        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 8,) * 2)
        sys.argv[1:] = ["rendezvous", "-n", "100", address]
        main()

    server = processes.start(processes.script(main, free_address), env={"NEXUS_TRIO_KEY": KEY})
    assert "listening" in server.stdout.readline()

    async def join(number):
        config = Config(rendezvous=free_address, rank=number, key=KEY, transports="tcp")
        with pytest.raises(NexusError, match=f"the rendezvous .* {RUN_OUT}"):
            async with open_world(config):
                pass
        nursery.cancel_scope.cancel()

    async def meet():
        nonlocal nursery
        async with trio.open_nursery() as nursery:
            for number in range(1, 12):
                nursery.start_soon(join, number)

    nursery = None
    trio.run(meet)


@pytest.mark.parametrize("short", ["the joiner", "a member"])
def test_a_join_fails_at_once_if_either_end_runs_out(start, short):
    founder = start(0, 1, 10 if short == "a member" else None, elastic=True)
    assert founder.stdout.readline() == "member\n"
    joiner = start(None, None, 6 if short == "the joiner" else None, elastic=True)
    who = "a joiner" if short == "the joiner" else "rank 0"
    assert (text := joiner.stdout.readline()).startswith(who) and RUN_OUT in text, text
    assert founder.poll() is None


async def test_any_other_fall_to_a_slower_transport_on_one_host_has_a_warning(caplog):
    class Forbidden(ShmTransport):
        def open_link(self, stream, *, dialed):
            raise PermissionError("no shared memory")

    config = Config(transports=[Forbidden, "tcp"])
    assert await run_local(2, transport_of, config=config) == ["tcp", "tcp"]
    assert "uses tcp on its own host. Forbidden: PermissionError: no shared" in caplog.text


# Strangers


def test_strangers_at_every_listener_take_few_descriptors_and_keep_no_joiner_out(start):
    founder = start(0, 1, 64, elastic=True)
    assert founder.stdout.readline() == "member\n"
    process = psutil.Process(founder.pid)
    # Both ends of its own call to the rendezvous, and of its beacon.
    wait_until(lambda: sum(e.status == "ESTABLISHED" for e in process.net_connections()) == 4, 60)
    before = process.num_fds()
    streams = [(socket.AF_INET, e.laddr) for e in process.net_connections() if e.status == "LISTEN"]
    streams += [
        (socket.AF_UNIX, "\0" + e.laddr[1:]) for e in process.net_connections("unix") if e.laddr
    ]
    (udp,) = process.net_connections("udp")
    assert len(streams) == 5  # The rendezvous, tcp, shm, local lifelines and the monitor.
    with ExitStack() as strangers:
        for family, address in streams * 100:
            strangers.enter_context(socket.socket(family)).connect(address)
        for _ in range(20):
            quic = QuicConnection(configuration=client("aioquic", alpn_protocols=["nexus-trio"]))
            quic.connect(udp.laddr, 0.0)
            stranger = strangers.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            stranger.sendto(quic.datagrams_to_send(0.0)[0][0], udp.laddr)
        assert stranger.recv(2000)
        assert process.num_fds() <= before + 4 * len(streams)
        joiner = start(None, None, elastic=True)
        assert joiner.stdout.readline() == "member\n"
        assert any("memfd:nexus-trio" in each.path for each in process.memory_maps())


async def test_a_rank_that_a_crowded_listener_drops_calls_again():
    class Crowded(ShmTransport):
        @asynccontextmanager
        async def listen(self, host):
            async with super().listen(host) as (address, listener):
                accept = listener.accept

                async def drop_two_in_three():
                    for _ in range(2):
                        await (await accept()).aclose()
                    return await accept()

                listener.accept = drop_two_in_three
                yield address, listener

    config = Config(transports=[Crowded, "tcp"])
    assert await run_local(2, transport_of, config=config) == ["Crowded"] * 2
