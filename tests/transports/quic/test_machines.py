"""Two machines face to face, on every pair of libraries, with no socket and their own clock."""

import random

import pytest

from nexus_transports.quic import _machine
from support.quic_libraries import PAIRS, client, machine, needs_qh3, server

ADDRESS = ("127.0.0.1", 1)
NOISE = random.Random(0).randbytes(300_000)
SIZE = 1472


class Pair:
    """`path` takes what one end sends at once, and returns what arrives."""

    def __init__(self, libraries, size=SIZE, **settings):
        dialer, listener = libraries
        self.now, self.path = 1.0, list
        self.received, self.endings, self.frames = bytearray(), [], 0
        self.near = machine(dialer).dial(
            client(dialer, **settings), 1, "localhost", ADDRESS, self.now
        )
        first, *rest = self.near.outgoing(self.now)
        self.far = machine(listener).answer(
            server(listener, **settings), 1, first, ADDRESS, self.now
        )
        self.far.receive(rest, ADDRESS, self.now)
        self.size = size
        for end in (self.near, self.far):
            end.find_datagram_size(lambda: size)

    def open_stream(self):
        self.run(lambda: self.near.datagram_size == self.far.datagram_size == self.size)
        stream = self.near.open_stream()
        self.run(lambda: self.far.peer_streams)
        return stream

    def step(self):
        for source, sink in [(self.near, self.far), (self.far, self.near)]:
            self.now += 0.002
            source.run_timers(self.now)
            sent = [*source.outgoing(self.now), *source.pings(self.now)]
            sink.receive(self.path(sent), ADDRESS, self.now)
        for _, data, is_last in self.far.arrivals():
            self.frames += 1
            if not self.endings:
                self.received += data or b""
                self.endings += ["reset" if data is None else "end"] * is_last

    def run(self, done):
        for _ in range(20_000):
            if done():
                return
            self.step()
        pytest.fail("it makes no progress")


@pytest.fixture(params=PAIRS)
def libraries(request):
    return request.param


def rough(seed):
    """A path that loses, repeats, damages and holds back datagrams, singly and in bursts."""
    dice, held, turn = random.Random(seed), ([], []), 0

    def path(datagrams):
        nonlocal turn
        turn = 1 - turn
        late, arrived = held[turn][:], []
        held[turn].clear()
        for datagram in datagrams if dice.random() > 0.05 else []:
            if (throw := dice.random()) < 0.01:
                held[turn].append(datagram)
            elif throw < 0.02:
                arrived.append(datagram[:-1] + bytes([datagram[-1] ^ 1]))
            elif throw > 0.03:
                arrived += [datagram] * (1 + (throw > 0.99))
        return arrived + late

    return path


@pytest.mark.parametrize("seed", range(3))
def test_a_stream_crosses_a_rough_path_and_leaves_nothing_in_flight(monkeypatch, libraries, seed):
    monkeypatch.setattr(_machine, "PACKETS_PER_KEY", 60)
    pair = Pair(libraries)
    stream, near = pair.open_stream(), pair.near
    assert near.channel_binding == pair.far.channel_binding
    pair.path = rough(seed)
    near.send_stream_data(stream, NOISE, end_stream=True)
    pair.run(lambda: not near.undelivered())
    assert (pair.received, pair.endings) == (NOISE, ["end"])
    assert near._key_since
    pair.path = list
    pair.run(lambda: not near._loss.bytes_in_flight)
    assert near._spaces[near._one_rtt].ack_eliciting_in_flight == 0


def test_a_few_small_sends_leave_at_once_and_a_large_one_is_paced(libraries):
    pair = Pair(libraries)
    stream, near = pair.open_stream(), pair.near
    near.send_stream_data(stream, NOISE)  # It opens the congestion window.
    pair.run(lambda: not near._loss.bytes_in_flight and not near.undelivered())
    for _ in range(100):
        near.send_stream_data(stream, b"a word")
        near.outgoing(pair.now)
        assert not near.unsent(stream)
    near._loss._rtt_smoothed = 0.05  # On a short path, qh3's runs fill the window in one burst.
    near.send_stream_data(stream, NOISE)
    assert 0 < sum(map(len, near.outgoing(pair.now + 1))) < near._loss.congestion_window / 2


@pytest.mark.parametrize("ending", ["end", "reset"])
def test_a_lost_ending_is_sent_again(libraries, ending):
    pair = Pair(libraries)
    stream, near = pair.open_stream(), pair.near
    near.send_stream_data(stream, NOISE if ending == "reset" else b"all")
    pair.step()
    if ending == "reset":
        near.reset_stream(stream, 0)
    else:
        near.send_stream_data(stream, b"", end_stream=True)
    assert near.outgoing(pair.now + 0.001)  # These are lost.
    pair.run(lambda: pair.endings)
    assert pair.endings == [ending]
    assert not near.is_closing() and not pair.far.is_closing()


