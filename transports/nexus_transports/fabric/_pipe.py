"""Numbered messages each way over an endpoint. Nothing here waits.

A message is its sequence number, a frame size, and its data. A number out of turn
means that a message was lost. Nothing is sent again: the pipe is broken.

A message goes to the oldest receive and must fit it, so the sender has to know the size of each
receive without asking. Each end starts by posting `DEPTH` receives of the smallest size. When it
has read message n it posts the receive for message n + `DEPTH`, of the size that message n names.
So the sender chooses every size, `DEPTH` messages ahead. It names the largest that it has needed so
far, and a link that carries only small frames never takes the memory for large ones.
"""

import struct
from collections import deque

from ._pool import SIZES, Frame, Pool, fitting
from ._protocols import Completion, Endpoint

DEPTH = 8  # The most sends in flight, and the number of receives.

_HEADER = struct.Struct("<QQ")
_SEND, _RECEIVE = 0, 1  # The lowest bit of a work id. The others are the sequence number.


class Broken(Exception):
    """The fabric has let the pipe down."""


class Pipe:
    """Counts messages from 0.

    Attributes:
        sent: How many have left this end.
        arrived: How many have come from the other, all of them sound.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.sent = 0
        self.arrived = 0
        self._endpoint = endpoint
        self._pool = Pool(endpoint)
        self._sends: deque[Frame] = deque()
        self._their_sizes = deque([SIZES[0]] * DEPTH)  # Of the receives that our next sends meet.
        self._largest = SIZES[0]
        self._receives: deque[Frame] = deque()
        self._unread: deque[tuple[Frame, memoryview, int]] = deque()  # With the size it names.
        for _ in range(DEPTH):
            self._post_receive(SIZES[0])

    @property
    def in_flight(self) -> int:
        return len(self._sends)

    @property
    def readable(self) -> bool:
        return bool(self._unread)

    def write(self, lead: bytes, data: memoryview) -> memoryview:
        """Send as much as there is room for, and return the rest of `data`.

        A `lead` goes whole in the first message, so it must be short and there must be room.
        """
        while (lead or data) and len(self._sends) < DEPTH:
            start = _HEADER.size + len(lead)
            self._largest = max(self._largest, fitting(start + len(data)))
            self._their_sizes.append(self._largest)
            size = min(start + len(data), self._their_sizes.popleft())
            number = self.sent + len(self._sends)
            frame = self._pool.take(fitting(size))
            frame.memory[:start] = _HEADER.pack(number, self._largest) + lead
            frame.memory[start:size] = data[: size - start]
            self._sends.append(frame)
            self._endpoint.post_send(number << 1 | _SEND, frame.key, size)
            lead, data = b"", data[size - start :]
        return data

    def peek(self) -> memoryview:
        """The oldest unread message, in the memory to which it has come."""
        return self._unread[0][1]

    def release(self, *, repost: bool) -> None:
        frame, _, next_size = self._unread.popleft()
        if repost:
            self._pool.give_back(frame)
            self._post_receive(next_size)

    def poll(self) -> None:
        """Take in the completions. After an exception, only what is unread can be trusted."""
        for completion in self._endpoint.poll():
            if completion.work_id & 1 == _SEND:
                _check(completion, "send", self.sent)
                self._pool.give_back(self._sends.popleft())
                self.sent += 1
            else:
                _check(completion, "receive", self.arrived)
                self._arrive(self._receives.popleft(), completion.size)

    def _arrive(self, frame: Frame, size: int) -> None:
        number, next_size = _HEADER.unpack_from(frame.memory)
        if not _HEADER.size < size <= len(frame.memory) or next_size not in SIZES:
            raise Broken(f"message {self.arrived + 1} is malformed")
        if number != self.arrived:
            raise Broken(f"message {self.arrived + 1} was lost: {number + 1} came in its place")
        self._unread.append((frame, frame.memory[_HEADER.size : size], next_size))
        self.arrived += 1

    def _post_receive(self, size: int) -> None:
        number = self.arrived + len(self._receives)
        self._receives.append(frame := self._pool.take(size))
        self._endpoint.post_receive(number << 1 | _RECEIVE, frame.key)


def _check(completion: Completion, work: str, number: int) -> None:
    if status := completion.status:
        meaning = ", a length error" if status == Completion.LENGTH_ERROR else ""
        raise Broken(f"{work} {(completion.work_id >> 1) + 1} failed with status {status}{meaning}")
    if completion.work_id >> 1 != number:
        raise Broken(f"{work} {(completion.work_id >> 1) + 1} completed out of turn")
