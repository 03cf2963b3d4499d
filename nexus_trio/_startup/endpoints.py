"""The addresses at which ranks meet: ``host:port`` is TCP, and ``name://host:port`` a transport."""

import errno
import math
import socket
from collections.abc import AsyncIterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    suppress,
)
from typing import Any

import attrs
import trio

from .._addresses import LOOPBACK, join_address, split_address, split_scheme
from .._config.installed import transport_name
from .._config.plugin import Transport
from .._config.registry import load_transports
from .._config.settings import Config
from .._errors import ConfigError, NexusError
from .._site import SITE
from .._sockets import ends_of, limit_silence
from .._transport import Traits
from .dialing import as_ip, look_up
from .listening import open_listener

EVERYWHERE = "0.0.0.0"


@attrs.frozen
class BoundListeners:
    """Open listeners, and the address that leads to them."""

    address: str
    listeners: list[trio.abc.Listener[Any]]
    traits: Traits = attrs.Factory(Traits)


async def _hides_own_address(host: str) -> bool:
    """Whether `host` stands for this host, but does not say how other hosts reach it.

    Debian gives a host's own name the address 127.0.1.1, and in a container it may have none.
    """
    if as_ip(host) is not None or "localhost" in host.lower():
        return host == EVERYWHERE
    found = [as_ip(each) for each in await look_up(host)]
    return any(ip and ip.is_loopback for ip in found) if found else host == SITE.get().host


async def hidden_name(addresses: list[str]) -> str | None:
    """The name by which other hosts know this one, if one of `addresses` hides its own address."""
    for name in map(_host_in, addresses):
        if await _hides_own_address(name):
            return SITE.get().host if name == EVERYWHERE else name
    return None


async def _resolve(host: str, *, if_hidden: str) -> list[str]:
    return [if_hidden] if await _hides_own_address(host) else await look_up(host) or [host]


def _host_in(address: str) -> str:
    return split_address(split_scheme(address)[1])[0]


@asynccontextmanager
async def open_listeners(address: str, config: Config) -> AsyncIterator[BoundListeners]:
    """Listen at one address: on each IP address of its name that this host has.

    Raises `OSError` if it is busy, or not this host's.
    """
    scheme, rest = split_scheme(address)
    host, port = split_address(rest)
    hosts = await _resolve(host, if_hidden=EVERYWHERE)
    opened, foreign = [], []
    async with AsyncExitStack() as stack:
        for each in hosts:
            try:
                opened.append(await stack.enter_async_context(_listen(scheme, each, port, config)))
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
                foreign.append(error)
        if not opened:
            raise foreign[0]
        listeners = [listener for bound in opened for listener in bound.listeners]
        yield BoundListeners(address, listeners, opened[0].traits)


@asynccontextmanager
async def _listen(
    scheme: str | None, host: str, port: int, config: Config
) -> AsyncIterator[BoundListeners]:
    seconds = config.unreachable_timeout  # Or a rank whose host has died would keep its seat.
    async with AsyncExitStack() as stack:
        if scheme is None:
            yield await stack.enter_async_context(listen_on_tcp(host, port, host, seconds))
            return
        config = attrs.evolve(config, listen=join_address(host, port))
        transport = find_transport(scheme, config)
        try:
            listening = open_listener(scheme, transport, host, config)
            address, listener = await stack.enter_async_context(listening)
        except NexusError as error:
            raise OSError(getattr(error.__cause__, "errno", None), str(error)) from error
        limit_silence(listener, seconds)
        yield BoundListeners(address, [listener], transport.traits)


@asynccontextmanager
async def listen_on_tcp(
    host: str, port: int, known_as: str, unreachable_timeout: float = math.inf
) -> AsyncIterator[BoundListeners]:
    listeners = await trio.open_tcp_listeners(port, host=host)
    with ExitStack() as sockets:
        for listener in listeners:
            sockets.enter_context(listener.socket)
        for listener in listeners:
            limit_silence(listener, unreachable_timeout)
        yield BoundListeners(
            join_address(known_as, listeners[0].socket.getsockname()[1]), [*listeners]
        )


def listen_on_loopback() -> AbstractAsyncContextManager[BoundListeners]:
    """Listen on a port that the kernel picks, so that jobs never race for one."""
    return listen_on_tcp(LOOPBACK, 0, LOOPBACK)


@asynccontextmanager
async def listen_at(config: Config) -> AsyncIterator[BoundListeners]:
    """Listen at the first address in `config.rendezvous` that is free, and this host's."""
    assert config.rendezvous is not None
    reasons = []
    async with AsyncExitStack() as stack:
        for address in config.rendezvous.split(","):
            try:
                bound = await stack.enter_async_context(open_listeners(address, config))
            except OSError as error:
                reasons.append(f"{address} ({error.strerror or error})")
            else:
                yield bound
                return
    raise ConfigError(f"the rendezvous cannot listen on {', or on '.join(reasons)}")


async def ways_to(address: str) -> list[str]:
    """`address` with each IP address of its host."""
    scheme, rest = split_scheme(address)
    host, port = split_address(rest)
    hosts = await _resolve(host, if_hidden=LOOPBACK)
    return [(f"{scheme}://" if scheme else "") + join_address(each, port) for each in hosts]


@asynccontextmanager
async def connect_to(address: str, config: Config) -> AsyncIterator[tuple[trio.abc.Stream, Traits]]:
    scheme, rest = split_scheme(address)
    if scheme is None:
        async with await trio.open_tcp_stream(*split_address(rest)) as stream:
            limit_silence(stream, config.unreachable_timeout)
            yield stream, Traits()
    else:
        transport = find_transport(scheme, config)
        async with transport.connect(rest) as other:
            limit_silence(other, config.unreachable_timeout)
            yield other, transport.traits


def own_host(stream: object) -> str:
    """The address of this end of a stream, if it has a socket that tells."""
    return ends[0] if (ends := ends_of(stream)) else LOOPBACK


async def own_hosts(stream: object, addresses: list[str]) -> list[str]:
    """Where a rank should listen that has reached the rendezvous at `addresses` by `stream`.

    Peers can reach the address that reached the rendezvous, whereas a host name may mislead. If the
    rendezvous has both IPv4 and IPv6, a peer may have only the other of them.
    """
    own = own_host(stream)
    if (ip := as_ip(own)) is None or ip.is_loopback:
        hidden = own == LOOPBACK and await hidden_name(addresses)
        return [EVERYWHERE if hidden else own]  # The rendezvous will see which address that is.
    for name in map(_host_in, addresses):
        for host in await look_up(name):
            if (":" in host) != (":" in own) and (other := _source_for(host)):
                return [own, other]
    return [own]


def _source_for(host: str) -> str | None:
    """The address from which this host would call `host`. Nothing is sent."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect((host, 1))
        if (ip := as_ip(sock.getsockname()[0])) and not (ip.is_loopback or ip.is_link_local):
            return str(ip)
    return None


def find_transport(name: str, config: Config) -> Transport:
    wanted = next((each for each in config.transports if transport_name(each) == name), name)
    return load_transports(attrs.evolve(config, transports=(wanted,)))[name]
