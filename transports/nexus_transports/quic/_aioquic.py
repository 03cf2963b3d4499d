"""aioquic's state machine, with what it lacks. No I/O.

This is the only module that imports aioquic, and so the only one that uses its private names.
tests/transports/test_quic_parts.py fails if one of them goes.
"""

import dataclasses
import datetime
import hmac
import ssl
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from aioquic.buffer import Buffer  # type: ignore[attr-defined]
from aioquic.quic import events
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection, QuicConnectionState, QuicReceiveContext
from aioquic.quic.packet import QuicErrorCode, QuicFrameType, QuicPacketType, pull_quic_header
from aioquic.quic.packet_builder import QuicDeliveryState, QuicPacketBuilder, QuicSentPacket
from aioquic.quic.rangeset import RangeSet
from aioquic.quic.recovery import QuicPacketRecovery, QuicPacketSpace
from aioquic.quic.stream import QuicStream
from aioquic.tls import CipherSuite, Direction, Epoch
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ed25519

from ._sizing import SMALLEST, Sizer

PACKETS_PER_KEY = 2**22  # Half of what AES-GCM may protect: RFC 9001, section 6.6.

# aioquic sends 16 bits of a packet's number, so a peer that misses 2**15 can never read another.
_MAX_PACKETS_IN_FLIGHT = 2**13
_MAX_CONGESTION_WINDOW = 8 * 2**20  # aioquic's grows for as long as nothing is lost.
_MAX_QUEUEING = 0.05
_MAX_GAPS = 64  # In what has come of a stream. With more, aioquic may end the connection.

# aioquic may do nothing at the very time of a timer, and a test's clock would then never move on.
_INSTANT = 1e-6


def anonymous_configuration(*, is_client: bool, **settings: Any) -> QuicConfiguration:
    """TLS that proves nobody's identity. That is left to a proof over `channel_binding`."""
    configuration = QuicConfiguration(is_client=is_client, verify_mode=ssl.CERT_NONE, **settings)
    if not is_client:
        key = configuration.private_key = ed25519.Ed25519PrivateKey.generate()
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "anonymous")])
        start, end = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, start, end)
        configuration.certificate = builder.sign(key, None)
    return configuration


class _NoRoomForGap(Exception):
    """Leaves a packet unacknowledged, so that it is sent again."""


class _Recovery(QuicPacketRecovery):
    """Loss recovery that tells of acknowledgements and losses, and allows for busy processes."""

    on_acknowledged: Callable[[RangeSet], None]
    on_lost: Callable[[int], None]

    def on_ack_received(
        self, *, ack_rangeset: RangeSet, ack_delay: float, now: float, space: QuicPacketSpace
    ) -> None:
        super().on_ack_received(
            ack_rangeset=ack_rangeset, ack_delay=ack_delay, now=now, space=space
        )
        self._cc.congestion_window = min(self._cc.congestion_window, _MAX_CONGESTION_WINDOW)
        # If either process computes for a minute, that looks like a round trip of a minute. Pacing
        # and retransmission would crawl for long afterwards, so the estimate has a limit.
        longest = 2 * self._rtt_min + _MAX_QUEUEING
        self._rtt_latest = min(self._rtt_latest, longest)
        self._rtt_variance = min(self._rtt_variance, longest / 2)
        if self._rtt_smoothed > longest:
            self._rtt_smoothed = longest
            self._pacer.update_rate(self._cc.congestion_window, longest)
        if space.is_application_data:
            self.on_acknowledged(ack_rangeset)

    def _on_packets_lost(self, *, packets: Iterable[QuicSentPacket], **rest: Any) -> None:
        packets = list(packets)
        for packet in packets:
            self.on_lost(packet.sent_bytes)
        super()._on_packets_lost(packets=packets, **rest)

    def resize(self, size: int) -> None:
        self._pacer._max_datagram_size = size
        self._cc._max_datagram_size = size  # type: ignore[attr-defined]
        self._cc.congestion_window = max(self._cc.congestion_window, 4 * size)


