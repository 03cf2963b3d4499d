"""One rank's way into a world: from its settings to a connection with each neighbour."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from math import inf
from typing import Any

import msgspec
import trio

from .._addresses import LOOPBACK, split_address
from .._channel import CHANNEL_ERRORS, Channel
from .._config.installed import DEFAULT_TRANSPORTS
from .._config.registry import load_transports
from .._config.settings import Config
from .._engine.connection import Connection
from .._engine.failure.watchdog import WARN_AFTER
from .._errors import ConfigError, TransportUnavailable, summarize
from .._member import name_rank, name_ranks
from .._security.auth import Credentials
from .._security.key import cluster_key
from .._site import SITE
from .._topology import build_graph
from .._ungrouped import ungrouped
from .advertised import hosts_of, locate
from .beacon import homes_for
from .client import RendezvousClient
from .descriptors import can_open, describe_shortage, is_shortage, raise_limit
from .directory import Directory
from .endpoints import hidden_name, own_hosts
from .mesh import Mesh
from .messages import (
    Connected,
    Formed,
    Go,
    Heard,
    RankInfo,
    Refusal,
    Roster,
    Waiting,
    too_late,
)
from .monitored import Monitor
from .place import Place
from .round import complete_info, new_origin
from .runs import RunEntry
from .trail import Trail

_LONG_CALL = 0.5  # Seconds, to the rendezvous.
_PAUSE = 0.05  # Before starting over.

logger = logging.getLogger("nexus_trio")


@asynccontextmanager
async def join_world(
    config: Config,
    *,
    elastic: bool = False,
    run: RunEntry | None = None,
    monitor: Monitor | None = None,
) -> AsyncIterator[Place]:
    """`run` is for an elastic world, and is by default the next of this process."""
    run = (run or RunEntry(config)) if elastic else None
    alone = _is_alone(config, elastic)
    if alone and not elastic and not _fixed_port(config):
        if config.transports != DEFAULT_TRANSPORTS:
            load_transports(config)  # A mistake should not wait for the first real run to show.
        me = msgspec.structs.replace(rank_info(config, b"", {}, None), id=0)
        if monitor is not None and config.rendezvous is not None:  # Otherwise it needs no key.
            monitor.prepare(credentials := Credentials(cluster_key(config), config.job))
            monitor.open(me := msgspec.structs.replace(me, token=credentials.token), str)
        yield Place(me, [me], [])
        return
    raise_limit()
    # With fewer, transports might look uninstalled, and rank 0 could not call its own rendezvous.
    if not can_open(3):
        raise TransportUnavailable(describe_shortage("this process"))
    key, deadline = cluster_key(config), trio.current_time() + config.timeout
    while True:
        credentials = Credentials(key, config.job, config.encrypt)
        if monitor is not None:
            monitor.prepare(credentials)
        async with trio.open_nursery() as nursery:
            mesh = Mesh(nursery, config, credentials, monitor, elastic=elastic)
            meeting, place = None, None
            if alone and run is not None:
                place = await _found_alone(config, credentials, mesh, run)
            elif alone:
                place = await _listen_alone(config, credentials, mesh)
            else:
                meeting = _Meeting(nursery, config, credentials, mesh, run, deadline)
                place, deadline = await meeting.run(), meeting.deadline
            if place is not None:
                async with place.taking_part(run, config, credentials) if run else nullcontext():
                    yield place
                if meeting is not None:
                    meeting.client.end()
                await mesh.close()
                return
            nursery.cancel_scope.cancel()
        await trio.sleep(_PAUSE)


def _fixed_port(config: Config) -> int:
    return 0 if config.listen is None else split_address(config.listen)[1]


async def _listen_alone(config: Config, credentials: Credentials, mesh: Mesh) -> Place:
    """A fixed world of one has no peer, and so listens only if it has been given a port."""
    assert config.listen is not None
    addresses = await mesh.listen(split_address(config.listen)[0], SITE.get().host)
    me = complete_info(rank_info(config, credentials.token, addresses, None), 0, LOOPBACK, None)
    if mesh.monitor is not None:
        mesh.monitor.open(me, str)
    mesh.introduce(me)
    return Place(me, [me], [], mesh)


async def _found_alone(
    config: Config, credentials: Credentials, mesh: Mesh, run: RunEntry
) -> Place:
    """Found an elastic world without a rendezvous. If its port is fixed, that is the world's home,
    and this process may be a restarted founder whose world has gone on without it."""
    host, port = (LOOPBACK, 0) if config.listen is None else split_address(config.listen)
    trail = Trail(f"{host} {port}", config, credentials) if port else None
    directory = Directory(beacons=port != 0, trail=trail)
    mesh.on_beacon = directory.follow_beacon
    info = rank_info(config, credentials.token, await mesh.listen(host, SITE.get().host), run)
    if mesh.ran_out.is_set():
        raise TransportUnavailable(describe_shortage("this process"))
    if mesh.monitor is not None:
        mesh.monitor.open(info, lambda: "it waits to hear from a world that has outlived it")
    address = await mesh.open_door(info)
    info = msgspec.structs.replace(info, rank=0, homes=[address] if port else [])
    if run.previous is not None and run.previous.ended:
        directory.note_end(run.previous.origin)
    members = await directory.wait_for_run(run.number)
    if not members and run.must_join:
        with trio.move_on_after(config.timeout if port else 0):
            while not (members := directory.members()):
                await directory.changed.wait()
        if not members:
            text = "it was cut off from the other members of its run, and none of them has called"
            raise Refusal("timeout", text).as_error(_name(config))
    if not members:
        me = complete_info(info, 0, LOOPBACK, new_origin(info, beacons=port != 0))
        mesh.introduce(me)
        return Place(me, [me], [], mesh, address=address, on_over=directory.note_end)
    if members[0].run > run.number:
        run.begin()
        raise too_late(run.number, members[0].run).as_error(_name(config))
    if (disagreement := info.disagreement(members[0])) is not None:
        raise Refusal("config", disagreement).as_error(_name(config))
    me = _become_joiner(info, Formed(members, at_home=True), mesh)
    return Place(me, members, [], mesh, address=address, on_over=directory.note_end)


def _become_joiner(info: RankInfo, formed: Formed, mesh: Mesh) -> RankInfo:
    members = formed.infos
    hosts = mesh.hosts = hosts_of(members)
    info = msgspec.structs.replace(
        info, homes=homes_for(info, members, came_by_home=formed.at_home)
    )
    own_address = hosts.get(info.machine, LOOPBACK)
    me = complete_info(info, SITE.get().new_member_id(), own_address, members[0].origin)
    mesh.introduce(me)
    return me


def _is_alone(config: Config, elastic: bool) -> bool:
    if config.rendezvous is not None:
        return config.size == 1 and not elastic
    if (config.size or 1) > 1 or config.rank:
        raise ConfigError(
            "a world of more than one rank needs a place to meet: set NEXUS_TRIO_RENDEZVOUS to "
            "host:port, or start the job with `nexus-trio run`"
        )
    return True


def _name(config: Config) -> str:
    site = SITE.get()
    if config.rank is None:
        return f"a process without a rank (host {site.host}, pid {site.pid})"
    return name_rank(config.rank, site.host, site.pid)


def rank_info(
    config: Config, token: bytes, addresses: dict[str, list[str]], run: RunEntry | None
) -> RankInfo:
    site = SITE.get()
    info = RankInfo(
        config.rank,
        config.size,
        site.host,
        site.pid,
        site.machine,
        config.max_unread,
        config.stall_timeout,
        config.topology,
        run is not None,
        token,
        addresses,
    )
    if run is None:
        return info
    homes = run.homes or (config.rendezvous.split(",") if config.rendezvous else [])
    return msgspec.structs.replace(info, run=run.number, homes=homes, previous=run.previous)


class _Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class _Meeting:
    """The conversation with the rendezvous."""

    def __init__(
        self,
        nursery: trio.Nursery,
        config: Config,
        credentials: Credentials,
        mesh: Mesh,
        run: RunEntry | None,
        deadline: float,
    ) -> None:
        self._name = _name(config)
        self.client = RendezvousClient(nursery, config, credentials, self._name, run, mesh.callers)
        self.deadline = deadline  # For the next sign of progress.
        self._config = config
        self._credentials = credentials
        self._mesh = mesh
        self._run = run
        self._has_heard = False
        self._earlier_run: int | None = None  # One that must end first.
        self._missing = [0]
        self._progress = trio.CancelScope()

    async def run(self) -> Place | None:
        """Returns None if the rank is to start over."""
        self._progress.deadline = self.deadline
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._warn_while_waiting)
                    with self._progress:
                        place = await self._converse(await self._arrive())
                        nursery.cancel_scope.cancel()
                    if self._progress.cancelled_caught:
                        text = f"no progress for {self._config.timeout:g} s: {self._status()}"
                        raise _Refused(Refusal("timeout", text, self._missing))
        except _Refused as refused:
            # A peer that could not connect may have said so before this rank could say why.
            refusal = self._shortage() if self._mesh.ran_out.is_set() else refused.refusal
            if self.client.hosted is not None and refusal.kind not in ("over", "late", "again"):
                self.client.hosted.refuse_all(refusal)
            if self._run is not None and refusal.kind in ("over", "late"):
                self._run.begin()
            self.client.hang_up()  # Or its own rendezvous would wait to hear from this rank.
            if self.client.hosted is not None and refusal.kind == "late":
                with trio.move_on_after(self._config.timeout):
                    await self.client.hosted.form_later_run()
            await self.client.stop_hosting()
            if refusal.kind == "again":
                return None
            raise refusal.as_error(self._name) from None
        if self._run is None:
            await self.client.stop_hosting()
        else:
            known = locate(place.me, await hidden_name(self.client.addresses))
            place.address = await self._mesh.open_door(known)
        return place

    async def _arrive(self) -> Channel:
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    if self._mesh.monitor is not None:
                        nursery.start_soon(self._answer_meanwhile, self._mesh.monitor)
                    channel = await self.client.arrive()
                    nursery.cancel_scope.cancel()
            return channel
        except Exception as error:
            if not is_shortage(error):
                raise
            if self.client.hosted is not None:
                self.client.hosted.run_out()
            raise _Refused(self._shortage()) from error

    async def _answer_meanwhile(self, monitor: Monitor) -> None:
        """On this host alone, since only the way to the rendezvous shows where to listen."""
        await trio.sleep(_LONG_CALL)
        monitor.open(self._info({}), self._status)
        try:
            await trio.sleep_forever()
        finally:
            monitor.prepare(self._credentials)

    def _info(self, addresses: dict[str, list[str]]) -> RankInfo:
        return rank_info(self._config, self._credentials.token, addresses, self._run)

    def _shortage(self) -> Refusal:
        return Refusal("transport", describe_shortage(self._name))

    async def _converse(self, channel: Channel) -> Place:
        info = self._info(await self._listen(channel))
        if self._mesh.monitor is not None:
            self._mesh.monitor.open(info, self._status)
        await self._say(channel, info)
        roster = await self._hear(channel, Roster | Formed)
        if isinstance(roster, Formed):
            if self._mesh.ran_out.is_set():
                raise _Refused(self._shortage())
            me = _become_joiner(info, roster, self._mesh)
            return Place(me, roster.infos, [], self._mesh, channel)
        connections: list[Connection] = []

        async def connect() -> None:
            outcome: Connected | Refusal = Connected()
            try:
                with connecting:
                    connections.extend(await self._connect(roster))
            except TransportUnavailable as error:
                if not is_shortage(error):
                    await trio.sleep(0.1)  # If the peer has died, the rendezvous will say so.
                outcome = Refusal("transport", str(error))
            await self._say(channel, self._shortage() if self._mesh.ran_out.is_set() else outcome)

        async def give_up_if_short() -> None:
            """Only now that every rank has a seat, so that all of them hear why."""
            await self._mesh.ran_out.wait()
            connecting.cancel()

        connecting = trio.CancelScope()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(give_up_if_short)
            async with trio.open_nursery() as talking:
                talking.start_soon(connect)
                await self._hear(channel, Go)
            nursery.cancel_scope.cancel()
        await self._say(channel, Heard())
        return Place(roster.infos[roster.rank], roster.infos, connections, self._mesh, channel)

    async def _listen(self, channel: Channel) -> dict[str, list[str]]:
        own, *others = await own_hosts(channel.stream, self.client.addresses)
        if self._config.listen is not None:
            return await self._mesh.listen(split_address(self._config.listen)[0], own)
        addresses = await self._mesh.listen(own, own)
        for host in others:
            for name, more in (await self._mesh.listen(host, host)).items():
                addresses.setdefault(name, []).extend(more)
        return addresses

    async def _connect(self, roster: Roster) -> list[Connection]:
        """The higher rank of each pair dials."""
        self._mesh.introduce(roster.infos[roster.rank])
        graph = build_graph(self._config.topology, len(roster.infos))
        others = set(range(len(roster.infos)) if graph is None else graph[roster.rank])
        others.discard(roster.rank)
        with ungrouped():
            async with trio.open_nursery() as nursery:
                for rank in sorted(others):
                    if rank < roster.rank:
                        nursery.start_soon(self._mesh.dial, roster.infos[rank])
        connections = [await self._mesh.connections.receive() for _ in others]
        return sorted(connections, key=lambda connection: connection.profile.member.id)

    async def _say(self, channel: Channel, message: RankInfo | Connected | Heard | Refusal) -> None:
        with suppress(*CHANNEL_ERRORS):  # `_hear` finds out too.
            await channel.send(message)

    async def _hear(self, channel: Channel, expected: Any) -> Any:
        while True:
            try:
                news: object = await channel.receive(Waiting | Refusal | expected)
            except CHANNEL_ERRORS as error:
                text = f"the rendezvous ended before the world had formed ({summarize(error)})"
                # An elastic world's rendezvous and listeners close between its runs, and a member
                # that is only starting hangs up.
                again = self._run is not None and (self._run.number > 0 or not self._has_heard)
                if self._earlier_run is not None:
                    self._note_progress()
                raise _Refused(Refusal("again" if again else "exited", text)) from error
            if isinstance(news, Refusal):
                raise _Refused(news)
            self._note_progress()
            if not isinstance(news, Waiting):
                return news
            self._missing, self._earlier_run = news.missing, news.run
            if news.run is not None:
                self._progress.deadline = inf  # A run may take any time.

    def _note_progress(self) -> None:
        self._has_heard = True
        self._progress.deadline = self.deadline = trio.current_time() + self._config.timeout

    def _status(self) -> str:
        where = f"the rendezvous at {self._config.rendezvous}"
        if troubles := "; ".join(dict.fromkeys(self.client.troubles.values())):
            return (
                f"{where} cannot be reached ({troubles}). Rank 0 or a launcher must listen there."
            )
        if self._earlier_run is not None:
            return f"{where} is waiting for run {self._earlier_run} to end"
        if not self._missing:
            return f"{where} is waiting to hear from the members of this run"
        later = self._run is not None and self._run.previous and self._run.number
        suffix = " of the previous run" if later else ""
        return f"{where} is waiting for {name_ranks(self._missing)}{suffix}"

    async def _warn_while_waiting(self) -> None:
        waited, pause = 0.0, WARN_AFTER
        while True:
            await trio.sleep(pause)
            waited = pause = waited + pause
            logger.warning("%s has waited %d s to start: %s", self._name, waited, self._status())
