"""Every wait ends, and it is the stuck member that goes."""

import gc
import json
import os
import signal
import weakref

import numpy as np
import pytest
import trio

from nexus_collectives import all_reduce, barrier, start
from nexus_elastic import open_elastic_world
from nexus_trio import (
    CollectiveAborted,
    CollectiveTimeout,
    Config,
    Evicted,
    PeerFailed,
    RemoteError,
)

QUICK = Config(timeout=10, stall_timeout=40)
HANG = 100


def my_id(comm):
    return comm.members[comm.rank].id


async def by_collective(comm):
    return await all_reduce(comm, 1)


async def by_vote(comm):
    return comm.size


async def by_chain(comm):
    """Each rank waits for the one before, and rank 0 for the last."""
    if comm.rank == 0:
        await comm.send(1, 1 % comm.size)
    count = await comm.recv((comm.rank - 1) % comm.size)
    if comm.rank:
        await comm.send(count + 1, (comm.rank + 1) % comm.size)
    return comm.size


@pytest.mark.parametrize("work", [by_collective, by_vote, by_chain])
@pytest.mark.parametrize("place", ["before the step", "in the step"])
@pytest.mark.parametrize(("size", "stuck"), [(2, 0), (4, 2)])
async def test_the_stuck_member_goes_and_the_healthy_stay(sim, work, place, size, stuck):
    async def hang_if(comm, here):
        if here == place and my_id(comm) == stuck:
            with trio.CancelScope(shield=True):  # As a read in a thread would be.
                await trio.sleep(HANG)

    async def step(comm):
        await hang_if(comm, "in the step")
        return await work(comm)

    async def main():
        async with open_elastic_world(config=QUICK) as world:
            await hang_if(world.comm, "before the step")
            return await world.step(step), 10 <= sim.now < 15

    results = await sim.run(size, main)
    evicted = results.pop(stuck)
    assert isinstance(evicted, Evicted) and "kept the others waiting" in str(evicted)
    assert results == [(size - 1, True)] * (size - 1)


@pytest.mark.parametrize("blocked", [0, 2])
async def test_a_member_whose_loop_is_blocked_goes_soon_after_the_timeout(sim, blocked):
    async def main():
        async with open_elastic_world(config=QUICK) as world:
            await trio.sleep(1)
            return await world.step(by_collective), sim.now < 20

    sim.stall(blocked, 35, at=0.5)
    results = await sim.run(3, main)
    assert isinstance(results.pop(blocked), Evicted)
    assert results == [(2, True)] * 2


async def test_unless_the_others_would_be_too_few_without_it(sim):
    async def main():
        async with open_elastic_world(config=QUICK) as world:
            await trio.sleep(1)
            return await world.step(by_collective)

    sim.stall(0, 35, at=0.5)
    assert (await sim.run(2, main))[1] in (1, 2)


@pytest.mark.sim_seeds(5)
async def test_a_collective_after_a_failed_step_never_pairs_with_one_inside_it(sim):
    async def work(comm):
        await all_reduce(comm, 1000)
        if comm.rank == 1:
            raise ValueError
        await all_reduce(comm, 1000)

    async def main():
        async with open_elastic_world() as world:
            with pytest.raises((ValueError, CollectiveAborted)):
                await world.step(work)
            return await all_reduce(world.comm, 1), await world.step(by_collective)

    assert await sim.run(3, main) == [(3, 3)] * 3


@pytest.mark.parametrize(
    ("policy", "error"), [("manual", PeerFailed), ("abort", CollectiveTimeout)]
)
async def test_a_stuck_member_is_a_failure_under_the_other_policies(sim, policy, error):
    async def main():
        async with open_elastic_world(on_failure=policy, config=QUICK) as world:
            await trio.sleep(HANG * world.comm.rank)
            await world.step(by_collective)

    waited, stuck = await sim.run(2, main)
    assert isinstance(waited, error) and isinstance(stuck, Evicted | RemoteError)


@pytest.mark.parametrize("wait", [barrier, lambda comm: comm.recv(1)])
async def test_members_that_wait_for_each_other_all_fail_that_step_and_stay(sim, wait):
    async def work(comm):
        if comm.rank == 0:
            await wait(comm)

    async def main():
        async with open_elastic_world(config=QUICK) as world:
            with pytest.raises(CollectiveTimeout):
                await world.step(work)
            return await world.step(by_collective)

    assert await sim.run(3, main) == [3, 3, 3]


