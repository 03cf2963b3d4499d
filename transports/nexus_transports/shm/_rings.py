"""One end of two rings in shared memory, one for each direction.

A ring has one writer and one reader. Each counts the bytes that it has passed, and only ever
stores its own count. A record is three numbers, a frame's head and, at the next cache line, its
payload if that is small. A large payload is in a slot of the writer's pool, which is free again
once the reader has passed the record. A record never wraps: one that would is put at the start,
behind a marker.

Writing to memory that the other core has read costs as much as reading what it has written, since
each cache line must first be taken from it. So a link also has two *shuttles*: slots that belong to
whoever has read them last. Two ranks that swap large payloads then write only to their own caches.

An end with nothing to do raises its flag, looks once more, and sleeps on a socket, its *bell*. The
other end publishes its count, looks at the flag, and rings only if that is up. Each stores and then
loads, so each needs a fence in between, or both could miss the other's store and sleep for ever.
While both ends are busy, no system call is made.

Every frame on a host passes through here twice, so `_fast_rings.c` takes this class's place where
there is a compiler. A test holds the two to the same bytes, since one end may have it and the other
not.
"""

import mmap
import platform
import struct
import threading
from collections import deque
from collections.abc import Callable

from nexus_trio.lowlevel import MAX_HEAD, MAX_PAYLOAD

from ._pool import SLOTS_PER_LINK, Pool

_LINE = 64
_PAD = _LINE - 1
_SIZES = struct.Struct("<IIi")  # Of the head and the payload, and then where the payload is.
_INLINE, _SHUTTLES = -1, (-2, -3)  # From 0 up, it is in that slot of the pool.
_WRAP = 0xFFFFFFFF  # In place of a head's size: the next record is at the start.
_MAX_INLINE = 16 * 1024
_MAX_RECORD = _LINE + MAX_HEAD + _MAX_INLINE
_CAPACITY = 128 * 1024

# The control words of a ring, as indices of 8-byte words. Each has two cache lines to itself, since
# processors fetch lines in pairs.
_WRITTEN, _READ, _READER_ASLEEP, _WRITER_ASLEEP = range(0, 64, 16)
_CONTROL = 512
_RING_SIZE = _CONTROL + _CAPACITY

SEGMENT_SIZE = 2 * _RING_SIZE + 2 * MAX_PAYLOAD
_SHUTTLE_AT = {place: 2 * _RING_SIZE + i * MAX_PAYLOAD for i, place in enumerate(_SHUTTLES)}

# x86 keeps stores in order, and loads too. Elsewhere a record and its count need a fence between.
_WEAK_ORDER = platform.machine() not in ("x86_64", "AMD64")


