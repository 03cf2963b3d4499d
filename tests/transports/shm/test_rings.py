"""The rings of `shm` in Python and in C, which must do the same to the byte."""

import gc
import mmap
import random
import struct
import weakref
from collections import Counter, deque
from contextlib import ExitStack

import numpy as np
import pytest

from nexus_transports.shm import _rings
from nexus_transports.shm._pool import FIRST_SLOT, Pool
from nexus_trio.lowlevel import MAX_HEAD, MAX_PAYLOAD

SIZES = [0, 1, 52, 53, 64, 4000, 16 * 1024, 16 * 1024 + 1, 100_000, MAX_PAYLOAD]
NOISE = memoryview(random.Random(0).randbytes(2 * MAX_PAYLOAD))


@pytest.fixture
def in_c(c_module):
    return c_module("nexus_transports.shm._fast_rings").Rings


@pytest.fixture(params=["Python", "C"])
def rings(request):
    return _rings.Rings if request.param == "Python" else request.getfixturevalue("in_c")


class Pair(ExitStack):
    """Both ends of a link, each of the given class, and a count of the bells that they rang."""

    def __init__(self, first, second, links=1):
        super().__init__()
        self.memory = mmap.mmap(-1, _rings.SEGMENT_SIZE)
        self.rung = Counter()
        self.pools = [Pool(1), Pool(1)]
        self.ends = []
        for side, kind in enumerate([first, second]):
            self.pools[side].links = links
            self.callback(self.pools[side].close)
            self.slots = memoryview(mmap.mmap(self.pools[1 - side].descriptor, 0))[FIRST_SLOT:]
            bells = [lambda key=(side, n): self.rung.update([key]) for n in ("data", "room")]
            self.ends.append(kind(self.memory, side, self.pools[side], self.slots, *bells))


def play(first, second, links, seed):
    """Make random calls, check that frames arrive whole and in order, and return what happened."""
    dice, seen, travelling = random.Random(seed), [], [deque(), deque()]
    with Pair(first, second, links) as pair:
        for _ in range(1500):
            side = dice.randrange(2)
            end = pair.ends[side]
            action = dice.choice(["send"] * 4 + ["read"] * 3 + ["ask"])
            if action == "send":
                head = dice.randbytes(dice.choice([0, 17, 52, 53, MAX_HEAD]))
                payload = NOISE[dice.randrange(MAX_PAYLOAD) :][: dice.choice(SIZES)]
                has_room, sent = end.writable(), end.send(head, payload)
                assert sent or not has_room
                seen.append((has_room, sent))
                if sent:
                    travelling[1 - side].append((head, payload.tobytes()))
            elif action == "ask":
                assert end.ask_for_data() == bool(travelling[side])
                seen.append(end.ask_for_room())
            elif travelling[side]:
                head, payload = end.peek()
                is_whole = (head, payload.tobytes()) == travelling[side].popleft()
                assert is_whole
                end.release()
            else:
                assert end.peek() is None
        lost = [pair.ends[0].close(False), pair.ends[1].close(True)]
        return seen, pair.rung, lost, hash(pair.memory[:])


@pytest.mark.parametrize("links", [1, 2], ids=["with shuttles", "without"])
def test_python_and_c_do_the_same_in_any_pairing(in_c, links):
    python = _rings.Rings
    for seed in range(3):
        expected = play(python, python, links, seed)
        assert (False, False) in expected[0] and len(expected[1]) == 4
        for first, second in [(in_c, in_c), (python, in_c), (in_c, python)]:
            assert play(first, second, links, seed) == expected


