"""The records of an encrypted link: what gets through, what is refused, and what the page says."""

import hmac
import random
import struct
import tracemalloc
from collections import deque

import numpy as np
import pytest
import trio
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from trio.testing import assert_checkpoints, lockstep_stream_pair

from nexus_trio._engine.links.streams import StreamLink
from nexus_trio._errors import ProtocolError
from nexus_trio._security import records
from nexus_trio._security.records import EncryptedLink, exchange_secrets
from nexus_trio.lowlevel import MAX_HEAD, MAX_PAYLOAD

# As docs/wire-format.md has them.
SMALL, PIECE, TAG, RECORDS_PER_KEY = 32_768, 262_144, 16, 65_536

ONWARD, BACK = b"o" * 32, b"b" * 32
CHANGED = "encrypted data was changed on its way"

EDGES = [0, 1, SMALL, SMALL + 1, PIECE - 1, PIECE, PIECE + 1, MAX_PAYLOAD]
each_shape = pytest.mark.parametrize(
    "size", [100, PIECE, MAX_PAYLOAD], ids=["small", "one piece", "two pieces"]
)


class Wire:
    """An inner link whose frames lie open. It takes `room` more of them."""

    polled = True
    backlog = False

    def __init__(self):
        self.sent, self.arrived = deque(), deque()
        self.room = 2**30
        self.ended = False

    def send(self, head, payload):
        assert len(head) <= MAX_HEAD and len(payload) <= MAX_PAYLOAD
        if not self.room:
            return False
        self.room -= 1
        self.sent.append((head, bytes(payload)))
        return True

    def writable(self):
        return self.room > 0

    def peek(self):
        if self.arrived:
            return self.arrived[0][0], memoryview(self.arrived[0][1])
        if self.ended:
            raise EOFError
        return None

    def release(self):
        self.arrived.popleft()


def make_frames(sizes, head_size=25):
    dice = random.Random(0)
    return [(dice.randbytes(head_size), dice.randbytes(size)) for size in sizes]


def send_all(link, frames):
    for head, payload in frames:
        assert link.send(head, memoryview(payload))


def encrypt(frames):
    """The inner frames that carry `frames` onward."""
    send_all(EncryptedLink(wire := Wire(), ONWARD, BACK), frames)
    return list(wire.sent)


def receiver_of(inner_frames, *, ended=False):
    wire = Wire()
    wire.arrived.extend(inner_frames)
    wire.ended = ended
    return EncryptedLink(wire, BACK, ONWARD)


def drain(link, shown=None):
    shown = [] if shown is None else shown
    while (frame := link.peek()) is not None:
        shown.append((frame[0], bytes(frame[1])))
        link.release()
    return shown


def shown_before_refusal(link):
    shown = []
    for _ in range(4):  # To ask again must not get past the damage.
        with pytest.raises(ProtocolError, match=CHANGED):
            drain(link, shown)
    return shown


