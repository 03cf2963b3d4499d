"""Where a rank runs: a real process, unless a simulation stands in for one."""

import os
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

import trio

from ._member import FIRST_JOINER_ID
from ._witness import Witness, call_launcher

if TYPE_CHECKING:
    from ._config.settings import Config

T = TypeVar("T")


class Observed(Protocol):
    """What a site may ask of an engine."""

    @property
    def is_closing(self) -> bool: ...

    def doing(self) -> str: ...


class Site:
    """All that the core asks of its surroundings, apart from transports and trio's clock."""

    is_simulated = False
    ended = False

    @property
    def host(self) -> str:
        return socket.gethostname()

    @property
    def pid(self) -> int:
        return os.getpid()

    @property
    def machine(self) -> str:
        """Equal for processes that can share memory and local sockets."""
        parts = [self.host]
        with suppress(OSError):  # Containers share a kernel but not its local sockets.
            parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
            parts.append(os.readlink("/proc/self/ns/net"))
        return " ".join(parts)

    def new_token(self) -> bytes:
        """16 bytes that no other rank has."""
        return secrets.token_bytes(16)

    def new_member_id(self) -> int:
        """For a joiner. It is above every founder's id, which is the founder's rank."""
        return FIRST_JOINER_ID + secrets.randbits(60)

    def adapt(self, config: "Config") -> "Config":
        return config

    def call_witness(self) -> Witness | None:
        """The launcher of this host, if one has started this process."""
        return call_launcher()

    def observe(self, engine: Observed) -> None:
        """Called with each engine that starts here."""

    async def run_blocking(self, fn: Callable[[], T], limiter: trio.CapacityLimiter) -> T:
        return await trio.to_thread.run_sync(fn, limiter=limiter)


SITE = ContextVar("nexus_trio_site", default=Site())  # noqa: B039 (It has no state.)


def is_simulated() -> bool:
    """Whether this task is part of a simulated rank, which should start no thread."""
    return SITE.get().is_simulated


async def run_blocking(fn: Callable[[], T], limiter: trio.CapacityLimiter) -> T:
    """As `trio.to_thread.run_sync`, but in a simulation it is repeatable and takes no time."""
    return await SITE.get().run_blocking(fn, limiter)


def has_crashed() -> bool:
    """Whether this task is unwinding from a simulated crash, after which it must leave no trace."""
    return SITE.get().ended


def new_token() -> bytes:
    """16 bytes that no other call gives. In a simulation they follow from the seed."""
    return SITE.get().new_token()
