"""One QUIC connection: the task that feeds its state machine, and its streams."""

import errno
import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import attrs
import trio
from attrs.validators import ge, gt, instance_of, le

from ._stream import QuicStream
from ._udp import LARGEST, SMALLEST, Borrowed, Udp

if TYPE_CHECKING:
    from ._machine import Machine


@attrs.frozen(kw_only=True)
class QuicOptions:
    """What the adapter adds to the library's `QuicConfiguration`. Times are in seconds.

    Attributes:
        max_datagram: The largest datagram to probe for.
        max_streams: How many streams the peer may have opened that this end has not closed.
        max_handshakes: How many connections a listener keeps that have not been accepted. Past
            that it refuses the oldest whose handshake is unfinished, or else the newcomer. They
            take no descriptors.
        connect_timeout: How long `connect` waits for the handshake. A listener waits 10 s.
        keepalive: How long the peer may be silent before it is pinged.
        linger: How long closing waits for a peer that acknowledges nothing.
    """

    max_datagram: int = attrs.field(
        default=LARGEST, validator=[instance_of(int), ge(SMALLEST), le(LARGEST)]
    )
    max_streams: int = attrs.field(default=128, validator=[instance_of(int), ge(0)])
    max_handshakes: int = attrs.field(default=512, validator=[instance_of(int), ge(1)])
    connect_timeout: float = attrs.field(default=10.0, validator=gt(0))
    keepalive: float = attrs.field(default=1.0, validator=gt(0))
    linger: float = attrs.field(default=10.0, validator=ge(0))


