"""The link of `tcp` beside `Framer`, whose format it must read and write."""

import random
import socket
from contextlib import contextmanager, suppress

import pytest

from nexus_trio._errors import ProtocolError
from nexus_trio.lowlevel import MAX_HEAD, MAX_PAYLOAD, Framer

NOISE = memoryview(random.Random(0).randbytes(2 * MAX_PAYLOAD))


@pytest.fixture
def open_link(c_module):
    """Gives a link, and the socket at its other end."""
    frames = c_module("nexus_transports.tcp._frames")

    @contextmanager
    def open_link():
        near, far = socket.socketpair()
        with near, far:
            near.setblocking(False)
            far.setblocking(False)
            yield frames.Socket(near.fileno()), far

    return open_link


def random_frames(dice, count, sizes):
    heads = [dice.randbytes(dice.choice([0, 7, 8, 9, 25, MAX_HEAD])) for _ in range(count)]
    return [(head, bytes(NOISE[dice.randrange(999) :][: dice.choice(sizes)])) for head in heads]


def encode(frames):
    return b"".join(Framer.prefix(head, payload) + payload for head, payload in frames)


def drain(link, frames):
    while (frame := link.peek()) is not None:
        frames.append((frame[0], bytes(frame[1])))
        link.release()


def test_it_writes_and_reads_the_format_however_the_socket_cuts_it(open_link):
    dice = random.Random(0)
    frames = random_frames(dice, 100, [0, 1, 2048, 2049, 16_384, 100_000, MAX_PAYLOAD])
    unsent, written, echoed, arrived, backlogs = list(frames), bytearray(), 0, [], 0
    with open_link() as (link, far):
        while len(arrived) < len(frames):
            if unsent and link.send(unsent[0][0], memoryview(unsent[0][1])):
                del unsent[0]
            backlogs += not link.writable()
            with suppress(BlockingIOError):
                written += far.recv(dice.choice([1, 5, 3000, 300_000]))
            with suppress(BlockingIOError):
                echoed += far.send(written[echoed : echoed + dice.choice([1, 7, 9000, 300_000])])
            drain(link, arrived)
    is_same = written == encode(frames) and arrived == frames
    assert is_same and backlogs


def test_damaged_bytes_give_the_frames_that_a_framer_finds_and_then_an_error(open_link):
    dice, corrupt = random.Random(0), 0
    sound = encode([(b"head", b"payload"), (b"", b""), (b"h" * 25, bytes(100))])
    for _ in range(1500):
        data = bytearray(sound[: dice.choice([len(sound), dice.randrange(1, len(sound))])])
        for _ in range(dice.randrange(4)):
            data[dice.randrange(min(len(data), 50))] = dice.choice([0, 1, 8, 9, 128, 255])
        framer, expected, found, error = Framer(), [], [], EOFError
        framer.space()[: len(data)] = data
        framer.fill(len(data))
        try:
            drain(framer, expected)
        except ProtocolError:
            error = ConnectionError
            corrupt += 1
        with open_link() as (link, far):
            far.sendall(data)
            far.close()
            with pytest.raises(error):
                drain(link, found)
        assert found == expected
    assert corrupt > 100


def test_a_payload_outlives_its_closed_link(open_link):
    with open_link() as (link, far):
        far.sendall(encode([(b"h", b"payload")]))
        payload = link.peek()[1]
        link.close()
        assert payload == b"payload"
        with pytest.raises(ValueError, match="closed"):
            link.peek()
