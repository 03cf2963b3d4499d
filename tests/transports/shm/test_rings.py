"""The rings of `shm`, from both ends in one process."""

import gc
import mmap
import random
import socket
import struct
import weakref
from collections import deque
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from nexus_trio.lowlevel import MAX_HEAD, MAX_PAYLOAD

SIZES = [0, 1, 20, 21, 64, 4000, 16 * 1024, 16 * 1024 + 1, 100_000, MAX_PAYLOAD]
NOISE = memoryview(random.Random(0).randbytes(2 * MAX_PAYLOAD))
RECORDS = 640  # Where those of the first ring begin.


@pytest.fixture
def rings(c_module):
    return c_module("nexus_transports.shm._rings")


class Pair(ExitStack):
    """Both ends of a link."""

    def __init__(self, rings, links=1):
        super().__init__()
        self.memory = mmap.mmap(-1, rings.SEGMENT_SIZE)
        size = rings.FIRST_SLOT + rings.SLOTS_PER_LINK * MAX_PAYLOAD
        self.pools = [mmap.mmap(-1, size) for _ in range(2)]
        self.bells = [self.enter_context(each) for each in socket.socketpair()]
        self.ends = []
        for side in range(2):
            self.bells[side].setblocking(False)
            slots = rings.Slots(self.pools[side])
            slots.links = links
            bell = self.bells[side].fileno()
            self.ends.append(rings.Rings(self.memory, side, slots, self.pools[1 - side], bell))

    def has_rung(self, side):
        with suppress(BlockingIOError):
            return bool(self.bells[side].recv(100))
        return False


@pytest.mark.parametrize("links", [1, 2], ids=["with shuttles", "without"])
@pytest.mark.parametrize("seed", range(3))
def test_frames_arrive_whole_and_in_order_and_a_sleeper_is_always_rung(rings, links, seed):
    dice, travelling, refusals = random.Random(seed), [deque(), deque()], 0
    with Pair(rings, links) as pair:
        for _ in range(1500):
            side = dice.randrange(2)
            end, other = pair.ends[side], pair.ends[1 - side]
            pair.has_rung(1 - side)
            if dice.random() < 0.55:
                head = dice.randbytes(dice.choice([0, 17, 20, 21, 52, 53, MAX_HEAD]))
                payload = NOISE[dice.randrange(MAX_PAYLOAD) :][: dice.choice(SIZES)]
                assert other.ask_for_data() == bool(travelling[1 - side])
                has_room, sent = end.writable(), end.send(head, payload)
                assert (sent or not has_room) and pair.has_rung(1 - side) == sent
                refusals += not sent
                if sent:
                    travelling[1 - side].append((head, payload.tobytes()))
            elif travelling[side]:
                head, payload = end.peek()
                is_whole = (head, payload.tobytes()) == travelling[side].popleft()
                other.ask_for_room()
                assert is_whole and not end.release() and pair.has_rung(1 - side)
            else:
                assert end.peek() is None
    assert refusals


@pytest.mark.parametrize(
    ("head", "payload", "place"),
    [
        (MAX_HEAD + 1, 0, -1),
        (0, MAX_PAYLOAD + 1, 0),
        (0, 200_000, -1),  # It would run past the end of the ring.
        (0, 1, 3),  # The pool has three slots.
        (0, 0, 3),
        (0, 1, 2**31 - 1),
        (0, 1, -4),  # The reader holds this shuttle.
        (0, 1, -2),  # A loan, from a rank that has no shared array.
        (0, 1, -7),
        (2**32 - 1, 0, 0),  # A marker that leads to itself.
    ],
)
def test_an_impossible_record_is_refused(rings, head, payload, place):
    with Pair(rings) as pair:
        struct.pack_into("<Q", pair.memory, 0, 2**40)
        struct.pack_into("<IIi", pair.memory, RECORDS, head, payload, place)
        with pytest.raises(ConnectionError, match="corrupt"):
            pair.ends[1].peek()


def test_a_record_that_ends_past_the_writers_count_is_refused(rings):
    with Pair(rings) as pair:
        assert pair.ends[0].send(b"", NOISE[:100])
        struct.pack_into("<Q", pair.memory, 0, 64)
        with pytest.raises(ConnectionError, match="corrupt"):
            pair.ends[1].peek()


