"""A closed connection proves no death. Only the dead process's own host does."""

import json
import os
import random
import signal
import socket

import pytest
import trio

from nexus_collectives import all_reduce
from nexus_elastic import open_elastic_world
from nexus_trio import Config, Evicted, QuorumLost, open_world
from nexus_trio.testing import Crashed
from support import KEY, proxy
from support.crew import Crew
from support.hosts import PORT, succeed
from support.marks import exhaustive
from support.processes import finish

FRONT, BACK = 29500, 29501


async def count(comm):
    await trio.sleep(0.1)
    return await all_reduce(comm, 1)


async def last_size(steps=20, topology=None):
    state = {"sizes": []}
    async with open_elastic_world(state, config=Config(topology=topology)) as world:
        while len(state["sizes"]) < steps:
            state["sizes"].append(await world.step(count))
    return state["sizes"][-1]


# In the simulator


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("connection", ["lifeline", "link"])
@pytest.mark.parametrize("size", [2, 3])
async def test_a_closed_connection_costs_its_junior_end(sim, size, connection, reset):
    sim.close(0, 1, connection, reset=reset, at=0.55)
    results = await sim.run(size, last_size)
    assert isinstance(results.pop(1), QuorumLost | Evicted)
    assert results == [size - 1] * (size - 1)


@pytest.mark.parametrize("launcher", [False, True])
@pytest.mark.parametrize("topology", ["full_mesh", "k_regular:2", "hypercube"])
async def test_a_majority_acts_on_a_suspicion_at_once(sim, topology, launcher):
    sim.crash(0, at=0.55)
    assert (await sim.run(6, last_size, 20, topology, launcher=launcher))[1:] == [5] * 5
    assert sim.now < 2.1


async def test_an_old_quarrel_does_not_keep_the_last_survivor_from_waiting_for_proof(sim):
    sim.stall(1, 2, at=1.2)  # So rank 2's notice reaches it first.
    sim.close(1, 2, "link", at=1.3)
    sim.crash(0, at=20)
    assert (await sim.run(3, last_size, 250))[1] == 1


async def test_on_a_ring_a_broken_link_long_after_a_death_costs_only_its_junior_end(sim):
    sim.crash(0, at=1)
    sim.close(4, 5, at=20)
    assert (await sim.run(6, last_size, 250, "k_regular:2"))[1:5] == [4] * 4


@pytest.mark.parametrize(("launcher", "outcome"), [(True, int), (False, QuorumLost)])
async def test_the_last_survivor_goes_on_only_with_proof(sim, launcher, outcome):
    sim.crash(0, at=0.55)
    assert list(map(type, await sim.run(2, last_size, launcher=launcher))) == [Crashed, outcome]


async def test_the_exit_of_one_that_had_gone_on_proves_nothing_to_the_one_it_gave_up(sim):
    sim.close(0, 1, at=0.55)
    sim.join(at=1)
    sim.crash(0, at=2)
    _, given_up, heir = await sim.run(2, last_size, 100)
    assert isinstance(given_up, QuorumLost | Evicted) and heir == 1


# Between real processes


def start_proxy(processes, host, front=FRONT, back=BACK, *, idle=600, under=()):
    process = processes.start(proxy.__file__, front, host, back, idle, under=under)
    assert process.stdout.readline() == "up\n"
    return process


def behind_a_proxy(host):
    return {"listen": f"{host.address}:{BACK}", "advertise": f"{host.address}:{FRONT}"}


def test_a_local_socket_shows_what_a_dead_process_wrote_before_it_shows_a_reset():
    """Or else a notice could be lost behind a proof."""
    dead, survivor = socket.socketpair()
    with survivor:
        with dead:
            survivor.send(b"unread")
            dead.send(b"notice")
        assert survivor.recv(100) == b"notice"


@pytest.mark.parametrize("opener", ["open_world", "open_elastic_world"])
def test_an_idle_timeout_in_a_proxy_costs_no_member(hosts, processes, opener):
    async def main(opener):
        from nexus_elastic import open_elastic_world

        async with open_elastic_world() if "elastic" in opener else open_world() as world:
            await trio.sleep(4)
            print(await all_reduce(getattr(world, "comm", world), 1))

    a, b = hosts.add(2)
    middle = start_proxy(processes, a.address, idle=3, under=a.under)
    settings = {"rendezvous": f"{a.address}:{PORT}", "size": 2, "transports": "tcp"}
    first = a.start(main, opener, rank=0, **behind_a_proxy(a), **settings)
    assert succeed([first, b.start(main, opener, rank=1, **settings)]) == ["2", "2"]
    middle.kill()
    assert finish(middle).stdout == ""


@pytest.mark.parametrize("victim", ["the proxy", "rank 0"])
def test_on_one_host_the_kernel_tells_a_dead_proxy_from_a_dead_rank(
    processes, free_address, victim
):
    with socket.socket() as one, socket.socket() as other:
        for each in (one, other):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind(("127.0.0.1", 0))
        front, back = one.getsockname()[1], other.getsockname()[1]
        middle = start_proxy(processes, "127.0.0.1", front, back)
        crew = Crew(processes, free_address, size=2, transports="tcp", unreachable_timeout=2)
        first = crew.start(rank=0, listen=f"127.0.0.1:{back}", advertise=f"127.0.0.1:{front}")
        crew.expect([first, second := crew.start(rank=1)])
    if victim == "rank 0":
        crew.remove(first)
    else:
        middle.kill()
        assert second.wait() == 1
        assert all(len(step["pids"]) == 2 for step in second.steps)
        crew.expect([first])
    crew.finish()