def flip(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


@pytest.fixture
def three_records_per_key(monkeypatch):
    monkeypatch.setattr(records, "_RECORDS_PER_KEY", 3)


# The contract of a link


@pytest.mark.parametrize("head_size", [0, 25, MAX_HEAD])
def test_frames_of_every_size_arrive_whole_and_in_order(head_size):
    frames = make_frames(EDGES + EDGES[::-1], head_size)
    assert drain(receiver_of(encrypt(frames))) == frames


def test_a_frame_of_up_to_one_piece_takes_one_inner_send():
    assert [len(encrypt(make_frames([size]))) for size in EDGES] == [1, 1, 1, 1, 1, 1, 2, 2]


@each_shape
def test_a_payload_is_aligned_and_stays_lent_until_it_is_released(size):
    frames = make_frames([size, size])
    link = receiver_of(encrypt(frames))
    for frame in frames:
        head, payload = link.peek()
        assert link.peek() == (head, payload) == frame
        assert type(head) is bytes and np.asarray(payload).ctypes.data % 16 == 0
        link.release()
    assert link.peek() is None


def test_the_inner_link_never_gets_the_same_object_with_other_bytes():
    given, wire = [], Wire()
    wire.send = lambda head, payload: given.append(payload) or True
    send_all(EncryptedLink(wire, ONWARD, BACK), make_frames(EDGES * 2))
    assert len({id(each) for each in given}) == len(given)


@pytest.mark.parametrize("room", [0, 1, 2])
def test_a_large_payload_is_not_copied_even_if_it_must_wait(room):
    ((head, payload),) = frames = make_frames([MAX_PAYLOAD])
    receiver, sender = receiver_of(encrypt(frames)), EncryptedLink(wire := Wire(), ONWARD, BACK)
    answers = iter([True] * room + [False])
    wire.send = lambda head, payload: next(answers)
    tracemalloc.start()
    try:
        assert sender.send(head, memoryview(payload)) and receiver.peek()
        assert tracemalloc.get_traced_memory()[1] < PIECE / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("size", "room"), [(100, 0), (MAX_PAYLOAD, 0), (MAX_PAYLOAD, 1)])
def test_a_frame_that_meets_back_pressure_is_finished_before_another_is_taken(size, room):
    first, second = frames = make_frames([size, size])
    link = EncryptedLink(wire := Wire(), ONWARD, BACK)
    wire.room, memory = room, bytearray(first[1])
    assert link.send(first[0], memoryview(memory))
    memory.clear()  # It would raise if the link still had a view.
    while link.backlog:
        assert not link.writable() and not link.send(second[0], memoryview(second[1]))
        wire.room = 1
        link.writable()
    wire.room = 2
    send_all(link, [second])
    assert not link.backlog and drain(receiver_of(wire.sent)) == frames


def test_a_frame_is_not_taken_while_the_inner_link_is_stuck_with_a_backlog():
    link = EncryptedLink(wire := Wire(), ONWARD, BACK)
    wire.room, wire.backlog = 0, True
    assert link.backlog and not link.send(b"refused", memoryview(b""))
    wire.room, wire.backlog = 1, False
    send_all(link, frames := make_frames([5]))
    assert drain(receiver_of(wire.sent)) == frames


async def test_frames_cross_a_stream_that_buffers_nothing_in_both_directions(three_records_per_key):
    frames = make_frames(random.Random(0).choices(EDGES, k=30))

    async def write(link):
        for head, payload in frames:
            while not link.send(head, memoryview(payload)):
                await link.wait_writable()
        while not link.writable() or link.backlog:
            await link.wait_writable()

    async def run(stream, dialed):
        secrets = await exchange_secrets(stream, dialed=dialed)
        link, shown = EncryptedLink(StreamLink(stream), *secrets), []
        nursery.start_soon(write, link)
        while len(drain(link, shown)) < len(frames):
            await link.wait_readable()
        assert shown == frames

    async with trio.open_nursery() as nursery:
        for stream, dialed in zip(lockstep_stream_pair(), (True, False), strict=True):
            nursery.start_soon(run, stream, dialed)


async def test_a_reader_does_not_sleep_on_a_frame_that_is_already_decrypted():
    link = receiver_of(encrypt(make_frames([5])))
    assert link.peek()
    with assert_checkpoints():
        await link.wait_readable()  # A `Wire` cannot wait, so to ask it would raise.


def test_a_link_that_ends_in_the_middle_of_a_frame_has_ended_and_shows_none_of_it():
    frames, shown = make_frames([5, MAX_PAYLOAD]), []
    with pytest.raises(EOFError):
        drain(receiver_of(encrypt(frames)[:-1], ended=True), shown)
    assert shown == frames[:1]


# Tampering


