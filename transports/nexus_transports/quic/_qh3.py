"""The machine on qh3 1.9, whose cryptography, parsing and send buffers are compiled."""

from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import Any, ClassVar

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from qh3._hazmat import Buffer
from qh3.quic.configuration import QuicConfiguration
from qh3.quic.connection import END_STATES, MAX_STREAM_DATA_FRAME_CAPACITY, QuicConnectionError
from qh3.quic.events import StreamDataReceived, StreamReset
from qh3.quic.packet import QuicErrorCode, QuicFrameType, QuicPacketType, pull_quic_header
from qh3.quic.packet_builder import QuicPacketBuilder, QuicPacketBuilderStop
from qh3.tls import AlertBadCertificate, Epoch

from ._machine import MAX_PACKETS_IN_FLIGHT, Machine, Recovery
from ._qh3_recovery import Qh3Recovery
from ._qh3_runs import Runs
from ._qh3_sender import Sender
from ._qh3_sizing import Sizer
from ._udp import SMALLEST

_MAX_TLS_MESSAGE = 2**16  # As in aioquic.
_MAX_UDP_PAYLOAD_SIZE = 3  # A transport parameter: RFC 9000, section 18.2.


def _refuse_compressed_certificate(message: Any) -> None:
    raise AlertBadCertificate("a compressed certificate was not asked for")


