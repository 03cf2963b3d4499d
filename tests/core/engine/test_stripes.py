"""A striped link, on model paths of known speed and on a clock that jumps."""

import random
from collections import deque
from contextlib import asynccontextmanager, suppress

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from nexus_trio._engine.links.stripes import open_striped_link
from nexus_trio._engine.links.stripes.link import WINDOW
from nexus_trio._errors import ProtocolError
from nexus_trio.lowlevel import MAX_HEAD, MAX_PAYLOAD
from support import MiB

BULK = (b"head", bytes(MAX_PAYLOAD))


class Wire:
    """One end of a path of `rate` bytes a second, with room for 1 MiB. None marks the end."""

    polled = backlog = False

    def __init__(self, rate, delay):
        self.rate, self.delay, self.free_at, self.carried = rate, delay, 0, 0
        self.is_cut, self.spoil = False, bytes
        self.coming, self.news = deque(), trio.lowlevel.ParkingLot()

    @property
    def full_until(self):
        return self.free_at - MiB / self.rate

    def writable(self):
        self.backlog = trio.current_time() < self.full_until
        return not self.backlog

    def send(self, head, payload):
        assert len(head) <= MAX_HEAD
        if room := self.writable():
            self.carried += len(payload)
            self.free_at = max(self.free_at, trio.current_time()) + len(payload) / self.rate
            self.deliver((self.spoil(head), memoryview(bytes(payload))))
        return room

    def deliver(self, frame):
        if not self.is_cut:
            self.other.coming.append((self.free_at + self.delay, frame))
            self.other.news.unpark()

    def peek(self):
        if not self.coming or self.coming[0][0] > trio.current_time():
            return None
        if self.coming[0][1] is None:
            raise EOFError
        return self.coming[0][1]

    def release(self):
        self.coming.popleft()

    async def wait_readable(self):
        await (trio.sleep_until(self.coming[0][0] + 1e-9) if self.coming else self.news.park())

    async def wait_writable(self):
        await trio.sleep_until(self.full_until + 1e-9)


@asynccontextmanager
async def open_ends(*rates, delay=0.001):
    rates = [*rates, 1e8]  # The last is that of the usual route.
    ours, theirs = ({f"path {n}": Wire(x, delay) for n, x in enumerate(rates)} for _ in range(2))
    for name, wire in ours.items():
        wire.other, theirs[name].other = theirs[name], wire
    wires = list(ours.values())
    with trio.fail_after(10_000):
        async with (
            open_striped_link(ours.popitem()[1], ours, 10) as a,
            open_striped_link(theirs.popitem()[1], theirs, 10) as b,
        ):
            yield a, b, wires


async def send(link, frames):
    for head, payload in frames:
        while not link.send(head, memoryview(payload)):
            await link.wait_writable()


async def receive(link):
    while (frame := link.peek()) is None:
        await link.wait_readable()
    link.release()
    return frame[0], bytes(frame[1])


async def swap(a, b, frames):
    """Return the seconds that it takes."""

    async def expect(link):
        for frame in frames:
            assert await receive(link) == frame

    began = trio.current_time()
    async with trio.open_nursery() as nursery:
        for link in (a, b):
            nursery.start_soon(send, link, frames)
            nursery.start_soon(expect, link)
    return trio.current_time() - began


def with_jumping_clock(main):
    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([1e6, 1e7, 1e9]), min_size=1, max_size=4),
    st.lists(
        st.tuples(st.sampled_from([0, 9, MAX_HEAD]), st.sampled_from([0, 5, 40_000, MAX_PAYLOAD])),
        max_size=60,
    ),
)
def test_frames_of_any_sizes_arrive_whole_and_in_order(rates, sizes):
    noise = random.Random(0).randbytes(MAX_PAYLOAD + 60)
    frames = [(noise[n : n + head], noise[n : n + size]) for n, (head, size) in enumerate(sizes)]

    async def main():
        async with open_ends(*rates) as (a, b, _):
            await swap(a, b, frames)

    with_jumping_clock(main)


