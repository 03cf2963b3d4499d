"""Loss recovery on qh3, in which a run of packets counts as one for as long as all goes well."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from qh3._hazmat import QuicPacketPacer
from qh3.quic.packet import QuicPacketType
from qh3.quic.packet_builder import QuicSentPacket
from qh3.quic.recovery import QuicPacketRecovery
from qh3.tls import Epoch

from ._machine import Recovery
from ._qh3_sender import Sender


class Run(QuicSentPacket):  # type: ignore[misc]
    """Packets in a row that carry a stretch of one stream. It has the number of the last."""

    def __init__(self, first: int, offsets: range, overhead: int, sender: Sender, now: float):
        size = offsets.stop - offsets.start + overhead * len(offsets)
        last = first + len(offsets) - 1
        super().__init__(Epoch.ONE_RTT, True, True, False, last, QuicPacketType.ONE_RTT, now, size)
        self.delivery_handlers = [(sender.on_data_delivery, (offsets.start, offsets.stop))]
        self.first = first
        self._offsets = offsets  # Where each packet's data begins.
        self._overhead = overhead
        self._sender = sender

    def packets(self) -> Iterator["Run"]:
        step, end = self._offsets.step, self._offsets.stop
        for number, start in enumerate(self._offsets, self.first):
            offsets = range(start, min(start + step, end), step)
            yield Run(number, offsets, self._overhead, self._sender, self.sent_time)


class Qh3Recovery(Recovery, QuicPacketRecovery):  # type: ignore[misc]
    """It also tells the search for a datagram size what has arrived, and what is lost."""

    on_acknowledged: Callable[[Container[int]], None]
    on_lost: Callable[[int], None]
    _rtt_latest_raw: float

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._runs: deque[Run] = deque()  # Those that no acknowledgement has reached.

    def on_run_sent(self, run: Run) -> None:
        self._runs.append(run)
        self.on_packet_sent(packet=run, space=self.spaces[-1])

    def on_ack_received(self, **arguments: Any) -> None:
        if self._runs and arguments["space"] is self.spaces[-1]:
            acknowledged, doubtful = arguments["ack_rangeset"], []
            for index in range(len(acknowledged)):
                start, stop = acknowledged[index]
                while self._runs and self._runs[0].first < stop:
                    run = self._runs.popleft()
                    if run.first < start or run.packet_number >= stop:
                        doubtful.append(run)
            self._split(doubtful)
        super().on_ack_received(**arguments)
        if arguments["space"] is self.spaces[-1]:  # The others are the handshake's.
            self.on_acknowledged(arguments["ack_rangeset"])

    def _queue_probe_data(self, probe_count: int, now: float) -> None:
        """After a timeout, qh3 sends the oldest few packets again."""
        self._split([self._runs.popleft() for _ in range(min(probe_count, len(self._runs)))])
        super()._queue_probe_data(probe_count, now)

    def _split(self, runs: list[Run]) -> None:
        if not runs:
            return
        space = self.spaces[-1]
        for run in runs:
            if run.packet_number in space.sent_packets:
                space.sent_packets.update((each.packet_number, each) for each in run.packets())
                space.ack_eliciting_in_flight += run.packet_number - run.first
        space.sent_packets = dict(sorted(space.sent_packets.items()))  # qh3 relies on the order.

    def resize(self, size: int) -> None:
        self._cc._max_datagram_size = size
        self._cc.congestion_window = max(self._cc.congestion_window, 4 * size)
        self._pacer = QuicPacketPacer(size)
        self._pacer.update_rate(self._cc.congestion_window, self._rtt_smoothed)

    def _detect_loss(self, space: Any, now: float) -> None:
        self._rtt_latest_raw = min(self._rtt_latest_raw, self._limit_round_trip())
        QuicPacketRecovery._detect_loss(self, space, now)

    def _on_packets_lost(self, packets: Iterable[Any], **rest: Any) -> None:
        packets = list(packets)
        for packet in packets:
            self.on_lost(packet.sent_bytes)
        super()._on_packets_lost(packets=packets, **rest)

    def _on_packets_rescheduled(self, packets: Any, space: Any, now: float) -> None:
        """After a timeout, qh3 forgets packets without ever calling them lost."""
        for packet in packets:
            self.on_lost(packet.sent_bytes)
        super()._on_packets_rescheduled(packets, space, now)
