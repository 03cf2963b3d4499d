"""A link made of two rings in shared memory, one for each direction.

A ring has one writer and one reader. Each counts the bytes that it has passed, and only ever
stores its own count. A record is the sizes of a frame's head and payload, the head, and the payload
at the next cache line. A record never wraps: one that would is put at the start, behind a marker.

An end with nothing to do raises its flag, looks once more, and sleeps on a socket, its *bell*. The
other end publishes its count, looks at the flag, and rings only if that is up. Each stores and then
loads, so each needs a fence in between, or both could miss the other's store and sleep for ever.
While both ends are busy, no system call is made.
"""

import mmap
import platform
import socket
import struct
import threading
from contextlib import suppress

import trio

from nexus_trio.lowlevel import MAX_HEAD, MAX_PAYLOAD

_LINE = 64
_SIZES = struct.Struct("<II")
_WRAP = 0xFFFFFFFF  # In place of a head's size: the next record is at the start.
_MAX_RECORD = _LINE + MAX_HEAD + MAX_PAYLOAD

# Two full records fit wherever the last one ended. More would only push data out of the cache.
_CAPACITY = 3 * _MAX_RECORD

# The control words of a ring, as indices of 8-byte words. Each has two cache lines to itself, since
# processors fetch lines in pairs.
_WRITTEN, _READ, _READER_ASLEEP, _WRITER_ASLEEP = range(0, 64, 16)
_RING_SIZE = 512 + _CAPACITY

SEGMENT_SIZE = 2 * _RING_SIZE

# x86 keeps stores in order, and loads too. Elsewhere a record and its count need a fence between.
_WEAK_ORDER = platform.machine() not in ("x86_64", "AMD64")


class ShmLink:
    polled = True
    backlog = False

    def __init__(
        self, memory: mmap.mmap, data_bell: socket.socket, room_bell: socket.socket, side: int
    ) -> None:
        self._memory = memory
        self._data_bell = data_bell
        self._room_bell = room_bell
        with memoryview(memory) as whole:
            self._out_words, self._out = _split(whole[side * _RING_SIZE :])
            self._in_words, self._in = _split(whole[(1 - side) * _RING_SIZE :])
        self._written = 0
        self._limit = _CAPACITY  # How far the ring was free when we last looked.
        self._read = 0
        self._next = 0  # What `_read` becomes on `release`.
        self._peer_closed = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def close(self) -> None:
        for view in (self._out_words, self._out, self._in_words, self._in):
            view.release()
        with suppress(BufferError):  # A traceback may still hold a lent view, and so the mapping.
            self._memory.close()

    def _fence(self) -> None:
        # Python has no fence, but releasing a lock and then taking it makes a full one.
        self._lock.release()
        self._lock.acquire()

    # Writing

    def send(self, head: bytes, payload: memoryview) -> bool:
        body = (_SIZES.size + len(head) + _LINE - 1) & -_LINE
        size = (body + len(payload) + _LINE - 1) & -_LINE
        start = self._written % _CAPACITY
        skip = _CAPACITY - start if start + size > _CAPACITY else 0
        written = self._written + skip + size
        if written > self._limit and not self._is_free(written):
            return False
        ring = self._out
        if skip:
            _SIZES.pack_into(ring, start, _WRAP, 0)
            start = 0
        ring[start : start + _SIZES.size + len(head)] = _SIZES.pack(len(head), len(payload)) + head
        ring[start + body : start + body + len(payload)] = payload
        if _WEAK_ORDER:
            self._fence()
        words = self._out_words
        words[_WRITTEN] = self._written = written
        self._fence()
        if words[_READER_ASLEEP]:
            words[_READER_ASLEEP] = 0
            _ring(self._data_bell)
        return True

    def _is_free(self, count: int) -> bool:
        self._limit = self._out_words[_READ] + _CAPACITY
        if _WEAK_ORDER:
            self._fence()
        return count <= self._limit

    def writable(self) -> bool:
        to_end = _CAPACITY - self._written % _CAPACITY
        return self._is_free(self._written + (to_end if to_end < _MAX_RECORD else 0) + _MAX_RECORD)

    async def wait_writable(self) -> None:
        self._out_words[_WRITER_ASLEEP] = 1
        self._fence()
        if self.writable():
            await trio.lowlevel.checkpoint()
        elif not await _wait_for(self._room_bell):
            raise BrokenPipeError("the peer has closed the link")

    # Reading

    def peek(self) -> tuple[bytes, memoryview] | None:
        read = self._read
        if self._in_words[_WRITTEN] == read:
            return None
        if _WEAK_ORDER:
            self._fence()
        ring, start = self._in, read % _CAPACITY
        head_size, payload_size = _SIZES.unpack_from(ring, start)
        if head_size == _WRAP:
            read += _CAPACITY - start
            start = 0
            head_size, payload_size = _SIZES.unpack_from(ring)
        head = start + _SIZES.size
        body = (head + head_size + _LINE - 1) & -_LINE
        stop = body + payload_size
        if head_size > MAX_HEAD or payload_size > MAX_PAYLOAD or stop > _CAPACITY:
            raise ConnectionError("the shared ring is corrupt")
        self._next = read + ((stop - start + _LINE - 1) & -_LINE)
        return ring[head : head + head_size].tobytes(), ring[body:stop]

    def release(self) -> None:
        if _WEAK_ORDER:
            self._fence()
        words = self._in_words
        words[_READ] = self._read = self._next
        self._fence()
        if words[_WRITER_ASLEEP]:
            words[_WRITER_ASLEEP] = 0
            _ring(self._room_bell)

    async def wait_readable(self) -> None:
        self._in_words[_READER_ASLEEP] = 1
        self._fence()
        if self._in_words[_WRITTEN] != self._read:
            await trio.lowlevel.checkpoint()
        elif self._peer_closed:
            raise EOFError
        elif not await _wait_for(self._data_bell):
            self._peer_closed = True  # But first its last frames are read.


def _split(ring: memoryview) -> tuple[memoryview, memoryview]:
    return ring[: _RING_SIZE - _CAPACITY].cast("Q"), ring[_RING_SIZE - _CAPACITY : _RING_SIZE]


def _ring(bell: socket.socket) -> None:
    # A full bell is ringing already, and a dead peer is for the reader to find.
    with suppress(OSError):
        bell.send(b"!", socket.MSG_NOSIGNAL)


async def _wait_for(bell: socket.socket) -> bool:
    """Return False if the peer has closed its end."""
    await trio.lowlevel.wait_readable(bell)
    try:
        return bool(bell.recv(4096))
    except BlockingIOError:
        return True
    except ConnectionResetError:
        return False
