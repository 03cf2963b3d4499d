"""Closed subgroups and used tags take no memory, and calls pair up while ranks forget them."""

import gc
import random
import tracemalloc

import numpy as np
import pytest
import trio

from nexus_collectives import all_reduce, barrier, broadcast, split
from nexus_elastic import open_elastic_world
from nexus_trio import (
    CollectiveAborted,
    CollectiveTimeout,
    Config,
    NexusError,
    open_world,
    run_local,
)
from nexus_trio._engine.collectives import tags
from support import MiB


@pytest.fixture
def few_tags(monkeypatch):
    """Ranks forget their tags at every third that they use."""
    monkeypatch.setattr(tags, "KEPT_TAGS", 3)


async def new_tag(comm, number):
    await barrier(comm, tag=random.Random(number).getrandbits(63))


async def new_subgroup(comm, number):
    sub = await split(comm, 0)
    await sub.send("never received", 1 - sub.rank)
    await barrier(sub, tag=number)
    sub.close()


async def subgroup_closed_in_a_call(comm, number):
    sub = comm.subgroup([0, 1], name=str(number))
    with pytest.raises(LookupError):
        async with sub.open_call(0):
            sub.close()
            raise LookupError
    await barrier(comm)


@pytest.mark.parametrize("use", [new_tag, new_subgroup, subgroup_closed_in_a_call])
async def test_memory_stays_flat(use, few_tags):
    async def main(comm):
        sizes = []
        for start in (0, 150):
            for number in range(start, start + 150):
                await use(comm, number)
            await barrier(comm)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
            await barrier(comm)
        return (sizes[1] - sizes[0]) / 150

    tracemalloc.start()
    try:
        assert max(await run_local(2, main, config=Config(transports="shm"))) < 100
    finally:
        tracemalloc.stop()


async def test_a_dead_member_keeps_nothing_alive(sim):
    async def main():
        async with open_world(on_failure="manual") as comm:
            subs = [comm.subgroup([0, 1, 2], name=name) for name in "ab"]
            for sub in subs:
                await barrier(sub)
            if comm.rank == 2:
                await trio.sleep_forever()
            for sub in subs:  # One before the death, and one after.
                sub.close()
                await trio.sleep(2)
            return comm.engine.inbox._closings, comm.engine.calls.tags._known

    sim.crash(2, at=1)
    assert (await sim.run(3, main))[:2] == [({}, {})] * 2


async def jumble(comm, seed):
    """Calls on a few tags, in another order on each rank. Some are refused, and some cancelled."""
    shared, own = random.Random(seed), random.Random(f"{seed} {comm.rank}")

    async def reduce_on(tag, value, spoiler, pause):
        await trio.sleep(pause)
        x = np.full(3, value * (comm.rank + 1))
        if spoiler is None:
            await all_reduce(comm, x, tag=tag)
            assert x.tolist() == [value * comm.size * (comm.size + 1) // 2] * 3
        elif spoiler == comm.rank:
            with trio.move_on_after(0):
                await all_reduce(comm, x, tag=tag)
        else:
            with pytest.raises(CollectiveAborted):
                await all_reduce(comm, x, tag=tag)

    for _ in range(25):
        async with trio.open_nursery() as nursery:
            for tag in shared.sample(range(8), shared.randint(1, 4)):
                spoiler = shared.choice([*[None] * 6, *range(comm.size)])
                pause = own.choice([0, 0, 1e-4, 1e-3])
                nursery.start_soon(reduce_on, tag, shared.randrange(10**6), spoiler, pause)


@pytest.mark.parametrize("topology", ["full_mesh", "k_regular:2"])
@pytest.mark.sim_seeds(3)
async def test_calls_pair_up_though_each_rank_forgets_at_another_time(sim, topology, few_tags):
    async def main():
        async with open_world(Config(topology=topology)) as comm:
            await jumble(comm, sim.seed)

    assert await sim.run(4, main) == [None] * 4


async def test_they_pair_up_on_each_transport(config, few_tags):
    await run_local(3, jumble, 0, config=config)


async def test_they_pair_up_through_a_death_in_an_elastic_world(sim, few_tags):
    async def main():
        async with open_elastic_world({}) as world:
            for number in range(2):
                await world.step(jumble, number)
            return world.comm.size

    sim.crash(1, after_frames=60)
    results = await sim.run(3, main)
    assert results[::2] == [2, 2]


async def test_a_window_opens_and_a_timeout_is_explained_where_counts_differ(sim):
    async def main():
        async with open_world(Config(timeout=5)) as comm:
            sub = comm.subgroup([0, 1, 2])
            await barrier(sub)
            if comm.rank == 1:
                sub.close()
                sub = comm.subgroup([0, 1, 2])
            await barrier(comm)
            x = await broadcast(sub, np.full(9 * MiB, comm.rank, "u1"), root=1)
            assert x.all()
            if comm.rank == 2:
                return await trio.sleep(10)
            with pytest.raises(CollectiveTimeout) as timeout:
                await barrier(sub)
            return timeout.value.missing

    assert await sim.run(3, main) == [(2,), (2,), None]


async def test_a_calls_number_is_right_or_refused(few_tags):
    async def number(comm, tag):
        async with comm.open_call(tag) as call:
            await call.begin("number")
            return call.number

    async def main(comm):
        assert [await number(comm, tag) for tag in (0, 1, 2, 1, 2, 0)] == [0, 0, 0, 1, 1, 1]
        await barrier(comm, tag=3)
        assert await number(comm, 0) == 2
        with pytest.raises(NexusError, match="is not known"):
            await number(comm, 1)

    await run_local(1, main)


async def test_each_split_gives_a_new_communicator_whatever_has_been_forgotten(few_tags):
    async def main(comm):
        made = []
        for _ in range(2):
            parent = comm.subgroup([0, 1])
            made += [await split(parent, 0, tag=tag) for tag in [1, 2, 3, 4, 1]]
            parent.close()
            await barrier(comm)
        return len(set(made))

    assert await run_local(2, main) == [10, 10]
