"""Elastic worlds of real processes, on real transports."""

import json
import os
import signal
import socket
import sys
import time

import numpy as np
import psutil
import pytest
import trio

from nexus_collectives import all_gather_values, all_reduce
from nexus_trio import Config, NexusError
from support import MiB, wait_until
from support.crew import Crew
from support.marks import exhaustive
from support.processes import peak_memory
from support.transports import config_for

FABRIC = {
    "NEXUS_TRIO_FABRIC_BACKEND": "support.socket_fabric:fabric",
    "NEXUS_TRIO_FABRIC_DEVICE": "unix",
}
NETWORKS = {
    "shm": ("shm", {"transports": "shm"}),
    "tcp": ("tcp", {"transports": "tcp"}),
    "encrypted tcp": ("tcp", {"transports": "tcp", "encrypt": 1}),
    "quic": ("quic", {"transports": "quic,tcp"}),
    "quic alone": ("quic", {"transports": "quic", "stall_timeout": 3}),
    "stream": ("UnixTransport", {"env": {"STREAM_PLUGIN": "1"}}),
    "fabric": ("fabric", {"transports": "fabric", "env": FABRIC}),
}


@pytest.fixture
def crew(processes, free_address):
    return Crew(processes, free_address)


def printed(job):
    """Each line of a job under the launcher, as JSON."""
    return [json.loads(line.split(" ", 1)[1]) for line in sorted(job.stdout.splitlines())]


# Forming, growing and shrinking


def test_four_ranks_form_and_all_reduce(processes):
    async def main():
        from nexus_elastic import open_elastic_world

        async with open_elastic_world() as world:
            total = await world.step(all_reduce, world.comm.rank + 1)
            assert await world.boundary() is None
            again = await all_reduce(world.comm, 10 * total)
            print([world.epoch, world.comm.rank, world.comm.size, int(total), int(again)])

    job = processes.check(4, main)
    assert (printed(job), job.stderr) == ([[0, rank, 4, 10, 400] for rank in range(4)], "")


def test_a_world_grows_from_two_to_five_and_shrinks_to_one(crew):
    crew.found(2)
    for _ in range(3):
        crew.join()
    for rank in (2, 0, 2, 0):
        crew.remove(leaver := crew.members[rank], signal.SIGTERM)
        assert (leaver.wait(), leaver.said("left")) == (0, [{"left": True}])
    crew.finish()
    assert [each.stderr for each in crew.hands] == [""] * 5


@pytest.mark.parametrize("network", NETWORKS)
def test_members_die_join_and_leave_on_every_transport(processes, free_address, network):
    link, settings = NETWORKS[network]
    scheme = "quic://" if network == "quic alone" else ""
    crew = Crew(processes, scheme + free_address, **settings)
    first, second, third = crew.found(3)
    crew.remove(second)
    joiner = crew.join()
    crew.remove(first)
    last = crew.join(rendezvous=joiner.address)
    crew.remove(third, signal.SIGTERM)
    crew.finish()
    assert third.wait() == 0
    assert last.steps[-1]["links"] == [link]


@pytest.mark.parametrize("topology", ["k_regular:2", "hypercube"])
def test_relays_die_and_join_on_a_sparse_topology(processes, free_address, topology):
    crew = Crew(processes, free_address, topology=topology)
    crew.found(5)
    assert "relay" in crew.members[0].steps[0]["links"]
    crew.remove(crew.members[1])
    crew.join()
    crew.remove(crew.members[0])
    joiner = crew.join(rendezvous=crew.members[1].address)
    crew.remove(crew.members[2], signal.SIGTERM)
    crew.finish()
    assert "relay" in joiner.steps[0]["links"]


# Members that die or stop


def test_the_rendezvous_dies_with_rank_0_and_any_member_admits_a_newcomer(crew, free_address):
    first, second, third = crew.found(3)
    crew.remove(first)
    joiner = crew.join(rendezvous=f"{free_address},{third.address}")
    crew.join(rendezvous=second.address)
    crew.join(rendezvous=joiner.address)
    crew.finish()


def test_a_member_that_is_stopped_briefly_stays_one(processes, free_address):
    crew = Crew(processes, free_address, transports="tcp", unreachable_timeout=1)
    members = crew.found(3)
    members[0].signal(signal.SIGSTOP)
    time.sleep(1.5)
    members[0].signal(signal.SIGCONT)
    crew.expect(members)
    crew.finish()
    assert all(len(step["pids"]) == 3 for each in members for step in each.steps)


