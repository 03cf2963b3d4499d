"""Elastic worlds that span network namespaces, between which all packets vanish."""

import signal

import pytest

from support.crew import Crew
from support.hosts import PORT

SETTINGS = {
    "tcp": {"unreachable_timeout": 2},
    "quic": {"transports": "quic", "stall_timeout": 3},
}


def found_on(places, processes, transport):
    scheme = "quic://" if transport == "quic" else ""
    crew = Crew(processes, f"{scheme}{places[0].address}:{PORT}", **SETTINGS[transport])
    size = len(places)
    crew.expect([crew.start(under=at.under, rank=n, size=size) for n, at in enumerate(places)])
    return crew


def lose_the_quorum(hands, size):
    for each in hands:
        assert each.wait() == 1
        assert f"reaches only {len(hands)} of the {size} members" in each.stderr
        assert "QuorumLost: " in each.stderr
        assert all(len(step["pids"]) == size for step in each.steps)


@pytest.mark.parametrize("transport", SETTINGS)
def test_the_large_side_goes_on_and_the_small_side_raises(hosts, processes, transport):
    a, b, c = hosts.add(3)
    crew = found_on([a, a, b, b, c], processes, transport)
    small, large = crew.members[:2], crew.members[2:]
    hosts.partition([a], [b, c])
    crew.expect(large)
    lose_the_quorum(small, 5)
    hosts.repair()
    assert crew.join(under=a.under, rendezvous=large[-1].address).steps[0]["links"] == [transport]
    crew.finish()


def test_of_two_halves_that_of_rank_0_goes_on(hosts, processes):
    a, b = hosts.add(2)
    crew = found_on([a, b, b, a], processes, "tcp")
    first, *others, last = crew.members
    hosts.partition([a], [b])
    crew.expect([first, last])
    lose_the_quorum(others, 4)
    crew.finish()


def test_a_joiner_on_another_host_gets_in_through_rank_0_and_outlives_it(hosts, processes):
    a, b = hosts.add(2)
    crew = found_on([a], processes, "tcp")
    crew.join(under=b.under)
    crew.remove(crew.members[0], signal.SIGTERM)
    crew.join(under=a.under, rendezvous=crew.members[0].address)
    crew.finish()


@pytest.mark.parametrize("transport", SETTINGS)
def test_founders_that_do_not_know_their_own_address_take_joiners_from_afar(
    hosts, processes, transport
):
    a, b, c = hosts.add(3)
    a.resolve({a.name: "127.0.1.1"})
    b.resolve({a.name: a.address})
    scheme = "quic://" if transport == "quic" else ""
    crew = Crew(processes, f"{scheme}{a.name}:{PORT}", transports=transport)
    crew.expect([crew.start(under=a.under, rank=rank, size=2) for rank in range(2)])
    afar = crew.join(under=b.under)
    crew.join(under=a.under, rendezvous=crew.members[1].address)
    crew.join(under=c.under, rendezvous=afar.address)  # That host knows no names.
    crew.remove(crew.members[0])
    crew.join(under=b.under, rendezvous=crew.members[0].address)
    crew.finish()
