"""Remote tasks outlast changes of membership."""

import pytest
import trio

from nexus_collectives import barrier
from nexus_elastic import open_elastic_world
from nexus_trio import CollectiveAborted, Config, RemoteError, call, open_remote_nursery, serve

TOPOLOGIES = pytest.mark.parametrize("topology", ["full_mesh", "k_regular:2"])


async def square(x):
    await trio.sleep(2)
    return x * x


async def keep_stepping(world, steps=60):
    for _ in range(steps):
        await world.step(barrier)
        await trio.sleep(0.1)


@TOPOLOGIES
async def test_a_remote_nursery_goes_on_when_an_unrelated_member_dies(sim, topology):
    async def main():
        async with (
            open_elastic_world(config=Config(topology=topology)) as world,
            serve(world.comm, {"square": square, "who": lambda: me}),
            trio.open_nursery() as background,
        ):
            me = world.comm.rank
            background.start_soon(keep_stepping, world)
            if me != 0:
                return None
            async with open_remote_nursery(world.comm) as nursery:
                before = nursery.start_soon(2, "square", 3)
                await trio.sleep(1)
                assert world.comm.size == 4
                after = [nursery.start_soon(2, "square", 4), nursery.start_soon(2, "who")]
            return before.result, [each.result for each in after]

    sim.crash(1, at=0.5)
    assert (await sim.run(5, main))[0] == (9, [16, 2])  # Ranks mean what they did as it opened.


async def test_a_remote_nursery_reaches_a_member_that_has_joined_since_it_opened(sim):
    async def main():
        state = {"step": 0}
        async with open_elastic_world(state) as world, serve(world.comm, {"square": square}):
            async with open_remote_nursery(world.comm) as nursery:
                while world.comm.size == 1:
                    await trio.sleep(0.1)
                    await world.boundary()
                if world.comm.rank == 1:
                    await world.boundary()
                task = nursery.start_soon(world.comm.members[1], "square", 5)
            await world.boundary()
            return task.result

    sim.join(at=0.5)
    assert await sim.run(1, main) == [25, 25]


@TOPOLOGIES
@pytest.mark.parametrize("asker", [0, 2])
async def test_a_leaver_first_finishes_the_calls_that_it_has_taken(sim, topology, asker):
    async def main():
        async with (
            open_elastic_world(config=Config(topology=topology)) as world,
            serve(world.comm, {"square": square}, max_concurrent=1),
            trio.open_nursery() as background,
        ):
            first = world.comm
            background.start_soon(keep_stepping, world)
            async with open_remote_nursery(first) as nursery:
                tasks = [nursery.start_soon(2, "square", x) for x in (3, 4) if first.rank == 0]
                await trio.sleep(0.5)
                if first.rank == asker:
                    world.request_leave(2)
                await trio.sleep(0.5)
                if first.rank == 0:
                    assert world.comm.size == 4  # It does not hold up the others meanwhile.
                    with pytest.raises(RemoteError, match="no longer serves"):
                        await call(first, 2, "square", 5)
            results = [each.result for each in tasks]
        return "left" if world.left else results

    assert await sim.run(5, main) == [[9, 16], [], "left", [], []]


async def test_a_call_outlasts_a_step_that_its_server_gives_up(sim):
    async def work(comm):
        if comm.rank == 1:
            raise ValueError

    async def main():
        async with open_elastic_world() as world, serve(world.comm, {"square": square}):
            async with open_remote_nursery(world.comm) as nursery:
                task = nursery.start_soon(1, "square", 3)
                with pytest.raises((ValueError, CollectiveAborted)):
                    await world.step(work)
                await world.boundary()
            await world.boundary()
            return task.result

    assert await sim.run(2, main) == [9, 9]