def test_every_changed_bit_of_a_small_frame_is_refused():
    frames = make_frames([20, 20, 20])
    before, (sizes, record), after = encrypt(frames)
    changed = [(flip(sizes, bit), record) for bit in range(8 * len(sizes))]
    changed += [(sizes, flip(record, bit)) for bit in range(8 * len(record))]
    for each in changed:
        assert shown_before_refusal(receiver_of([before, each, after])) == frames[:1]


@pytest.mark.parametrize("index", [0, 1])
def test_a_changed_bit_in_any_part_of_a_large_frame_is_refused(index):
    sound = encrypt(make_frames([MAX_PAYLOAD, 5]))
    sizes, data = sound[index]
    places = {0, PIECE - 1, PIECE, PIECE + TAG - 1, len(data) - TAG - 1, len(data) - 1}
    changed = [(flip(sizes, bit), data) for bit in range(8 * len(sizes))]
    changed += [(sizes, flip(data, 8 * place)) for place in places]
    for each in changed:
        assert not shown_before_refusal(receiver_of([*sound[:index], each, *sound[index + 1 :]]))


def test_the_border_between_head_and_payload_cannot_be_moved():
    ((_, record),) = encrypt([(b"head", b"payload")])
    assert not shown_before_refusal(receiver_of([(struct.pack("<II", 5, 6), record)]))


TAMPERING = {
    "replayed": lambda one, other: [one, one, other],
    "reordered": lambda one, other: [other, one],
    "dropped": lambda one, other: [other],
    "cut by a byte": lambda one, other: [(one[0], one[1][:-1]), other],
    "cut by its tag": lambda one, other: [(one[0], one[1][:-TAG]), other],
    "cut to nothing": lambda one, other: [(one[0], b""), other],
    "cut in its sizes": lambda one, other: [(one[0][:-1], one[1]), other],
    "lengthened": lambda one, other: [(one[0], one[1] + b"\0"), other],
    "joined to the next": lambda one, other: [(one[0], one[1] + other[1])],
}


@each_shape
@pytest.mark.parametrize("how", TAMPERING)
def test_a_record_out_of_its_place_or_shape_is_refused(three_records_per_key, how, size):
    frames = make_frames([size] * 5)
    sound = encrypt(frames)
    for index in range(len(sound) - 1):  # So also on either side of a key update.
        changed = [*sound[:index], *TAMPERING[how](*sound[index : index + 2]), *sound[index + 2 :]]
        intact = (index + (how == "replayed")) * len(frames) // len(sound)
        assert shown_before_refusal(receiver_of(changed)) == frames[:intact]


def test_a_record_cannot_stand_in_for_the_one_with_its_count_under_another_key(
    three_records_per_key,
):
    frames = make_frames([5] * 7)
    sound = encrypt(frames)
    for stand_in in (sound[0], sound[6]):
        assert shown_before_refusal(receiver_of([*sound[:3], stand_in])) == frames[:3]


@each_shape
def test_a_record_that_is_reflected_to_its_sender_is_refused(size):
    link = EncryptedLink(wire := Wire(), ONWARD, BACK)
    wire.arrived = wire.sent
    send_all(link, make_frames([size]))
    assert not shown_before_refusal(link)


def test_a_frame_cannot_be_completed_by_another_even_by_a_holder_of_the_secret():
    first_piece = encrypt(make_frames([MAX_PAYLOAD]))[0]
    for size in (5, PIECE):
        second_frame = encrypt(make_frames([5, size]))[1]  # It has the nonce that is due.
        assert not shown_before_refusal(receiver_of([first_piece, second_frame]))


async def test_damage_to_the_inner_links_own_framing_is_reported_as_a_change():
    near, far = trio.testing.memory_stream_pair()
    await near.send_all(b"\xff" * 16)
    link = EncryptedLink(StreamLink(far), BACK, ONWARD)
    await link.wait_readable()
    assert not shown_before_refusal(link)


# Keys


