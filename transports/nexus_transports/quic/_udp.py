"""UDP sockets on Linux.

Every connection has a connected socket of its own, at the server too, where it shares the
listener's port. The kernel then sorts the datagrams, queues each peer's apart, knows each route's
MTU, and reports a peer whose port has closed. Only a connection that the server has yet to accept
uses the listener's socket, so that callers take no descriptors by calling.

A system call costs more than qh3 spends on a datagram. So a run of datagrams of one size goes to
the kernel in one call, and may come from it in one.
"""

import itertools
import socket
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import trio

from nexus_trio.lowlevel import close_on_fork

SMALLEST = 1200  # Every path that QUIC runs on carries this: RFC 9000, section 14.
LARGEST = 16_383  # Both libraries write a frame's length in 14 bits.

_MAX_DATAGRAM = 65_535
_MAX_RUN, MAX_RUN_BYTES = 64, 65_000  # What the kernel takes in one call.
_BUFFER = 4 * 2**20  # The kernel grants at most net.core.rmem_max and wmem_max.

# From <linux/in.h>, <linux/in6.h> and <linux/udp.h>. Python's socket module lacks them.
_IP_PKTINFO, _IP_MTU_DISCOVER, _IP_MTU = 8, 10, 14
_IPV6_MTU_DISCOVER, _IPV6_MTU = 23, 24
_PMTUDISC_DO = 2
_UDP_SEGMENT, _UDP_GRO = 103, 104


class Udp:
    """A socket that never blocks, and never lets a datagram be fragmented."""

    def __init__(self, family: int) -> None:
        if sys.platform != "linux":
            raise OSError("QUIC needs Linux")
        self.raw = raw = socket.socket(family, socket.SOCK_DGRAM)
        self.socket = trio.socket.from_stdlib_socket(raw)
        self._offloads = False
        close_on_fork(self.socket)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        raw.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _PMTUDISC_DO)
        if family == socket.AF_INET6:
            raw.setsockopt(socket.IPPROTO_IPV6, _IPV6_MTU_DISCOVER, _PMTUDISC_DO)

    def listen(self, address: Any) -> None:
        self.raw.bind(address)
        # Only now, so that a port in use fails to bind.
        self.raw.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        if self.raw.family == socket.AF_INET6:
            self.raw.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, True)
        else:
            self.raw.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, True)

    def receive_call(self) -> tuple[bytes, Any, Any]:
        """A listener's next datagram, its sender, and the address of this host that it came to."""
        datagram, ((_, _, info),), _, sender = self.raw.recvmsg(_MAX_DATAGRAM, 64)
        family = self.raw.family
        host = socket.inet_ntop(family, info[:16] if family == socket.AF_INET6 else info[4:8])
        return datagram, sender, (host, self.raw.getsockname()[1], *sender[2:])

    def answer(self, own: Any, peer: Any) -> None:
        """Take over from a listener what `peer` sends to `own`."""
        self.raw.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        self.raw.bind(own)
        self.connect(peer)

    def connect(self, peer: Any) -> None:
        self.raw.connect(peer)
        with suppress(OSError):  # Before Linux 5.0.
            self.raw.setsockopt(socket.IPPROTO_UDP, _UDP_GRO, True)
            self._offloads = True

    def receive(self) -> list[bytes]:
        """A connected socket's next datagram, or next run of them."""
        data, notes, _, _ = self.raw.recvmsg(_MAX_DATAGRAM, 64)
        if not notes:
            return [data]
        size = int.from_bytes(notes[0][2], sys.byteorder)
        return [data[start : start + size] for start in range(0, len(data), size)]

    def send_together(self, datagrams: list[bytes], on_error: Callable[[OSError], None]) -> None:
        for size, equals in itertools.groupby(datagrams, len):
            while run := list(itertools.islice(equals, min(_MAX_RUN, MAX_RUN_BYTES // size))):
                if len(run) > 1 and self._offloads:
                    note = (socket.IPPROTO_UDP, _UDP_SEGMENT, size.to_bytes(2, sys.byteorder))
                    try:
                        self.raw.sendmsg(run, [note])
                        continue
                    except OSError as error:  # Some devices take no runs.
                        on_error(error)
                self.send_apart(run, on_error)

    def send_apart(self, datagrams: Iterable[bytes], on_error: Callable[[OSError], None]) -> None:
        """For probes: a virtual device may pass on a run whose datagrams are too large for it."""
        for datagram in datagrams:
            try:
                self.raw.send(datagram)
            except OSError as error:
                on_error(error)

    def route_limit(self) -> int:
        """The largest datagram that the kernel believes the route to the peer to carry."""
        try:
            if self.raw.family == socket.AF_INET6:
                size = self.raw.getsockopt(socket.IPPROTO_IPV6, _IPV6_MTU) - 48
            else:
                size = self.raw.getsockopt(socket.IPPROTO_IP, _IP_MTU) - 28
        except OSError:  # There is no route at the moment.
            return SMALLEST
        return max(size, SMALLEST)


class Borrowed:
    """Sends to one peer through a listener's socket, from the address that the peer has called."""

    def __init__(self, listener: Udp, own: Any, peer: Any) -> None:
        self.socket = listener.socket
        self.own, self.peer = own, peer
        self._raw = listener.raw
        host = socket.inet_pton(self._raw.family, own[0])
        # An in6_pktinfo or an in_pktinfo that names the source address, and no device.
        if self._raw.family == socket.AF_INET6:
            self._source = (socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, host + bytes(4))
        else:
            self._source = (socket.IPPROTO_IP, _IP_PKTINFO, bytes(4) + host + bytes(4))

    def send_apart(self, datagrams: Iterable[bytes], on_error: Callable[[OSError], None]) -> None:
        for datagram in datagrams:
            try:
                self._raw.sendmsg([datagram], [self._source], 0, self.peer)
            except OSError as error:
                on_error(error)

    send_together = send_apart