class QuicConnection(trio.abc.AsyncResource):
    """A connection whose handshake is complete. `connect` and `QuicListener.accept` give one.

    Attributes:
        socket: Its own UDP socket, which is connected to the peer.
    """

    def __init__(
        self, udp: Udp | Borrowed, peer: Any, machine: "Machine", options: QuicOptions
    ) -> None:
        self.socket = udp.socket
        self._udp = udp
        self._peer = peer
        self._machine = machine
        self._options = options
        self._streams: dict[int, QuicStream] = {}  # Those that are open at this end.
        self._known = 0  # How many of the peer's streams it has announced,
        self._made = 0  # how many have an object,
        self._taken = 0  # and how many have been handed out.
        self._ending: OSError | None = None
        self._refusal: OSError | None = None
        self._closed = False
        self._changes = trio.lowlevel.ParkingLot()
        self._sleep = trio.CancelScope()
        self._heard_at = trio.current_time()
        self._ping_at = self._heard_at + options.keepalive
        self._fed = 0  # Datagrams from the listener since the last step.
        if isinstance(udp, Udp):
            self._move_to(udp)

    @property
    def channel_binding(self) -> bytes:
        """32 bytes that are equal at both ends, unless something between them ends TLS."""
        return self._machine.channel_binding

    @property
    def datagram_size(self) -> int:
        """The size of the largest datagrams that it sends now."""
        return self._machine.datagram_size

    async def open_stream(self) -> QuicStream:
        """Waits only while the peer allows no more streams."""
        await self._wait_until(self._machine.can_open_stream)
        self._check()
        stream_id = self._machine.open_stream()
        stream = self._streams[stream_id] = QuicStream(self, stream_id, known=True)
        self._transmit()
        return stream

    async def accept_stream(self) -> QuicStream:
        """The next stream that the peer opens, once it has."""
        await self._wait_until(lambda: self._known > self._taken)
        return self._expect_stream()

    def _expect_stream(self) -> QuicStream:
        """The next stream that the peer opens, at once. Using it waits until the peer has."""
        if self._closed:
            self._check()
        self._make_peer_streams(self._taken + 1)
        self._taken += 1
        return self._streams[self._machine.peer_stream_id(self._taken - 1)]

    async def flush(self) -> None:
        """Wait until the peer has acknowledged all that was sent on the streams that it reads."""
        await self._wait_until(lambda: not self._undelivered())

    def _undelivered(self) -> int:
        """What is sent on a stream that the peer has yet to open waits outside the machine."""
        early = sum(len(stream._early) for stream in self._streams.values())
        return early + self._machine.undelivered()

    async def _wait_for_change(self) -> None:
        """Wait until something has been received, sent or acknowledged, or the end has come."""
        if self._ending is None:
            await self._changes.park()
        else:
            await trio.lowlevel.checkpoint()

    @trio.lowlevel.enable_ki_protection
    async def aclose(self) -> None:
        """End every stream, wait until the peer has what was sent, and close.

        It gives up after `QuicOptions.linger` without progress. If cancelled, it closes at once.
        """
        try:
            self._close_streams()
            with trio.move_on_after(self._options.linger) as lingering:
                while self._ending is None and (left := self._undelivered()):
                    await self._changes.park()
                    if self._undelivered() < left:
                        lingering.relative_deadline = self._options.linger
        finally:
            self._abort()
        await trio.lowlevel.checkpoint()

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After an exception it closes at once and ends no stream, so that none looks whole."""
        if kind is None:
            await self.aclose()
        else:
            self._abort()

    # Waiting

    def _check(self) -> None:
        if self._closed:
            raise trio.ClosedResourceError("this QUIC connection has been closed")
        if self._ending is not None:
            raise trio.BrokenResourceError(str(self._ending)) from self._ending

    async def _wait_until(self, ready: Callable[[], object]) -> None:
        await trio.lowlevel.checkpoint()
        while not ready():
            self._check()
            await self._changes.park()

    async def _handshake(self) -> None:
        """Raises `OSError`."""
        while not self._machine.established:
            if self._ending is not None:
                raise self._ending
            await self._changes.park()

    # Moving datagrams

    def _move_to(self, udp: Udp) -> None:
        """Use a socket of its own from now on."""
        self._udp, self.socket = udp, udp.socket
        limit = self._options.max_datagram
        self._machine.find_datagram_size(lambda: min(udp.route_limit(), limit))
        self._sleep.cancel()

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        """Runs until the connection has ended. It is shielded, so that clean-up can still send."""
        while True:
            try:
                self._step()
            except Exception as error:  # Whatever one peer sends must harm no other connection.
                ending = ConnectionAbortedError(f"the QUIC connection has failed: {error!r}")
                ending.__cause__ = error
                self._end(ending)
            if self._ending is not None:
                return
            self._sleep = trio.CancelScope(deadline=self._deadline(), shield=True)
            with self._sleep, suppress(trio.ClosedResourceError):
                if isinstance(self._udp, Borrowed):
                    await trio.sleep_forever()  # Until the listener feeds it.
                else:
                    await trio.lowlevel.wait_readable(self._udp.raw)

    def _step(self) -> None:
        if self._ending is not None:
            return
        machine = self._machine
        # Reading comes before the timers, which would blame the peer if this loop was blocked.
        count, self._fed = self._fed, 0
        if isinstance(self._udp, Udp):
            count += self._receive(self._udp)
        now = trio.current_time()
        if count:
            self._heard_at, self._ping_at = now, now + self._options.keepalive
            self._deliver()
        if count > 1:  # RFC 9000, section 13.2.2.
            machine.acknowledge_now(now)
        machine.run_timers(now)
        if self._ping_at <= now:
            # Ever more slowly, or pings would fill the queue of a peer that computes for hours.
            self._ping_at = now + max(self._options.keepalive, (now - self._heard_at) / 32)
            machine.keep_alive()
        self._send(now)
        if machine.is_closing():
            self._end(machine.ending())
        elif self._refusal is not None and not count:  # The error jumps the socket's queue.
            self._end(self._refusal)
        self._changes.unpark_all()

    def _receive(self, udp: Udp) -> int:
        datagrams: list[bytes] = []
        for _ in range(self._machine.batch):
            try:
                datagrams += udp.receive()
            except BlockingIOError:
                break
            except OSError as error:
                self._note(error)
            if len(datagrams) >= self._machine.batch:
                break
        self._machine.receive(datagrams, self._peer, trio.current_time())
        return len(datagrams)

    def _feed(self, datagram: bytes) -> None:
        """Take a datagram that reached the listener before this connection had its socket."""
        self._machine.receive([datagram], self._peer, trio.current_time())
        self._fed += 1
        self._sleep.cancel()

    def _deliver(self) -> None:
        machine = self._machine
        self._make_peer_streams(machine.peer_streams)
        for index in range(self._known, machine.peer_streams):
            self._streams[machine.peer_stream_id(index)]._announced()
        self._known = machine.peer_streams
        for stream_id, data, is_last in machine.arrivals():
            if (stream := self._streams.get(stream_id)) is not None:
                stream._arrived(data, is_last)

    def _make_peer_streams(self, count: int) -> None:
        for stream_id in map(self._machine.peer_stream_id, range(self._made, count)):
            self._streams[stream_id] = QuicStream(self, stream_id, known=False)
            self._made += 1

    def _transmit(self) -> None:
        """Send what may go now, in the caller's task, which may be about to block the loop."""
        if self._ending is None:
            self._send(trio.current_time())
            self._sleep.deadline = min(self._sleep.deadline, self._deadline())

    def _send(self, now: float) -> None:
        self._udp.send_together(self._machine.outgoing(now), self._note)
        self._udp.send_apart(self._machine.pings(now), self._note)

    def _note(self, error: OSError) -> None:
        """Most errors only lose a datagram: a full queue, or a route that may return."""
        if error.errno == errno.EMSGSIZE:
            self._machine.route_narrowed()
        elif error.errno == errno.ECONNREFUSED or (
            error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH) and not self._machine.established
        ):
            self._refusal = error

    def _deadline(self) -> float:
        if self._refusal is not None:
            return -math.inf
        timer = self._machine.get_timer()
        return self._ping_at if timer is None else min(timer, self._ping_at)

    # Ending

    def _close_streams(self) -> None:
        self._closed = True
        for stream in list(self._streams.values()):
            stream._close()
        self._transmit()
        self._changes.unpark_all()

    def _abort(self) -> None:
        """Tell the peer, without waiting for anything."""
        if self._ending is None:
            now = trio.current_time()
            self._machine.acknowledge_now(now)  # The peer may be waiting in `flush`.
            self._send(now)
            self._machine.close()
            self._send(now)
            self._end(ConnectionAbortedError("the QUIC connection was closed at this end"))
        self._close_streams()  # Only now, or the peer would take their ends for intended.

    def _refuse(self, reason: str) -> None:
        if self._ending is None:
            self._machine.refuse(reason)
            self._send(trio.current_time())
            self._end(ConnectionRefusedError(reason))

    def _end(self, ending: OSError) -> None:
        if self._ending is None:
            self._ending = ending
            if isinstance(self._udp, Udp):
                self.socket.close()
            for stream in self._streams.values():
                stream._wake()
            self._changes.unpark_all()