class Qh3Machine(Machine, Runs):
    batch = 256
    _configuration_class = QuicConfiguration
    _imposed: ClassVar = {"probe_datagram_size": False}
    _one_rtt = Epoch.ONE_RTT
    _data_event, _reset_event = StreamDataReceived, StreamReset
    _loss: Qh3Recovery
    _streams_queue: Any  # A list here, and a dict in aioquic.
    _sizer: Sizer | None = None
    _size_probe: tuple[int, int] | None = None  # The packet's number, and its size.

    @staticmethod
    def _certify(
        configuration: Any, certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey
    ) -> None:
        configuration.load_cert_chain(
            certificate.public_bytes(Encoding.PEM),
            key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        )

    @staticmethod
    def _read_header(datagram: bytes, id_length: int) -> Any:
        return pull_quic_header(Buffer(data=datagram), id_length)

    def _make_recovery(self, **arguments: Any) -> Recovery:
        recovery = Qh3Recovery(**arguments)
        recovery.max_ack_delay = self._loss.max_ack_delay
        recovery.on_acknowledged, recovery.on_lost = self._judge_probe, self._note_loss
        return recovery

    def _start_packet(self, **arguments: Any) -> Any:
        builder = QuicPacketBuilder(**arguments)
        builder.start_packet(QuicPacketType.ONE_RTT, self._cryptos[Epoch.ONE_RTT])
        return builder

    def receive(self, datagrams: list[bytes], address: Any, now: float) -> None:
        try:
            self.receive_with_runs(datagrams, address, now)
        except BaseException as error:
            # A panic in compiled code is no `Exception`, and would end the whole process.
            if type(error).__name__ == "PanicException":
                raise RuntimeError(f"qh3 has panicked: {error}") from error
            raise

    def _write_datagrams(self, now: float) -> list[bytes]:
        return self.datagrams_with_runs(now)

    # Probes. Loss recovery does not know of them, so a lost one is not taken for congestion, and
    # one that a busy peer has yet to read is not taken for lost. A small ping follows each, and the
    # acknowledgement of that shows whether the probe has arrived.

    def find_datagram_size(self, ceiling: Callable[[], int]) -> None:
        self._sizer = Sizer(ceiling)

    def route_narrowed(self) -> None:
        if self._sizer is not None:
            self._sizer.route_narrowed()

    def outgoing(self, now: float) -> list[bytes]:
        if self._sizer is not None and self._max_datagram_size != self._sizer.size:
            self._max_datagram_size = self._sizer.size
            self._loss.resize(self._sizer.size)
        return super().outgoing(now)

    def pings(self, now: float) -> Iterator[bytes]:
        may_probe = self._size_probe is None and self._can_ping()
        if may_probe and self._sizer is not None and (size := self._sizer.next_probe(now)):
            yield self._write_probe(size)
        yield from super().pings(now)

    def _write_probe(self, size: int) -> bytes:
        self._size_probe = (self._packet_number, size)
        self._ping_due = True
        builder = self._start_own_packet(size)
        builder.start_frame(QuicFrameType.PING).push_bytes(bytes(builder.remaining_buffer_space))
        (datagram,), _ = builder.flush()
        return datagram

    def _on_bare_ping_delivery(self, delivery: Any) -> None:
        if delivery.name == "LOST" and self._size_probe is not None:
            self._ping_due = True

    def _judge_probe(self, acknowledged: Container[int]) -> None:
        if (sizer := self._sizer) is not None and self._size_probe is not None:
            number, size = self._size_probe
            if self._application_space.largest_acked_packet >= number:
                self._size_probe = None
                (sizer.probe_arrived if number in acknowledged else sizer.probe_lost)(size)

    def _note_loss(self, size: int) -> None:
        if self._sizer is not None:
            self._sizer.datagram_lost(size)

    def _serialize_transport_parameters(self) -> bytes:
        """qh3's client asks for datagrams of at most 1,472 bytes, and aioquic would comply. Our
        sockets take any size, which is what leaving that parameter out says."""
        whole, kept = super()._serialize_transport_parameters(), b""
        reader = Buffer(data=whole)
        while not reader.eof():
            start, parameter = reader.tell(), reader.pull_uint_var()
            reader.pull_bytes(reader.pull_uint_var())
            if parameter != _MAX_UDP_PAYLOAD_SIZE:
                kept += whole[start : reader.tell()]
        return kept

    # Before anyone is authenticated, qh3 would hold a TLS message of 16 MiB. Where Brotli is
    # installed, it would also expand a compressed certificate to any size.

    def _handle_crypto_frame(self, context: Any, frame_type: int, buf: Any) -> None:
        super()._handle_crypto_frame(context, frame_type, buf)
        if int.from_bytes(self.tls._receive_buffer[1:4]) > _MAX_TLS_MESSAGE:
            raise QuicConnectionError(
                QuicErrorCode.CRYPTO_BUFFER_EXCEEDED, frame_type, "TLS message is too large"
            )

    def _initialize(self, peer_cid: bytes) -> None:
        super()._initialize(peer_cid)
        tls: Any = self.tls
        tls._compress_certificate_algorithms = None
        tls._client_handle_compressed_certificate = _refuse_compressed_certificate

    # What aioquic has and qh3 lacks

    @property
    def _packet_number(self) -> int:
        return self._application_space.packet_number  # type: ignore[no-any-return]

    @_packet_number.setter
    def _packet_number(self, number: int) -> None:
        self._application_space.packet_number = number

    @property
    def _application_space(self) -> Any:
        return self._spaces[Epoch.ONE_RTT]

    def is_closing(self) -> bool:
        return self._close_pending or self._state in END_STATES

    def can_send_stream_data(self, stream_id: int) -> bool:
        stream = self._streams.get(stream_id)
        return stream is not None and not stream.sender.is_ended

    def _get_or_create_stream(self, frame_type: int, stream_id: int) -> Any:
        """Opening a stream opens those before it: RFC 9000, section 3.2."""
        if (stream := self._streams.get(stream_id)) is None:
            known = self.peer_streams
            stream = super()._get_or_create_stream(frame_type, stream_id)
            for each in map(self.peer_stream_id, range(known, self.peer_streams)):
                self._adopt(super()._get_or_create_stream(frame_type, each))
        return stream

    def open_stream(self) -> int:
        stream_id = super().open_stream()
        self._adopt(self._streams[stream_id])
        return stream_id

    def _adopt(self, stream: Any) -> None:
        stream.sender = Sender(stream.sender)

    # qh3 doubles the peer's limits when they are half used, and when the peer asks.

    def _handle_stream_data_blocked_frame(self, context: Any, frame_type: int, buf: Any) -> None:
        stream_id, _ = buf.pull_uint_var(), buf.pull_uint_var()
        self._get_or_create_stream(frame_type, stream_id)

    def _write_application(self, builder: Any, network_path: Any, now: float) -> None:
        if self._application_space.ack_eliciting_in_flight >= MAX_PACKETS_IN_FLIGHT:
            builder.max_flight_bytes = SMALLEST * self._probe_pending
        self._streams_dirty_limits.clear()
        with suppress(QuicPacketBuilderStop):  # There may still be room to acknowledge.
            self._write_windows(builder)
        limit = self._local_max_streams_bidi
        limit.value, used, limit.used = self._stream_allowance, limit.used, 0
        try:
            super()._write_application(builder, network_path, now)
        finally:
            limit.used = used
            # It drops from its queue a stream whose reset or STOP_SENDING has found no room.
            if len(self._streams_queue) < len(self._streams):
                self._streams_queue += set(self._streams.values()) - set(self._streams_queue)

    def _write_windows(self, builder: Any) -> None:
        for stream in self._streams.values():
            limit = stream.max_stream_data_local
            if stream.max_stream_data_local_sent != limit and not stream.receiver.is_finished:
                builder.start_packet(QuicPacketType.ONE_RTT, self._cryptos[Epoch.ONE_RTT])
                frame = builder.start_frame(
                    QuicFrameType.MAX_STREAM_DATA,
                    MAX_STREAM_DATA_FRAME_CAPACITY,
                    self._on_max_stream_data_delivery,
                    (stream,),
                )
                frame.push_uint_var(stream.stream_id)
                frame.push_uint_var(limit)
                stream.max_stream_data_local_sent = limit
