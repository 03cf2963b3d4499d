"""Under ``on_failure="manual"``, a program that waits for any rank hears of each failure once."""

import pytest
import trio

from nexus_collectives import all_reduce
from nexus_elastic import rebuild_excluding
from nexus_trio import Config, PeerFailed, RemoteError, open_world


async def listen(comm, heard, tag=0, seconds=20):
    """Note each message and each failure."""
    with trio.move_on_after(seconds):
        while True:
            try:
                heard.append(await comm.recv_any(tag=tag))
            except PeerFailed as error:
                heard.append(("died", *error.ranks))
            except RemoteError as error:
                heard.append(("raised", error.rank))


@pytest.mark.parametrize("topology", ["full_mesh", "hypercube"])
@pytest.mark.sim_seeds(3)
async def test_each_failure_is_raised_once_and_the_survivors_go_on(sim, topology):
    async def main():
        async with open_world(Config(topology=topology), on_failure="manual") as comm:
            heard = []
            if comm.rank == 0:
                await listen(comm, heard)
            elif comm.rank == 4:
                await trio.sleep(3)
                raise LookupError
            else:
                await trio.sleep(5)
                await comm.send("late", 0)
            assert comm.failed_ranks == (2, 3, 4)
            return heard, await all_reduce(rebuild_excluding(comm, comm.failed_ranks), 1)

    sim.crash(3, at=1)
    sim.crash(2, at=2)
    results = await sim.run(5, main)
    assert results[:2] == [([("died", 3), ("died", 2), ("raised", 4), (1, "late")], 2), ([], 2)]


async def test_a_death_comes_after_that_ranks_messages_and_before_those_of_the_others(sim):
    async def main():
        async with open_world(on_failure="manual") as comm:
            heard = []
            await trio.sleep([5, 2, 0][comm.rank])
            if comm.rank == 0:
                await listen(comm, heard, seconds=1)
            else:
                for number in range(2):
                    await comm.send(number, 0)
                await trio.sleep(10)
            return heard

    sim.crash(2, at=1)
    assert (await sim.run(3, main))[0] == [(2, 0), (2, 1), ("died", 2), (1, 0), (1, 1)]


async def test_one_receive_hears_on_each_tag_that_was_waited_on_and_none_on_a_later_tag(sim):
    async def main():
        async with open_world(on_failure="manual") as comm:
            heard = [[], [], []]
            if comm.rank:
                return await trio.sleep(60)
            async with trio.open_nursery() as nursery:
                for tag in (0, 0, 0, 1):
                    nursery.start_soon(listen, comm, heard[tag], tag)
            await listen(comm, heard[2], 2)
            return heard

    sim.crash(2, at=1)
    assert (await sim.run(3, main))[0] == [[("died", 2)], [("died", 2)], []]


async def test_a_subgroup_hears_of_its_own_members_by_its_own_ranks_and_leaving_is_no_death(sim):
    async def main():
        async with open_world(on_failure="manual") as comm:
            if comm.rank:
                return await trio.sleep(0 if comm.rank == 1 else 60)
            sub, heard = comm.subgroup([4, 0, 1, 2]), []
            await listen(sub, heard)
            return heard, sub.failed_ranks, comm.failed_ranks

    sim.crash(3, at=1)
    sim.crash(4, at=2)
    assert (await sim.run(5, main))[0] == ([("died", 0)], (0,), (3, 4))