class Machine(QuicConnection):
    """One connection, with bidirectional streams whose windows move only when they are told to."""

    _loss: _Recovery

    def __init__(
        self,
        configuration: QuicConfiguration,
        sizer: Sizer,
        max_streams: int,
        original_id: bytes | None = None,
    ) -> None:
        is_client = original_id is None
        configuration = dataclasses.replace(
            configuration,
            is_client=is_client,
            max_datagram_size=SMALLEST,
            migrate_to_preferred_address=False,
        )
        super().__init__(
            configuration=configuration, original_destination_connection_id=original_id
        )
        self.sizer = sizer
        self._loss = _Recovery(
            congestion_control_algorithm=configuration.congestion_control_algorithm,
            initial_rtt=configuration.initial_rtt,
            max_datagram_size=SMALLEST,
            peer_completed_address_validation=not is_client,
            quic_logger=self._quic_logger,
            send_probe=self._send_probe,
            logger=self._logger,
        )
        self._loss.on_acknowledged = self._judge_probe
        self._loss.on_lost = sizer.datagram_lost
        self._stream_allowance = max_streams
        self._local_max_streams_bidi.value = self._local_max_streams_bidi.sent = max_streams
        self._local_max_streams_uni.value = self._local_max_streams_uni.sent = 0
        self._secrets: dict[bool, bytes] = {}  # By whether the client sends with it.
        self._probe: tuple[int, int] | None = None  # The packet's number, and its size.
        self._ping_due = False
        self._next_key_at = PACKETS_PER_KEY

    @classmethod
    def dial(
        cls,
        configuration: QuicConfiguration,
        sizer: Sizer,
        max_streams: int,
        host: str,
        address: Any,
        now: float,
    ) -> "Machine":
        name = configuration.server_name or host
        machine = cls(dataclasses.replace(configuration, server_name=name), sizer, max_streams)
        machine.connect(address, now)
        return machine

    @classmethod
    def answer(
        cls,
        configuration: QuicConfiguration,
        sizer: Sizer,
        max_streams: int,
        datagram: bytes,
        address: Any,
        now: float,
    ) -> "Machine | None":
        """The server's end of the connection that `datagram` opens, if it opens one."""
        try:
            header = pull_quic_header(Buffer(data=datagram), configuration.connection_id_length)
        except ValueError:
            return None
        if header.packet_type != QuicPacketType.INITIAL:
            return None
        machine = cls(configuration, sizer, max_streams, header.destination_cid)
        machine.receive_datagram(datagram, address, now)
        return None if machine._state == QuicConnectionState.FIRSTFLIGHT else machine

    # The connection

    @property
    def established(self) -> bool:
        return self._handshake_complete

    @property
    def channel_binding(self) -> bytes:
        """aioquic has no TLS exporter, so this comes from the secrets next to the exporter's."""
        return hmac.digest(self._secrets[True] + self._secrets[False], b"channel binding", "sha256")

    def _update_traffic_key(
        self, direction: Direction, epoch: Epoch, cipher_suite: CipherSuite, secret: bytes
    ) -> None:
        if epoch == Epoch.ONE_RTT:
            self._secrets[self._is_client == (direction == Direction.ENCRYPT)] = secret
        super()._update_traffic_key(direction, epoch, cipher_suite, secret)

    def refuse(self, reason: str) -> None:
        self.close(QuicErrorCode.CONNECTION_REFUSED, QuicFrameType.PADDING, reason)

    def ending(self) -> OSError:
        """Why it `is_closing`. aioquic's own event comes three timeouts later."""
        assert self._close_event is not None
        code, reason = self._close_event.error_code, self._close_event.reason_phrase
        if code == QuicErrorCode.NO_ERROR and not reason:
            return ConnectionResetError("the other end has closed the QUIC connection")
        refused = code == QuicErrorCode.CONNECTION_REFUSED
        return (ConnectionRefusedError if refused else ConnectionAbortedError)(
            f"the QUIC connection has ended with code {code:#x}: {reason[:200]!r}"
        )

    def acknowledge_now(self, now: float) -> None:
        space = self._spaces.get(Epoch.ONE_RTT)
        if space is not None and space.ack_at is not None:
            space.ack_at = min(space.ack_at, now - _INSTANT)

    def run_timers(self, now: float) -> None:
        if (timer := self.get_timer()) is not None and timer <= now:
            self.handle_timer(now + _INSTANT)

    def keep_alive(self) -> None:
        self._ping_due = True

    def outgoing(self, now: float) -> list[bytes]:
        """The datagrams to send now: at most the few that aioquic's pacer allows in a burst."""
        if self._max_datagram_size != self.sizer.size:
            self._max_datagram_size = self.sizer.size
            self._loss.resize(self.sizer.size)
        if self._packet_number >= self._next_key_at:
            self._next_key_at = self._packet_number + PACKETS_PER_KEY
            self.request_key_update()
        if (space := self._spaces.get(Epoch.ONE_RTT)) is not None and space.ack_at == now:
            self.acknowledge_now(now)
        datagrams = [datagram for datagram, _ in self.datagrams_to_send(now)]
        if self._handshake_confirmed and not self.is_closing():
            if self._probe is None and (size := self.sizer.next_probe(now)):
                datagrams.append(self._write_probe(size))
            if self._ping_due:
                datagrams.append(self._write_bare_ping(now))
        return datagrams

    # Probes. Loss recovery does not know of them, so a lost one is not taken for congestion, and
    # one that a busy peer has yet to read is not taken for lost. A small ping follows each, and the
    # acknowledgement of that shows whether the probe has arrived.

    def _write_probe(self, size: int) -> bytes:
        self._probe = (self._packet_number, size)
        self._ping_due = True
        builder = self._start_packet(size)
        builder.start_frame(QuicFrameType.PING).push_bytes(bytes(builder.remaining_buffer_space))
        (datagram,), _ = builder.flush()
        self._packet_number = builder.packet_number
        return datagram

    def _write_bare_ping(self, now: float) -> bytes:
        """aioquic's own ping waits for the congestion window, and shares a datagram with data."""
        self._ping_due = False
        builder = self._start_packet(SMALLEST)
        builder.start_frame(QuicFrameType.PING, handler=self._on_bare_ping_delivery)
        return self._flush_builder(builder, self._network_paths[0], self._peer_cid.cid, now)[0][0]

    def _start_packet(self, size: int) -> QuicPacketBuilder:
        assert self._version is not None
        builder = QuicPacketBuilder(
            host_cid=self.host_cid,
            peer_cid=self._peer_cid.cid,
            version=self._version,
            is_client=self._is_client,
            max_datagram_size=size,
            packet_number=self._packet_number,
            spin_bit=self._spin_bit,
        )
        builder.start_packet(QuicPacketType.ONE_RTT, self._cryptos[Epoch.ONE_RTT])
        return builder

    def _on_bare_ping_delivery(self, delivery: QuicDeliveryState) -> None:
        if delivery == QuicDeliveryState.LOST and self._probe is not None:
            self._ping_due = True

    def _judge_probe(self, acknowledged: RangeSet) -> None:
        if self._probe is not None and acknowledged.stop > self._probe[0]:
            (number, size), self._probe = self._probe, None
            (self.sizer.probe_arrived if number in acknowledged else self.sizer.probe_lost)(size)

    # Streams

    def can_open_stream(self) -> bool:
        return self.get_next_available_stream_id() // 4 < self._remote_max_streams_bidi

    def open_stream(self) -> int:
        stream_id = self.get_next_available_stream_id()
        # Repeating its window makes it known to the peer before any data: RFC 9000, section 3.2.
        self._get_or_create_stream_for_send(stream_id).max_stream_data_local_sent = 0
        return stream_id

    @property
    def peer_streams(self) -> int:
        """How many streams the peer has opened so far."""
        return self._local_max_streams_bidi.used

    def peer_stream_id(self, index: int) -> int:
        return 4 * index + self._is_client

    def stream_closed(self, stream_id: int) -> None:
        """If it was the peer's, the peer may open another."""
        if stream_id % 4 == self._is_client:
            self._stream_allowance += 1

    def arrivals(self) -> Iterator[tuple[int, bytes | None, bool]]:
        """What has come: the stream, the bytes or None for a reset, and whether that is its end."""
        while (event := self.next_event()) is not None:
            if isinstance(event, events.StreamDataReceived):
                yield event.stream_id, event.data, event.end_stream
            elif isinstance(event, events.StreamReset):
                yield event.stream_id, None, True

    def allow(self, stream_id: int, offset: int) -> None:
        """Let the peer send up to `offset`."""
        if (stream := self._streams.get(stream_id)) is not None:
            stream.max_stream_data_local = offset

    def allowed(self, stream_id: int) -> int:
        """How many more bytes the peer's window has room for."""
        stream = self._streams.get(stream_id)
        return 0 if stream is None else stream.max_stream_data_remote - stream.sender._buffer_stop

    def unsent(self, stream_id: int) -> int:
        """The bytes from the first that has to be sent, or sent again, to the last."""
        stream = self._streams.get(stream_id)
        return 0 if stream is None else stream.sender._buffer_stop - stream.sender.next_offset

    def unacknowledged(self, stream_id: int) -> int:
        """The bytes from the first that the peer has not acknowledged to the last."""
        stream = self._streams.get(stream_id)
        return 0 if stream is None else stream.sender._buffer_stop - stream.sender._buffer_start

    def undelivered(self) -> int:
        """All that the peer still wants and has not acknowledged. A stream's end counts as one."""
        return sum(
            self.unacknowledged(stream_id) + stream.sender.is_ended
            for stream_id, stream in self._streams.items()
            if not stream.sender.is_finished and stream.sender.reset_reliable_size is None
        )

    # Many small sends on a lossy path leave more gaps than aioquic allows. A packet that would add
    # one too many is dropped instead. The data that fills the first gap is always taken.

    def receive_datagram(self, data: bytes, addr: Any, now: float) -> None:
        with suppress(_NoRoomForGap):
            super().receive_datagram(data, addr, now)

    def _handle_stream_frame(
        self, context: QuicReceiveContext, frame_type: int, buf: Buffer
    ) -> None:
        start = buf.tell()
        stream = self._streams.get(buf.pull_uint_var())
        if stream is not None and len(stream.receiver._ranges) >= _MAX_GAPS:
            offset = buf.pull_uint_var() if frame_type & 4 else 0  # RFC 9000, section 19.8.
            receiver = stream.receiver
            if offset > receiver.starting_offset() and offset - 1 not in receiver._ranges:
                raise _NoRoomForGap
        buf.seek(start)
        super()._handle_stream_frame(context, frame_type, buf)

    # aioquic raises the peer's limits as data arrives and streams end, whether or not anyone reads.

    def _write_stream_limits(
        self, builder: QuicPacketBuilder, space: QuicPacketSpace, stream: QuicStream
    ) -> None:
        if stream.max_stream_data_local_sent != stream.max_stream_data_local:
            stream.max_stream_data_local_window = 0
            super()._write_stream_limits(builder, space, stream)

    def _write_connection_limits(self, builder: QuicPacketBuilder, space: QuicPacketSpace) -> None:
        self._local_max_streams_bidi.value = self._stream_allowance
        super()._write_connection_limits(builder, space)

    def _write_stream_frame(
        self,
        builder: QuicPacketBuilder,
        space: QuicPacketSpace,
        stream: QuicStream,
        max_offset: int,
    ) -> int:
        if space.ack_eliciting_in_flight >= _MAX_PACKETS_IN_FLIGHT:
            return 0
        return super()._write_stream_frame(builder, space, stream, max_offset)
