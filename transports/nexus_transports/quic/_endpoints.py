"""Where connections come from: `connect` and `listen`."""

import errno
import functools
import logging
import os
import socket
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

import trio

from ._connection import QuicConnection, QuicOptions
from ._libraries import Configuration, machine_for
from ._udp import SMALLEST, Borrowed, Udp

_DEFAULTS = QuicOptions()
_HANDSHAKE_TIMEOUT = 10
_LONG_HEADER = 0xC0  # The first byte of a connection's first datagram has these bits.

logger = logging.getLogger("nexus_trio")


@asynccontextmanager
async def connect(
    host: str, port: int, configuration: Configuration, options: QuicOptions = _DEFAULTS
) -> AsyncIterator[QuicConnection]:
    """Connect to a server, trying the addresses of `host` in turn. Raises `OSError`.

    `configuration` is aioquic's or qh3's `QuicConfiguration`, and so chooses the library.
    The end of the block closes the connection as `QuicConnection.aclose` does, or at once if the
    block has raised.
    """
    *others, last = await trio.socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    async with _open_nursery() as nursery:
        dial = functools.partial(_dial, nursery, host, configuration, options)
        for family, *_, address in others:
            with suppress(OSError):
                connection = await dial(family, address)
                break
        else:
            connection = await dial(last[0], last[4])
        async with connection:
            yield connection


@trio.lowlevel.enable_ki_protection
async def _dial(
    nursery: trio.Nursery,
    host: str,
    configuration: Configuration,
    options: QuicOptions,
    family: int,
    address: Any,
) -> QuicConnection:
    with ExitStack() as failure:
        udp = Udp(family)
        failure.enter_context(udp.socket)
        udp.connect(address)
        if udp.raw.getsockname() == udp.raw.getpeername():  # The port was free, so it got that one.
            raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        machine = machine_for(configuration).dial(
            configuration, options.max_streams, host, address, trio.current_time()
        )
        connection = QuicConnection(udp, address, machine, options)
        failure.callback(connection._abort)
        nursery.start_soon(connection._run)
        with trio.move_on_after(options.connect_timeout):
            await connection._handshake()
            failure.pop_all()
            return connection
        raise TimeoutError(f"no QUIC handshake in {options.connect_timeout:g} s")


@asynccontextmanager
async def listen(
    host: str,
    port: int,
    configuration: "Configuration | Callable[[], Configuration]",
    options: QuicOptions = _DEFAULTS,
) -> AsyncIterator["QuicListener"]:
    """Listen on the first address of `host` that can be bound. Raises `OSError`.

    `configuration` is aioquic's or qh3's `QuicConfiguration`, and holds the certificate. If it is
    a function, the first client has it called.
    The end of the block closes the connections that are still open, as that of `connect` does.
    """
    if not callable(configuration):
        machine_for(configuration)  # So that it raises now, and not at the first client.
        if configuration.certificate is None or configuration.private_key is None:
            raise ValueError("a server needs a certificate and its key: call load_cert_chain")
    udp = await _bind(host, port)
    with udp.socket:
        async with _open_nursery() as nursery:
            listener = QuicListener(udp, nursery, configuration, options)
            nursery.start_soon(listener._run)
            try:
                yield listener
                await listener.aclose()
                async with trio.open_nursery() as closing:
                    for connection in listener._connections.values():
                        closing.start_soon(connection.aclose)
            finally:
                listener._close()
                for connection in listener._connections.values():
                    connection._abort()


async def _bind(host: str, port: int) -> Udp:
    def bound(family: int, address: Any) -> Udp:
        with ExitStack() as failure:
            udp = Udp(family)
            failure.enter_context(udp.socket)
            udp.listen(address)
            failure.pop_all()
            return udp

    *others, last = await trio.socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    for family, *_, address in others:
        try:
            return bound(family, address)
        except OSError as error:
            if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                raise
    return bound(last[0], last[4])


