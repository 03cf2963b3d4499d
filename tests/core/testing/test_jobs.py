"""Running a job: its results, its clock, and the features of a real one."""

import sys

import numpy as np
import pytest
import trio
import trio.testing

from nexus_collectives import all_gather_values, all_reduce, barrier, split
from nexus_trio import Config, PeerFailed, RemoteError, call, open_world, serve
from nexus_trio.testing import Crashed, open_simulation
from support.simulated import simulate, sums

CLOCKS = {
    "real": lambda: None,
    "still": trio.testing.MockClock,
    "autojump": lambda: trio.testing.MockClock(autojump_threshold=0),
}


@pytest.mark.parametrize(
    "error", [KeyError("mine"), SystemExit(3), ExceptionGroup("", [OSError()])]
)
async def test_a_ranks_exception_is_its_result(error):
    async def main():
        async with open_world() as comm:
            if comm.rank == 1:
                raise error
            await barrier(comm)

    _, results = await simulate(2, main)
    assert type(results[1]) is type(error) and results[1].args[0] == error.args[0]
    assert isinstance(results[0], RemoteError) and results[0].rank == 1


@pytest.mark.parametrize("kind", [KeyboardInterrupt, pytest.fail.Exception])
async def test_what_is_meant_for_the_test_ends_the_run(kind):
    async def main():
        async with open_world(on_failure="manual") as comm:
            if comm.rank == 1:
                raise kind("stop")
            await trio.sleep(10_000)

    with pytest.raises(kind, match="stop"):
        await simulate(3, main)


async def test_a_crashed_ranks_tasks_end_quietly():
    async def fail_on_the_way_out():
        try:
            await trio.sleep_forever()
        finally:
            sys.exit(1)

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            nursery.start_soon(trio.sleep_forever)
            nursery.start_soon(fail_on_the_way_out)

    _, (result,) = await simulate(1, main, plan=lambda sim: sim.crash(0, at=1))
    assert isinstance(result, Crashed)


async def test_an_exception_gets_a_note_with_the_seed():
    with pytest.raises(AssertionError) as caught:
        async with open_simulation(seed=41):
            raise AssertionError
    assert caught.value.__notes__ == ["To replay this simulation, use open_simulation(seed=41)."]


@pytest.mark.parametrize("seconds", [0, 1e-4, 5e-4, 1.5, 2.5])
async def test_cancelling_run_ends_every_task(seconds):
    before = trio.lowlevel.current_statistics().tasks_living
    async with open_simulation() as sim:
        sim.crash(1, silent=True, at=1)
        sim.stall(2, 1000, at=2)
        with trio.move_on_after(seconds) as scope:
            await sim.run(4, sums)
        assert scope.cancelled_caught
        assert trio.current_time() <= seconds + 2
    assert trio.lowlevel.current_statistics().tasks_living == before
    assert (await simulate(2, sums))[1] == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "hosts", "kind", "text"),
    [
        ((0, sums), None, ValueError, "n must be 1 or more"),
        ((2.0, sums), None, TypeError, "n must be an int"),
        ((2, None), None, TypeError, "main must be an async function"),
        ((2, int), None, TypeError, "main must be an async function, but it returned 0"),
        ((2, sums, 1, 2, 3), None, TypeError, "positional arguments"),
        ((2, sums), "ab", TypeError, "hosts must be a list"),
        ((2, sums), {0: "a", 1: "b"}, TypeError, "hosts must be a list"),
        ((2, sums), ["a"], ValueError, "a name for each of the 2 ranks"),
    ],
)
async def test_run_refuses_bad_arguments(arguments, hosts, kind, text):
    with pytest.raises(kind, match=text):
        await simulate(*arguments, hosts=hosts)


async def test_a_simulation_has_a_whole_seed_and_one_job_and_is_alone():
    with pytest.raises(TypeError, match="seed must be an int"):
        await simulate(1, sums, seed="7")
    async with open_simulation() as sim:
        with pytest.raises(RuntimeError, match="another simulation is open"):
            await simulate(1, sums)
        await sim.run(1, sums)
        with pytest.raises(RuntimeError, match="runs one job"):
            await sim.run(1, sums)


# The clock


