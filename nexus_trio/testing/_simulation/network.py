"""The simulated network. Its connections behave as TCP's do, kernel and all.

A kernel works while its process is frozen, delivers what a dead process had sent, and answers for
it with an end of stream. A partition holds data back, and loses none unless a keepalive fails.
"""

import enum
import math
import random
from collections import deque
from collections.abc import Callable
from typing import Any

import attrs
import trio

from .timeline import Timeline

LATENCY = 50e-6
_JITTER = 0.5  # Of the latency, at most.
_KEEPALIVE_SPREAD = 0.1  # Of its timeout: no two connections are probed at the same moment.


class Signal(enum.Enum):
    OPEN = enum.auto()
    ACCEPTED = enum.auto()
    CLOSED = enum.auto()
    RESET = enum.auto()


@attrs.define
class Wire:
    """The path from one process to another."""

    latency: float = LATENCY
    bandwidth: float = math.inf
    busy_until: float = 0.0
    cut: bool = False


@attrs.define(eq=False)
class Kernel:
    """The network's view of one process."""

    index: int
    ip: str
    dead: bool = False
    silent: bool = False  # Its host has lost power.
    ends: dict["End", None] = attrs.Factory(dict)


class End:
    """One end of a connection."""

    def __init__(self, network: "Network", kernel: Kernel, keepalive: float) -> None:
        self.kernel = kernel
        self.keepalive = keepalive
        self.other = self
        self.received: deque[Any] = deque()
        self.accepted = False
        self.ending: Exception | None = None  # What to raise when `received` runs out.
        self.closed = False
        self.is_link = False
        self.address = ""  # The one that was called.
        self.unread = 0  # Bytes of frames that were sent to this end, and not yet released.
        self.changed = trio.lowlevel.ParkingLot()
        self.on_open: Callable[[], bool] = bool  # Says whether anyone listens.
        self._network = network
        self._is_severed = False
        self._in_flight: deque[tuple[float, Any]] = deque()
        kernel.ends[self] = None

    def transmit(self, item: Any, size: int = 0, *, idle: bool = False) -> None:
        """`size` is what counts against the bandwidth. What is `idle` is no sign of progress."""
        if self.closed or self._is_severed or self.kernel.silent:
            return
        arrival = self._network.arrival(self.kernel, self.other.kernel, size)
        if not self._in_flight:
            self._network.timeline.call_at(arrival, self._deliver)
        elif arrival < self._in_flight[-1][0]:
            arrival = self._in_flight[-1][0]
        if not idle:
            self._network.note_activity(arrival)
        self._in_flight.append((arrival, item))

    def close(self) -> None:
        self.transmit(Signal.RESET if self.received and not self.is_link else Signal.CLOSED)
        self._end(trio.ClosedResourceError("the stream was closed"))

    def break_off(self, why: Exception, *, gently: bool = False) -> None:
        """The other end is reset once it can be reached: `gently`, after what is in flight."""
        if not self.closed:
            if not gently:
                self._in_flight = deque((arrival, None) for arrival, _ in self._in_flight)
            self.transmit(Signal.RESET)
            self.closed = True
            self.ending = self.ending or why
            self.changed.unpark_all()

    def sever(self, signal: Signal) -> None:
        """Something on the way ends the connection. What is in flight is lost."""
        self._in_flight = deque((arrival, None) for arrival, _ in self._in_flight)
        self._is_severed = True
        self._arrive(signal)

    def resume(self) -> None:
        arrival = self._network.arrival(self.kernel, self.other.kernel, 0)
        self._network.note_activity(arrival)
        self._network.timeline.call_at(arrival, self._deliver)

    def _end(self, why: Exception) -> None:
        self.closed = True
        self.ending = why
        self.received.clear()
        self.changed.unpark_all()
        self.kernel.ends.pop(self, None)

    def _deliver(self) -> None:
        network = self._network
        if not network.connects(self.kernel, self.other.kernel):
            network.held[self] = None
            return
        item = self._in_flight.popleft()[1]
        if self._in_flight:
            network.timeline.call_at(self._in_flight[0][0], self._deliver)
        self.other._arrive(item)

    def _arrive(self, item: Any) -> None:
        if self.closed or item is None:
            return
        if item is Signal.OPEN:
            if self.on_open():
                self.transmit(Signal.ACCEPTED)
            else:
                self.transmit(Signal.RESET)
                self._end(ConnectionRefusedError())
        elif item is Signal.ACCEPTED:
            self.accepted = True
        elif item is Signal.CLOSED:
            self.ending = self.ending or EOFError()
        elif item is Signal.RESET:
            self.ending = self.ending or ConnectionResetError("connection reset by peer")
        else:
            self.received.append(item)
        self.changed.unpark_all()


