"""The launchers of one job, one on each host.

They form a world of their own, in which host I is rank I. Host 0 founds it at the rendezvous
address, and afterwards serves the real ranks at the same address. In that world the launchers
compare their options, tell each other of every exit, and notice when one of them is gone. So all
come to the same end, even if a rank dies before it has met any other.

A launcher that is restarted while its job's elastic world runs does not wait for the others, who
would never come. It has a world to itself, and reaches them by `lines`.
"""

import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from typing import Any

import attrs
import msgspec
import trio

from .._channel import Channel
from .._communicator import Communicator
from .._config.settings import PREFIX, Config
from .._engine.failure.watchdog import WARN_AFTER
from .._errors import ConfigError, NexusError
from .._remote.caller import call
from .._remote.server import serve
from .._sockets import limit_silence
from .._startup.endpoints import BoundListeners, listen_at, listen_on_loopback
from .._startup.keeper import keep
from .._startup.messages import Heard, Inquiry
from .._startup.rendezvous import Rendezvous, open_rendezvous, wait_unless_closed
from .._ungrouped import ungrouped
from .._witness import Exited, VotedOut
from .._world import open_world
from .environment import own_addresses, reserved_store_port
from .exits import Exit, Standing
from .layout import Layout
from .lines import Lines, News, Rejoined

_OPTIONS, _EXITS, _VERDICT, _STORE = range(4)  # Tags.
_OPTION_FOR = {"SIZE": "--hosts", "RANK": "--host-rank", "RENDEZVOUS": "--rendezvous"}
_SECOND_OPINION = 1.0  # For the ranks' rendezvous to say that the job runs, once it has refused us.

logger = logging.getLogger("nexus_trio")


