"""``nexus-trio rendezvous``."""

import signal
import socket

import pytest

from nexus_collectives import all_reduce
from nexus_trio import open_world
from support import wait_until
from support.hosts import PORT, succeed
from support.processes import finish


async def count_ranks():
    async with open_world() as comm:
        print(await all_reduce(comm, 1))


def start_rendezvous(host, address, **settings):
    server = host.python("-m", "nexus_trio", "rendezvous", "-n", 2, address, **settings)
    assert server.stdout.readline() == f"listening at {address} for worlds of size 2\n"
    return server


@pytest.mark.parametrize(("scheme", "stop"), [("", signal.SIGTERM), ("quic://", signal.SIGINT)])
def test_it_forms_one_world_after_another_and_the_last_outlives_it(hosts, scheme, stop):
    async def outlive():
        async with open_world() as comm:
            print(flush=True)
            input()
            print(await all_reduce(comm, 1))

    head, a, b = hosts.add(3)
    server = start_rendezvous(head, address := f"{scheme}{head.address}:{PORT}")
    assert succeed(hosts.start_world([a, b], count_ranks, rendezvous=address)) == ["2"] * 2
    ranks = [a.start(outlive, rendezvous=address, rank=0), b.start(outlive, rendezvous=address)]
    for each in ranks:
        each.stdout.readline()
    server.send_signal(stop)
    assert (finish(server).stderr, server.returncode) == ("", 0)
    for each in ranks:
        print(file=each.stdin, flush=True)
    assert succeed(ranks) == ["2"] * 2


def test_a_rank_whose_host_has_died_gives_up_its_seat(hosts):
    def callers():
        return head.run("ss", "--no-header", "--tcp", "--numeric", "state", "established")

    head, a, b = hosts.add(3)
    start_rendezvous(head, address := f"{head.address}:{PORT}", unreachable_timeout=1)
    twins = [b.start(count_ranks, rendezvous=address, rank=1) for _ in range(2)]
    wait_until(lambda: any(each.poll() for each in twins), 30)  # So the other has the seat.
    assert b.address in callers()
    hosts.cut(b)
    wait_until(lambda: not callers(), 10)
    assert succeed(hosts.start_world([a, a], count_ranks, rendezvous=address)) == ["2"] * 2


def test_it_says_what_is_missing_and_names_a_busy_port(processes):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        address = f"127.0.0.1:{squatter.getsockname()[1]}"
        for arguments, text in [
            (["-n", 2], "give an ADDRESS"),
            ([address], "give the number of ranks"),
            (["-n", 2, "no port"], "host:port"),
            (["-n", 2, address], f"cannot listen on {address}"),
        ]:
            result = processes.command("rendezvous", *arguments)
            assert result.returncode and text in result.stderr and "Traceback" not in result.stderr
