"""What the kernel can tell of, and do for, the socket under a stream."""

import ipaddress
import math
import socket
from contextlib import suppress

import trio

_MAX_KEEPALIVE_SECONDS = 32767


def expect_answers(sock: trio.socket.SocketType, seconds: float) -> None:
    """Have the kernel break a TCP connection whose other end has been silent for that long.

    `math.inf` undoes it. The sockets that a listening socket accepts inherit it.
    """
    watched = seconds < _MAX_KEEPALIVE_SECONDS
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, watched)
    options = {"TCP_USER_TIMEOUT": math.ceil(seconds * 1000) if watched else 0}
    if watched:
        interval = max(1, int(seconds / 10))
        probes = math.ceil(seconds / interval)
        options |= {"TCP_KEEPIDLE": interval, "TCP_KEEPINTVL": interval, "TCP_KEEPCNT": probes}
    for name, value in options.items():
        if hasattr(socket, name):  # Some are only on Linux.
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def ends_of(stream: object) -> tuple[str, str] | None:
    """The IP addresses of this end of a stream and of the other, if it has a socket that tells."""
    while hasattr(stream, "transport_stream"):
        stream = stream.transport_stream
    sock = getattr(stream, "socket", None)
    if sock is not None and sock.family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError):  # It has been reset or closed.
            own, other = sock.getsockname()[0], sock.getpeername()[0]
            return own.removeprefix("::ffff:"), other.removeprefix("::ffff:")
    return None


def stays_on_host(stream: object) -> bool:
    """Whether it is certain that a stream crosses no network."""
    ends = ends_of(stream)
    return ends is not None and (ends[0] == ends[1] or ipaddress.ip_address(ends[1]).is_loopback)
