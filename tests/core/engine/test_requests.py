"""When `repeat` may act and what it takes. One task plays both ranks, so that nothing else runs."""

import math
import random
from contextlib import asynccontextmanager

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from nexus_collectives import all_reduce
from nexus_trio import run_local
from nexus_trio._engine.frames import HEAD, Kind
from nexus_trio._internal import repeat
from support.transports import SHM_AND_TCP, config_for

SUM = (0, "all_reduce", "sum", "auto")
RECEIVE = (0, "recv_into", 1)


@pytest.fixture(autouse=True)
def _needs_the_module(c_module):
    c_module("nexus_trio._native")


@asynccontextmanager
async def open_pair(transport):
    """Two communicators with requests for an all-reduce, and for a message from rank 1 to 0."""
    comms, ready, over = {}, trio.Event(), trio.Event()

    async def main(comm):
        for _ in range(3):
            await all_reduce(comm, np.zeros(4))
            await (comm.send(np.zeros(4), 0) if comm.rank else comm.recv_into(np.zeros(4), 1))
        comms[comm.rank] = comm
        if len(comms) == 2:
            ready.set()
        await over.wait()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: run_local(2, main, config=config_for(transport)))
        await ready.wait()
        await wait_all_tasks_blocked()
        yield comms[0], comms[1]
        over.set()


def repeat_now(comm, x, options):
    comm.engine.waiting._begin_turn()
    comm.engine.waiting.yield_at = math.inf
    return repeat(comm, x, None, *options)


def tag_of(comm):
    return comm.engine.calls.tags.get((comm.context, 0))


@pytest.mark.parametrize(
    ("options", "owner", "name", "value"),
    [
        (SUM, lambda comm: comm.engine.lifecycle, "closed", True),
        (SUM, lambda comm: comm.engine.peers, "anyone_gone", True),
        (SUM, lambda comm: comm.engine.calls, "tag_salt", 1),
        (SUM, lambda comm: comm.engine.waiting, "clogged", {"a driver": None}),
        (SUM, tag_of, "states", {"a number": None}),
        (SUM, tag_of, "leads", {"a peer": 1}),
        (RECEIVE, lambda comm: comm.engine.inbox, "queues", {"a tag": None}),
        (RECEIVE, lambda comm: comm.peers[1].driver, "sleepers", 1),
    ],
)
async def test_a_request_does_nothing_while_the_engine_knows_more(options, owner, name, value):
    async with open_pair("shm") as (first, second):
        x, sent = np.ones(4), first.stats()[1].bytes_sent
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner(first), name, value)
            assert repeat_now(first, x, options) is None
        assert first.stats()[1].bytes_sent == sent
        async with trio.open_nursery() as nursery:
            nursery.start_soon(
                *((all_reduce, second, x + 1) if options is SUM else (second.send, x * 3, 0))
            )
            await repeat_now(first, x, options)
        assert (x == 3).all()


async def test_a_request_is_made_again_after_its_tag_has_been_forgotten():
    async def main(comm):
        for tag in [*[1] * 3, *range(2, 200), *[1] * 3]:
            await all_reduce(comm, np.zeros(4), tag=tag)
        await repeat_now(comm, np.zeros(4), (1, *SUM[1:]))

    await run_local(1, main)


async def test_a_message_that_a_request_has_read_ahead_still_reaches_its_receive():
    async with open_pair("tcp") as (first, second), trio.open_nursery() as nursery:
        received = []

        async def receive():
            received.append(await first.recv(1, tag=5))

        nursery.start_soon(receive)
        await wait_all_tasks_blocked()
        rest = repeat_now(second, np.ones(4), SUM)  # It sends its chunk, and stops.
        await second.send("behind the chunk", 0, tag=5)
        await repeat_now(first, np.ones(4), SUM)
        await rest
        await wait_all_tasks_blocked()
        assert received == ["behind the chunk"]


@pytest.mark.parametrize("transport", SHM_AND_TCP)
async def test_a_receive_takes_no_damaged_frame_and_writes_nothing_for_one(transport):
    async with open_pair(transport) as (first, second):
        near, far = first.peers[1].driver._link, second.peers[0].driver._link
        assert repeat_now(second, np.ones(4), (0, "send", 0)) is not None
        sound = [bytes(each) for each in near.peek()]
        near.release()
        dice, taken = random.Random(0), 0
        for _ in range(2000):
            head, payload = map(bytearray, sound)
            for _ in range(dice.randrange(3)):
                part = dice.choice([head, head, payload])
                at = dice.randrange(len(part) + 1)
                nasty = dice.choice([b"", bytes([Kind.OFFER]), b"\xff", bytes(4)])
                part[at : at + dice.choice([0, 1, 1, 4, 100])] = nasty
            assert far.send(bytes(head), memoryview(payload))
            x, before = np.zeros(12), first.stats()[1].bytes_received
            if hasattr(rest := repeat_now(first, x[4:8], RECEIVE), "close"):
                rest.close()
            head[17 : HEAD.size] = sound[0][17 : HEAD.size][: max(len(head) - 17, 0)]  # Its id.
            is_sound = head == sound[0] and len(payload) == len(sound[1])
            assert (first.stats()[1].bytes_received > before) == is_sound
            assert x.tobytes() == bytes(32) + (payload[:32] if is_sound else bytes(32)) + bytes(32)
            if not is_sound:
                assert near.peek()
                near.release()
            taken += is_sound
        assert 500 < taken < 1500
