"""Worlds that span hosts, on networks that lose packets or fail."""

import sys
import time

import numpy as np
import pytest
import trio

from nexus_collectives import all_reduce, barrier
from nexus_trio import PeerFailed, open_world
from support import MiB
from support.hosts import PORT, succeed

over_each = pytest.mark.parametrize("transport", ["tcp", "quic"])


def only(transport, host):
    scheme = "quic://" if transport == "quic" else ""
    return {"transports": transport, "rendezvous": f"{scheme}{host.address}:{PORT}"}


async def run_every_collective(length=70_001):
    from support.every_collective import check_everything

    async with open_world() as comm:
        await check_everything(comm, 5)
        await check_everything(comm, length)
        names = [each.transport for _, each in sorted(comm.stats().items())]
        print(comm.members[comm.rank].host, comm.local_rank, *names)


@over_each
def test_every_collective_works_between_three_hosts(hosts, transport):
    places = hosts.add(3)
    if transport == "quic":
        hosts.set_mtu(9000)  # Its time goes by the datagram. The test with losses has small ones.
        for host in places:  # The rendezvous too must do without TCP.
            host.nft(
                "table inet firewall { chain in { type filter hook input priority 0; "
                "meta l4proto tcp drop; }; }"
            )
    ranks = hosts.start_world(places, run_every_collective, **only(transport, places[0]))
    assert succeed(ranks) == [f"{host.name} 0 {transport} {transport}" for host in places]


def test_two_hosts_of_two_ranks_mix_shm_and_tcp(hosts):
    a, b = hosts.add(2)
    assert succeed(hosts.start_world([a, a, b, b], run_every_collective)) == [
        "host0 0 shm tcp tcp",
        "host0 1 shm tcp tcp",
        "host1 0 tcp tcp shm",
        "host1 1 tcp tcp shm",
    ]


@over_each
def test_results_stay_right_when_2_percent_of_packets_are_lost(hosts, transport):
    places = hosts.add(2)
    hosts.lose(2)
    succeed(hosts.start_world(places, run_every_collective, 10_001, **only(transport, places[0])))
    assert hosts.lost() > 10


async def work_until_a_peer_fails(size):
    try:
        async with open_world() as comm:
            await barrier(comm)
            print("working", flush=True)
            while size:
                await all_reduce(comm, np.zeros(size, np.uint8))
            await trio.sleep_forever()
    except PeerFailed as error:
        print(time.monotonic(), error.kind, error.members[0].host)


@pytest.mark.parametrize(
    ("transports", "size", "kind"),
    [
        ("tcp", 0, "unreachable"),
        ("tcp", 8 * MiB, "unreachable"),
        ("quic,tcp", MiB, "unreachable"),
        ("quic", MiB, "stalled"),  # It has no lifeline.
    ],
)
def test_a_cut_cable_is_noticed_in_time_on_both_sides(hosts, transports, size, kind):
    a, b = hosts.add(2)
    timeout = {f"{'stall' if kind == 'stalled' else kind}_timeout": 2}
    ranks = hosts.start_world(
        [a, b], work_until_a_peer_fails, size, transports=transports, **timeout
    )
    assert [each.stdout.readline() for each in ranks] == ["working\n"] * 2
    hosts.cut(b)
    cut = time.monotonic()
    for output, other in zip(succeed(ranks), [b, a], strict=True):
        when, *verdict = output.split()
        assert verdict == [kind, other.name]
        assert float(when) - cut < 2 + 2


@over_each
def test_a_partition_that_is_repaired_in_time_harms_nothing(hosts, transport):
    async def main():
        async with open_world() as comm:
            print("ready", flush=True)
            await trio.to_thread.run_sync(sys.stdin.readline)
            with trio.move_on_after(0.5) as partitioned:
                await comm.sendrecv("hello", 1 - comm.rank, 1 - comm.rank)
            print("heard nothing:", partitioned.cancelled_caught, flush=True)
            print(await comm.recv(1 - comm.rank), await all_reduce(comm, 1))

    a, b = hosts.add(2)
    ranks = hosts.start_world([a, b], main, **only(transport, a))
    assert [each.stdout.readline() for each in ranks] == ["ready\n"] * 2
    hosts.partition([a], [b])
    for each in ranks:
        print(file=each.stdin, flush=True)
    assert [each.stdout.readline() for each in ranks] == ["heard nothing: True\n"] * 2
    hosts.repair()
    assert succeed(ranks) == ["hello 2"] * 2
