"""What the kernel can tell of, and do for, the socket under a stream."""

import fcntl
import ipaddress
import math
import socket
import sys
from contextlib import suppress

import trio

_MAX_KEEPALIVE_SECONDS = 32767
_TCP_THIN_LINEAR_TIMEOUTS, _TCP_RTO_MAX_MS = 16, 44  # Linux's, for which Python has no names.
_SIOCGIFADDR = 0x8915  # See netdevice(7).


def expect_answers(sock: trio.socket.SocketType, seconds: float) -> None:
    """Have the kernel break an idle TCP connection whose other host has been silent for that long.

    A peer that only computes is not silent, since its kernel answers for it. `math.inf` undoes it.
    The sockets that a listening socket accepts inherit it. The core does this itself wherever a
    transport's stream has the attribute `socket`.
    """
    watched = seconds < _MAX_KEEPALIVE_SECONDS
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, watched)
    if watched:
        interval = max(1, int(seconds / 10))
        probes = math.ceil(seconds / interval)
        _set_options(sock, TCP_KEEPIDLE=interval, TCP_KEEPINTVL=interval, TCP_KEEPCNT=probes)


def limit_silence(resource: object, seconds: float) -> None:
    """`expect_answers` for the TCP socket under a stream or a listener, if it has one, with the
    same limit for data that is not acknowledged.

    That limit also runs out while the peer's window is full, as it is when the peer computes. So
    it must be lifted, with `math.inf`, before a stream carries a link.
    """
    if (sock := tcp_socket_of(resource)) is not None:
        with suppress(OSError):  # It has been closed, which its user will find out.
            expect_answers(sock, seconds)
            watched = seconds < _MAX_KEEPALIVE_SECONDS
            _set_options(sock, TCP_USER_TIMEOUT=math.ceil(seconds * 1000) if watched else 0)


def retransmit_steadily(resource: object) -> None:
    """Keep the kernel from waiting ever longer to send data again. Or else its next try might come
    only after the limit on silence, though the network had long been mended."""
    if (sock := tcp_socket_of(resource)) is not None and sys.platform == "linux":
        with suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_THIN_LINEAR_TIMEOUTS, True)
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, 1000)  # From Linux 6.15 on.


def _set_options(sock: trio.socket.SocketType, **options: int) -> None:
    for name, value in options.items():
        if hasattr(socket, name):  # Some are only on Linux.
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def tcp_socket_of(resource: object) -> trio.socket.SocketType | None:
    sock = _ip_socket_of(resource)
    return sock if sock is not None and sock.type == socket.SOCK_STREAM else None


def _ip_socket_of(resource: object) -> trio.socket.SocketType | None:
    """It looks through the wrappers that name their inner stream or listener as trio's TLS does."""
    for name in ("transport_stream", "transport_listener"):
        while hasattr(resource, name):
            resource = getattr(resource, name)
    sock = getattr(resource, "socket", None)
    return sock if getattr(sock, "family", None) in (socket.AF_INET, socket.AF_INET6) else None


def ends_of(stream: object) -> tuple[str, str] | None:
    """The IP addresses of this end of a stream and of the other, if it has a socket that tells."""
    if (sock := _ip_socket_of(stream)) is not None:
        with suppress(OSError):  # It has been reset or closed.
            own, other = sock.getsockname()[0], sock.getpeername()[0]
            return own.removeprefix("::ffff:"), other.removeprefix("::ffff:")
    return None


def address_of_interface(name: str) -> str | None:
    """Its first IPv4 address, if it exists and has one."""
    with socket.socket(type=socket.SOCK_DGRAM) as sock, suppress(OSError):
        answer = fcntl.ioctl(sock, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
        return socket.inet_ntoa(answer[20:24])
    return None


def stays_on_host(stream: object) -> bool:
    """Whether it is certain that a stream crosses no network."""
    ends = ends_of(stream)
    return ends is not None and (ends[0] == ends[1] or ipaddress.ip_address(ends[1]).is_loopback)