@attrs.define
class Port:
    kernel: Kernel
    keepalive: float
    backlog: trio.MemorySendChannel[End]


class Network:
    def __init__(self, timeline: Timeline, seed: int) -> None:
        self.timeline = timeline
        self.ports: dict[str, Port] = {}  # By address.
        self.owners: dict[str, Kernel] = {}  # Of every address that has ever been listened on.
        self.held: dict[End, None] = {}  # Those whose data waits for a path.
        self.last_activity = 0.0  # In the future, while data is on its way.
        self._kernels: list[Kernel] = []
        self._wires: dict[tuple[int, int], Wire] = {}
        self._random = random.Random(f"network {seed}")
        self._expiring: dict[End, object] = {}  # Ends whose keepalive is running out.

    def add_kernel(self, index: int, ip: str) -> Kernel:
        self._kernels.append(kernel := Kernel(index, ip))
        return kernel

    def wire(self, source: int, dest: int) -> Wire:
        return self._wires.get((source, dest)) or self._wires.setdefault((source, dest), Wire())

    def connects(self, source: Kernel, dest: Kernel) -> bool:
        return not (dest.silent or self.wire(source.index, dest.index).cut)

    def arrival(self, source: Kernel, dest: Kernel, size: int) -> float:
        wire, leaves = self.wire(source.index, dest.index), self.timeline.now
        if size:
            leaves = wire.busy_until = max(leaves, wire.busy_until) + size / wire.bandwidth
        return leaves + wire.latency * (1 + _JITTER * self._random.random())

    def open(self, kernel: Kernel, address: str, keepalive: float) -> End:
        """Begin to connect. The end becomes `accepted`, or gets an `ending`."""
        if address not in self.owners or kernel.dead:
            raise ConnectionRefusedError(f"nothing listens on {address}")
        ours, theirs = End(self, kernel, keepalive), End(self, self.owners[address], keepalive)
        ours.other, theirs.other = theirs, ours
        ours.address = theirs.address = address

        def on_open() -> bool:
            port = self.ports.get(address)
            if port is None or port.kernel is not theirs.kernel or port.kernel.dead:
                return False
            theirs.keepalive = port.keepalive
            port.backlog.send_nowait(theirs)
            return True

        theirs.on_open = on_open
        ours.transmit(Signal.OPEN)
        return ours

    def sever(self, one: int, other: int, signal: Signal, *, link: bool) -> bool:
        """End the link or the lifeline between two processes, if they have one."""
        kernels = (kernel for kernel in self._kernels if kernel.index == one)
        ends = [end for each in kernels for end in each.ends if end.other.kernel.index == other]
        # A lifeline leads to the same address as its link, and a rendezvous has another.
        addresses = {end.address for end in ends if end.is_link}
        for end in ends:
            if end.address in addresses and end.is_link == link and end.ending is None:
                end.sever(signal)
                end.other.sever(signal)
                self.note_activity()
                return True
        return False

    def kill(self, kernel: Kernel, *, silent: bool) -> None:
        kernel.dead, kernel.silent = True, silent
        for end in list(kernel.ends):
            end.close()
        if silent:
            self.review()

    def note_activity(self, until: float | None = None) -> None:
        self.last_activity = max(self.last_activity, until or self.timeline.now)

    def review(self) -> None:
        """Call this when paths have been cut or mended."""
        for end in list(self.held):
            if self.connects(end.kernel, end.other.kernel):
                del self.held[end]
                end.resume()
        for end in (end for kernel in self._kernels for end in kernel.ends):
            if self.connects(end.kernel, end.other.kernel):
                self._expiring.pop(end, None)
            elif end not in self._expiring and end.keepalive < math.inf:
                self._start_keepalive_timer(end)

    def _start_keepalive_timer(self, end: End) -> None:
        token = self._expiring[end] = object()

        def expire() -> None:
            if self._expiring.get(end) is token:
                del self._expiring[end]
                if not end.is_link:
                    end.break_off(TimeoutError("connection timed out"))

        delay = end.keepalive * (1 - _KEEPALIVE_SPREAD * self._random.random())
        self.timeline.call_at(self.timeline.now + delay, expire)
