"""A QUIC library's state machine, with what it lacks. No I/O.

qh3 began as a fork of aioquic, and before version 2 the two still share most of their insides. So
the classes here are mixed into those of either library, and `_aioquic.py` and `_qh3*.py` supply
what differs. Only these modules use a library's private names, and
tests/transports/quic/test_parts.py fails if one of them goes.
"""

import dataclasses
import datetime
import hmac
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from ._udp import SMALLEST

if TYPE_CHECKING:  # aioquic's classes stand for both libraries'.
    from aioquic.quic.configuration import QuicConfiguration
    from aioquic.quic.connection import QuicConnection as _Connection
    from aioquic.quic.events import StreamDataReceived, StreamReset
    from aioquic.quic.packet_builder import QuicPacketBuilder
    from aioquic.quic.recovery import QuicPacketRecovery as _Recovery
else:
    _Connection, _Recovery = ABC, object

PACKETS_PER_KEY = 2**22  # Half of what AES-GCM may protect: RFC 9001, section 6.6.

# Both send 16 bits of a packet's number, so a peer that misses 2**15 can never read another.
MAX_PACKETS_IN_FLIGHT = 2**13
_MAX_CONGESTION_WINDOW = 8 * 2**20  # Theirs grows for as long as nothing is lost.
_MAX_QUEUEING = 0.05
_FREE_BURST = 10 * SMALLEST  # An initial window, which needs no pacing: RFC 9002, section 7.7.
_MAX_GAPS = 64  # In what has come of a stream.

# They may do nothing at the very time of a timer, and a test's clock would then never move on.
_INSTANT = 1e-6

_PADDING, _PING = 0, 1  # Frames: RFC 9000, section 19.
_NO_ERROR, _CONNECTION_REFUSED = 0, 2  # RFC 9000, section 20.1.


class NoRoomForGap(Exception):
    """Leaves a packet unacknowledged, so that it is sent again."""


class Unpaced:
    """Stands in for a library's pacer, which charges a packet of 30 bytes as much as a full one."""

    def next_send_time(self, now: float) -> None:
        pass

    def update_after_send(self, now: float) -> None:
        pass


class Recovery(_Recovery):
    """Loss recovery that allows for busy processes."""

    def on_ack_received(self, **arguments: Any) -> None:
        super().on_ack_received(**arguments)
        self._cc.congestion_window = min(self._cc.congestion_window, _MAX_CONGESTION_WINDOW)
        self._limit_round_trip()

    def _limit_round_trip(self) -> float:
        """If either process computes for a minute, that looks like a round trip of a minute. Pacing
        and retransmission would crawl for long afterwards. Returns the limit."""
        longest = 2 * self._rtt_min + _MAX_QUEUEING
        self._rtt_latest = min(self._rtt_latest, longest)
        self._rtt_variance = min(self._rtt_variance, longest / 2)
        if self._rtt_smoothed > longest:
            self._rtt_smoothed = longest
            self._pacer.update_rate(self._cc.congestion_window, longest)
        return longest


