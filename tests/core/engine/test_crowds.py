"""Thousands of tasks may wait at once, and the work for each does not grow with their number.

The work is counted, not timed: each count is one test of a sleeping task's condition.
"""

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from nexus_collectives import all_reduce, barrier, start
from nexus_trio import CollectiveAborted, Config, call, run_local, serve
from nexus_trio._engine.waiting import Wait


async def together(count, task):
    results = [None] * count

    async def run(index):
        results[index] = await task(index)

    async with trio.open_nursery() as nursery:
        for index in range(count):
            nursery.start_soon(run, index)
    return results


async def receives(comm, count, receive):
    if comm.rank == 0:
        assert sorted(await together(count, lambda _: receive())) == list(range(count))
    else:
        await wait_all_tasks_blocked()
        for number in range(count):
            await comm.send(np.array(number), 0)


async def recv(comm, count):
    await receives(comm, count, lambda: comm.recv(1))


async def recv_any(comm, count):
    async def receive():
        return (await comm.recv_any())[1]

    await receives(comm, count, receive)


async def recv_into(comm, count):
    async def receive():
        await comm.recv_into(buffer := np.array(-1), 1)
        return buffer

    await receives(comm, count, receive)


async def sends_without_credit(comm, count):
    if comm.rank == 0:
        await together(count, lambda index: comm.send(bytes(5000 + index), 1))
    else:
        await wait_all_tasks_blocked()
        sizes = [len(await comm.recv(0)) for _ in range(count)]
        assert sorted(sizes) == list(range(5000, 5000 + count))


async def sendrecvs(comm, count):
    other = 1 - comm.rank
    got = await together(count, lambda index: comm.sendrecv((index, bytes(5000)), other, other))
    assert sorted(index for index, _ in got) == list(range(count))


async def sendrecvs_into_buffers(comm, count):
    def swap(index):
        other = 1 - comm.rank
        return comm.sendrecv(np.full(3000, index), other, other, out=np.empty(3000, int))

    assert sorted((each.min(), each.max()) for each in await together(count, swap)) == [
        (index, index) for index in range(count)
    ]


async def collectives_on_many_tags(comm, count):
    totals = await together(count, lambda tag: all_reduce(comm, np.full(2500, tag), tag=tag))
    assert [each[-1] for each in totals] == list(range(0, 2 * count, 2))


async def queued_collectives(comm, count):
    async with trio.open_nursery() as nursery:
        handles = [start(nursery, all_reduce, comm, number) for number in range(count)]
    assert [await each.wait() for each in handles] == list(range(0, 2 * count, 2))


async def aborted_collectives(comm, count):
    async def wait(tag):
        with pytest.raises(CollectiveAborted):
            await barrier(comm, tag=tag)

    if comm.rank == 0:
        await together(count, wait)
    else:
        await wait_all_tasks_blocked()
        for tag in range(count):
            with pytest.raises(TypeError):
                await all_reduce(comm, "no array", tag=tag)


async def closed_subgroups(comm, count):
    async def wait(sub):
        with pytest.raises(trio.ClosedResourceError):
            await sub.recv(1 - comm.rank)

    subs = [comm.subgroup([0, 1], name=str(number)) for number in range(count)]
    async with trio.open_nursery() as nursery:
        for sub in subs:
            nursery.start_soon(wait, sub)
        await wait_all_tasks_blocked()
        for sub in subs:
            sub.close()


async def cancelled_remote_calls(comm, count):
    async with serve(comm, {"wait": trio.sleep_forever}):
        async with trio.open_nursery() as nursery:
            for _ in range(count * comm.rank):
                nursery.start_soon(call, comm, 0, "wait")
            if comm.rank:
                await wait_all_tasks_blocked()
                nursery.cancel_scope.cancel()
        await barrier(comm)


@pytest.mark.parametrize(
    "crowd",
    [
        recv,
        recv_any,
        recv_into,
        sends_without_credit,
        sendrecvs,
        sendrecvs_into_buffers,
        collectives_on_many_tags,
        queued_collectives,
        aborted_collectives,
        closed_subgroups,
        cancelled_remote_calls,
    ],
)
async def test_the_work_grows_with_the_tasks_and_not_with_their_square(crowd, monkeypatch):
    reviews, review = [], Wait.review
    monkeypatch.setattr(Wait, "review", lambda wait: reviews.append(review(wait)))

    async def cost(count):
        reviews.clear()
        await run_local(2, crowd, count, config=Config(transports="shm", max_unread=20_000))
        return len(reviews) / count

    assert await cost(480) < 4 * await cost(30)  # With the square it would be 16 times as much.


async def test_a_small_send_gets_the_credit_for_which_an_earlier_one_is_too_large():
    async def main(comm):
        if comm.rank == 1:
            await wait_all_tasks_blocked()
            await comm.recv(0, tag=1)
            await comm.recv(0, tag=4)
            return [len(await comm.recv(0, tag=tag)) for tag in (3, 2)]
        await comm.send(bytes(1000), 1, tag=1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: comm.send(bytes(5000), 1, tag=2))
            await trio.lowlevel.checkpoint()
            await comm.send(bytes(500), 1, tag=3)
            await comm.send(None, 1, tag=4)
        return None

    assert (await run_local(2, main, config=Config(max_unread=1000)))[1] == [500, 5000]
