"""Receives with any tag, and probes."""

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from nexus_collectives import barrier
from nexus_trio import Config, PeerFailed, open_world, run_local
from support import MiB
from support.simulated import simulate


async def test_any_tag_takes_one_senders_messages_in_the_order_of_their_sending(config):
    sizes = [300_000, 1, 2 * MiB, 20_000, 0, 100_000, 1] * 3

    async def main(comm):
        if comm.rank:
            for tag, size in enumerate(sizes):
                await comm.send(bytes(size), 0, tag=-tag)
            return None
        await comm.recv(1, tag=-1)
        return [await comm.recv_message() for _ in sizes[1:]]

    got = (await run_local(2, main, config=config))[0]
    expected = [(1, -tag, size) for tag, size in enumerate(sizes) if tag != 1]
    assert [(each.source, each.tag, len(each.value)) for each in got] == expected


async def test_every_receive_takes_any_tag_and_none_takes_another_communicators_message():
    async def main(comm):
        await comm.subgroup([0]).send("aside", 0)
        for tag in range(1, 9):
            await comm.send(np.array(tag), 0, tag=tag)
        got, buffer = (
            [await comm.recv(0, tag=None), (await comm.recv_any(tag=None))[1]],
            np.array(0),
        )
        for _ in range(6):
            await comm.recv_into(buffer, 0, tag=None)
            got.append(int(buffer))
        assert await comm.probe(wait=False) is None
        assert await comm.subgroup([0]).recv_message() == (0, 0, "aside")
        assert not (comm.engine.inbox.queues or comm.engine.inbox._any_tag)
        with pytest.raises(TypeError, match="tag"):
            await comm.send(1, 0, tag=None)
        return got

    assert await run_local(1, main) == [list(range(1, 9))]


async def test_a_probe_sees_a_message_that_waits_for_its_receive_and_leaves_it_there(config):
    async def main(comm):
        if comm.rank:
            await barrier(comm)
            return await comm.send(np.ones(3 * MiB), 0, tag=5)
        assert await comm.probe(wait=False) is None
        await barrier(comm)
        while await comm.probe(1, wait=False) is None:
            pass
        assert await comm.probe() == await comm.probe(1, tag=5) == (1, 5, 24 * MiB)
        assert await comm.probe(tag=4, wait=False) is None
        assert comm.stats()[1].bytes_received < MiB
        return (await comm.recv(1, tag=5)).sum()

    assert (await run_local(2, main, config=config))[0] == 3 * MiB


async def test_probes_and_receives_that_wait_together_are_all_woken():
    async def main(comm):
        got = []

        async def note(call, tag):
            got.append(tuple(await call(tag=tag))[:2])

        async with trio.open_nursery() as nursery:
            for tag in (None, 7, None):
                nursery.start_soon(note, comm.recv_message, tag)
            nursery.start_soon(note, comm.probe, 9)
            await wait_all_tasks_blocked()
            for tag in (1, 2, 7, 9):
                await comm.send(None, 0, tag=tag)
                await wait_all_tasks_blocked()
        await comm.recv(0, tag=9)
        return got

    assert await run_local(1, main) == [[(0, 1), (0, 2), (0, 7), (0, 9)]]


async def test_a_probe_reports_a_death_once_and_after_the_last_message():
    async def main():
        async with open_world(Config(), on_failure="manual") as comm:
            if comm.rank:
                await trio.sleep(comm.rank * 2 - 2)
                await comm.send("word", 0, tag=comm.rank)
                return await trio.sleep(5)
            await trio.sleep(1.5)
            assert await comm.probe() == (1, 1, 0)
            await comm.recv_message()
            for source in (None, 1):
                with pytest.raises(PeerFailed):
                    await comm.probe(source)
            assert await comm.probe() == (2, 2, 0)
            return await comm.recv_message(2)

    assert (await simulate(3, main, plan=lambda sim: sim.crash(1, at=1)))[1][0] == (2, 2, "word")