@pytest.mark.parametrize("network", ["shm", "tcp", "quic alone"])
def test_a_member_that_is_stopped_for_too_long_is_evicted(processes, free_address, network):
    crew = Crew(processes, free_address, **NETWORKS[network][1] | {"stall_timeout": 2})
    sleeper, *others = crew.found(3)
    crew.remove(sleeper, signal.SIGSTOP)
    sleeper.signal(signal.SIGCONT)
    assert sleeper.wait() == 1
    assert "Evicted: " in sleeper.stderr
    assert all(len(step["pids"]) == 3 for step in sleeper.steps)
    crew.expect(others)
    crew.finish()


def test_an_evicted_member_does_not_go_on_alone_when_the_others_have_died(processes, free_address):
    crew = Crew(processes, free_address, stall_timeout=2)
    sleeper, *others = crew.found(3)
    crew.remove(sleeper, signal.SIGSTOP)
    for each in others:
        each.process.kill()
        each.wait()
    sleeper.signal(signal.SIGCONT)
    assert sleeper.wait() == 1
    assert "Evicted: " in sleeper.stderr
    assert all(len(step["pids"]) == 3 for step in sleeper.steps)


@pytest.mark.parametrize("transports", ["tcp", "quic,tcp"])
def test_a_rank_that_restarts_on_its_port_is_a_new_member(processes, free_address, transports):
    async def main():
        import json

        from nexus_elastic import open_elastic_world

        async with open_elastic_world() as world:
            if world.epoch == 0 and world.comm.rank == 1:
                await world.comm.send("from the old process", 0)
                await world.comm.recv(0)
                os.kill(os.getpid(), signal.SIGKILL)
            elif world.epoch == 0:
                await world.comm.send("die", 1)
                old = world.comm.members[1]
                while old in world.comm.members or world.comm.size == 1:
                    await trio.sleep(0.01)
                    await world.boundary()
                print(json.dumps([old.id != world.comm.members[1].id, await world.comm.recv(1)]))
            else:
                await world.boundary()
                await world.comm.send(world.address, 0)

    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = f"127.0.0.1:{holder.getsockname()[1]}"
        crew = Crew(processes, free_address, size=2, transports=transports)
        founder = crew.start([main], rank=0)
        assert crew.start([main], rank=1, listen=port).wait() == -signal.SIGKILL
        again = crew.start([main], rank=1, listen=port)
        assert (again.wait(), founder.wait()) == (0, 0), again.stderr + founder.stderr
    assert json.loads(founder.stdout) == [True, port]


@pytest.mark.parametrize("transport", ["shm", exhaustive("tcp")])
def test_a_rank_dies_at_each_frame_of_a_step_in_turn(processes, transport):
    async def main(transport):
        import json

        from nexus_elastic import open_elastic_world
        from support.crew import tapped

        fuse = []

        def on_send(size):
            if fuse and fuse.pop():
                signal.raise_signal(signal.SIGKILL)

        async def add(comm):
            total = await all_reduce(comm, x, out=np.empty_like(x))
            assert (total == ramp * sum(member.pid for member in comm.members)).all()
            return comm.size

        ramp = np.arange(40_000)
        x, state = ramp * os.getpid(), {"sizes": []}
        async with open_elastic_world(state, config=tapped(transport, on_send=on_send)) as world:
            while True:
                await world.boundary()
                if world.comm.size < 3:
                    await trio.sleep(0.01)
                    continue
                if world.comm.rank == 0:
                    fuse[:] = [True] + [False] * len(state["sizes"])
                state["sizes"].append(await world.step(add, admit=False))
                fuse.clear()
                assert (x == ramp * os.getpid()).all()
                if await world.step(add, admit=False) == 3:
                    break
        print(json.dumps(state["sizes"]))

    job = processes.check(3, main, transport, options=["--respawn", "--max-restarts=30"])
    sizes, *others = printed(job)
    assert others == [sizes, sizes]
    assert job.stderr.count("killed by SIGKILL") == len(sizes) - 1 >= 4
    assert (sizes[0], sizes[-1]) == (2, 3)