class Hosts:
    """`config` is the launcher's own, with the job's key and the address where the ranks meet."""

    def __init__(
        self,
        comm: Communicator,
        layout: Layout,
        config: Config,
        rendezvous: Rendezvous | None,
        *,
        is_guest: bool = False,
    ) -> None:
        assert config.rendezvous is not None
        self.address = config.rendezvous
        self.store_port = 0
        self.has_rejoined = comm.size != len(layout.counts)
        self.on_rejoin: Callable[[list[int]], None] = lambda slots: None  # Of another launcher.
        self.rendezvous = rendezvous  # Only host 0 has it.
        self._comm = comm
        self._news = comm.subgroup(range(comm.size), name="news of members")
        self._layout = layout
        self._others = [host for host in range(comm.size) if host != comm.rank]
        self._note: Callable[[Exited | VotedOut], None] = lambda news: None
        slots = list(layout.own_slots)
        greeting = Rejoined(slots) if self.has_rejoined and not is_guest else None
        self._lines = Lines(config, greeting, is_guest=is_guest)
        self._guests: set[trio.Event] = set()  # Each is set when its line ends.
        self._unreachable_timeout = config.unreachable_timeout
        if rendezvous is not None:
            rendezvous.on_inquiry = partial(self._answer, rendezvous)
            if self.has_rejoined:
                rendezvous.stop_waiting_for(slots)

    def name_of(self, host: int) -> str:
        return self._comm.members[host].host

    async def compare(self, options: str) -> None:
        """Raise `ConfigError`, on every host, unless all were given the same `options`."""
        await self._tell_all(options, _OPTIONS)
        given = {host: await self._comm.recv(host, tag=_OPTIONS) for host in self._others}
        for host, theirs in given.items():
            if theirs != options:
                raise ConfigError(
                    f"the hosts disagree: this one, host {self._comm.rank}, has {options}, but "
                    f"host {host} ({self.name_of(host)}) has {theirs}. Give every host the same."
                )

    async def agree_on_store(self, port: int) -> None:
        """All take host 0's."""
        if self._comm.rank == 0:
            await self._tell_all(port, _STORE)
        self.store_port = await self._comm.recv(0, tag=_STORE) if self._comm.rank else port

    async def standing(self, host: str, pid: int) -> Standing:
        """Ask the rendezvous, which is lost with host 0, about a process that has ended."""
        if self.rendezvous is not None:
            return _standing(self.rendezvous, host, pid)
        if not self.has_rejoined:
            with suppress(NexusError):
                return Standing(**await call(self._comm, 0, "standing", host, pid))
        return await self._lines.standing(host, pid)

    async def report(self, exit: Exit) -> None:
        await self._tell_all(attrs.asdict(exit), _EXITS)

    async def spread(self, news: News) -> None:
        await self._lines.send(news)
        for host in self._others:
            with suppress(NexusError):
                await self._news.send(msgspec.msgpack.encode(news), host)

    async def hear(self, note: Callable[[Exited | VotedOut], None]) -> None:
        """Call `note` with all that the other hosts `spread`, until cancelled."""

        async def hear_one(host: int) -> None:
            with suppress(NexusError):
                while True:
                    news = msgspec.msgpack.decode(await _next(self._news, host, 0), type=News)
                    self._take(news)
                    if self.rendezvous is not None:
                        await self._lines.send(news)
            if host == 0:
                await self._call_host_0()

        self._note = note
        with closing(self._news):  # What comes later is of use to nobody.
            async with trio.open_nursery() as nursery:
                for host in self._others:
                    nursery.start_soon(hear_one, host)
                if self.has_rejoined and self.rendezvous is None:
                    await self._call_host_0()
                await trio.sleep_forever()

    async def _call_host_0(self) -> None:
        await self._lines.keep_calling(partial(self._lines.converse, note=self._hear_on_line))

    def _take(self, news: News) -> None:
        if isinstance(news, Rejoined):
            self.on_rejoin(news.slots)
        else:
            self._note(news)

    async def _hear_on_line(self, news: News) -> None:
        self._take(news)
        if self.rendezvous is not None:
            await self.spread(news)

    async def _answer(self, rendezvous: Rendezvous, channel: Channel, inquiry: Inquiry) -> None:
        if inquiry.process is not None:
            await channel.send(_standing(rendezvous, *inquiry.process))
            await channel.stream.receive_some()  # It hangs up when it has heard.
            return
        await wait_unless_closed(rendezvous.has_met_member, channel)
        await channel.send(Heard())
        gone = trio.Event()
        if inquiry.is_guest:
            self._guests.add(gone)
            limit_silence(channel.stream, self._unreachable_timeout)
        try:
            await self._lines.converse(channel, self._hear_on_line)
        finally:
            self._guests.discard(gone)
            gone.set()

    async def wait_for_guests(self) -> None:
        """The launchers of ``run --join``, whose ranks need this rendezvous for a later run."""
        while self._guests:
            await next(iter(self._guests)).wait()

    async def follow(
        self,
        note: Callable[[Exit], Awaitable[None]],
        lose: Callable[[int, list[int]], Awaitable[None]],
    ) -> None:
        """Call `note` for each process of the other hosts that has ended, and `lose` for each
        launcher that is lost, with the slots that were still filled."""

        async def standing(host: str, pid: int) -> dict[str, Any]:
            return msgspec.structs.asdict(await self.standing(host, pid))

        async def follow_one(host: int) -> None:
            living = set(self._layout.slots_of(host))
            with suppress(NexusError):
                while living:
                    exit = Exit(**await _next(self._comm, host, _EXITS))
                    if exit.fate != "replaced":
                        living.remove(exit.rank)
                    await note(exit)
            if living:
                await lose(host, sorted(living))

        async with serve(self._comm, {"standing": standing}), trio.open_nursery() as nursery:
            for host in self._others:
                nursery.start_soon(follow_one, host)

    async def agree_on(self, cause: Exit | None) -> Exit | None:
        """Host 0 has heard whom the ranks blame, so its verdict counts while it lives."""
        if self._comm.rank == 0:
            await self._tell_all(cause and attrs.asdict(cause), _VERDICT)
        else:
            with suppress(NexusError):
                verdict = await _next(self._comm, 0, _VERDICT)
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
    config: Config, key: str, layout: Layout, options: str, *, on_loopback: bool
) -> AsyncIterator[Hosts]:
    """Meet the other launchers. The size and the rank in `config` count hosts.

    Args:
        options: What all hosts must have been given alike.
        on_loopback: Whether to pick a port, in place of `config.rendezvous`.
    """
    size, finished = layout.size, trio.Event()
    async with AsyncExitStack() as stack:
        bound = rendezvous = None
        if config.rank == 0:
            bound = await stack.enter_async_context(
                listen_on_loopback() if on_loopback else listen_at(config)
            )
            config = attrs.evolve(config, rendezvous=bound.address)
        nursery = await stack.enter_async_context(trio.open_nursery())
        config = attrs.evolve(config, key=key)
        with _in_terms_of_launchers():
            comm = await _meet(nursery, config, len(layout.own_slots), bound, finished)
        if comm is None:
            alone = attrs.evolve(config, size=1, rank=0, monitor=False)
            comm = await keep(nursery, open_world(alone, on_failure="manual"), finished)
        if bound is not None:
            rendezvous = await stack.enter_async_context(
                open_rendezvous(
                    bound, size, key, config.job, config.encrypt, beacons=not on_loopback
                )
            )
        hosts = Hosts(comm, layout, config, rendezvous)
        # No host starts a rank before this has come from host 0, whose address is theirs by now.
        await hosts.compare(options)
        await hosts.agree_on_store(stack.enter_context(reserved_store_port()))
        yield hosts
        finished.set()


def _own_config(config: Config, per_host: int) -> Config:
    addresses = own_addresses(config, per_host) if config.size != 1 else {}
    job = f"{config.job or ''} launchers"
    return attrs.evolve(config, job=job, topology="full_mesh", monitor=False, paths=1, **addresses)


async def _meet(
    nursery: trio.Nursery,
    config: Config,
    per_host: int,
    bound: BoundListeners | None,
    until: trio.Event,
) -> Communicator | None:
    """Returns None if the job turns out to be running already."""
    assert config.size is not None
    assert config.key is not None
    own, comm = _own_config(config, per_host), None
    world = open_world(own, on_failure="manual")

    async def stop(_: object = None) -> None:
        meeting.cancel_scope.cancel()

    async def stop_for_a_member(ours: Rendezvous) -> None:
        await ours.has_met_member.wait()
        await stop()

    if bound is None:
        async with trio.open_nursery() as meeting:
            meeting.start_soon(Lines(config).keep_calling, stop)
            try:
                comm = await keep(nursery, world, until)
            except NexusError:
                await trio.sleep(_SECOND_OPINION)
                raise
            await stop()
        return comm
    async with open_rendezvous(
        bound, config.size, config.key, own.job, config.encrypt, ranks_job=config.job or ""
    ) as ours:
        async with trio.open_nursery() as meeting:
            if config.size > 1:
                meeting.start_soon(stop_for_a_member, ours)
            comm = await keep(nursery, world, until)
            await stop()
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
