"""The machine on aioquic."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

from aioquic.buffer import Buffer
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection
from aioquic.quic.events import StreamDataReceived, StreamReset
from aioquic.quic.packet import QuicHeader, QuicPacketType, pull_quic_header
from aioquic.quic.packet_builder import QuicPacketBuilder
from aioquic.quic.path_mtu import QuicPathMtuDiscovery
from aioquic.quic.recovery import QuicPacketRecovery, QuicPacketSpace
from aioquic.quic.stream import QuicStream
from aioquic.tls import Epoch

from ._machine import MAX_PACKETS_IN_FLIGHT, Machine, NoRoomForGap, Recovery
from ._udp import SMALLEST


class AioquicRecovery(Recovery, QuicPacketRecovery):
    """aioquic's loss recovery, under the limits of `Recovery`."""


class Discovery(QuicPathMtuDiscovery):
    """aioquic's search for a datagram size, without its rest after a black hole.

    A peer that computes for a fraction of a second looks like a path that has stopped carrying
    large datagrams. aioquic would then send the smallest for a minute, at a fraction of the speed.
    """

    def _on_black_hole(self, *, now: float) -> None:
        super()._on_black_hole(now=now)
        self._start_search(now=now)


class AioquicMachine(Machine, QuicConnection):
    batch = 32
    _configuration_class = QuicConfiguration
    _imposed: ClassVar = {"migrate_to_preferred_address": False}
    _one_rtt = Epoch.ONE_RTT
    _data_event, _reset_event = StreamDataReceived, StreamReset
    _ceiling: Callable[[], int] | None = None

    @staticmethod
    def _certify(configuration: QuicConfiguration, certificate: Any, key: Any) -> None:
        configuration.certificate, configuration.private_key = certificate, key

    @staticmethod
    def _read_header(datagram: bytes, id_length: int) -> QuicHeader:
        return pull_quic_header(Buffer(data=datagram), id_length)

    def _make_recovery(self, **arguments: Any) -> Recovery:
        algorithm = self.configuration.congestion_control_algorithm
        return AioquicRecovery(congestion_control_algorithm=algorithm, **arguments)

    def _start_packet(self, **arguments: Any) -> QuicPacketBuilder:
        builder = QuicPacketBuilder(**arguments)
        builder.start_packet(QuicPacketType.ONE_RTT, self._cryptos[Epoch.ONE_RTT])
        return builder

    def receive(self, datagrams: list[bytes], address: Any, now: float) -> None:
        for datagram in datagrams:
            with suppress(NoRoomForGap):
                self.receive_datagram(datagram, address, now)

    def _write_datagrams(self, now: float) -> list[bytes]:
        if self._loss.path_mtu_discovery is None and self._ceiling and self._handshake_confirmed:
            self._loss.path_mtu_discovery = Discovery(
                max_size=min(self._ceiling(), self._remote_max_udp_payload_size),
                now=now,
                size_handler=self._set_max_datagram_size,
            )
        return [datagram for datagram, _ in self.datagrams_to_send(now)]

    def find_datagram_size(self, ceiling: Callable[[], int]) -> None:
        self._ceiling = ceiling
        self.enable_path_mtu_discovery()

    def route_narrowed(self) -> None:
        """aioquic hears nothing from the socket, so a new search starts under the new ceiling."""
        self._loss.path_mtu_discovery = None
        self._set_max_datagram_size(SMALLEST)

    def allow(self, stream_id: int, offset: int) -> None:
        super().allow(stream_id, offset)
        self._announce_window(stream_id)

    def open_stream(self) -> int:
        stream_id = super().open_stream()
        self._announce_window(stream_id)
        return stream_id

    def _announce_window(self, stream_id: int) -> None:
        """aioquic sends a stream's window only while the stream is in its queue."""
        if (stream := self._streams.get(stream_id)) is not None:
            self._queue_stream(stream)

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
        if space.ack_eliciting_in_flight >= MAX_PACKETS_IN_FLIGHT:
            return 0
        return super()._write_stream_frame(builder, space, stream, max_offset)