class Rings:
    """`send`, `writable`, `peek` and `release` are those of `Link`."""

    def __init__(
        self,
        memory: mmap.mmap,
        side: int,
        pool: Pool,
        their_slots: memoryview,
        ring_data_bell: Callable[[], None],
        ring_room_bell: Callable[[], None],
        /,
    ) -> None:
        self._pool = pool
        self._slots: deque[tuple[int, int]] = deque()  # Each after the count that frees it.
        self._shuttles = [_SHUTTLES[side]]
        self._place = _INLINE  # Of the payload that `peek` has lent.
        self._places = range(_SHUTTLES[-1], len(their_slots) // MAX_PAYLOAD)
        self._their_slots = their_slots
        self._memory = memory
        self._view = memoryview(memory)
        self._ring_data_bell = ring_data_bell
        self._ring_room_bell = ring_room_bell
        outgoing, incoming = side * _RING_SIZE, (1 - side) * _RING_SIZE
        self._out_words = self._view[outgoing : outgoing + _CONTROL].cast("Q")
        self._in_words = self._view[incoming : incoming + _CONTROL].cast("Q")
        self._out = outgoing + _CONTROL  # Where the records begin.
        self._in = incoming + _CONTROL
        self._written = 0
        self._limit = _CAPACITY  # How far the ring was free when we last looked.
        self._read = 0
        self._next = 0  # What `_read` becomes on `release`.
        self._lock = threading.Lock()
        self._lock.acquire()

    def close(self, peer_closed: bool, /) -> int:
        """Return how many slots stay taken, since a peer that is still there may yet read them."""
        self._reclaim(self._written if peer_closed else self._out_words[_READ])
        for view in (self._out_words, self._in_words, self._view):
            view.release()
        return len(self._slots)

    def _fence(self) -> None:
        # Python has no fence, but releasing a lock and then taking it makes a full one.
        self._lock.release()
        self._lock.acquire()

    # Writing

    def send(self, head: bytes, payload: memoryview) -> bool:
        payload_size = len(payload)
        if len(head) > MAX_HEAD or payload_size > MAX_PAYLOAD:
            raise ValueError("the frame is too large")
        inline = payload_size <= _MAX_INLINE
        body = (_SIZES.size + len(head) + _PAD) & -_LINE
        size = (body + payload_size + _PAD) & -_LINE if inline else body
        offset = self._written % _CAPACITY
        skip = _CAPACITY - offset if offset + size > _CAPACITY else 0
        written = self._written + skip + size
        if written > self._limit or not inline:
            self._catch_up()
            if written > self._limit or (not inline and len(self._slots) == SLOTS_PER_LINK):
                return False

        memory, start = self._memory, self._out + offset
        if skip:
            _SIZES.pack_into(memory, start, _WRAP, 0, 0)
            start = self._out
        if inline:
            place = _INLINE
            memory[start + body : start + body + payload_size] = payload
        elif self._shuttles and self._pool.links == 1:  # Or else it may be for other peers too.
            place = self._shuttles.pop()
            memory[_SHUTTLE_AT[place] : _SHUTTLE_AT[place] + payload_size] = payload
        else:
            place = self._pool.put(payload)
            self._slots.append((written, place))
        lead = _SIZES.pack(len(head), payload_size, place) + head
        memory[start : start + len(lead)] = lead
        if _WEAK_ORDER:
            self._fence()
        words = self._out_words
        words[_WRITTEN] = self._written = written
        self._fence()
        if words[_READER_ASLEEP]:
            words[_READER_ASLEEP] = 0
            self._ring_data_bell()
        return True

    def _catch_up(self) -> None:
        read = self._out_words[_READ]
        if _WEAK_ORDER:
            self._fence()
        self._limit = read + _CAPACITY
        self._reclaim(read)

    def _reclaim(self, read: int) -> None:
        slots = self._slots
        while slots and slots[0][0] <= read:
            self._pool.drop(slots.popleft()[1])

    def writable(self) -> bool:
        self._catch_up()
        # Twice the largest record, since it may have to skip the end of the ring.
        return len(self._slots) < SLOTS_PER_LINK and self._written + 2 * _MAX_RECORD <= self._limit

    def ask_for_room(self) -> bool:
        """Have the bell rung when the peer next reads. Return whether there is room already."""
        self._out_words[_WRITER_ASLEEP] = 1
        self._fence()
        return self.writable()

    # Reading

    def peek(self) -> tuple[bytes, memoryview] | None:
        read = self._read
        if (written := self._in_words[_WRITTEN]) == read:
            return None
        if _WEAK_ORDER:
            self._fence()
        memory, offset = self._memory, read % _CAPACITY
        start = self._in + offset
        head_size, payload_size, place = _SIZES.unpack_from(memory, start)
        if head_size == _WRAP:
            read += _CAPACITY - offset
            start = self._in
            head_size, payload_size, place = _SIZES.unpack_from(memory, start)
        no_such_place = place not in self._places or place in self._shuttles
        if head_size > MAX_HEAD or payload_size > MAX_PAYLOAD or no_such_place:
            raise ConnectionError("the shared ring is corrupt")
        head = start + _SIZES.size
        body = (head + head_size + _PAD) & -_LINE
        stop = body
        if place == _INLINE:
            stop += payload_size
            payload = self._view[body:stop]
        elif place < _INLINE:
            payload = self._view[_SHUTTLE_AT[place] : _SHUTTLE_AT[place] + payload_size]
        else:
            payload = self._their_slots[place * MAX_PAYLOAD : place * MAX_PAYLOAD + payload_size]
        self._place = place
        self._next = read + ((stop - start + _PAD) & -_LINE)
        if self._next > written or stop > self._in + _CAPACITY:
            raise ConnectionError("the shared ring is corrupt")
        return memory[head : head + head_size], payload

    def release(self) -> None:
        if self._place < _INLINE:
            self._shuttles.append(self._place)
            self._place = _INLINE
        if _WEAK_ORDER:
            self._fence()
        words = self._in_words
        words[_READ] = self._read = self._next
        self._fence()
        if words[_WRITER_ASLEEP]:
            words[_WRITER_ASLEEP] = 0
            self._ring_room_bell()

    def ask_for_data(self) -> bool:
        """Have the bell rung when the peer next writes. Return whether there is data already."""
        self._in_words[_READER_ASLEEP] = 1
        self._fence()
        return self._in_words[_WRITTEN] != self._read
