"""Bulk data on qh3, a run of packets at a time.

qh3's cipher is compiled, but the Python around it costs several times as much for each packet. So
a stream with a backlog is sent in runs: ordinary QUIC packets with consecutive numbers, each with
one STREAM frame that takes up where the last one ended. Only the cipher sees every packet. The
windows, loss recovery and the receiving stream see a run as one large packet.

All other frames, and all packets that are not of this form, are left to qh3.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from qh3._hazmat import CryptoError, encode_uint_var
from qh3.quic.connection import QuicConnection, QuicConnectionError, QuicReceiveContext
from qh3.tls import Epoch

from ._machine import MAX_PACKETS_IN_FLIGHT, NoRoomForGap
from ._qh3_recovery import Run
from ._udp import MAX_RUN_BYTES, SMALLEST

_SHORT_HEADER = 0x41  # With a packet number of two bytes: RFC 9000, section 17.3.1.
_NOT_SHORT_HEADER = 0x98  # The bit of a long header, and the reserved bits.
_STREAM = 0x0C  # A frame with an offset, whose data fills the packet: RFC 9000, section 19.8.
_EIGHT_BYTES = 3 << 62  # Marks a number of that length: RFC 9000, section 16.

_PACING_GAIN = 1.25  # RFC 9002, section 7.7.
_BURST_TIME = 0.002  # The event loop's timers are good to a millisecond.
_MIN_BURST, _MAX_BURST = 10, 256  # In packets.


class Runs(QuicConnection):  # type: ignore[misc]
    _pacing_at: float | None
    _credit = 0.0  # The packets that pacing allowed
    _credit_at = -math.inf  # at this time.

    # Sending

    def datagrams_with_runs(self, now: float) -> list[bytes]:
        """qh3 goes first, so that no backlog keeps anything else out of the congestion window."""
        streams = self._backlogged()
        for stream in streams:
            stream.is_blocked = True
        try:
            datagrams = [datagram for datagram, _ in self.datagrams_to_send(now)]
        finally:
            for stream in streams:
                stream.is_blocked = False
        if streams:
            datagrams += self._write_runs(streams, now)
        return datagrams

    def _backlogged(self) -> list[Any]:
        if (
            not (self._handshake_confirmed and self._network_paths[0].is_validated)
            or self.is_closing()
            or self._probe_pending
            or self._cryptos[Epoch.ONE_RTT]._update_key_requested
            or self._quic_logger is not None
        ):
            return []
        return [
            stream
            for stream in self._streams_queue
            if stream.sender.reset_reliable_size is None
            and not stream.is_blocked
            and self.unsent(stream.stream_id) > self._max_datagram_size
        ]

    def _write_runs(self, streams: list[Any], now: float) -> list[bytes]:
        loss, size = self._loss, self._max_datagram_size
        # RFC 9002, section 7.2. Once datagrams have grown, qh3's own window may not hold even one.
        window = max(loss.congestion_window, 2 * size)
        rate = _PACING_GAIN * window / size / max(loss._rtt_smoothed, 1e-6)
        burst = min(max(rate * _BURST_TIME, _MIN_BURST), _MAX_BURST)
        self._credit = min(self._credit + (now - self._credit_at) * rate, burst)
        self._credit_at = now
        room = min(
            (window - loss.bytes_in_flight) // size,
            MAX_PACKETS_IN_FLIGHT - self._spaces[Epoch.ONE_RTT].ack_eliciting_in_flight,
        )
        datagrams: list[bytes] = []
        while streams and room > 0:
            if self._credit < 1:
                due = now + max((burst / 2 - self._credit) / rate, 1e-6)
                self._pacing_at = min(due, self._pacing_at or due)
                break
            stream = streams.pop(0)
            count = min(room, int(self._credit), MAX_RUN_BYTES // size)
            if run := self._write_run(stream, count, now):
                datagrams += run
                room -= len(run)
                self._credit -= len(run)
                streams.append(stream)  # They take turns, in this call and in the next.
                self._streams_queue.remove(stream)
                self._streams_queue.append(stream)
        return datagrams

    def _write_run(self, stream: Any, count: int, now: float) -> list[bytes]:
        space, keys = self._spaces[Epoch.ONE_RTT], self._cryptos[Epoch.ONE_RTT]
        flags = _SHORT_HEADER | self._spin_bit << 5 | keys.send.key_phase << 2
        header = bytes([flags]) + self._peer_cid.cid
        frame = bytes([_STREAM]) + encode_uint_var(stream.stream_id)
        overhead = len(header) + 2 + len(frame) + 8 + keys.aead_tag_size
        step = self._max_datagram_size - overhead

        sender, highest = stream.sender, stream.sender.highest_offset
        limit = highest + self._remote_max_data - self._remote_max_data_used
        if not (taken := sender.take(count * step, min(limit, stream.max_stream_data_remote))):
            return []
        self._remote_max_data_used += sender.highest_offset - highest
        (start, data), first = taken, space.packet_number
        offsets = range(start, start + len(data), step)
        space.packet_number += len(offsets)
        self._loss.on_run_sent(Run(first, offsets, overhead, sender, now))

        encrypt, base = keys.send._inner.encrypt_packet, _EIGHT_BYTES + start
        pack_header = struct.Struct(f">{len(header)}sH").pack
        pack_frame = struct.Struct(f">{len(frame)}sQ").pack
        return [
            encrypt(
                pack_header(header, number & 0xFFFF),
                pack_frame(frame, base + at) + data[at : at + step],
                number,
            )
            for number, at in enumerate(range(0, len(data), step), first)
        ]

    # Receiving

    def receive_with_runs(self, datagrams: list[bytes], address: Any, now: float) -> None:
        index = 0
        while index < len(datagrams):
            numbers, pieces = self._read_run(datagrams, index)
            with suppress(NoRoomForGap):
                if numbers:
                    self._take_run(numbers, b"".join(pieces), now)
                else:
                    self.receive_datagram(datagrams[index], address, now)
            index += len(numbers) or 1

    def _read_run(self, datagrams: list[bytes], index: int) -> tuple[range, list[bytes]]:
        """The numbers of the new run that begins at `index`, and the pieces of one frame for it."""
        nothing: tuple[range, list[bytes]] = range(0), []
        if not self._handshake_confirmed or self.is_closing() or self._quic_logger is not None:
            return nothing
        space = self._spaces[Epoch.ONE_RTT]
        packets = self._decrypt(datagrams, index, space.largest_received_packet + 1)
        first, payload = next(packets, (-1, b""))
        if first <= space.largest_received_packet or payload[0] != _STREAM:
            return nothing
        frame = payload[: 1 + (1 << (payload[1] >> 6))]
        layout = struct.Struct(f">{len(frame)}sQ")
        size, pack = layout.size, layout.pack
        if (offset := layout.unpack_from(payload)[1]) >> 61 != _EIGHT_BYTES >> 61:
            return nothing
        pieces, stop = [payload], first + 1
        for number, following in packets:
            offset += len(payload) - size
            if number != stop or not following.startswith(pack(frame, offset)):
                break
            payload, stop = following, stop + 1
            pieces.append(payload[size:])
        return range(first, stop), pieces

    def _decrypt(self, datagrams: list[bytes], index: int, expected: int) -> Iterator[Any]:
        """Numbers and payloads, for as long as the packets are large and have the present key."""
        decrypt = self._cryptos[Epoch.ONE_RTT].recv._inner.decrypt_packet
        host_cid, number_at = self.host_cid, 1 + len(self.host_cid)
        with suppress(CryptoError):
            for datagram in datagrams[index:]:
                if len(datagram) < SMALLEST or not datagram.startswith(host_cid, 1):
                    return
                header, payload, number, is_new_key = decrypt(datagram, number_at, expected)
                if is_new_key or header[0] & _NOT_SHORT_HEADER:
                    return
                yield number, payload

    def _take_run(self, numbers: range, frame: bytes, now: float) -> None:
        context = QuicReceiveContext(
            epoch=Epoch.ONE_RTT,
            host_cid=self.host_cid,
            network_path=self._network_paths[0],
            quic_logger_frames=None,
            time=now,
            version=None,
        )
        try:
            self._payload_received(context, frame)
        except QuicConnectionError as error:
            self.close(error.error_code, error.frame_type, error.reason_phrase)
            return
        space = self._spaces[Epoch.ONE_RTT]
        space.ack_queue.add(numbers.start, numbers.stop)
        space.expected_packet_number = numbers.stop
        space.largest_received_packet, space.largest_received_time = numbers[-1], now
        if space.ack_at is None:
            space.ack_at = now + self._ack_delay
        self._close_at = self._idle_deadline(now)
        self._ack_eliciting_sent_since_receive = False
