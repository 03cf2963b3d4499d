import enum

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from nexus_collectives import all_reduce, barrier
from nexus_trio import Config, run_local


async def test_a_subgroup_has_its_own_ranks_and_costs_no_traffic():
    async def main(comm):
        if comm.rank == 1:
            return None
        sub = comm.subgroup([3, 0, 2])
        assert not any(peer.bytes_sent for peer in comm.stats().values())
        assert sub.members == tuple(comm.members[rank] for rank in (3, 0, 2))
        return sub.rank, sub.local_rank, sub.size, await all_reduce(sub, comm.rank)

    assert await run_local(4, main) == [(1, 1, 3, 5), None, (2, 2, 3, 5), (0, 0, 3, 5)]


async def test_messages_wait_for_their_own_communicator():
    async def main(comm):
        def groups():
            first = comm.subgroup([0, 1])
            return [comm, first, first.subgroup([0, 1]), comm.subgroup([0, 1], name="other")]

        if comm.rank == 0:
            for index, group in enumerate(groups()):
                await group.send(index, 1)
            await barrier(comm)
            return groups() == groups()
        await barrier(comm)
        return [await group.recv(0) for group in reversed(groups())]

    assert await run_local(2, main) == [True, [3, 2, 1, 0]]


async def test_close_discards_messages_and_frees_their_credit():
    async def main(comm):
        sub = comm.subgroup([0, 1])
        if comm.rank == 0:
            await sub.send(bytes(1000), 1)
            await barrier(comm)
            await sub.send(bytes(5000), 1)
            sub.close()
            await comm.subgroup([0, 1]).send(b"new", 1)
            await barrier(comm)
            return None
        await barrier(comm)
        sub.close()
        with pytest.raises(trio.ClosedResourceError):
            await sub.recv(0)
        await barrier(comm)
        return await comm.subgroup([0, 1]).recv(0)

    assert await run_local(2, main, config=Config(max_unread=1000)) == [None, b"new"]


async def test_close_ends_the_calls_that_wait():
    async def expect_closed(call, *args):
        with pytest.raises(trio.ClosedResourceError):
            await call(*args)

    async def main(comm):
        if comm.rank == 0:
            sub = comm.subgroup([0, 1])
            async with trio.open_nursery() as nursery:
                nursery.start_soon(expect_closed, sub.recv, 1)
                nursery.start_soon(expect_closed, barrier, sub)
                await wait_all_tasks_blocked()
                sub.close()
        await barrier(comm)

    await run_local(2, main)


@pytest.mark.parametrize(
    ("ranks", "error"),
    [
        ([], ValueError),
        ([0, 0], ValueError),
        ([0, 1], ValueError),
        ({0}, TypeError),
        ("0", TypeError),
    ],
)
async def test_bad_ranks_are_refused(ranks, error):
    async def main(comm):
        comm.subgroup(ranks)

    with pytest.raises(error):
        await run_local(1, main)


async def test_equal_names_give_the_same_subgroup_whatever_their_class():
    names = ["row", np.str_("row"), enum.StrEnum("Axis", ["row"]).row]

    async def main(comm):
        return len({comm.subgroup([0], name=name) for name in names})

    assert await run_local(1, main) == [1]