def test_a_damaged_segment_gives_an_error_or_frames_that_lie_within_it(rings):
    dice, refused = random.Random(0), 0
    nasty = [0, 1, 2, 3, 64, MAX_HEAD, 16_385, MAX_PAYLOAD, 2**31, *range(2**32 - 8, 2**32)]
    for _ in range(400):
        with Pair(rings) as pair:
            near, far = pair.ends
            struct.pack_into("=Q", pair.pools[0], 0, len(pair.pools[0]))  # So loans are possible.
            for size in (3, 20_000, 20_000, 0):
                assert near.send(b"head", NOISE[:size])
            for _ in range(dice.randrange(1, 4)):
                record = RECORDS + 64 * dice.randrange(4) + dice.choice([0, 4, 8, 8, 32, 36])
                at = dice.choice([0, 4, 128, 132, *[record] * 8])  # Or either end's count.
                struct.pack_into("<I", pair.memory, at, dice.choice(nasty))
            try:
                for _ in range(8):
                    if (frame := far.peek()) is not None:
                        assert len(frame[0]) <= MAX_HEAD and len(bytes(frame[1])) <= MAX_PAYLOAD
                        far.release()
                    far.send(b"", NOISE[:20_000])
                    near.send(b"", NOISE[:20_000])
            except ConnectionError:
                refused += 1
    assert refused > 100


@pytest.mark.parametrize(("head", "payload"), [(MAX_HEAD + 1, 0), (0, MAX_PAYLOAD + 1)])
def test_a_frame_that_is_too_large_is_refused(rings, head, payload):
    with Pair(rings) as pair, pytest.raises(ValueError, match="too large"):
        pair.ends[0].send(bytes(head), NOISE[:payload])


def test_the_layout_is_that_of_wire_version_3(rings):
    """Ranks of two releases may share this memory, and would read wrong data if it differed."""
    large = NOISE[:20_000]
    with Pair(rings) as pair:
        for head, payload in [(b"a", NOISE[:3]), (b"b", large), (b"c", large), (b"d", large)]:
            assert pair.ends[0].send(head, payload)
        memory = pair.memory
        assert (len(memory), struct.unpack_from("<Q", memory)) == (2_360_576, (256,))
        records = [struct.unpack_from("<IIic", memory, start) for start in (640, 704, 832)]
        assert records == [(1, 3, -1, b"a"), (1, 20_000, -5, b"b"), (1, 20_000, 0, b"d")]
        assert memory[672:675] == NOISE[:3]
        assert (memory.find(large), pair.pools[0].find(large)) == (263_424, 2048)


def test_a_shuttle_passes_to_its_reader_once_however_often_it_is_released(rings):
    with Pair(rings) as pair:
        near, far = pair.ends
        assert near.send(b"", NOISE[:20_000]) and far.peek()
        far.release()
        far.release()
        taken = [far.send(b"", NOISE[:20_000]) for _ in range(7)]
        assert taken == [True] * 6 + [False]  # Three shuttles and three slots.


@pytest.mark.parametrize("links", [1, 2])
def test_rings_keep_no_hold_on_a_payload_and_go_with_their_last_user(rings, links):
    with Pair(rings, links) as pair:
        for size in (1, 20_000):
            with memoryview(bytes(size)) as payload:  # It cannot be released while it is held.
                assert pair.ends[0].send(b"", payload)
        held = [weakref.ref(each) for each in (pair.memory, *pair.pools)]
    del pair
    gc.collect()
    assert [each() for each in held] == [None] * 3


def test_closed_rings_let_go_of_the_memory_with_their_last_view_and_touch_it_no_more(rings):
    with Pair(rings) as pair:
        assert pair.ends[0].send(b"", NOISE[:5])
        view = pair.ends[1].peek()[1]
        for end in pair.ends:
            end.close(False)
        with pytest.raises(BufferError):
            pair.memory.close()
        assert view == NOISE[:5]
        del view
        pair.memory.close()
        for call in (end.peek, end.release, end.writable, end.ask_for_data, end.ask_for_room):
            with pytest.raises(ValueError):
                call()
        with pytest.raises(ValueError):
            end.send(b"", NOISE[:1])


@pytest.mark.parametrize("links", [1, 2], ids=["a shuttle", "a slot"])
def test_a_large_payload_lies_well_away_from_the_start_of_a_page(rings, links):
    with Pair(rings, links) as pair:
        assert pair.ends[0].send(b"", NOISE[:100_000])
        address = np.frombuffer(pair.ends[1].peek()[1], np.uint8).ctypes.data
        assert 256 <= address % 4096 <= 4096 - 256