async def test_a_step_that_times_out_twice_with_nobody_stuck_fails(sim):
    async def work(comm):
        await trio.sleep(8) if comm.rank else await comm.recv(1)

    async def main():
        async with open_elastic_world(config=QUICK) as world:
            with pytest.raises(CollectiveTimeout):
                await world.step(work)
            return await world.step(by_collective)

    assert await sim.run(2, main) == [2, 2]


async def test_a_member_that_is_busy_and_that_nobody_waits_for_stays(sim):
    async def work(comm):
        if comm.size == 3:
            await trio.sleep(HANG) if comm.rank else await comm.recv(1)
        return comm.size

    async def main():
        async with open_elastic_world(config=QUICK) as world:
            return await world.step(work)

    first, stuck, busy = await sim.run(3, main)
    assert (first, type(stuck), busy) == (2, Evicted, 2)


async def test_a_caught_error_does_not_keep_the_state_alive(sim):
    async def main():
        state = {"weights": np.zeros(1)}
        async with open_elastic_world(state) as world:
            with pytest.raises(TypeError):
                await world.step(all_reduce, "text")
        return weakref.ref(state["weights"])

    async def outlive():
        weights = await main()
        await trio.sleep(1)
        sim._job.processes[0]._engines.clear()
        gc.collect()
        return weights()

    assert await sim.run(1, outlive) == [None]


async def test_a_block_that_ends_does_not_wait_for_a_stuck_member_for_ever(sim):
    async def main():
        async with open_elastic_world(config=QUICK) as world:
            await trio.sleep(HANG * world.comm.rank)
        return round(sim.now)

    assert await sim.run(2, main) == [10, HANG]


@pytest.mark.parametrize("failing", ["in a collective", "before it"])
@pytest.mark.parametrize(("waiting", "patience"), [("for a message", 2), ("for anything else", 12)])
async def test_a_member_that_catches_its_error_and_waits_lets_the_others_hear_of_it(
    sim, failing, waiting, patience
):
    told = trio.Event()

    async def work(comm):
        if comm.rank == 1 and failing == "before it":
            raise TypeError
        await all_reduce(comm, "text" if comm.rank == 1 else 1)

    async def main():
        async with open_elastic_world(config=QUICK) as world:
            try:
                await world.step(work)
            except CollectiveAborted:
                told.set()
                await world.comm.send("skip it", 1)
            except TypeError:
                await (world.comm.recv(0) if waiting == "for a message" else told.wait())
            return await world.step(by_collective)

    assert await sim.run(3, main) == [3, 3, 3]
    assert sim.now < patience


@pytest.mark.sim_seeds(6)
async def test_an_abort_and_a_death_in_one_nursery_only_make_the_step_run_again(sim):
    async def work(comm):
        if comm.size == 4:
            await trio.sleep(HANG * (comm.rank == 3))
            async with trio.open_nursery() as nursery:
                start(nursery, all_reduce, comm, np.ones(4), tag=1)
                await trio.sleep(bool(comm.rank))
                await all_reduce(comm.subgroup([0, 1, 2]), np.ones(4))
        return comm.size

    async def main():
        async with open_elastic_world() as world:
            return await world.step(work)

    sim.stall(0, 2, at=0.5)
    sim.crash(3, at=1.5)
    assert (await sim.run(4, main))[:3] == [3, 3, 3]


@pytest.mark.parametrize(
    ("hang", "option", "size"), [("a read", "--respawn", 3), ("SIGSTOP", "--min=2", 2)]
)
def test_the_launcher_ends_a_rank_that_was_voted_out(processes, hang, option, size):
    async def main(hang, size):
        from nexus_elastic import open_elastic_world

        async with open_elastic_world({}, config=Config(timeout=5, stall_timeout=3)) as world:
            if Config().rank == 1:
                if hang == "SIGSTOP":
                    signal.raise_signal(signal.SIGSTOP)
                await trio.to_thread.run_sync(os.read, os.pipe()[0], 1)
            total = 0
            while total != size:
                total = await world.step(all_reduce, 1)
            print(world.comm.size)

    job = processes.check(3, main, hang, size, options=[option, "--grace=0.2"])
    assert [json.loads(line.split()[1]) for line in job.stdout.splitlines()] == [size] * size
    assert "was voted out of its world, and has been ended" in job.stderr