# Joiners and their state


async def work_with_ballast(transport, taps, slow=False):
    from support import crew

    class Ballast:
        def state_dict(self):
            return {"ramp": np.arange(4 * MiB)}

        def load_state_dict(self, saved):
            crew.say(whole=bool((saved["ramp"] == np.arange(4 * MiB)).all()))
            time.sleep(slow)

    taps = {name: crew.signal_after(16 * MiB, number) for name, number in taps.items()}
    await crew.work({"ballast": Ballast()}, crew.tapped(transport, **taps))


@pytest.mark.parametrize("transport", ["shm", exhaustive("tcp")])
def test_a_joiner_gets_the_whole_state_when_its_giver_dies_halfway(crew, transport):
    sound = [work_with_ballast, transport, {}]
    giver = crew.start([work_with_ballast, transport, {"on_send": 9}], rank=0, size=2)
    other = crew.start(sound, rank=1, size=2)
    crew.expect([giver, other])
    crew.expect([other, joiner := crew.start(sound)])
    crew.finish()
    assert (giver.wait(), joiner.said("whole")) == (-signal.SIGKILL, [{"whole": True}])


@pytest.mark.parametrize("transport", ["shm", exhaustive("tcp")])
def test_a_joiner_that_dies_halfway_costs_no_step(crew, transport):
    founders = crew.found(1, [work_with_ballast, transport, {}])
    joiner = crew.start([work_with_ballast, transport, {"on_read": 9}])
    assert joiner.wait() == -signal.SIGKILL
    crew.expect(founders)
    assert all(len(step["pids"]) == 1 for step in founders[0].steps)
    crew.join([work_with_ballast, transport, {}])
    crew.finish()


@pytest.mark.parametrize("transport", ["shm", exhaustive("tcp")])
def test_a_joiner_that_stops_halfway_is_voted_out_and_costs_no_step(
    processes, free_address, transport
):
    crew = Crew(processes, free_address, stall_timeout=2)
    founders = crew.found(1, [work_with_ballast, transport, {}])
    joiner = crew.start([work_with_ballast, transport, {"on_read": int(signal.SIGSTOP)}])
    wait_until(lambda: psutil.Process(joiner.pid).status() == psutil.STATUS_STOPPED, 60)
    crew.expect(founders)
    joiner.signal(signal.SIGCONT)
    assert (joiner.wait(), joiner.steps) == (1, [])
    assert "Evicted: " in joiner.stderr
    crew.finish()


def test_a_joiner_that_is_slow_to_load_its_state_is_waited_for(crew):
    crew.found(2, [work_with_ballast, "tcp", {}])
    crew.join([work_with_ballast, "tcp", {}, True])
    crew.finish()


def test_a_joiner_with_the_wrong_key_is_refused_and_changes_nothing(crew):
    members = crew.found(2)
    doors = [{}, {"rendezvous": members[1].address}]
    for joiner in [crew.start(key="not the key of this job", **door) for door in doors]:
        assert joiner.wait() == 1
        assert "AuthError: " in joiner.stderr
    crew.expect(members)
    crew.finish()
    assert all(len(step["pids"]) == 2 for step in members[0].steps)


def test_a_joiner_that_waits_for_room_raises_when_the_job_ends(crew):
    async def main():
        from support import crew

        await crew.work(max_size=2)

    def connections():
        return len(psutil.Process(joiner.pid).net_connections("unix"))

    crew.found(2, [main])
    joiner = crew.start([main])
    wait_until(lambda: connections() >= 6, 60)
    crew.finish()
    assert (joiner.wait(), joiner.steps) == (1, [])
    assert "cannot join: the world has ended" in joiner.stderr


