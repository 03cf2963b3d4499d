"""UDP sockets on Linux.

Every connection has a connected socket of its own, at the server too, where it shares the
listener's port. The kernel then sorts the datagrams, queues each peer's apart, knows each route's
MTU, and reports a peer whose port has closed.
"""

import socket
import sys
from typing import Any

import trio

from nexus_trio.lowlevel import close_on_fork

from ._sizing import SMALLEST

MAX_DATAGRAM = 65_535

_BUFFER = 4 * 2**20  # The kernel grants at most net.core.rmem_max and wmem_max.

# From <linux/in.h> and <linux/in6.h>. Python's socket module lacks them.
_IP_PKTINFO, _IP_MTU_DISCOVER, _IP_MTU = 8, 10, 14
_IPV6_MTU_DISCOVER, _IPV6_MTU = 23, 24
_PMTUDISC_DO = 2


class Udp:
    """A socket that never blocks, and never lets a datagram be fragmented."""

    def __init__(self, family: int) -> None:
        if sys.platform != "linux":
            raise OSError("QUIC needs Linux")
        self.raw = raw = socket.socket(family, socket.SOCK_DGRAM)
        self.socket = trio.socket.from_stdlib_socket(raw)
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
        datagram, ((_, _, info),), _, sender = self.raw.recvmsg(MAX_DATAGRAM, 64)
        family = self.raw.family
        host = socket.inet_ntop(family, info[:16] if family == socket.AF_INET6 else info[4:8])
        return datagram, sender, (host, self.raw.getsockname()[1], *sender[2:])

    def answer(self, own: Any, peer: Any) -> None:
        """Take over from a listener what `peer` sends to `own`."""
        self.raw.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        self.raw.bind(own)
        self.raw.connect(peer)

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