@pytest.mark.parametrize("rates", [(1e8, 1e8), (1e8, 2.5e7), (1e6, 1e8), (3e7, 5e7, 1e8)])
async def test_each_path_carries_its_share(autojump_clock, rates):
    async with open_ends(*rates) as (a, b, _):
        await swap(a, b, [BULK] * 64)
        assert await swap(a, b, [BULK] * 128) < 1.08 * 64 * MiB / sum(rates)
        assert await swap(a, b, [BULK]) < 2 * MAX_PAYLOAD / max(rates)


async def test_a_slow_path_costs_short_transfers_little_and_is_used_once_it_is_fast(autojump_clock):
    async with open_ends(1e7, 1e6) as (a, b, wires):
        seconds = [await swap(a, b, [BULK] * 4) for _ in range(120)]
        assert sum(seconds[60:]) < 1.05 * 60 * 2 * MiB / 1e7
        wires[1].rate = wires[1].other.rate = 1e7
        seconds = [await swap(a, b, [BULK] * 4) for _ in range(150)]
        assert seconds[-1] < 1.1 * 2 * MiB / 2e7


async def test_a_first_sample_that_is_spoilt_does_not_ban_a_path_for_long(autojump_clock):
    async with open_ends(1e7, 1e7) as (a, b, wires):
        wires[1].free_at = wires[1].other.free_at = 1
        await swap(a, b, [BULK] * 4)
        assert [await swap(a, b, [BULK] * 4) for _ in range(15)][-1] < 1.1 * 2 * MiB / 2e7


async def test_small_frames_are_shared_out_too(autojump_clock):
    async with open_ends(1e6, 2e7) as (a, b, _):
        await swap(a, b, frames := [(b"", bytes(16_000))] * 1000)
        assert await swap(a, b, frames) < 16e6 / 2e7


@pytest.mark.parametrize("frame", [BULK, (b"", bytes(1000))])
async def test_a_reader_that_rests_holds_the_sender_up_and_is_not_blamed(autojump_clock, frame):
    async with open_ends(1e8, 1e8) as (a, b, wires):
        with trio.move_on_after(100):
            await send(a, iter(lambda: frame, None))
        held = sum(each.carried for each in wires)
        assert WINDOW / 2 < held <= WINDOW
        for _ in range(held // len(frame[1])):
            assert await receive(b) == frame
        await swap(a, b, [frame] * 3)


@pytest.mark.parametrize("is_busy", [False, True])
@pytest.mark.parametrize("fault", ["path 1 is cut", "path 0 is cut", "path 1 has broken"])
async def test_a_path_that_fails_fails_the_link_and_is_named(autojump_clock, fault, is_busy):
    async with open_ends(1e8, 1e8) as (a, b, wires):
        for wire in wires[int(fault[5]) : 2]:  # Path 0 fails together with the other.
            for end in (wire, wire.other):
                if "broken" in fault:
                    end.deliver(None)
                end.is_cut = True
        for link in (a, b):
            with suppress(ConnectionError):
                await send(link, [BULK] * 100 * is_busy)
            with pytest.raises(ConnectionError, match=fault):
                while True:
                    await receive(link)
        assert trio.current_time() < 22


async def test_the_end_comes_after_the_last_frame_on_the_slowest_path(autojump_clock):
    async with open_ends(1e9, 1e6) as (a, b, wires):
        await send(a, [BULK] * 2)
        for wire in wires:
            wire.deliver(None)
        assert [await receive(b) for _ in range(2)] == [BULK] * 2
        with pytest.raises(EOFError):
            await receive(b)


@given(st.integers(0, 2**32))
def test_a_damaged_head_gives_a_frame_or_a_clean_error(seed):
    def spoil(head):
        head = bytearray(head)
        head[dice.randrange(len(head))] = dice.choice([0, 1, 2, 255])
        return bytes(head[: dice.choice([99, 99, dice.randrange(len(head))])])

    async def main():
        async with open_ends(1e8, 1e8) as (a, b, wires):
            wires[0].spoil = wires[-1].spoil = spoil
            with trio.move_on_after(3), suppress(ProtocolError):
                await send(a, [(b"head", bytes(40_000))] * 4)
                while True:
                    assert len((await receive(b))[1]) in (0, 40_000)  # 0 was a report.

    dice = random.Random(seed)
    with_jumping_clock(main)
