"""Which frames overtake which on a `LaneLink`, whatever the network does to its three streams."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus_trio._engine.frames import HEAD, Kind, head
from nexus_trio._engine.links.lanes import SMALL
from nexus_trio._engine.messages.tasks import REPLIES, REQUESTS
from nexus_trio._errors import ProtocolError
from nexus_trio.lowlevel import MAX_PAYLOAD, Framer, LaneLink

LARGE = SMALL + 1
CONTROL = {Kind.HEARTBEAT, Kind.CREDIT, Kind.ACCEPT, Kind.WINDOW, Kind.INQUIRE, Kind.REPORT}


class Wire:
    """A stand-in for both ends of one stream. Bytes move when the test says so."""

    def __init__(self):
        self.on_the_way, self.arrived = bytearray(), bytearray()
        self.ending = None

    unsent = unacknowledged = property(lambda self: len(self.on_the_way))

    def check_sending(self):
        pass

    def send_nowait(self, *pieces):
        self.on_the_way += b"".join(pieces)

    def move(self, count=2**30):
        self.arrived += self.on_the_way[:count]
        del self.on_the_way[:count]

    def receive_into_nowait(self, buffer):
        if count := min(len(buffer), len(self.arrived)):
            buffer[:count] = self.arrived[:count]
            del self.arrived[:count]
            return count
        if isinstance(self.ending, Exception):
            raise self.ending
        return self.ending


class Rig:
    def __init__(self):
        self.wires = self.control, self.small, self.bulk = Wire(), Wire(), Wire()
        self.near, self.far = LaneLink(*self.wires, None), LaneLink(*self.wires, None)

    def send(self, head, size=0):
        return self.near.send(head, memoryview(bytes(size)))

    def receive(self, *moving):
        for wire in moving:
            wire.move()
        heads = []
        while (frame := self.far.peek()) is not None:
            heads.append(frame[0])
            self.far.release()
        return heads


def may_overtake(later, earlier):
    """The engine's needs, pair by pair."""
    (kind, *where, number), (before, *there, its_number) = map(HEAD.unpack_from, (later, earlier))

    def queue(kind, where, number):
        contexts = {Kind.CALL: REQUESTS, Kind.CANCEL: REQUESTS, Kind.ENDED: REPLIES}
        return [contexts[kind], number] if kind in contexts else where

    messages = {Kind.MESSAGE, Kind.OFFER, Kind.CALL, Kind.CANCEL, Kind.ENDED}
    bodies = {Kind.BODY, Kind.CHARGE, Kind.WITHDRAW}
    families = [messages, {Kind.CHUNK, Kind.PROBE}, {Kind.RELAYED, Kind.READ}]
    if kind in CONTROL:
        return True
    for family in families:
        if kind in family:
            if before in family:
                return queue(kind, where, number) != queue(before, there, its_number)
            return before in CONTROL.union(bodies, *families)
    return False


@given(st.integers(0, 2**32))
def test_every_frame_arrives_and_overtakes_only_what_it_may(seed):
    dice, rig, sent, received = random.Random(seed), Rig(), [], []
    kinds = dice.sample([*Kind, 200], dice.randint(2, 8))
    for serial in range(60):
        frame = head(dice.choice(kinds), *dice.choices([1, 2], k=3)) + bytes([serial])
        size = dice.choices([0, 10, SMALL, LARGE, MAX_PAYLOAD], [10, 10, 10, 10, 1])[0]
        if not rig.send(frame, size):
            rig.near._queue((frame, memoryview(bytes(size))))
        sent.append(frame)
        dice.choice(rig.wires).move(dice.choice([0, 7, 100, SMALL, 2**30]))
        if dice.random() < 0.3:
            received += rig.receive()
    received += rig.receive(*rig.wires)
    assert sorted(received) == sorted(sent)
    for first, second in itertools.combinations(received, 2):
        assert first[-1] < second[-1] or may_overtake(first, second)


def test_a_full_bulk_lane_holds_up_no_barrier_heartbeat_or_small_message():
    rig = Rig()
    assert rig.send(head(Kind.CHUNK, 0, 1), MAX_PAYLOAD)
    assert not rig.send(head(Kind.BODY), MAX_PAYLOAD)
    urgent = [head(Kind.HEARTBEAT), head(Kind.CHUNK, 0, 0), head(Kind.MESSAGE, 0, 1)]
    assert all(map(rig.send, urgent))
    assert rig.receive(rig.control, rig.small) == urgent


def test_a_small_frame_behind_a_large_one_on_its_topic_holds_up_no_other_topic():
    rig = Rig()
    large, behind, other = (head(Kind.MESSAGE, each, n, n) for n, each in enumerate([0, 0, 9]))
    assert rig.send(large, LARGE) and rig.send(behind) and rig.send(other)
    assert rig.receive(rig.small) == [other]
    assert rig.receive(rig.bulk) == [large, behind]
    assert rig.send(behind)
    assert rig.receive(rig.small) == [behind]


def test_the_backlog_is_known_by_topic():
    rig = Rig()
    first, second, small = (head(Kind.CHUNK, 0, tag) for tag in range(3))
    assert rig.send(first, LARGE) and rig.send(second, LARGE) and rig.send(small)
    assert rig.near._holds(small)
    rig.small.move()
    assert [rig.near._holds(each) for each in (first, second, small)] == [True, True, False]
    rig.bulk.move(rig.bulk.unsent - 1)
    assert [rig.near._holds(each) for each in (first, second)] == [False, True]


def test_a_kind_that_is_not_listed_keeps_its_place_among_all_but_control_frames():
    rig = Rig()
    frames = [head(Kind.CREDIT), head(Kind.MESSAGE), head(200), head(201), head(Kind.CHUNK)]
    assert all(map(rig.send, frames))
    assert rig.receive(rig.bulk) == []
    assert rig.receive(rig.small, rig.control) == frames


@pytest.mark.parametrize("ending", [0, OSError("broken")], ids=["closed", "broken"])
def test_the_end_comes_after_the_last_frame_of_every_lane(ending):
    rig = Rig()
    assert rig.send(head(Kind.MESSAGE)) and rig.send(head(Kind.LEAVE))
    rig.control.ending, rig.bulk.ending = 0, ending
    assert rig.receive(rig.bulk) == []
    rig.small.move()
    rig.small.ending = 0
    for kind in (Kind.MESSAGE, Kind.LEAVE):
        assert rig.far.peek()[0] == head(kind)
        rig.far.release()
    with pytest.raises(OSError if ending else EOFError):
        rig.far.peek()


@given(st.integers(0, 2**32))
def test_corrupted_lanes_end_in_a_clean_error(seed):
    dice, rig = random.Random(seed), Rig()
    for kind in Kind:
        rig.send(head(kind))
    for wire in rig.wires:
        wire.on_the_way[dice.randrange(len(wire.on_the_way))] = dice.randrange(256)
        wire.move(dice.randrange(1000))
        wire.ending = 0
    with pytest.raises((EOFError, ProtocolError)):
        rig.receive()


def test_tickets_that_can_never_come_due_are_refused():
    rig, nothing = Rig(), memoryview(b"")
    for wire in rig.wires:
        wire.send_nowait(Framer.prefix(b"\xff" * 24, nothing), Framer.prefix(b"head", nothing))
    with pytest.raises(ProtocolError, match="waits for another"):
        rig.receive(*rig.wires)