class Machine(_Connection):
    """One connection, with bidirectional streams whose windows move only when they are told to.

    Attributes:
        batch: How many datagrams to read before they are acknowledged and other tasks run.
    """

    batch: ClassVar[int]
    _configuration_class: "ClassVar[type[QuicConfiguration]]"
    _imposed: ClassVar[dict[str, Any]]  # Settings that replace the user's.
    _one_rtt: ClassVar[Any]  # The epoch that follows the handshake.
    _data_event: "ClassVar[type[StreamDataReceived]]"
    _reset_event: "ClassVar[type[StreamReset]]"
    _loss: Recovery

    def __init__(
        self,
        configuration: "QuicConfiguration",
        max_streams: int,
        original_id: bytes | None = None,
    ) -> None:
        configuration = dataclasses.replace(
            configuration,
            is_client=original_id is None,
            max_datagram_size=SMALLEST,
            **self._imposed,
        )
        super().__init__(
            configuration=configuration, original_destination_connection_id=original_id
        )
        self._loss = self._make_recovery(
            initial_rtt=configuration.initial_rtt,
            max_datagram_size=SMALLEST,
            peer_completed_address_validation=not self._is_client,
            quic_logger=self._quic_logger,
            send_probe=self._send_probe,
            logger=self._logger,
        )
        self._stream_allowance = max_streams
        self._local_max_streams_bidi.value = self._local_max_streams_bidi.sent = max_streams
        self._local_max_streams_uni.value = self._local_max_streams_uni.sent = 0
        self._secrets: dict[bool, bytes] = {}  # By whether the client sends with it.
        self._ping_due = False
        self._key_since = 0  # The number of the first packet after this end last changed keys.

    @classmethod
    def anonymous_configuration(cls, *, is_client: bool, **settings: Any) -> "QuicConfiguration":
        """TLS that proves nobody's identity. That is left to a proof over `channel_binding`."""
        configuration = cls._configuration_class(
            is_client=is_client, verify_mode=ssl.CERT_NONE, **settings
        )
        if not is_client:
            key = ec.generate_private_key(ec.SECP256R1())  # qh3's clients do not offer Ed25519.
            name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "anonymous")])
            start, end = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
            builder = x509.CertificateBuilder(name, name, key.public_key(), 1, start, end)
            cls._certify(configuration, builder.sign(key, hashes.SHA256()), key)
        return configuration

    @classmethod
    def dial(
        cls,
        configuration: "QuicConfiguration",
        max_streams: int,
        host: str,
        address: Any,
        now: float,
    ) -> Self:
        name = configuration.server_name or host
        machine = cls(dataclasses.replace(configuration, server_name=name), max_streams)
        machine.connect(address, now)
        return machine

    @classmethod
    def answer(
        cls,
        configuration: "QuicConfiguration",
        max_streams: int,
        datagram: bytes,
        address: Any,
        now: float,
    ) -> Self | None:
        """The server's end of the connection that `datagram` opens, if it opens one."""
        try:
            header = cls._read_header(datagram, configuration.connection_id_length)
        except ValueError:
            return None
        if header.packet_type.name != "INITIAL":
            return None
        machine = cls(configuration, max_streams, header.destination_cid)
        machine.receive([datagram], address, now)
        return None if machine._state.name == "FIRSTFLIGHT" else machine

    # What each library supplies

    @staticmethod
    @abstractmethod
    def _certify(
        configuration: Any, certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey
    ) -> None: ...

    @staticmethod
    @abstractmethod
    def _read_header(datagram: bytes, id_length: int) -> Any:
        """Raises `ValueError`."""

    @abstractmethod
    def _make_recovery(self, **arguments: Any) -> Recovery: ...

    @abstractmethod
    def _start_packet(self, **arguments: Any) -> "QuicPacketBuilder":
        """A builder in which a 1-RTT packet has been begun."""

    @abstractmethod
    def receive(self, datagrams: list[bytes], address: Any, now: float) -> None: ...

    @abstractmethod
    def _write_datagrams(self, now: float) -> list[bytes]: ...

    @abstractmethod
    def find_datagram_size(self, ceiling: Callable[[], int]) -> None:
        """Begin to look for the largest datagrams that the path carries, up to what `ceiling` gives
        at the time. Until this is called, they have the smallest size."""

    @abstractmethod
    def route_narrowed(self) -> None:
        """The kernel has refused a datagram for its size, or a router has."""

    # The connection

    @property
    def datagram_size(self) -> int:
        return self._max_datagram_size

    @property
    def established(self) -> bool:
        return self._handshake_complete

    @property
    def channel_binding(self) -> bytes:
        """Neither has a TLS exporter, so this comes from the secrets next to the exporter's."""
        return hmac.digest(self._secrets[True] + self._secrets[False], b"channel binding", "sha256")

    def _update_traffic_key(
        self, direction: Any, epoch: Any, cipher_suite: Any, secret: bytes
    ) -> None:
        if epoch == self._one_rtt:
            self._secrets[self._is_client == (direction.name == "ENCRYPT")] = secret
        super()._update_traffic_key(direction, epoch, cipher_suite, secret)

    def refuse(self, reason: str) -> None:
        self.close(_CONNECTION_REFUSED, _PADDING, reason)

    def ending(self) -> OSError:
        """Why it `is_closing`. The library's own event comes three timeouts later."""
        assert self._close_event is not None
        code, reason = self._close_event.error_code, self._close_event.reason_phrase
        if code == _NO_ERROR and not reason:
            return ConnectionResetError("the other end has closed the QUIC connection")
        return (ConnectionRefusedError if code == _CONNECTION_REFUSED else ConnectionAbortedError)(
            f"the QUIC connection has ended with code {code:#x}: {reason[:200]!r}"
        )

    def acknowledge_now(self, now: float) -> None:
        space = self._spaces.get(self._one_rtt)
        if space is not None and space.ack_at is not None:
            space.ack_at = min(space.ack_at, now - _INSTANT)

    def run_timers(self, now: float) -> None:
        if (timer := self.get_timer()) is not None and timer <= now:
            self.handle_timer(now + _INSTANT)

    def keep_alive(self) -> None:
        self._ping_due = True

    def outgoing(self, now: float) -> list[bytes]:
        """The datagrams to send now: at most those that pacing allows in a burst."""
        space = self._spaces[self._one_rtt]
        worn = self._packet_number - self._key_since >= PACKETS_PER_KEY
        if worn and space.largest_acked_packet >= self._key_since:  # RFC 9001, section 6.1.
            self._key_since = self._packet_number
            self.request_key_update()
            self._ping_due = True  # The old keys are gone, so the peer has to hear of it.
        if space.ack_at == now:
            self.acknowledge_now(now)
        pacer, room = self._loss._pacer, _FREE_BURST - self._loss.bytes_in_flight
        if room > 0 and sum(map(self.unsent, self._streams)) <= room:
            self._loss._pacer = Unpaced()  # type: ignore[assignment]
        try:
            return self._write_datagrams(now)
        finally:
            self._loss._pacer = pacer

    def pings(self, now: float) -> Iterator[bytes]:
        """The datagrams to send now that hold only a ping. They are to be sent one by one."""
        if self._ping_due and self._can_ping():
            yield self._write_bare_ping(now)

    def _can_ping(self) -> bool:
        return self._handshake_confirmed and not self.is_closing()

    def _write_bare_ping(self, now: float) -> bytes:
        """The library's ping waits for the congestion window, and shares a datagram with data."""
        self._ping_due = False
        builder = self._start_own_packet(SMALLEST)
        builder.start_frame(_PING, handler=self._on_bare_ping_delivery)
        (datagram,), (packet,) = builder.flush()
        packet.sent_time = now
        self._loss.on_packet_sent(packet=packet, space=self._spaces[self._one_rtt])
        return datagram

    def _start_own_packet(self, size: int) -> "QuicPacketBuilder":
        number, self._packet_number = self._packet_number, self._packet_number + 1
        return self._start_packet(
            host_cid=self.host_cid,
            peer_cid=self._peer_cid.cid,
            version=self._version,
            is_client=self._is_client,
            max_datagram_size=size,
            packet_number=number,
            spin_bit=self._spin_bit,
        )

    def _on_bare_ping_delivery(self, delivery: Any) -> None:
        """A lost one need not be sent again: the next silence brings another."""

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

    def _handle_stream_frame(self, context: Any, frame_type: int, buf: Any) -> None:
        """Many small sends on a lossy path leave many gaps. aioquic would end the connection, and
        qh3 would keep any number. A packet that would add one too many is dropped instead. The data
        that fills the first gap is always taken."""
        start = buf.tell()
        stream = self._streams.get(buf.pull_uint_var())
        if stream is not None and len(stream.receiver._ranges) >= _MAX_GAPS:
            offset = buf.pull_uint_var() if frame_type & 4 else 0  # RFC 9000, section 19.8.
            receiver = stream.receiver
            if offset > receiver.starting_offset() and offset - 1 not in receiver._ranges:
                raise NoRoomForGap
        buf.seek(start)
        super()._handle_stream_frame(context, frame_type, buf)

    def arrivals(self) -> Iterator[tuple[int, bytes | None, bool]]:
        """What has come: the stream, the bytes or None for a reset, and whether that is its end."""
        while (event := self.next_event()) is not None:
            if isinstance(event, self._data_event):
                yield event.stream_id, event.data, event.end_stream
            elif isinstance(event, self._reset_event):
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
