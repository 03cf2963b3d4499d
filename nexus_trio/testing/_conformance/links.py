"""The `Link` that `open_link` gives or, without one, the core's link over the stream."""

import itertools
import random
import time
from collections.abc import Iterable, Iterator

import pytest
import trio
import trio.testing

from ..._cli.doctor.frames import Frame, attend, next_frame, numbered, send
from ..._transport import MAX_HEAD, MAX_PAYLOAD, Link
from .streams import BROKEN, each_end
from .subject import LATE, MAX_BUFFERED, QUIET, Subject, require_same, timed, until_full

_NO_KIND = b"\xff"  # A `LaneLink` lets frames of some kinds overtake others.


async def expect(link: Link, frames: Iterable[Frame]) -> None:
    for number, (head, payload) in enumerate(frames):
        require_same(
            _copy(await next_frame(link)),
            (head, bytes(payload)),
            f"frame {number} is not the one that was sent, of {len(head)} + {len(payload)} bytes",
        )
        link.release()


def _copy(frame: Frame) -> tuple[bytes, bytes]:
    assert type(frame[0]) is bytes, f"a head is bytes, not {type(frame[0]).__name__}"
    return frame[0], bytes(frame[1])


class _Flood:
    """Numbered frames, all in one buffer that is overwritten as soon as the link has taken it."""

    def __init__(self) -> None:
        self.begun = 0
        self.stopped = False

    def __iter__(self) -> Iterator[Frame]:
        buffer = bytearray(MAX_PAYLOAD)
        while not self.stopped and self.begun * MAX_PAYLOAD < MAX_BUFFERED:
            head, buffer[:] = numbered(self.begun)
            self.begun += 1
            yield head, memoryview(buffer)

    async def fill(self, nursery: trio.Nursery, link: Link) -> None:
        nursery.start_soon(attend, link)
        nursery.start_soon(send, link, self)
        await until_full(lambda: self.begun * MAX_PAYLOAD)