async def test_each_direction_of_each_link_has_a_secret_of_its_own():
    secrets = {True: [], False: []}

    async def run(stream, dialed):
        secrets[dialed].append(await exchange_secrets(stream, dialed=dialed))

    for _ in range(3):
        async with trio.open_nursery() as nursery:
            for stream, dialed in zip(lockstep_stream_pair(), secrets, strict=True):
                nursery.start_soon(run, stream, dialed)
    assert secrets[True] == [pair[::-1] for pair in secrets[False]]
    assert len({secret for pair in secrets[True] for secret in pair}) == 6


def test_keys_are_updated_in_both_directions_and_no_nonce_is_used_twice(
    three_records_per_key, monkeypatch
):
    nonces = {}

    class Spy:
        def __init__(self, key):
            self._key, self._real = key, AESGCM(key)
            self.decrypt_into = self._real.decrypt_into

        def __getattr__(self, method):
            def note(nonce, *rest):
                nonces.setdefault(self._key, []).append(nonce)
                return getattr(self._real, method)(nonce, *rest)

            return note

    monkeypatch.setattr(records, "AESGCM", Spy)
    dice, wires = random.Random(0), (Wire(), Wire())
    wires[0].arrived, wires[1].arrived = wires[1].sent, wires[0].sent
    links = EncryptedLink(wires[0], ONWARD, BACK), EncryptedLink(wires[1], BACK, ONWARD)
    sent = [], []
    for head, payload in make_frames(dice.choices(EDGES, k=100)):
        side = dice.randrange(2)
        wires[side].room = dice.randrange(3)
        if links[side].send(head, memoryview(payload)):
            sent[side].append((head, payload))
    for side in (0, 1):
        wires[side].room = 3
        assert links[side].writable()
        assert drain(links[1 - side]) == sent[side] and len(sent[side]) > 20
    assert len(nonces) > 20
    assert all(len(set(used)) == len(used) <= 3 for used in nonces.values())


# The format


def decode_by_the_page(secret, inner_frames, records_per_key):
    """Follows "Records" in docs/wire-format.md, and shares no code with the link."""
    count = 0

    def expand(label, size):
        info = bytes([0, size, 6 + len(label)]) + b"tls13 " + label + b"\0"
        return hmac.digest(secret, info + b"\1", "sha256")[:size]  # HKDF-Expand, for one block.

    def decrypt(record, sizes):
        nonlocal secret, count
        if count == records_per_key:
            secret, count = expand(b"traffic upd", 32), 0
        nonce = bytes(a ^ b for a, b in zip(expand(b"iv", 12), count.to_bytes(12), strict=True))
        count += 1
        gcm = Cipher(algorithms.AES(expand(b"key", 16)), modes.GCM(nonce, record[-TAG:]))
        decryptor = gcm.decryptor()
        decryptor.authenticate_additional_data(sizes)
        return decryptor.update(record[:-TAG]) + decryptor.finalize()

    payload = b""
    for sizes, data in inner_frames:
        head_size, size = struct.unpack("<II", sizes)
        if size <= SMALL:
            plaintext = decrypt(data, sizes)
            assert len(plaintext) == size + head_size
            yield plaintext[size:], plaintext[:size]
            continue
        stop = min(PIECE, size - len(payload)) + TAG
        payload += decrypt(data[:stop], sizes)
        assert len(data) == stop + (head_size + TAG) * (len(payload) == size)
        if len(payload) == size:
            yield decrypt(data[stop:], sizes), payload
            payload = b""


def test_a_decoder_that_follows_the_page_reads_every_shape_of_frame(three_records_per_key):
    frames = [each for size in (0, 25, MAX_HEAD) for each in make_frames(EDGES, size)]
    assert list(decode_by_the_page(ONWARD, encrypt(frames), 3)) == frames


def test_a_decoder_that_follows_the_page_updates_its_key_at_the_same_record():
    frames = [(b"head", b"payload")] * (RECORDS_PER_KEY + 2)
    assert list(decode_by_the_page(ONWARD, encrypt(frames), RECORDS_PER_KEY)) == frames
