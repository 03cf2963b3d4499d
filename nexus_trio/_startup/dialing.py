"""Picks among the addresses that may lead to a process, by trying them side by side.

This is RFC 8305's race, but its finish is the handshake and not the connection: an address that
reaches some other process loses too.
"""

import ipaddress
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import TypeVar

import trio

from .._addresses import join_address, split_address
from .._errors import AuthError, summarize
from .._ungrouped import ungrouped
from .descriptors import is_shortage

T = TypeVar("T")

_HEAD_START = 0.25

# Before each further call to a listener that has hung up in the handshake, as a crowded one does.
_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
_HUNG_UP = (EOFError, ConnectionResetError, BlockingIOError, trio.BrokenResourceError)


def network_address(address: str) -> tuple[str, int] | None:
    """The host and port in a transport's address, if it has that form."""
    try:
        host, port = split_address(address)
    except ValueError:
        return None
    return (host, port) if port else None


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


async def look_up(host: str) -> list[str]:
    """The IP addresses of a host. There are none if its name does not resolve."""
    if as_ip(host) is not None:
        return [host]
    try:
        found = await trio.socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except OSError as error:
        if is_shortage(error):
            raise
        return []
    return list(dict.fromkeys(str(each[4][0]) for each in found))


async def expand(addresses: Iterable[str]) -> list[str]:
    """Put its IP addresses in the place of each host name that has any."""
    expanded = []
    for address in addresses:
        parts = network_address(address)
        if parts is not None and (hosts := await look_up(parts[0])):
            expanded += [join_address(host, parts[1]) for host in hosts]
        else:
            expanded.append(address)
    return expanded


@asynccontextmanager
async def first_to_open(
    addresses: Sequence[str], opener: Callable[[str], AbstractAsyncContextManager[T]]
) -> AsyncIterator[T]:
    """Raises `AuthError` if that is why one failed, and otherwise `ConnectionError`. Running out of
    descriptors ends the race at once, with that error."""
    winners: list[T] = []
    errors: dict[str, Exception] = {}
    scopes = {address: trio.CancelScope() for address in addresses}
    progress = trio.lowlevel.ParkingLot()
    finished = trio.Event()

    async def attempt(address: str) -> None:
        try:
            with ungrouped(), scopes[address]:
                async with opener(address) as value:
                    if not winners:
                        winners.append(value)
                        progress.unpark()
                        for loser in (scopes[each] for each in scopes if each != address):
                            loser.cancel()
                        await finished.wait()
        except Exception as error:
            if not winners and is_shortage(error):
                raise
            errors[address] = error
            progress.unpark()

    with ungrouped():
        async with trio.open_nursery() as nursery:
            for address in scopes:
                if not winners:
                    nursery.start_soon(attempt, address)
                    with trio.move_on_after(_HEAD_START):
                        await progress.park()
            while not winners and len(errors) < len(scopes):
                await progress.park()
            if winners:
                yield winners[0]
                finished.set()
                return
    text = "; ".join(f"at {address}, {explain(error)}" for address, error in errors.items())
    refused = any(isinstance(error, AuthError) for error in errors.values())
    raise (AuthError if refused else ConnectionError)(text)


@asynccontextmanager
async def keep_trying(
    opener: Callable[[str], AbstractAsyncContextManager[T]], address: str
) -> AsyncIterator[T]:
    """`opener(address)`, and a few more tries if the other end hangs up before it has opened."""
    async with AsyncExitStack() as stack:
        for pause in (*_PAUSES, None):
            try:
                with ungrouped():
                    value = await stack.enter_async_context(opener(address))
                break
            except _HUNG_UP:
                if pause is None:
                    raise
                await trio.sleep(pause)
        yield value


def explain(error: BaseException) -> str:
    """trio puts the reason why a connection failed in the error's cause."""
    return str(error) if isinstance(error, AuthError) else summarize(error.__cause__ or error)