@pytest.mark.parametrize("restarts", [3, exhaustive(12)])
def test_through_proxies_that_restart_at_random_no_two_sides_both_commit(
    hosts, processes, restarts
):
    """Whoever has lost is started again, as a supervisor would do it."""
    dice, places = random.Random(restarts), hosts.add(3)
    proxies = [start_proxy(processes, each.address, under=each.under) for each in places]
    crew = Crew(processes, f"{places[0].address}:{PORT}", transports="tcp", unreachable_timeout=2)

    def start(place, **settings):
        return crew.start(under=place.under, **behind_a_proxy(place), **settings)

    hands = {start(at, rank=rank, size=3): at for rank, at in enumerate(places)}
    crew.expect(list(hands))
    for _ in range(restarts):
        # Each member has dialed its seniors. So the second has one connection through its proxy,
        # and the first has two.
        first, second, third = crew.members
        struck = dice.choice([first, second])
        index = places.index(hands[struck])
        proxies[index].send_signal(dice.choice([signal.SIGTERM, signal.SIGKILL]))
        proxies[index].wait()
        proxies[index] = start_proxy(processes, places[index].address, under=places[index].under)
        loser = first if struck is first else third
        assert loser.wait() == 1
        crew.expect([each for each in crew.members if each is not loser])
        hands[again := start(hands[loser], rendezvous=second.address)] = hands[loser]
        crew.expect([*crew.members, again])
    crew.finish()


def found_on(places, processes):
    crew = Crew(processes, f"{places[0].address}:{PORT}", size=len(places), unreachable_timeout=2)
    crew.expect([crew.start(under=at.under, rank=rank) for rank, at in enumerate(places)])
    return crew


def test_without_a_launcher_the_death_of_rank_0_on_the_other_host_is_only_suspected(
    hosts, processes
):
    first, second = found_on(hosts.add(2), processes).members
    first.process.kill()
    assert second.wait() == 1
    assert "QuorumLost: " in second.stderr and "nothing proves" in second.stderr


def test_members_pass_on_what_their_own_kernels_have_proved(hosts, processes):
    a, b = hosts.add(2)
    crew = found_on([a, a, b, b], processes)
    first, *survivors, last = crew.members
    for number in (signal.SIGSTOP, signal.SIGKILL):
        first.signal(number)
        last.signal(number)
    crew.expect(survivors)
    crew.finish()


@pytest.mark.parametrize("ending", ["its rank is killed", "it is told to end"])
def test_a_launcher_proves_an_exit_to_the_other_host(hosts, processes, ending):
    async def main(ending):
        import json

        from nexus_elastic import open_elastic_world

        async with open_elastic_world() as world:
            sizes = [await world.step(all_reduce, 1)]
            await world.boundary()
            if Config().rank == 0:
                if ending == "it is told to end":
                    os.kill(os.getppid(), signal.SIGTERM)
                    signal.pause()
                signal.raise_signal(signal.SIGKILL)
            print(json.dumps([*sizes, await world.step(all_reduce, 1)]))

    places = hosts.add(2)
    options = ["--min=1", "--hosts=2", f"--rendezvous={places[0].address}:{PORT}", "--no-prefix"]
    launchers = [
        processes.start_job(
            1,
            main,
            ending,
            options=[*options, f"--host-rank={number}"],
            under=at.under,
            env={"NEXUS_TRIO_KEY": KEY},
        )
        for number, at in enumerate(places)
    ]
    survivor = finish(launchers[1])
    assert (survivor.returncode, json.loads(survivor.stdout)) == (0, [2, 1]), survivor.stderr
    assert "unread" not in survivor.stderr + finish(launchers[0]).stderr


@pytest.mark.parametrize("transports", ["shm", "tcp"])
def test_the_launchers_proof_does_not_hide_why_a_member_has_ended(processes, transports):
    """Rank 0 is busy until both the proof and the member's own last word are waiting for it."""

    async def main():
        import psutil

        from nexus_elastic import open_elastic_world

        async with open_elastic_world() as world:
            await world.step(barrier)  # noqa: F821
            while world.comm.size > 1:
                if world.comm.rank == world.comm.size - 1:
                    raise KeyError("its own reason")
                doomed = world.comm.members[-1].pid
                while world.comm.rank == 0 and psutil.pid_exists(doomed):
                    time.sleep(0.05)  # noqa: F821
                await world.step(barrier)  # noqa: F821

    job = processes.job(4, main, options=["--min=1", f"--transports={transports}"])
    said = [line for line in job.stderr.splitlines() if line.startswith("[0]")]
    assert sum("raised an exception" in line for line in said) == 3, job.stderr
    assert not any("killed" in line for line in said)
