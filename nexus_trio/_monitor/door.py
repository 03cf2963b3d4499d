"""The monitor's thread, and the sockets on which it listens.

On its own host a monitor has an abstract Unix socket. The kernel lists those, so a command finds
the ranks with no file that could go stale. A rank that other hosts can reach has a TCP port too.

Most jobs are never asked anything. So the thread sleeps in `poll` until the first call, and only
then starts an event loop.
"""

import errno
import hmac
import logging
import os
import re
import select
import signal
import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import trio

from .._channel import Channel
from .._errors import ConfigError
from .._fork import close_on_fork
from .._security.auth import Credentials
from .._startup.accepting import serve_authenticated
from .._transport import Traits

THREAD_NAME = "nexus-trio monitor"

_PREFIX = "nexus-trio-monitor-"
_PORTS = 1024  # How many it tries, from the one in the settings.

logger = logging.getLogger("nexus_trio")


def local_name(key: str, token: bytes) -> str:
    return f"{_PREFIX}{_hint(key)}-{token.hex()}"


def local_tokens(key: str) -> tuple[list[bytes], int]:
    """Those of this host's monitors that seem to have `key`, and how many have another."""
    table = Path("/proc/net/unix").read_text(errors="replace")
    found = set(re.findall(rf" @{_PREFIX}([0-9a-f]{{4}})-([0-9a-f]{{32}})$", table, re.MULTILINE))
    tokens = sorted(bytes.fromhex(token) for hint, token in found if hint == _hint(key))
    return tokens, len(found) - len(tokens)


def _hint(key: str) -> str:
    """It keeps a command from troubling other jobs, and is too short to give the key away."""
    return hmac.digest(os.fsencode(key), b"monitor", "sha256")[:2].hex()


class Door:
    """The rank's own loop calls `listen`, then `open`, and at last `close`."""

    def __init__(
        self, credentials: Credentials, attend: Callable[[Channel], Awaitable[None]]
    ) -> None:
        self._credentials = credentials
        self._attend = attend
        self._sockets: list[socket.socket] = []
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._lock = threading.Lock()
        self._is_closed = False
        self._cancel: Callable[[], None] | None = None  # Once the thread has a loop.

    def listen(self, host: str, first_port: int) -> int:
        """Take the first port that is free from there on, or any if that is 0. Return it."""
        family, _, _, _, (ip, _, *scope) = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        for port in range(first_port, min(first_port + _PORTS, 2**16)):
            try:
                return int(self._add(family, (ip, port, *scope)).getsockname()[1])
            except OSError as error:
                if error.errno != errno.EADDRINUSE or not first_port:
                    raise
        raise ConfigError(f"no port from {first_port} on is free: change NEXUS_TRIO_MONITOR")

    def open(self) -> None:
        name = local_name(self._credentials.key, self._credentials.token)
        self._add(socket.AF_UNIX, f"\0{name}")
        self._thread.start()

    def _add(self, family: int, address: object) -> socket.socket:
        sock = socket.socket(family)
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            sock.bind(address)  # type: ignore[arg-type]
            sock.listen(socket.SOMAXCONN)
        except OSError:
            sock.close()
            raise
        close_on_fork(sock)
        self._sockets.append(sock)
        return sock

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._cancel is not None:
                with suppress(trio.RunFinishedError):
                    self._cancel()
            else:
                for sock in self._sockets:
                    with suppress(OSError):
                        sock.shutdown(socket.SHUT_RDWR)  # That ends the `poll`.
        if self._thread.is_alive():
            self._thread.join()
        for sock in self._sockets:
            sock.close()

    # In the thread

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are the program's.
        poller = select.poll()
        for sock in self._sockets:
            poller.register(sock, select.POLLIN)
        poller.poll()
        try:
            if not self._is_closed:
                trio.run(self._serve)
        except Exception:
            logger.warning("this rank can no longer answer `nexus-trio status`", exc_info=True)

    async def _serve(self) -> None:
        token = trio.lowlevel.current_trio_token()
        async with trio.open_nursery() as nursery:
            with self._lock:
                if self._is_closed:
                    return
                self._cancel = lambda: token.run_sync_soon(nursery.cancel_scope.cancel)
                for sock in self._sockets:
                    listener = trio.SocketListener(trio.socket.from_stdlib_socket(sock))
                    traits = Traits(same_host=sock.family == socket.AF_UNIX)
                    nursery.start_soon(
                        serve_authenticated, listener, traits, self._credentials, self._attend
                    )
