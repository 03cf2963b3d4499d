"""The launchers of one job, one on each host.

They form a world of their own, in which host I is rank I. Host 0 founds it at the rendezvous
address, and afterwards serves the real ranks at the same address. In that world the launchers
compare their options, tell each other of every exit, and notice when one of them is gone. So all
come to the same end, even if a rank dies before it has met any other.
"""

import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from typing import Any

import attrs
import msgspec
import trio

from .._communicator import Communicator
from .._config import PREFIX, Config
from .._engine.watchdog import WARN_AFTER
from .._errors import ConfigError, NexusError
from .._remote.caller import call
from .._remote.server import serve
from .._startup.keeper import keep
from .._startup.rendezvous import Rendezvous, open_rendezvous
from .._startup.venue import Venue, listen_at, listen_on_loopback
from .._ungrouped import ungrouped
from .._witness import Exited, VotedOut
from .._world import open_world
from .environment import own_addresses
from .ledger import Exit, Standing

_OPTIONS, _EXITS, _VERDICT = range(3)  # Tags.
_OPTION_FOR = {"SIZE": "--hosts", "RANK": "--host-rank", "RENDEZVOUS": "--rendezvous"}

logger = logging.getLogger("nexus_trio")


class Hosts:
    def __init__(
        self, comm: Communicator, per_host: int, address: str, rendezvous: Rendezvous | None
    ) -> None:
        self.address = address  # Where the ranks meet.
        self.rendezvous = rendezvous  # Only host 0 has it.
        self._comm = comm
        self._news = comm.subgroup(range(comm.size), name="news of members")
        self._per_host = per_host
        self._others = [host for host in range(comm.size) if host != comm.rank]

    async def compare(self, options: str) -> None:
        """Raise `ConfigError`, on every host, unless all were given the same `options`."""
        await self._tell_all(options, _OPTIONS)
        given = {host: await self._comm.recv(host, tag=_OPTIONS) for host in self._others}
        for host, theirs in given.items():
            if theirs != options:
                raise ConfigError(
                    f"the hosts disagree: this one, host {self._comm.rank}, has {options}, but "
                    f"host {host} ({self._comm.members[host].host}) has {theirs}. Give every host "
                    "the same."
                )

    async def standing(self, host: str, pid: int) -> Standing:
        """Ask the rendezvous, which is lost with host 0, about a process that has ended."""
        if self.rendezvous is not None:
            return _standing(self.rendezvous, host, pid)
        with suppress(NexusError):
            return Standing(**await call(self._comm, 0, "standing", host, pid))
        return Standing()

    async def report(self, exit: Exit) -> None:
        await self._tell_all(attrs.asdict(exit), _EXITS)

    async def spread(self, news: Exited | VotedOut) -> None:
        for host in self._others:
            with suppress(NexusError):
                await self._news.send(msgspec.msgpack.encode(news), host)

    async def hear(self, note: Callable[[Exited | VotedOut], None]) -> None:
        """Call `note` with all that the other hosts `spread`, until cancelled."""

        async def hear_one(host: int) -> None:
            with suppress(NexusError):
                while True:
                    encoded = await _next(self._news, host, 0)
                    note(msgspec.msgpack.decode(encoded, type=Exited | VotedOut))

        with closing(self._news):  # What comes later is of use to nobody.
            async with trio.open_nursery() as nursery:
                for host in self._others:
                    nursery.start_soon(hear_one, host)
                await trio.sleep_forever()

    async def follow(self, note: Callable[[Exit], Awaitable[None]]) -> None:
        """Call `note` for each process of the other hosts, when it has ended or is lost."""

        async def standing(host: str, pid: int) -> dict[str, Any]:
            return attrs.asdict(await self.standing(host, pid))

        async with serve(self._comm, {"standing": standing}), trio.open_nursery() as nursery:
            for host in self._others:
                nursery.start_soon(self._follow, host, note)

    async def _follow(self, host: int, note: Callable[[Exit], Awaitable[None]]) -> None:
        living = set(range(host * self._per_host, (host + 1) * self._per_host))
        with suppress(NexusError):
            while living:
                exit = Exit(**await _next(self._comm, host, _EXITS))
                if exit.fate != "replaced":
                    living.remove(exit.rank)
                await note(exit)
        for rank in sorted(living):
            name = f"rank {rank} (host {self._comm.members[host].host})"
            await note(Exit(rank, name, f"was lost with the launcher of host {host}", 1))

    async def agree_on(self, cause: Exit | None) -> Exit | None:
        """Host 0 has heard whom the ranks blame, so its verdict counts while it lives."""
        if self._comm.rank == 0:
            await self._tell_all(cause and attrs.asdict(cause), _VERDICT)
        else:
            with suppress(NexusError):
                verdict = await self._comm.recv(0, tag=_VERDICT)
                return Exit(**verdict) if verdict else None
        return cause

    async def _tell_all(self, value: object, tag: int) -> None:
        for host in self._others:
            with suppress(NexusError):  # Whoever waits for that host finds out too.
                await self._comm.send(value, host, tag=tag)