@pytest.mark.parametrize("name", CLOCKS)
def test_any_clock_is_replaced_and_comes_back(name):
    async def main():
        clock, began = trio.lowlevel.current_clock(), trio.current_time()
        with trio.fail_after(100) as scope:
            async with open_simulation() as sim:
                assert trio.current_time() == 0
                assert await sim.run(2, sums) == [2, 2]
            assert scope.deadline - trio.current_time() == pytest.approx(97, abs=1)
        assert trio.lowlevel.current_clock() is clock
        if name == "real":
            assert trio.current_time() >= began
        else:
            assert trio.current_time() == sim.now
        if name == "autojump":
            await trio.sleep(10_000)

    trio.run(main, clock=CLOCKS[name]())


async def test_a_timeout_around_the_block_counts_simulated_time():
    with trio.move_on_after(60) as scope:
        async with open_simulation() as sim:
            await sim.run(1, trio.sleep, 1000)
    assert scope.cancelled_caught and sim.now == pytest.approx(60, abs=5)


async def test_faults_count_from_the_start_of_run(autojump_clock):
    async with open_simulation() as sim:
        sim.crash(0, at=1.5)
        await trio.sleep(100)
        await sim.run(1, sums)
        await trio.sleep(100)
    assert sim.now == 1.5


async def test_an_hour_of_heartbeats_among_four_ranks(caplog):
    async def main():
        async with open_world(Config(stall_timeout=25)) as comm:
            await trio.sleep(3600)
            return await all_reduce(comm, 1)

    sim, results = await simulate(4, main)
    assert results == [4] * 4 and 3600 < sim.now < 3601
    assert not caplog.records


# What a real job can do


async def test_ranks_are_placed_on_hosts():
    async def main():
        async with open_world() as comm:
            await all_reduce(comm, np.ones(10_000))
            sent = [rank for rank, peer in comm.stats().items() if peer.bytes_sent]
            return comm.members[comm.rank].host, comm.local_rank, sent

    _, results = await simulate(4, main, hosts=["a", "b", "a", "b"])
    assert results == [("a", 0, [1, 2]), ("b", 0, [0, 3]), ("a", 1, [0]), ("b", 1, [1])]


async def test_a_programs_own_addresses_and_transports_give_way(monkeypatch):
    monkeypatch.setenv("NEXUS_TRIO_RANK", "1")
    config = Config(rendezvous="127.0.0.1:1", size=9, transports="tcp", encrypt=True)
    assert (await simulate(3, sums, config))[1] == [3] * 3


async def test_a_program_may_open_one_world_after_another():
    async def main():
        return await sums() + await sums()

    assert (await simulate(3, main))[1] == [6] * 3


async def test_remote_tasks_run_and_end_with_their_caller():
    cancelled = []

    async def linger():
        try:
            await trio.sleep_forever()
        finally:
            cancelled.append(round(trio.current_time()))

    async def main():
        handlers = {"square": lambda x: x * x, "linger": linger}
        async with open_world(on_failure="manual") as comm, serve(comm, handlers):
            square = await call(comm, 1 - comm.rank, "square", comm.rank + 2)
            if comm.rank == 0:
                await call(comm, 1, "linger")
            await trio.sleep(10)
            return square

    _, results = await simulate(2, main, plan=lambda sim: sim.crash(0, at=3))
    assert results[1] == 9 and cancelled == [3]


async def test_a_subgroup_goes_on_without_a_rank_that_is_not_in_it():
    async def main():
        async with open_world(on_failure="manual") as comm:
            half = await split(comm, comm.rank % 2)
            await trio.sleep(2)
            return await all_gather_values(half, comm.rank)

    _, results = await simulate(4, main, plan=lambda sim: sim.crash(3, at=1))
    assert results[0] == results[2] == [0, 2]
    assert isinstance(results[1], PeerFailed)


@pytest.mark.parametrize("topology", ["k_regular:2", "hypercube"])
@pytest.mark.parametrize("frames", [1, 3, 6])
async def test_relays_go_round_a_crash(topology, frames):
    async def main():
        async with open_world(Config(topology=topology), on_failure="manual") as comm:
            if comm.rank == 0:
                for number in range(10):
                    await comm.send(number, 3)
            elif comm.rank == 3:
                return comm.stats()[0].transport, [await comm.recv(0) for _ in range(10)]
            return await trio.sleep(1)

    _, results = await simulate(8, main, plan=lambda sim: sim.crash(1, after_frames=frames))
    assert results[3] == ("relay", list(range(10)))
    assert [each for each in results if isinstance(each, Exception)] == [results[1]]
