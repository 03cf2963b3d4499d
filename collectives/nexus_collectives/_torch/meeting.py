"""How the ranks of a group find each other through PyTorch's store.

    round                   rank 0   a new token, which also names the job
    <round>/guest/<rank>    others   a new token of their own, and their machine
    <guest's token>         rank 0   where that guest finds the rendezvous, once all have written
    <round>/failure         any      why it could not join, so that the others stop waiting

A store may outlive a group, and then holds an old round. That misleads no one: a guest signs every
round that it sees, and only a live rank 0 answers its token.

Anyone who reaches a store can read and write it. So it carries no secret, and proves nothing: the
ranks still show each other the cluster key.
"""

import ipaddress
import logging
import math
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import attrs
import msgspec
import torch.distributed as dist

from nexus_trio import CollectiveTimeout, Config, PeerFailed
from nexus_trio.lowlevel import close_on_fork, join_address, split_address

from .world import World

_LOOPBACK = "127.0.0.1"
_EVERYWHERE = "0.0.0.0"
_LONGEST_PAUSE = 0.1
_WARN_AFTER = 30.0

logger = logging.getLogger("nexus_trio")


class _Guest(msgspec.Struct):
    token: str
    machine: str


class _Invitation(msgspec.Struct):
    round: str
    host: str | None  # None for the host of the store, by whatever name the guest knows it.
    port: int


class _Failure(msgspec.Struct):
    rank: int
    text: str


def meet(store: dist.Store, rank: int, size: int, timeout: float) -> World:
    """Return once the group's world has formed."""
    # Every wait ends with its group's timeout, which names a silent rank, and never sooner.
    config = Config(rank=rank, size=size, timeout=timeout, stall_timeout=math.inf, detect=False)
    # A process may have several worlds, so none of them can have a fixed port.
    config = attrs.evolve(
        config, listen=_without_ports(config.listen), advertise=_without_ports(config.advertise)
    )
    return _Meeting(store, config, rank, size).run()


class _Meeting:
    def __init__(self, store: dist.Store, config: Config, rank: int, size: int) -> None:
        self._store = store
        self._config = config
        self._rank = rank
        self._size = size
        self._name = f"rank {rank} (host {socket.gethostname()}, pid {os.getpid()})"
        self._round: str | None = None

    def run(self) -> World:
        with ExitStack() as stack:
            address = self._invite(stack) if self._rank == 0 else self._be_invited()
            world = World(attrs.evolve(self._config, rendezvous=address, job=self._round))
            try:
                while not world.wait_until_open(_LONGEST_PAUSE):
                    self._check_for_failure()
            except BaseException as error:
                self._report_failure(error)
                world.close(error)
                world.join()
                raise
        return world

    def _invite(self, stack: ExitStack) -> str:
        self._round = secrets.token_hex(16)
        self._store.set("round", self._round)
        keys = [self._seat(rank) for rank in range(1, self._size)]
        for _ in self._tries():
            if self._store.check(keys):
                break
        guests = [msgspec.json.decode(self._store.get(key), type=_Guest) for key in keys]
        here = _machine()
        one_host = all(guest.machine == here for guest in guests)
        own, known_as = (_LOOPBACK, None) if one_host else self._place()
        port = _reserve_port(own, stack)
        for guest in guests:
            host = own if guest.machine == here else known_as
            self._store.set(guest.token, msgspec.json.encode(_Invitation(self._round, host, port)))
        return join_address(own, port)

    def _place(self) -> tuple[str, str | None]:
        """Where the rendezvous listens, and what other hosts call that."""
        own, store_host = _first_host(self._config.listen), _host_of(self._store)
        if own is None or own == _EVERYWHERE:
            own = (store_host and _source_for(store_host)) or _EVERYWHERE
        if self._config.advertise is not None or own != _EVERYWHERE:
            return own, _first_host(self._config.advertise) or own
        # A store that this host reaches by loopback is on this host, and the guests have found it.
        return own, None if store_host else socket.gethostname()

    def _be_invited(self) -> str:
        me = _Guest(secrets.token_hex(16), _machine())
        for _ in self._tries():
            if self._store.check([me.token]):
                break
            latest = self._store.get("round").decode() if self._store.check(["round"]) else None
            if latest != self._round:
                self._round = latest
                self._store.set(self._seat(self._rank), msgspec.json.encode(me))
        invitation = msgspec.json.decode(self._store.get(me.token), type=_Invitation)
        self._round = invitation.round
        return join_address(invitation.host or _host_of(self._store) or _LOOPBACK, invitation.port)

    def _seat(self, rank: int) -> str:
        return f"{self._round}/guest/{rank}"

    def _tries(self) -> Iterator[None]:
        """The store's own `wait` could not say for whom it waits, nor be interrupted."""
        start, pause, warn_at = time.monotonic(), 0.001, _WARN_AFTER
        while True:
            yield
            waited = time.monotonic() - start
            if waited >= self._config.timeout:
                missing = self._missing()
                raise CollectiveTimeout(
                    f"{self._name} could not start: in {self._config.timeout:g} s, rank(s) "
                    f"{missing} did not come to the store. Every rank must make the same groups.",
                    missing=missing,
                )
            if waited >= warn_at:
                warn_at *= 2
                text = "%s has waited %d s for rank(s) %s to come to the store"
                logger.warning(text, self._name, waited, self._missing())
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))

    def _missing(self) -> list[int]:
        guests = range(1, self._size) if self._round else ()
        return [rank for rank in guests if not self._store.check([self._seat(rank)])] or [0]

    def _check_for_failure(self) -> None:
        if self._store.check([key := f"{self._round}/failure"]):
            failure = msgspec.json.decode(self._store.get(key), type=_Failure)
            raise PeerFailed(f"{self._name} could not start: {failure.text}", ranks=[failure.rank])

    def _report_failure(self, error: BaseException) -> None:
        failure = _Failure(self._rank, f"{self._name} raised {type(error).__name__}: {error}")
        with suppress(RuntimeError):  # The store has gone. Only the first report is kept.
            self._store.compare_set(f"{self._round}/failure", "", msgspec.json.encode(failure))


def _without_ports(addresses: str | None) -> str | None:
    if addresses is None:
        return None
    return ",".join(join_address(split_address(each)[0], 0) for each in addresses.split(","))


def _first_host(addresses: str | None) -> str | None:
    return addresses and split_address(addresses.split(",")[0])[0]


def _machine() -> str:
    """Equal for processes that share a loopback interface."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(os.readlink("/proc/self/ns/net"))
    return " ".join(parts)


def _host_of(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _source_for(host: str) -> str | None:
    """The address from which this host calls `host`, unless that is loopback. Nothing is sent."""
    for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        with suppress(OSError), socket.socket(family, kind) as sock:
            sock.connect(address)
            source = ipaddress.ip_address(sock.getsockname()[0])
            if not (source.is_loopback or source.is_link_local):
                return str(source)
    return None


def _reserve_port(host: str, stack: ExitStack) -> int:
    """A port on which the rendezvous can listen, and that the kernel gives to no one else."""
    holder = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
    close_on_fork(holder)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    port: int = holder.getsockname()[1]
    if sys.platform != "linux":  # Only Linux lets a second socket bind beside it.
        holder.close()
    return port
