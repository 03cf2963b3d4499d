"""The streams that `listen` and `connect` give."""

import itertools
import random

import pytest
import trio

from ..._cli.doctor.sides import open_side
from .subject import MAX_BUFFERED, QUIET, MiB, Subject, require_same, timed, until_full

BROKEN = (trio.BrokenResourceError, OSError)

each_end = pytest.mark.parametrize("end", [0, 1], ids=["dialer", "acceptor"])


async def expect(stream: trio.abc.Stream, expected: bytes) -> None:
    done = 0
    while done < len(expected):
        data = await stream.receive_some(len(expected) - done)
        assert data, f"the stream ended after {done} of {len(expected)} bytes"
        require_same(
            data,
            expected[done : done + len(data)],
            f"the {len(data)} bytes at offset {done} are not the ones that were sent",
        )
        done += len(data)


async def carry(near: trio.abc.Stream, far: trio.abc.Stream, *pieces: bytes) -> None:
    async with trio.open_nursery() as nursery:
        nursery.start_soon(expect, far, b"".join(pieces))
        for piece in pieces:
            await near.send_all(piece)


class _Flood:
    """Sends numbered blocks until it is told to stop."""

    SIZE = MiB // 4

    def __init__(self, stream: trio.abc.Stream) -> None:
        self.begun = 0
        self.stopped = False
        self._stream = stream

    @classmethod
    def block(cls, number: int) -> bytes:
        return number.to_bytes(4) * (cls.SIZE // 4)

    async def run(self) -> None:
        while not self.stopped and self.begun * self.SIZE < MAX_BUFFERED:
            self.begun += 1
            await self._stream.send_all(self.block(self.begun - 1))

    async def fill(self, nursery: trio.Nursery) -> None:
        nursery.start_soon(self.run)
        await until_full(lambda: self.begun * self.SIZE)


class StreamTests:
    @timed
    async def test_bytes_arrive_in_order_both_ways_at_once(self, subject: Subject) -> None:
        dice = random.Random(0)
        async with subject.open_pair() as pair, trio.open_nursery() as nursery:
            for near, far in itertools.permutations(await pair.streams()):
                sizes = dice.choices([1, 2, 100, 1500, 70_000], k=200)
                nursery.start_soon(carry, near, far, *map(dice.randbytes, sizes))

    @timed
    async def test_a_large_send_arrives_whole(self, subject: Subject) -> None:
        async with subject.open_pair() as pair:
            near, far = await pair.streams()
            await carry(near, far, random.Random(0).randbytes(8 * MiB + 1))

    @timed
    async def test_an_empty_send_does_not_end_the_stream(self, subject: Subject) -> None:
        async with subject.open_pair() as pair:
            near, far = await pair.streams()
            await carry(near, far, b"", b"before", b"", b"after")

    @timed
    async def test_a_receive_gives_no_more_than_was_asked_for(self, subject: Subject) -> None:
        async with subject.open_pair() as pair, trio.open_nursery() as nursery:
            near, far = await pair.streams()
            nursery.start_soon(near.send_all, b"abc")
            first = await far.receive_some(1)
            assert first == b"a", f"receive_some(1) gave {first!r} of b'abc'"
            await expect(far, b"bc")

    @each_end
    @timed
    async def test_a_sender_waits_for_a_slow_reader(self, subject: Subject, end: int) -> None:
        async with subject.open_pair() as pair, trio.open_nursery() as nursery:
            streams = await pair.streams()
            near, far = streams[end], streams[1 - end]
            flood = _Flood(near)
            await flood.fill(nursery)
            flood.stopped = True
            for number in range(flood.begun):
                await expect(far, flood.block(number))

    @timed
    async def test_a_full_stream_holds_up_no_other(self, subject: Subject) -> None:
        async with subject.open_pair() as pair, trio.open_nursery() as nursery:
            (full, _), (near, far) = await pair.streams(), await pair.streams()
            await _Flood(full).fill(nursery)
            await carry(near, far, b"farewell")
            nursery.cancel_scope.cancel()

    @timed
    async def test_a_cancelled_receive_loses_nothing(self, subject: Subject) -> None:
        async def cancel_after(turns: int, scope: trio.CancelScope) -> None:
            for _ in range(turns):
                await trio.lowlevel.checkpoint()
            scope.cancel()

        async with subject.open_pair() as pair:
            near, far = await pair.streams()
            for turns in [*range(12)] * 4:
                received = bytearray()
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(near.send_all, b"ab")
                    with trio.CancelScope() as scope:
                        nursery.start_soon(cancel_after, turns, scope)
                        received += await far.receive_some(1)
                    while len(received) < 2 and not received.endswith(b"b"):
                        received += (more := await far.receive_some(1))
                        assert more, "a cancelled receive ended the stream"
                assert received == b"ab", "a cancelled receive lost a byte"

    @timed
    async def test_every_wait_can_be_cancelled(self, subject: Subject) -> None:
        async with subject.open_pair() as pair:
            near, _ = await pair.streams()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(pair.listener.accept)
                nursery.start_soon(near.receive_some, 1)
                await _Flood(near).fill(nursery)
                nursery.cancel_scope.cancel()
            for side in pair.sides:
                side.scope.cancel()

    @each_end
    @timed
    async def test_the_last_bytes_come_before_the_end(self, subject: Subject, end: int) -> None:
        last = random.Random(0).randbytes(20_000)

        async def send_and_leave() -> None:
            await streams[end].send_all(last)
            pair.sides[end].leave()

        async with subject.open_pair() as pair, trio.open_nursery() as nursery:
            streams = await pair.streams()
            nursery.start_soon(send_and_leave)
            with trio.move_on_after(QUIET):  # It may also stay until its bytes have been read.
                await pair.sides[end].gone.wait()
            await expect(streams[1 - end], last)
            assert await streams[1 - end].receive_some(1) == b"", "more came than was sent"
            await pair.sides[end].gone.wait()

    @each_end
    @timed
    async def test_a_send_to_a_closed_stream_raises(self, subject: Subject, end: int) -> None:
        async with subject.open_pair() as pair, trio.open_nursery() as nursery:
            streams = await pair.streams()
            nursery.start_soon(streams[end].aclose)
            with pytest.raises(BROKEN):
                await _Flood(streams[1 - end]).run()

    @timed
    async def test_closing_one_stream_leaves_the_others(self, subject: Subject) -> None:
        async with subject.open_pair() as pair:
            closed, (near, far) = await pair.streams(), await pair.streams()
            async with trio.open_nursery() as nursery:
                for stream in closed:
                    nursery.start_soon(stream.aclose)
            await carry(near, far, b"there")
            await carry(far, near, b"and back")

    @timed
    async def test_connect_raises_oserror_where_nobody_listens(self, subject: Subject) -> None:
        async with open_side(subject.create(0)) as acceptor:
            address, _ = await acceptor.listen()
        assert isinstance(address, str), f"the address {address!r} is not a str"
        # Over datagrams no refusal need come, and the core stops waiting for one.
        with trio.move_on_after(3 * QUIET), pytest.raises(OSError):
            async with subject.create(1).connect(address):
                pass