class QuicListener(trio.abc.Listener[QuicConnection]):
    """What `listen` gives. Closing it leaves the connections that were accepted open.

    Attributes:
        socket: The UDP socket that receives each client's first datagram.
    """

    def __init__(
        self,
        udp: Udp,
        nursery: trio.Nursery,
        configuration: "Configuration | Callable[[], Configuration]",
        options: QuicOptions,
    ) -> None:
        self.socket = udp.socket
        self._udp = udp
        self._nursery = nursery
        self._configuration = configuration
        self._options = options
        self._connections: dict[tuple[Any, Any], QuicConnection] = {}  # By the two addresses.
        self._shaking: dict[QuicConnection, None] = {}  # The oldest is first.
        self._ready: deque[QuicConnection] = deque()
        self._acceptors = trio.lowlevel.ParkingLot()
        self._shortage: OSError | None = None  # For `accept` to raise.
        self._closed = False

    async def accept(self) -> QuicConnection:
        """Raises `OSError` if there is no descriptor for a connection, which then stays waiting."""
        await trio.lowlevel.checkpoint()
        while not self._ready:
            if self._closed:
                raise trio.ClosedResourceError("this QUIC listener has been closed")
            if (error := self._shortage) is not None:
                self._shortage = None
                raise error
            await self._acceptors.park()
        connection = self._ready[0]
        if connection._ending is None and isinstance(borrowed := connection._udp, Borrowed):
            with ExitStack() as failure:
                udp = Udp(self.socket.family)
                failure.enter_context(udp.socket)
                # A failure from here on is this connection's own, and must not hold up the next.
                failure.callback(lambda: self._ready.popleft()._abort())
                udp.answer(borrowed.own, borrowed.peer)
                failure.pop_all()
            connection._move_to(udp)
        return self._ready.popleft()

    async def aclose(self) -> None:
        self._close()
        await trio.lowlevel.checkpoint()

    def _close(self) -> None:
        self._closed = True
        for connection in (*self._shaking, *self._ready):
            connection._abort()
        self.socket.close()  # Only now, since those have said their goodbyes through it.
        self._ready.clear()
        self._acceptors.unpark_all()

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        with trio.CancelScope(shield=True), suppress(trio.ClosedResourceError):
            while not self._closed:
                try:
                    self._route(*self._udp.receive_call())
                except BlockingIOError:
                    await trio.lowlevel.wait_readable(self._udp.raw)
                    continue
                except Exception as error:  # The client sends it again.
                    logger.debug("dropped a QUIC datagram", exc_info=True)
                    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
                        self._shortage = error  # The first client has a library imported.
                        self._acceptors.unpark_all()
                await trio.lowlevel.checkpoint()

    def _route(self, datagram: bytes, peer: Any, own: Any) -> None:
        if (connection := self._connections.get((own, peer))) is not None:
            connection._feed(datagram)
        elif len(datagram) >= SMALLEST and datagram[0] & _LONG_HEADER == _LONG_HEADER:
            self._answer(datagram, peer, own)

    def _answer(self, datagram: bytes, peer: Any, own: Any) -> None:
        if callable(self._configuration):
            self._configuration = self._configuration()
        options, now = self._options, trio.current_time()
        machine = machine_for(self._configuration).answer(
            self._configuration, options.max_streams, datagram, peer, now
        )
        if machine is None:
            return
        connection = QuicConnection(Borrowed(self._udp, own, peer), peer, machine, options)
        self._connections[own, peer] = connection
        self._shaking[connection] = None
        if len(self._shaking) + len(self._ready) > options.max_handshakes:
            # A real client needs milliseconds, so the oldest is the least likely to be one.
            del self._shaking[oldest := next(iter(self._shaking))]
            oldest._refuse(f"{options.max_handshakes} other connections wait to be accepted")
        self._nursery.start_soon(self._attend, connection, (own, peer))
        self._nursery.start_soon(self._admit, connection)

    @trio.lowlevel.enable_ki_protection
    async def _attend(self, connection: QuicConnection, key: tuple[Any, Any]) -> None:
        await connection._run()
        del self._connections[key]

    @trio.lowlevel.enable_ki_protection
    async def _admit(self, connection: QuicConnection) -> None:
        with trio.move_on_after(_HANDSHAKE_TIMEOUT, shield=True) as waiting, suppress(OSError):
            await connection._handshake()
            if not self._closed and connection in self._shaking:
                self._ready.append(connection)
                self._acceptors.unpark_all()
        if waiting.cancelled_caught:
            connection._refuse(f"no QUIC handshake in {_HANDSHAKE_TIMEOUT} s")
        self._shaking.pop(connection, None)


@asynccontextmanager
async def _open_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery out of which the block's exception comes as itself, and not in a group."""
    outcome = None
    async with trio.open_nursery() as nursery:
        try:
            yield nursery
        except BaseException as error:
            outcome = error
            nursery.cancel_scope.shield = True  # Its tasks have been told to end.
    if outcome is not None:
        try:
            raise outcome
        finally:
            del outcome  # Or its traceback, which holds this frame, would form a cycle.
