"""Unlucky meetings of faults, joins and leaves, in the simulator."""

import contextlib

import numpy as np
import pytest
import trio

from nexus_collectives import all_reduce
from nexus_elastic import open_elastic_world
from nexus_trio import CollectiveAborted, CollectiveMismatch, Config, Evicted, QuorumLost

TOPOLOGIES = pytest.mark.parametrize("topology", ["full_mesh", "k_regular:2", "hypercube"])


def quick(topology="full_mesh"):
    return Config(topology=topology, unreachable_timeout=1, stall_timeout=4, timeout=10)


async def count(comm):
    await trio.sleep(0.1)
    return await all_reduce(comm, 1)


async def last_size(topology, steps=30):
    state = {"steps": 0, "size": None}
    async with open_elastic_world(state, config=quick(topology)) as world:
        while state["steps"] < steps:
            state["size"] = await world.step(count)
            state["steps"] += 1
    return state["size"]


async def run(sim, n, main, *args):
    with trio.fail_after(60):
        return await sim.run(n, main, *args)


@TOPOLOGIES
@pytest.mark.parametrize("fault", ["reset", "silence"])
@pytest.mark.sim_seeds(2)
async def test_a_broken_link_costs_no_bystander(sim, topology, fault):
    # Some hear the junior end long before the senior one.
    for bystander in (3, 4):
        sim.link(0, bystander, latency=0.02)
    if fault == "reset":
        sim.drop(0, 1, 5)
    else:
        sim.partition([0], [1], at=1)
    results = await run(sim, 5, last_size, topology)
    assert isinstance(results.pop(1), Evicted)
    assert results == [4] * 4


@TOPOLOGIES
async def test_a_joiner_that_has_lost_a_link_while_it_waited_costs_no_member(sim, topology):
    async def main():
        state = {"founded": False}
        async with open_elastic_world(state, config=quick(topology)) as world:
            if not state["founded"]:
                state["founded"] = True
                await trio.sleep(3)
            for _ in range(3):
                await world.boundary()
            return await world.step(count)

    sim.join(at=0.5)
    sim.partition([0], [4], at=1)
    results = await run(sim, 4, main)
    assert results[:4] == [4] * 4


async def test_joiners_that_fall_silent_before_they_have_the_state_cannot_end_the_job(sim):
    async def main():
        state = {"steps": 0, "ballast": np.zeros(2**17)}
        async with open_elastic_world(state, config=quick()) as world:
            await trio.sleep(1)
            while state["steps"] < 5:
                size = await world.step(count)
                state["steps"] += 1
        return size

    for joiner in (1, 2, 3):
        sim.join(at=0.5)
        sim.link(0, joiner, bandwidth=2**20)
        sim.crash(joiner, silent=True, at=1.5)
    results = await run(sim, 1, main)
    assert results[0] == 1


async def test_below_min_size_the_last_holder_hands_on_the_state_and_leaves(sim):
    async def main():
        state = {"secret": None}
        with contextlib.suppress(QuorumLost):
            async with open_elastic_world(state, min_size=3, config=quick()) as world:
                if world.epoch == 0:
                    state["secret"] = 7
                    await trio.sleep(1)
                    world.request_leave()
                await world.boundary()
                pytest.fail("the world is too small")
        return state["secret"], world.epoch, world.left

    sim.join(at=0.5)
    assert await run(sim, 1, main) == [(7, 1, True), (7, 2, False)]


@pytest.mark.parametrize("min_size", [1, 7])
async def test_one_step_admits_many_more_joiners_than_there_are_members(sim, min_size):
    async def main():
        async with open_elastic_world({}, min_size=min_size) as world:
            if world.epoch == 0:
                await trio.sleep(1)
                await world.step(count, admit=False)
            return await world.step(count)

    for _ in range(6):
        sim.join(at=0.5)
    assert await run(sim, 1, main) == [7] * 7


@pytest.mark.sim_seeds(5)
async def test_a_caught_exception_while_a_joiner_waits_costs_few_epochs(sim):
    async def main():
        state = {"founded": False}
        async with open_elastic_world(state) as world:
            if not state["founded"]:
                state["founded"] = True
                await trio.sleep(1)
                await world.step(count)  # Its vote tells of the joiner.
                if world.comm.rank == 0:
                    with trio.move_on_after(0):
                        await world.step(count)
                else:
                    await trio.sleep(0.1)
                    with pytest.raises(CollectiveAborted):
                        await world.step(count)
            with trio.fail_after(0.5):
                return await world.step(count), world.epoch

    sim.join(at=0.5)
    for a, b in [(0, 1), (1, 0)]:
        sim.link(a, b, latency=0)
    assert await run(sim, 2, main) == [(3, 2)] * 3


@pytest.mark.sim_seeds(5)
async def test_members_that_differ_on_admitting_get_a_mismatch_while_a_joiner_waits(sim):
    async def main():
        async with open_elastic_world(config=quick()) as world:
            if world.epoch:
                return await world.step(count)
            await trio.sleep(1)
            await world.step(count)
            await trio.sleep(0.1 * (world.comm.rank == sim.seed % 2))
            # If the first to raise ended its block, the other might rightly go on without it.
            with pytest.raises(CollectiveMismatch):
                await world.step(count, admit=world.comm.rank == 0)
            return await world.step(count)

    sim.join(at=0.5)
    assert await run(sim, 2, main) == [3] * 3