async def _next(comm: Communicator, host: int, tag: int) -> Any:
    """In short waits, since a long one is warned of, and this one lasts as long as the job."""
    while True:
        with trio.move_on_after(WARN_AFTER / 2):
            return await comm.recv(host, tag=tag)


def _standing(rendezvous: Rendezvous, host: str, pid: int) -> Standing:
    entered, behind = (host, pid) in rendezvous.entered, (host, pid) in rendezvous.behind
    if rendezvous.is_elastic:
        return Standing("running", entered, behind)
    if rendezvous.is_over:
        return Standing("over", entered, behind)
    return Standing("lost" if rendezvous.entered else "none", entered, behind)


@asynccontextmanager
async def open_hosts(
    config: Config, key: str, per_host: int, options: str, *, on_loopback: bool
) -> AsyncIterator[Hosts]:
    """Meet the other launchers. The size and the rank in `config` count hosts.

    Args:
        options: What all hosts must have been given alike.
        on_loopback: Whether to pick a port, in place of `config.rendezvous`.
    """
    assert config.size is not None
    size, finished = config.size * per_host, trio.Event()
    async with AsyncExitStack() as stack:
        venue = rendezvous = None
        if config.rank == 0:
            venue = await stack.enter_async_context(
                listen_on_loopback() if on_loopback else listen_at(config)
            )
            config = attrs.evolve(config, rendezvous=venue.address)
        nursery = await stack.enter_async_context(trio.open_nursery())
        with _in_terms_of_launchers():
            comm = await _meet(nursery, _own_config(config, key, per_host), venue, finished)
        if venue is not None:
            rendezvous = await stack.enter_async_context(
                open_rendezvous(
                    venue, size, key, config.job, config.encrypt, beacons=not on_loopback
                )
            )
        assert config.rendezvous is not None
        hosts = Hosts(comm, per_host, config.rendezvous, rendezvous)
        # No host starts a rank before this has come from host 0, whose address is theirs by now.
        await hosts.compare(options)
        yield hosts
        finished.set()


def _own_config(config: Config, key: str, per_host: int) -> Config:
    addresses = own_addresses(config, per_host) if config.size != 1 else {}
    job = f"{config.job or ''} launchers"
    return attrs.evolve(config, job=job, key=key, topology="full_mesh", **addresses)


async def _meet(
    nursery: trio.Nursery, config: Config, venue: Venue | None, until: trio.Event
) -> Communicator:
    assert config.size is not None
    assert config.key is not None
    world = open_world(config, on_failure="manual")
    if venue is None:
        return await keep(nursery, world, until)
    async with open_rendezvous(venue, config.size, config.key, config.job, config.encrypt) as ours:
        comm = await keep(nursery, world, until)
        await ours.wait_until_heard()
    return comm


@contextmanager
def _in_terms_of_launchers() -> Iterator[None]:
    """What start-up says of ranks and their variables is true here of launchers and options."""
    logger.addFilter(_reword_record)
    try:
        with ungrouped():
            yield
    except NexusError as error:
        raise ConfigError(_reword(str(error))) from error
    finally:
        logger.removeFilter(_reword_record)


def _reword(text: str) -> str:
    text = text.replace("Rank 0 or a launcher", "The one with --host-rank 0")
    text = re.sub(r"(?<![\w.-])[Rr]ank(s?)(?![\w-])", r"launcher\1", text)
    return re.sub(f"{PREFIX}({'|'.join(_OPTION_FOR)})", lambda name: _OPTION_FOR[name[1]], text)


def _reword_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = f"nexus-trio: {_reword(record.getMessage())}", ()
    return True
