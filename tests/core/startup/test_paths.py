"""The setting `paths`, on real sockets and between hosts with several cables."""

# ruff: noqa: F821 (The scripts see the prelude of processes.py.)

import re
import signal

import pytest

from nexus_transports.fabric import EmulatedFabric, FabricTransport
from nexus_trio import Config, ConfigError, run_local
from nexus_trio._engine.worlds.group import as_group
from support import MiB, every_collective
from support.hosts import succeed
from support.processes import finish


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (4, "4"),
        (" 04 ", "4"),
        ("eth0, eth1,", "eth0,eth1"),
        ("eth0 eth0", "eth0,eth0"),
        (["bond0.12", "[2001:DB8::1]", "192.0.2.1/24"], "bond0.12,2001:db8::1/128,192.0.2.0/24"),
    ],
)
def test_the_setting_is_read(given, meant):
    assert Config(paths=given).paths == meant


@pytest.mark.parametrize("given", [0, 17, -1, True, [], "eth0,2", "10.0.0.0/33", "eth0;eth1", 2.5])
def test_a_bad_setting_is_refused(given):
    with pytest.raises(ConfigError, match="paths"):
        Config(paths=given)


@pytest.mark.parametrize(
    ("transport", "encrypt", "count"),
    [
        ("tcp", False, 3),
        ("tcp", True, 3),
        (FabricTransport.using(EmulatedFabric(), "emu0"), True, 3),
        ("shm", None, 0),
        ("quic", None, 0),
    ],
)
async def test_every_collective_is_right(transport, encrypt, count):
    async def main(comm):
        await every_collective.check(comm)
        link = as_group(comm).peers[comm.rank - 1].driver._link
        return len(getattr(link, "paths", ()))

    config = Config(transports=[transport], encrypt=encrypt, paths=3)
    assert await run_local(3, main, config=config) == [count] * 3


async def summing(calls):
    async with open_world() as comm:
        base = np.arange(4 * MiB, dtype=np.int32)
        for call in range(calls):
            total = await all_reduce(comm, base * (comm.rank + call))
            assert np.array_equal(total, base * (1 + 2 * call))
            print("right", flush=True)
        if comm.rank:  # And it ends at once, with its last bytes on their way.
            await comm.send(base, 0)
        else:
            assert np.array_equal(await comm.recv(1), base)


@pytest.mark.parametrize("settings", [{}, {"listen": "0.0.0.0:29500"}, {"listen": "0.0.0.0"}])
def test_the_faster_cable_carries_more_and_the_usual_one_nothing(hosts, settings):
    a, b = hosts.add(2)
    slow, fast = hosts.join(a, b, 50), hosts.join(a, b, 200)
    succeed(hosts.start_world([a, b], summing, 3, paths=f"{slow},198.18.2.0/24", **settings))
    assert a.sent("eth0") < MiB / 2 < a.sent(slow) < a.sent(fast) / 2


def test_a_path_that_a_host_lacks_or_cannot_reach_is_left_out_with_a_warning(hosts):
    a, b = hosts.add(2)
    dead, sound = hosts.join(a, b, 1000), hosts.join(a, b, 1000)
    a.unplug(dead)
    paths = f"198.18.2.1,{dead},{sound}"
    ranks = hosts.start_world([a, b], summing, 1, paths=paths, unreachable_timeout=3)
    first, second = map(finish, ranks)
    assert first.returncode == second.returncode == 0 and b.sent(sound) > 16 * MiB
    assert all(x in second.stderr for x in ("names 198.18.2.1", "they share 2", "(eth1) is left"))
    (alone,) = hosts.start_world([a], summing, 1, paths="absent0", size=2)
    assert "lacks. With IPv4 it has lo (127.0.0.1), eth0" in finish(alone).stderr


@pytest.mark.parametrize("fault", ["cut", "reset", "both cut"])
def test_a_cable_that_fails_raises_on_both_ranks_and_is_named(hosts, fault):
    a, b = hosts.add(2)
    paths = [hosts.join(a, b, 1000) for _ in range(2)]
    ranks = hosts.start_world([a, b], summing, 10**6, paths=",".join(paths), unreachable_timeout=3)
    ranks[0].stdout.readline()
    for path in paths[fault != "both cut" :]:
        a.unplug(path, "meta l4proto tcp reject with tcp reset" if fault == "reset" else "drop")
    for result in map(finish, ranks):
        named = "[12]" if fault == "both cut" else "2"
        assert re.search(rf"path {named} \(eth{named}\)", result.stderr), result.stderr


def test_a_cable_on_which_a_frame_takes_longer_than_the_timeout_is_not_taken_for_cut(hosts):
    async def main():
        async with open_world() as comm:
            print(np.unique(await broadcast(comm, np.full(MiB // 8, comm.rank + 1))))

    a, b = hosts.add(2)
    ranks = hosts.start_world([a, b], main, paths=hosts.join(a, b, 0.7), unreachable_timeout=2)
    assert succeed(ranks) == ["[1]"] * 2


def test_a_rank_that_computes_for_long_is_not_taken_for_cut(hosts):
    async def main():
        async with open_world() as comm:
            for sleeper in range(2):
                time.sleep(5 * (comm.rank == sleeper))
                print(np.unique(await all_reduce(comm, np.ones(4 * MiB))))

    ranks = hosts.start_world(hosts.add(2), main, paths=2, unreachable_timeout=2)
    assert succeed(ranks) == ["[2.]\n[2.]"] * 2


def test_an_elastic_job_goes_on_after_a_death_and_takes_a_joiner(hosts):
    async def main():
        from nexus_elastic import open_elastic_world

        async def step(comm):
            if Config().rank == 2 and state["steps"] == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            assert (await all_reduce(comm, np.ones(MiB)) == comm.size).all()
            return comm.size

        async with open_elastic_world(state := {"steps": 0, "sizes": [0]}) as world:
            while len(state["sizes"]) < 4:
                if (size := await world.step(step)) != state["sizes"][-1]:
                    state["sizes"].append(size)
                    print(size, flush=True)
                state["steps"] += 1

    a, b, c = hosts.add(3)
    ranks = hosts.start_world([a, b, c], main, paths="eth0,eth0")
    assert [ranks[0].stdout.readline() for _ in range(2)] == ["3\n", "2\n"]
    joiner = c.start(main, rendezvous=f"{a.address}:29400", paths="eth0,eth0")
    assert succeed([ranks[1], joiner]) == ["3\n2\n3", "3"]
    assert ranks[2].wait() == -signal.SIGKILL
