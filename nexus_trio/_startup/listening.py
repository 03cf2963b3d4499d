"""Has a transport listen on the port that the user has fixed, if there is one."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio

from .._addresses import join_address, split_address
from .._config.plugin import Transport
from .._config.settings import Config
from .._errors import ConfigError, TransportUnavailable
from .._sockets import tcp_socket_of
from .dialing import network_address


@asynccontextmanager
async def open_listener(
    name: str, transport: Transport, host: str, config: Config
) -> AsyncIterator[tuple[str, trio.abc.Listener[Any]]]:
    """`transport.listen`, which is given only the host. One that has not looked up the port in
    `config.listen` would be out of reach behind a firewall, so it is moved there or refused."""
    wanted = split_address(config.listen)[1] if config.listen else 0
    async with transport.listen(host) as (address, listener):
        if not isinstance(address, str):
            raise TransportUnavailable(f"its address is {address!r}, which is not a str")
        bound_host, port = network_address(address) or ("", wanted)
        if wanted and port != wanted and not transport.traits.same_host:
            sock = tcp_socket_of(listener)
            if sock is None or sock.getsockname()[1] != port:
                raise ConfigError(
                    f"{name} was to listen on port {wanted}, but has taken {port}. Its `listen` "
                    "must bind to the port in `config.listen`."
                )
            address = join_address(bound_host, wanted)
            try:
                _move(sock.fileno(), wanted)
            except OSError as error:
                raise ConfigError(f"{name} cannot listen on {address}: {error.strerror}") from error
        yield address, listener


def _move(descriptor: int, port: int) -> None:
    """On Linux a TCP socket that stops listening gives up a port that the kernel picked for it. It
    can then be bound again, and keeps every option that the transport has set."""
    sock = socket.socket(fileno=descriptor)
    try:
        host, _, *scope = sock.getsockname()
        sock.shutdown(socket.SHUT_RD)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        sock.bind((host, port, *scope))
        sock.listen(socket.SOMAXCONN)
    finally:
        sock.detach()
