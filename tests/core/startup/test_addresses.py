"""Ranks find each other whatever their hosts' names and addresses are."""

from contextlib import asynccontextmanager

import pytest
import trio

from nexus_collectives import all_reduce
from nexus_trio import CollectiveTimeout, Config, ConfigError, open_world, run_local
from nexus_trio._startup.dialing import first_to_open
from nexus_trio._startup.endpoints import listen_on_loopback
from nexus_trio._startup.rendezvous import open_rendezvous
from support import KEY
from support.hosts import PORT, succeed


async def count_ranks():
    async with open_world() as comm:
        print(await all_reduce(comm, 1))


@pytest.mark.parametrize(
    ("own_name", "scheme"),
    [("127.0.1.1", ""), ("127.0.1.1", "quic://"), ([], ""), (["127.0.1.1", "192.0.2.1"], "")],
)
def test_a_host_that_does_not_know_its_own_address_is_reached(hosts, own_name, scheme):
    a, b, c = hosts.add(3)
    a.resolve({a.name: own_name})
    b.resolve({a.name: a.address, b.name: "127.0.1.1"})
    c.resolve({a.name: a.address})
    settings = {"rendezvous": f"{scheme}{a.name}:{PORT}", "transports": scheme[:-3] or "tcp"}
    assert succeed(hosts.start_world([a, b, c], count_ranks, **settings)) == ["3"] * 3


def test_rank_0_listens_on_those_addresses_of_a_name_that_are_its_own(hosts):
    a, b, unrelated = hosts.add(3)
    for host in (a, b):
        host.resolve({"head": [unrelated.address, a.address]})
    assert succeed(hosts.start_world([a, b], count_ranks, rendezvous=f"head:{PORT}")) == ["2"] * 2


def test_rank_0_may_be_told_to_listen_everywhere(hosts):
    a, b = hosts.add(2)
    ranks = [
        a.start(count_ranks, rendezvous=f"0.0.0.0:{PORT}", size=2, rank=0),
        b.start(count_ranks, rendezvous=f"{a.address}:{PORT}", rank=1),
    ]
    assert succeed(ranks) == ["2"] * 2


@pytest.mark.parametrize(
    ("families", "transport"),
    [
        (["4", "4"], "tcp"),
        (["6", "6"], "tcp"),
        (["6", "6"], "quic"),
        (["46", "46", "4"], "tcp"),
        (["46", "46", "6"], "tcp"),
        (["46", "4"], "quic"),
        (["46", "6"], "quic"),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_ipv4_ipv6_and_dual_stack_all_form_a_world(hosts, families, transport):
    places = hosts.add(len(families))
    own = {"4": places[0].address, "6": places[0].address6}
    for host, has in zip(places, families, strict=True):
        host.resolve({"head": [own[each] for each in families[0]]})
        if "6" not in has:
            host.run("sh", "-c", "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6")
        if "4" not in has:
            host.ip(f"address del {host.address}/24 dev eth0")
    address = f"{'quic://' * (transport == 'quic')}head:{PORT}"
    ranks = hosts.start_world(places, count_ranks, rendezvous=address, transports=transport)
    assert succeed(ranks) == [str(len(places))] * len(places)


@pytest.mark.parametrize("address", ["[::1]", "localhost", "quic://[::1]"])
def test_ipv6_loopback_forms_a_world(hosts, address):
    (a,) = hosts.add(1)
    a.resolve({"localhost": ["::1", "127.0.0.1"]})
    transport = "quic" if "quic" in address else "tcp"
    ranks = hosts.start_world(
        [a, a], count_ranks, rendezvous=f"{address}:{PORT}", transports=transport
    )
    assert succeed(ranks) == ["2"] * 2


@pytest.mark.parametrize("stranger", ["another job", "a silent server"])
def test_of_three_addresses_the_one_that_works_is_chosen(hosts, stranger):
    async def be_strange(stranger, address, ports):
        from nexus_trio._startup.endpoints import BoundListeners
        from nexus_trio._startup.rendezvous import open_rendezvous

        listeners = [(await trio.open_tcp_listeners(port, host=address))[0] for port in ports]
        bound = BoundListeners("", listeners if stranger == "another job" else [])
        async with open_rendezvous(bound, 2, "the key of another job"):
            print(flush=True)
            await trio.sleep_forever()

    hole, other, a, b = hosts.add(4)
    hole.nft("table inet firewall { chain in { type filter hook input priority 0; drop; }; }")
    three = [hole.address, other.address, a.address]
    settings = {"size": 2, "transports": "tcp"}
    other.start(be_strange, stranger, other.address, [PORT, PORT + 1]).stdout.readline()
    rendezvous = ",".join(f"{each}:{PORT}" for each in three)
    ranks = [
        a.start(
            count_ranks,
            rendezvous=f"{a.address}:{PORT}",
            rank=0,
            listen=f"{a.address}:{PORT + 1}",
            advertise=",".join(three),
            **settings,
        ),
        b.start(count_ranks, rendezvous=rendezvous, rank=1, **settings),
    ]
    assert succeed(ranks) == ["2"] * 2


async def test_a_silent_address_delays_the_next_by_a_quarter_second(autojump_clock):
    @asynccontextmanager
    async def opener(address):
        if address != "works":
            await trio.sleep_forever()
        yield address

    async with first_to_open(["silent", "also silent", "works"], opener) as chosen:
        assert (chosen, trio.current_time()) == ("works", 0.5)


async def test_twenty_jobs_start_at_once():
    async def job(number):
        results[number] = await run_local(2, all_reduce, number)

    results = {}
    async with trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(job, number)
    assert results == {number: [2 * number] * 2 for number in range(20)}


async def test_a_rank_does_not_join_another_job_and_says_why(autojump_clock):
    autojump_clock.autojump_threshold = 0.05
    async with listen_on_loopback() as bound, open_rendezvous(bound, 2, KEY, "ours"):
        settings = {"rendezvous": bound.address, "size": 2, "key": KEY, "job": "theirs"}
        with pytest.raises(CollectiveTimeout, match="belongs to another job"):
            async with open_world(Config(rank=1, timeout=1, **settings)):
                pass
        with pytest.raises(ConfigError, match=f"cannot listen on {bound.address}"):
            async with open_world(Config(rank=0, **settings)):
                pass