@pytest.mark.parametrize(
    ("head", "payload", "place"),
    [
        (MAX_HEAD + 1, 0, -1),
        (0, MAX_PAYLOAD + 1, 0),
        (0, 200_000, -1),  # It would run past the end of the ring.
        (0, 1, 3),  # The pool has three slots.
        (0, 0, 3),
        (0, 1, 2**31 - 1),
        (0, 1, -3),  # The reader holds this shuttle.
        (0, 1, -4),
        (2**32 - 1, 0, 0),  # A marker that leads to itself.
    ],
)
def test_an_impossible_record_is_refused(rings, head, payload, place):
    with Pair(rings, rings) as pair:
        struct.pack_into("<Q", pair.memory, 0, 2**40)
        struct.pack_into("<IIi", pair.memory, 512, head, payload, place)
        with pytest.raises(ConnectionError, match="corrupt"):
            pair.ends[1].peek()


def test_a_record_that_ends_past_the_writers_count_is_refused(rings):
    with Pair(rings, rings) as pair:
        assert pair.ends[0].send(b"", NOISE[:1])
        struct.pack_into("<Q", pair.memory, 0, 64)
        with pytest.raises(ConnectionError, match="corrupt"):
            pair.ends[1].peek()


@pytest.mark.parametrize(("head", "payload"), [(MAX_HEAD + 1, 0), (0, MAX_PAYLOAD + 1)])
def test_a_frame_that_is_too_large_is_refused(rings, head, payload):
    with Pair(rings, rings) as pair, pytest.raises(ValueError, match="too large"):
        pair.ends[0].send(bytes(head), NOISE[:payload])


def test_the_layout_is_that_of_wire_version_1(rings):
    """Ranks of two releases may share this memory, and would read wrong data if it differed."""
    large = NOISE[:20_000]
    with Pair(rings, rings) as pair:
        for head, payload in [(b"a", NOISE[:3]), (b"b", large), (b"c", large)]:
            assert pair.ends[0].send(head, payload)
        memory, pool = pair.memory, mmap.mmap(pair.pools[0].descriptor, 0)
        assert (len(memory), struct.unpack_from("<Q", memory)) == (1_311_744, (256,))
        records = [struct.unpack_from("<IIic", memory, start) for start in (512, 640, 704)]
        assert records == [(1, 3, -1, b"a"), (1, 20_000, -2, b"b"), (1, 20_000, 0, b"c")]
        assert memory[576:579] == NOISE[:3]
        assert (memory.find(large), pool.find(large)) == (263_168, 2048)


def test_a_shuttle_passes_to_its_reader_once_however_often_it_is_released(rings):
    with Pair(rings, rings) as pair:
        near, far = pair.ends
        assert near.send(b"", NOISE[:20_000]) and far.peek()
        far.release()
        far.release()
        taken = [far.send(b"", NOISE[:20_000]) for _ in range(6)]
        assert taken == [True] * 5 + [False]  # Two shuttles and three slots.


@pytest.mark.parametrize("links", [1, 2])
def test_rings_keep_no_hold_on_a_payload_and_go_with_their_last_user(rings, links):
    with Pair(rings, rings, links) as pair:
        for size in (1, 20_000):
            with memoryview(bytes(size)) as payload:  # It cannot be released while it is held.
                assert pair.ends[0].send(b"", payload)
        held = [weakref.ref(each) for each in (pair.memory, pair.pools[0], pair.slots)]
    del pair
    gc.collect()
    assert [each() for each in held] == [None] * 3


def test_closed_rings_let_go_of_the_memory_and_touch_it_no_more(rings):
    with Pair(rings, rings) as pair:
        for end in pair.ends:
            end.close(False)
        pair.memory.close()
        for call in (end.peek, end.release, end.writable, end.ask_for_data, end.ask_for_room):
            with pytest.raises(ValueError):
                call()
        with pytest.raises(ValueError):
            end.send(b"", NOISE[:1])


@pytest.mark.parametrize("links", [1, 2], ids=["a shuttle", "a slot"])
def test_a_large_payload_lies_well_away_from_the_start_of_a_page(rings, links):
    with Pair(rings, rings, links) as pair:
        assert pair.ends[0].send(b"", NOISE[:100_000])
        address = np.frombuffer(pair.ends[1].peek()[1], np.uint8).ctypes.data
        assert 256 <= address % 4096 <= 4096 - 256