@pytest.mark.parametrize("transport", ["shm", exhaustive("tcp"), exhaustive("stream")])
def test_a_big_state_is_copied_neither_by_its_giver_nor_by_the_joiner(crew, transport):
    async def main(transport):
        from nexus_elastic import open_elastic_world
        from support.crew import say

        state, length = {}, 16 * MiB
        if Config().rank == 0:
            state = {"flat": np.arange(length), "strided": np.arange(length).reshape(4, -1).T}
        before = peak_memory()
        async with open_elastic_world(state, config=config_for(transport)) as world:
            await world.boundary()
            while world.comm.size == 1:
                await trio.sleep(0.01)
                await world.boundary()
        say(growth=(peak_memory() - before) / MiB)
        assert (state["flat"] == np.arange(length)).all()
        assert (state["strided"] == state["flat"].reshape(4, -1).T).all()

    giver, joiner = crew.start([main, transport], rank=0, size=1), crew.start([main, transport])
    assert (giver.wait(), joiner.wait()) == (0, 0), giver.stderr + joiner.stderr
    assert giver.said("growth")[0]["growth"] < 32
    assert 256 <= joiner.said("growth")[0]["growth"] < 256 + 32


# The launcher


async def count_while_founders_die(victims, min_size):
    import json

    from nexus_elastic import open_elastic_world

    state = {"sizes": []}
    async with open_elastic_world(state, min_size=min_size) as world:
        while (step := len(state["sizes"])) < 4:
            if victims.get(Config().rank) == step:
                signal.raise_signal(signal.SIGKILL)
            state["sizes"].append(int(await world.step(all_reduce, 1)))
    print(json.dumps(state["sizes"]))


def test_min_lets_an_elastic_job_outlive_its_ranks(processes):
    job = processes.check(4, count_while_founders_die, {0: 1, 2: 3}, 1, options=["--min=2"])
    first, second = printed(job)
    assert first == second
    assert (first[1], first[3]) == (3, 2)


def test_the_launcher_ends_an_elastic_job_that_falls_below_min(processes):
    options = ["--min=3", "--grace=0.2"]
    job = processes.job(3, count_while_founders_die, {1: 1}, 3, options=options)
    assert (job.returncode, job.stdout) == (128 + signal.SIGKILL, "")
    assert "the job failed, first on rank 1" in job.stderr


def test_respawn_replaces_every_founder_and_the_state_lives_on(processes):
    victims = {0: 1, 1: 2, 2: 3}
    job = processes.check(3, count_while_founders_die, victims, 3, options=["--respawn"])
    assert printed(job) == [[3] * 4] * 3
    assert job.stderr.count("Starting a replacement") == 3


# Forks


@pytest.mark.parametrize("ending", ["sys.exit", "return"])
def test_a_forked_child_cannot_use_the_world_and_its_exit_harms_nothing(processes, ending):
    async def main(ending):
        import pytest

        from nexus_elastic import open_elastic_world

        async with open_elastic_world() as world:
            if not (child := os.fork()):
                for call in (world.boundary, world.recover, lambda: world.step(all_reduce, 1)):
                    with pytest.raises(NexusError, match="fork"):
                        await call()
                with pytest.raises(NexusError, match="fork"):
                    world.request_leave()
                if ending == "return":
                    return
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
            print([int(await world.step(all_reduce, 1)), world.epoch])

    job = processes.check(2, main, ending)
    assert (printed(job), job.stderr) == ([[2, 0]] * 2, "")


@pytest.mark.parametrize("ending", ["sys.exit", "return"])
def test_a_child_that_is_forked_within_a_step_ends_there(processes, ending):
    async def main(ending):
        from nexus_elastic import open_elastic_world

        async def fork(comm):
            if not (child := os.fork()):
                return sys.exit(0) if ending == "sys.exit" else None
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        async with open_elastic_world() as world:
            print([await world.step(fork), int(await world.step(all_reduce, 1)), world.epoch])

    job = processes.check(2, main, ending)
    assert printed(job) == [[int(ending == "return"), 2, 0]] * 2
    assert ("is a fork of" in job.stderr) == (ending == "return")


def test_a_death_is_seen_and_a_joiner_comes_while_a_forked_child_lives(processes, transport):
    async def main(transport):
        import multiprocessing

        from nexus_elastic import open_elastic_world

        state = {}
        async with open_elastic_world(state, min_size=2, config=config_for(transport)) as world:
            if world.epoch == 0:
                loader = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
                loader.daemon = True
                loader.start()
                state["children"] = await world.step(all_gather_values, loader.pid)
                await world.boundary()
            if Config().rank == 0:
                signal.raise_signal(signal.SIGKILL)
            await world.boundary()
            os.kill(state["children"][0], 0)  # It is still there.
            print(world.comm.size)

    assert printed(processes.check(2, main, transport, options=["--respawn"])) == [2, 2]