class LinkTests:
    @timed
    async def test_frames_of_any_size_arrive_whole_and_in_order(self, subject: Subject) -> None:
        dice = random.Random(0)
        noise = memoryview(dice.randbytes(2 * MAX_PAYLOAD))
        sizes = [0, 1, 63, 64, 4096, 5000, 16_384, 16_385] * 8 + [MAX_PAYLOAD - 1, MAX_PAYLOAD]
        shapes = [*itertools.product([1, 52, MAX_HEAD], sizes)] * 2

        async def receive(link: Link, frames: list[Frame]) -> None:
            await expect(link, frames)
            idle.start_soon(attend, link)

        async with subject.open_pair() as pair, trio.open_nursery() as idle:
            async with trio.open_nursery() as nursery:
                for near, far in itertools.permutations(await pair.links()):
                    dice.shuffle(shapes)
                    frames = [
                        (_NO_KIND + dice.randbytes(head - 1), noise[start : start + payload])
                        for start, (head, payload) in enumerate(shapes)
                    ]
                    nursery.start_soon(send, near, frames)
                    nursery.start_soon(receive, far, frames)
            idle.cancel_scope.cancel()

    @each_end
    @timed
    async def test_frames_arrive_though_only_one_end_sends(
        self, subject: Subject, end: int
    ) -> None:
        async with subject.open_pair() as pair, trio.open_nursery() as nursery:
            links = await pair.links()
            nursery.start_soon(attend, links[end])
            # One at a time, or the second might be what frees the first.
            for frame in (numbered(1, 4), numbered(2)):
                async with trio.open_nursery() as sending:
                    sending.start_soon(send, links[end], [frame])
                    await expect(links[1 - end], [frame])
            nursery.cancel_scope.cancel()

    @timed
    async def test_a_full_link_waits_for_a_late_reader_at_either_end(
        self, subject: Subject
    ) -> None:
        async def read_late(near: Link, far: Link) -> None:
            flood = _Flood()
            try:
                async with trio.open_nursery() as nursery:
                    await flood.fill(nursery, near)
                    flood.stopped = True
                    await trio.sleep(LATE)
                    await expect(far, map(numbered, range(flood.begun)))
                    nursery.cancel_scope.cancel()
            except* (*BROKEN, EOFError) as broken:
                raise AssertionError(
                    "the link broke while its reader was busy. It must have no time limit."
                ) from broken

        async with subject.open_pair(unreachable_timeout=1) as pair, trio.open_nursery() as ends:
            first, second = await pair.links(), await pair.links()
            ends.start_soon(read_late, first[0], first[1])
            ends.start_soon(read_late, second[1], second[0])

    @timed
    async def test_a_link_fills_up_and_keeps_no_hold_on_what_it_took(
        self, subject: Subject
    ) -> None:
        async with subject.open_pair() as pair, trio.open_nursery() as nursery:
            near, far = await pair.links()
            flood = _Flood()
            await flood.fill(nursery, near)
            flood.stopped = True
            await expect(far, map(numbered, range(flood.begun)))
            nursery.cancel_scope.cancel()

    @timed
    async def test_a_frame_is_lent_until_it_is_released(self, subject: Subject) -> None:
        frames = [numbered(number, 20_000) for number in range(1, 40)]
        async with subject.open_pair() as pair, trio.open_nursery() as nursery:
            near, far = await pair.links()
            nursery.start_soon(attend, near)
            nursery.start_soon(send, near, frames)
            lent = await next_frame(far)
            await trio.sleep(QUIET)
            again = far.peek()
            first = _copy(frames[0])
            require_same(again and _copy(again), first, "peek went on without a release")
            require_same(_copy(lent), first, "a later frame overwrote one that was lent")
            await expect(far, frames)
            nursery.cancel_scope.cancel()

    @timed
    async def test_a_reader_wakes_for_a_frame_that_another_task_has_peeked_at(
        self, subject: Subject
    ) -> None:
        frame = numbered(1, 4)
        async with subject.open_pair() as pair, trio.open_nursery() as idle:
            near, far = await pair.links()
            idle.start_soon(attend, near)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(next_frame, far)
                await trio.testing.wait_all_tasks_blocked()
                assert near.send(*frame), "an idle link refused a frame"
                deadline = time.monotonic() + QUIET
                while far.peek() is None and far.polled and time.monotonic() < deadline:
                    near.writable()
                await send(near, [])
            await expect(far, [frame])
            idle.cancel_scope.cancel()

    @timed
    async def test_a_polled_link_needs_no_event_loop(self, subject: Subject) -> None:
        async with subject.open_pair() as pair:
            near, far = await pair.links()
            if polled := far.polled:
                assert near.send(*numbered(1, 4)), "an idle link refused a frame"
                deadline = time.monotonic() + subject.time_limit / 2
                while far.peek() is None:
                    near.writable()
                    assert time.monotonic() < deadline, "it is `polled`, but polling moved no frame"
        if not polled:
            pytest.skip("its links are not polled")

    @timed
    async def test_a_links_waits_are_checkpoints_when_there_is_no_need_to_wait(
        self, subject: Subject
    ) -> None:
        async with subject.open_pair() as pair, trio.open_nursery() as nursery:
            near, far = await pair.links()
            with trio.testing.assert_checkpoints():
                await near.wait_writable()
            nursery.start_soon(attend, near)
            nursery.start_soon(send, near, [numbered(1, 4)])
            await next_frame(far)
            with trio.testing.assert_checkpoints():
                await far.wait_readable()
            nursery.cancel_scope.cancel()

    @timed
    async def test_a_full_link_can_be_cancelled_and_closed(self, subject: Subject) -> None:
        async with subject.open_pair() as pair, trio.open_nursery() as nursery:
            near, _ = await pair.links()
            await _Flood().fill(nursery, near)
            nursery.cancel_scope.cancel()

    @each_end
    @timed
    async def test_the_last_frames_come_before_the_end(self, subject: Subject, end: int) -> None:
        frames = [numbered(1, 20_000), numbered(2, 4)]

        async def send_and_leave() -> None:
            async with trio.open_nursery() as idle:
                idle.start_soon(attend, links[end])
                await send(links[end], frames)
                idle.cancel_scope.cancel()
            pair.sides[end].leave()

        async with subject.open_pair() as pair, trio.open_nursery() as nursery:
            links = await pair.links()
            nursery.start_soon(send_and_leave)
            with trio.move_on_after(QUIET):  # It may also stay until its frames have been read.
                await pair.sides[end].gone.wait()
            await expect(links[1 - end], frames)
            with pytest.raises(EOFError):
                await next_frame(links[1 - end])
