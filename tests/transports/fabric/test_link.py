"""A link on a fabric gives the frames that were sent or an error, and fails at both ends."""

import random
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from nexus_transports.fabric import EmulatedFabric, FabricTransport
from nexus_transports.fabric._side import Destination, Failed, Hello, Sent, SideChannel
from nexus_trio import Config
from nexus_trio.lowlevel import MAX_HEAD, MAX_PAYLOAD, printable

KiB = 1024


class Watched(EmulatedFabric):
    """Lets a test get at the endpoints, and notes the size of every frame."""

    def __init__(self):
        super().__init__()
        self.ends, self.frames = {}, []

    def open(self, device, rank, peer):
        end = self.ends[rank] = super().open(device, rank, peer)
        register = end.register
        end.register = lambda frame: self.frames.append(len(frame)) or register(frame)
        return end


@pytest.fixture
def fabric():
    return Watched()


class End:
    def __init__(self, stream):
        self.stream = stream
        self.opened, self.closing, self.closed = trio.Event(), trio.Event(), trio.Event()

    async def hold(self, fabric, rank):
        transport = FabricTransport.using(fabric, "emu0")(Config(rank=rank))
        async with self.stream, transport.open_link(self.stream, dialed=bool(rank)) as self.link:
            self.opened.set()
            await self.closing.wait()
        self.closed.set()

    async def close(self):
        self.closing.set()
        await self.closed.wait()

    async def send(self, *frames):
        for head, payload in frames:
            while not self.link.send(head, memoryview(payload)):
                await self.link.wait_writable()

    async def receive(self):
        while (frame := self.link.peek()) is None:
            await self.link.wait_readable()
        head, payload = frame[0], bytes(frame[1])
        self.link.release()
        return head, payload

    async def fails(self, match):
        with pytest.raises(ConnectionError, match=match):
            await self.receive()
        with pytest.raises(ConnectionError, match=match):
            await self.send((b"more", b""))


@asynccontextmanager
async def open_ends(fabric):
    """The side channel buffers nothing, and is no socket. A hang runs into the deadline."""
    ends = [End(stream) for stream in trio.testing.lockstep_stream_pair()]
    with trio.fail_after(1000):
        async with trio.open_nursery() as nursery:
            for rank, end in enumerate(ends):
                nursery.start_soon(end.hold, fabric, rank)
            for end in ends:
                await end.opened.wait()
            yield ends
            for end in ends:
                end.closing.set()


def numbered(count):
    return [(b"%d" % n, b"payload") for n in range(count)]


async def carry(source, dest, frames):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(source.send, *frames)
        for frame in frames:
            assert await dest.receive() == frame


near_a_frame_size = st.builds(
    lambda k, short: (4 * KiB << k) - short, st.integers(0, 7), st.integers(0, 48)
)
frame_sizes = st.tuples(
    st.sampled_from([0, 1, 8, 9, MAX_HEAD]), st.integers(0, 100) | near_a_frame_size
)


@settings(max_examples=40)
@given(st.lists(frame_sizes, max_size=20))
def test_frames_of_any_sizes_arrive_whole_and_in_order(sizes):
    noise = random.Random(0).randbytes(MAX_PAYLOAD + 20)
    frames = [(noise[n : n + head], noise[n : n + size]) for n, (head, size) in enumerate(sizes)]

    async def main():
        async with open_ends(EmulatedFabric()) as (a, b), trio.open_nursery() as nursery:
            nursery.start_soon(carry, a, b, frames)
            nursery.start_soon(carry, b, a, frames[::-1])

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


async def test_frames_come_from_pools_that_grow_only_as_needed(fabric, autojump_clock):
    async with open_ends(fabric) as (a, b):
        await carry(a, b, numbered(100))
        assert set(fabric.frames) == {4 * KiB}
        for k in range(8):
            await carry(a, b, [(b"head", bytes(3 * KiB << k))] * 30)
        await carry(a, b, [(bytes(MAX_HEAD), bytes(MAX_PAYLOAD))] * 100)
    assert set(fabric.frames) == {*(4 * KiB << k for k in range(7)), 516 * KiB}
    assert fabric.frames.count(516 * KiB) <= 16


async def test_a_reader_that_takes_its_time_holds_the_sender_up_and_is_not_blamed(
    fabric, autojump_clock
):
    frames = numbered(16)
    async with open_ends(fabric) as (a, b):
        assert all(a.link.send(head, memoryview(payload)) for head, payload in frames)
        await trio.sleep(100)
        assert fabric.messages[0, 1] == 8  # The other 8 are in flight.
        assert a.link.backlog
        assert not a.link.send(b"one too many", memoryview(b""))
        assert [await b.receive() for _ in frames] == frames
        assert a.link.writable()
        assert not a.link.backlog


async def test_a_gap_fails_both_ends_after_the_frames_before_it(fabric, autojump_clock):
    fabric.lose(0, 1, nth=2)
    frames = numbered(3)
    async with open_ends(fabric) as (a, b):
        await a.send(*frames)
        assert await b.receive() == frames[0]
        await b.fails("link with rank 0 has failed: message 2 was lost: 3 came in its place")
        assert trio.current_time() == 0
        await a.fails("link with rank 1 has failed: at the other end, message 2 was lost")


@pytest.mark.parametrize("then_close", [False, True])
async def test_a_lost_last_frame_fails_the_link(fabric, autojump_clock, then_close):
    fabric.lose(0, 1, nth=2)
    frames = numbered(2)
    async with open_ends(fabric) as (a, b):
        await a.send(*frames)
        if then_close:
            await a.close()
        assert await b.receive() == frames[0]
        await b.fails("rank 0 has failed: message 2 was lost: it left, and never came")
        if not then_close:
            await a.fails("rank 1 has failed: at the other end, message 2 was lost")
        assert trio.current_time() < 0.6