def test_the_peer_learns_of_new_keys_though_the_first_packet_with_them_is_lost(
    monkeypatch, libraries
):
    pair = Pair(libraries)
    stream, far = pair.open_stream(), pair.far
    for _ in range(20):
        pair.step()
    far.keep_alive()
    pair.run(lambda: not far._ping_due and not far._loss.bytes_in_flight)
    pair.near.send_stream_data(stream, b"a")
    far.receive(pair.near.outgoing(pair.now + 0.001), ADDRESS, pair.now)
    with monkeypatch.context() as patch:
        patch.setattr(_machine, "PACKETS_PER_KEY", 1)
        pair.now += 1
        assert far.outgoing(pair.now)  # It only acknowledges, so nothing would send it again.
    pair.near.send_stream_data(stream, b"b")
    pair.run(lambda: pair.received == b"ab" and not pair.near.undelivered())


def test_datagrams_are_large_again_soon_after_the_peer_has_computed(libraries):
    pair = Pair(libraries, size=9000)
    stream, near, queued = pair.open_stream(), pair.near, []
    near.send_stream_data(stream, NOISE)
    for _ in range(300):  # For 3 s, what is sent only waits in the peer's socket.
        pair.now += 0.01
        near.run_timers(pair.now)
        queued += [*near.outgoing(pair.now), *near.pings(pair.now)]
    pair.far.receive(queued, ADDRESS, pair.now)
    pair.run(lambda: not near.undelivered())
    assert near.datagram_size == 9000


def test_a_window_moves_only_when_it_is_told_to(libraries):
    pair = Pair(libraries, max_stream_data=20_000)
    pair.near.send_stream_data(stream := pair.open_stream(), NOISE)
    for limit in (20_000, 50_000):  # The second comes when the sender has long been held up.
        pair.far.allow(stream, limit)
        for _ in range(100):
            pair.step()
        assert pair.received == NOISE[:limit]


def test_a_peer_that_ignores_its_window_is_cut_off(libraries):
    pair = Pair(libraries, max_stream_data=20_000)
    stream = pair.open_stream()
    pair.near._streams[stream].max_stream_data_remote = len(NOISE)
    pair.near.send_stream_data(stream, NOISE)
    pair.run(pair.far.is_closing)
    assert "code 0x3" in str(pair.far.ending())  # FLOW_CONTROL_ERROR
    assert len(pair.received) <= 20_000


def test_a_tls_message_of_megabytes_is_not_waited_for(libraries):
    pair = Pair(libraries)
    pair.open_stream()
    pair.near._crypto_streams[pair.near._one_rtt].sender.write(b"\x04\xff\xff\xff")
    pair.run(pair.far.is_closing)
    assert "too large" in str(pair.far.ending())


def test_pieces_of_a_real_datagram_harm_nothing(libraries):
    pair = Pair(libraries)
    pair.near.send_stream_data(pair.open_stream(), NOISE[:20_000], end_stream=True)
    cuts = [*range(50), 1199, 1200]
    pair.path = lambda sent: [each[:cut] for each in sent[:1] for cut in cuts] + sent
    pair.run(lambda: pair.endings)
    assert pair.received == NOISE[:20_000]


@needs_qh3
def test_qh3_takes_bulk_data_in_runs():
    """Its speed rests on that, and it would work without."""
    pair = Pair(("qh3", "qh3"))
    pair.near.send_stream_data(pair.open_stream(), NOISE * 3, end_stream=True)
    pair.run(lambda: pair.endings)
    assert pair.received == NOISE * 3
    assert pair.frames < len(pair.received) / SIZE / 10


@needs_qh3
def test_qh3_neither_asks_for_a_compressed_certificate_nor_expands_one(monkeypatch):
    from qh3 import tls

    monkeypatch.setattr(tls, "_brotli", object())
    context = Pair(("qh3", "qh3")).near.tls
    assert context._compress_certificate_algorithms is None
    context.state = tls.State.CLIENT_EXPECT_CERTIFICATE_REQUEST_OR_CERTIFICATE
    with pytest.raises(tls.AlertBadCertificate, match="not asked for"):
        context.handle_message(bytes([tls.HandshakeType.COMPRESSED_CERTIFICATE, 0, 0, 0]), {})


@needs_qh3
def test_a_congestion_window_below_one_datagram_does_not_stop_a_stream():
    """qh3 works its window out from estimates that it made for the smallest datagrams."""
    pair = Pair(("qh3", "qh3"), size=16_383)
    stream, near = pair.open_stream(), pair.near
    pair.run(lambda: not near._loss.bytes_in_flight)
    near._loss._cc.congestion_window = 12_000
    near.send_stream_data(stream, NOISE, end_stream=True)
    pair.run(lambda: not near.undelivered())
    assert pair.received == NOISE
