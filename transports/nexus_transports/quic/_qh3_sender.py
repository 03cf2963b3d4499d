"""The sending half of a stream on qh3."""

from typing import Any

from qh3._hazmat import RangeSet
from qh3.quic.packet_builder import QuicDeliveryState

_END_FRAME = 0x0F  # A STREAM frame with an offset, a length and the end: RFC 9000, section 19.8.
_OFFSET_BIT = 0x04
_END_FRAME_SIZE = 19  # At most.


class Sender:
    """The sending half of a stream: qh3's own, with aioquic's account of what has arrived.

    It mends two faults too. qh3 takes a stream's end for acknowledged once the data is, so a lost
    end may never be sent again: here the end has a frame of its own, the only empty one. And qh3
    goes on sending data after a reset, beyond the size that the reset has announced.
    """

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._acknowledged = RangeSet()
        self._buffer_stop = 0
        self._end_due = self._end_arrived = False
        self.buffer_is_empty = True
        self.highest_offset = 0
        self.is_ended = self.is_finished = self.reset_pending = False
        self.reset_reliable_size: int | None = None  # 0 after a reset.

    @property
    def _buffer_start(self) -> int:
        start, stop = self._acknowledged[0] if self._acknowledged else (0, 0)
        return 0 if start else stop

    @property
    def next_offset(self) -> int:
        return int(self._inner.next_offset)

    def write(self, data: bytes | memoryview, end_stream: bool) -> None:
        self._inner.write(bytes(data))
        self._buffer_stop += memoryview(data).nbytes
        self.is_ended = self._end_due = end_stream
        self.buffer_is_empty = False

    def prepare_stream_frame(self, room: int, max_offset: int) -> Any:
        if (frame := self._inner.prepare_stream_frame(room, max_offset)) is not None:
            self.highest_offset = self._inner.highest_offset
            return frame
        if self.next_offset == (stop := self._buffer_stop):
            self.buffer_is_empty = True
            if self._end_due:
                self._end_due = False
                kind = _END_FRAME if stop else _END_FRAME - _OFFSET_BIT
                return b"", kind, stop, stop, stop, _END_FRAME_SIZE
        return None

    def take(self, count: int, max_offset: int) -> tuple[int, bytes] | None:
        """The offset and the bytes to send next, or to send again: at most `count` in a row."""
        if (frame := self._inner.get_frame(count, max_offset)) is None:
            return None
        self.highest_offset = self._inner.highest_offset
        return frame[2], frame[0]

    def on_data_delivery(self, delivery: QuicDeliveryState, start: int, stop: int) -> None:
        if self.reset_reliable_size is not None:
            return
        self._inner.on_data_delivery(delivery, start, stop)
        if delivery is QuicDeliveryState.LOST:
            self._end_due |= start == stop
            self.buffer_is_empty = False
            return
        if start == stop:
            self._end_arrived = True
        else:
            self._acknowledged.add(start, stop)
        if self._end_arrived:
            self.is_finished = self._buffer_start == self._buffer_stop

    def reset(self, error_code: int) -> None:
        if self.reset_reliable_size is None and not self.is_finished:
            self._inner.reset(error_code)
            self.reset_reliable_size = 0
            self.is_ended = self.reset_pending = self.buffer_is_empty = True

    def get_reset_frame(self) -> Any:
        self.reset_pending = False
        return self._inner.get_reset_frame()

    def on_reset_delivery(self, delivery: QuicDeliveryState) -> None:
        self.reset_pending = delivery is QuicDeliveryState.LOST
        self.is_finished = not self.reset_pending