@pytest.mark.parametrize(("rank", "work"), [(0, "send"), (1, "receive")])
async def test_a_failed_completion_fails_both_ends(fabric, autojump_clock, rank, work):
    fabric.fail(rank, nth=1, status=12)
    async with open_ends(fabric) as ends:
        await ends[0].send((b"head", b"payload"))
        if work == "send":
            assert await ends[1].receive() == (b"head", b"payload")
        await ends[rank].fails(f"rank {1 - rank} has failed: {work} 1 failed with status 12")
        await ends[1 - rank].fails(f"rank {rank} has failed: at the other end, {work} 1 failed")


async def test_a_sender_that_waits_for_room_hears_of_a_failure(fabric, autojump_clock):
    fabric.lose(0, 1, nth=5)
    async with open_ends(fabric) as (a, _):
        with pytest.raises(ConnectionError, match="message 5 was lost"):
            await a.send(*numbered(100))


@pytest.mark.parametrize("method", ["register", "post_send", "post_receive", "poll", "wait"])
async def test_an_exception_from_the_back_end_fails_both_ends(fabric, autojump_clock, method):
    def unplugged(*args):
        raise OSError("unplugged")

    async def echo(end):
        with pytest.raises(ConnectionError, match="OSError: unplugged"):
            for frame in numbered(100):
                await end.send(frame)
                await end.receive()

    async with open_ends(fabric) as ends, trio.open_nursery() as nursery:
        setattr(fabric.ends[0], method, unplugged)
        for end in ends:
            nursery.start_soon(echo, end)


async def test_time_in_which_the_loop_was_blocked_is_not_held_against_the_peer(
    fabric, autojump_clock
):
    async with open_ends(fabric) as (a, b):
        # The message is still on its way when the count of it comes, and when the loop wakes.
        end = fabric.ends[1]
        end.poll, end.wait = list, trio.sleep_forever
        await a.send((b"slow", b""))
        await trio.sleep(0.12)
        autojump_clock.jump(100)
        await trio.sleep(0.12)
        del end.poll
        assert await b.receive() == (b"slow", b"")
        await trio.sleep(100)
        await carry(b, a, numbered(1))


async def test_closing_ends_the_link_after_its_last_frame(fabric, autojump_clock):
    frames = numbered(5)
    async with open_ends(fabric) as (a, b):
        await a.send(*frames)
        await a.close()
        await trio.sleep(100)
        with pytest.raises(BrokenPipeError):
            await b.send((b"late", b""))
        assert [await b.receive() for _ in frames] == frames
        with pytest.raises(EOFError):
            await b.receive()


async def test_closing_with_a_backlog_is_not_taken_for_a_clean_end(fabric, autojump_clock):
    frames = numbered(9)
    async with open_ends(fabric) as (a, b):
        await a.send(*frames)
        await a.close()
        assert [await b.receive() for _ in range(8)] == frames[:8]
        await b.fails("closed before all of its frames had left")


@pytest.mark.parametrize(
    ("junk", "complaint"),
    [(b"\xff" * 4, "over the limit"), (b"\1\0\0\0\xc1", "malformed"), (b"", "without a word")],
)
async def test_a_side_channel_that_makes_no_sense_fails_the_link(
    fabric, autojump_clock, junk, complaint
):
    async with open_ends(fabric) as (a, b):
        await a.stream.send_all(junk)
        await a.stream.aclose()
        await b.fails(complaint)
        await a.fails("side channel broke")


async def test_a_message_that_makes_no_sense_fails_the_link(fabric, autojump_clock):
    async with open_ends(fabric) as (_, b):
        end = fabric.ends[0]
        end.post_send(0, end.register(memoryview(bytearray(100))), 100)
        end.poll = list
        await b.fails("message 1 is malformed")


def spoil(data, dice):
    data = bytearray(data)
    for _ in range(dice.randint(0, 3)):
        data[dice.randrange(len(data))] = dice.randrange(256)
    return data[: dice.choice([len(data), dice.randrange(len(data))])]


@given(st.integers(0, 2**32))
def test_a_cut_or_corrupted_side_channel_ends_in_a_clean_error(seed):
    async def main():
        wire, far = trio.testing.memory_stream_pair()
        for note in [Hello(1), Destination(bytes(16)), Sent(2**40, False), Failed("\x1b[2J")]:
            await SideChannel(wire).send(note)
        await wire.send_all(spoil(await far.receive_some(), random.Random(seed)))
        await wire.aclose()
        with pytest.raises(ConnectionError) as caught:
            for expected in (Hello, Destination, Sent, Sent):
                await SideChannel(far).receive(expected)
        assert printable(str(caught.value)) == str(caught.value)

    trio.run(main)


@given(st.integers(0, 2**32))
def test_a_cut_or_corrupted_message_gives_a_frame_or_a_clean_error(seed):
    async def main():
        async with open_ends(fabric := Watched()) as (a, b):
            end, dice = fabric.ends[0], random.Random(seed)

            def post_spoiled(work_id, key, size, post=end.post_send):
                message = spoil(end._frames[key][:size], dice)
                post(work_id, end.register(memoryview(message)), len(message))

            end.post_send = post_spoiled
            await a.send(*numbered(3))
            await a.close()
            with pytest.raises((ConnectionError, EOFError)):
                for _ in range(20):
                    await b.receive()
            assert max(fabric.frames) <= 516 * KiB

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
