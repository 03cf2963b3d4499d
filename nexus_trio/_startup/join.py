"""One rank's way into a world: from its settings to a connection with each neighbour."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import attrs
import msgspec
import trio

from .._addresses import LOOPBACK, split_address
from .._channel import CHANNEL_ERRORS, Channel
from .._config import Config
from .._engine.connection import Connection
from .._engine.watchdog import WARN_AFTER
from .._errors import ConfigError, TransportUnavailable, summarize
from .._member import name_rank, name_ranks
from .._registry import DEFAULT_TRANSPORTS, load_transports
from .._site import SITE
from .._topology import build_graph
from .._ungrouped import ungrouped
from .auth import Credentials
from .descriptors import can_open, describe_shortage, is_shortage, raise_limit
from .key import cluster_key
from .mesh import Mesh
from .messages import Blame, Card, Connected, Formed, Go, Heard, Over, Refusal, Roster, Waiting
from .rendezvous import complete_card
from .venue import hidden_name, own_hosts
from .visit import GRACE, Visit
from .whereabouts import hosts_of, locate

logger = logging.getLogger("nexus_trio")


@attrs.frozen
class Place:
    """A rank's place in a world that has formed. A joiner's is outside: `me` is not in `cards`."""

    me: Card
    cards: list[Card]
    connections: list[Connection]  # To its neighbours.
    mesh: Mesh | None = None
    _rendezvous: Channel | None = None
    address: str = ""  # Where a joiner can ask this rank, if the world is elastic.

    async def tell(self, message: Blame | Card | Over) -> None:
        """Tell the rendezvous, if it is still there."""
        if self._rendezvous is not None:
            with trio.move_on_after(GRACE), suppress(*CHANNEL_ERRORS):
                await self._rendezvous.send(message)
                if isinstance(message, Over):
                    # It hangs up, and will then take this process for a founder if it calls again.
                    await self._rendezvous.stream.receive_some()


@asynccontextmanager
async def join_world(config: Config, *, elastic: bool = False) -> AsyncIterator[Place]:
    alone = _is_alone(config, elastic)
    if alone and not elastic:
        if config.transports != DEFAULT_TRANSPORTS:
            load_transports(config)  # A mistake should not wait for the first real run to show.
        me = msgspec.structs.replace(_card(config, b"", {}, elastic), id=0)
        yield Place(me, [me], [])
        return
    raise_limit()
    # With fewer, transports might look uninstalled, and rank 0 could not call its own rendezvous.
    if not can_open(3):
        raise TransportUnavailable(describe_shortage("this process"))
    credentials = Credentials(cluster_key(config), config.job, config.encrypt)
    async with trio.open_nursery() as nursery:
        mesh = Mesh(nursery, config, credentials, elastic=elastic)
        if alone:
            host = LOOPBACK if config.listen is None else split_address(config.listen)[0]
            addresses = await mesh.listen(host, SITE.get().host)
            if mesh.ran_out.is_set():
                raise TransportUnavailable(describe_shortage("this process"))
            me = msgspec.structs.replace(_card(config, credentials.token, addresses, elastic), id=0)
            mesh.introduce(me)
            yield Place(me, [me], [], mesh, address=await mesh.open_door(me))
        else:
            meeting = _Meeting(nursery, config, credentials, mesh, elastic)
            place = await meeting.run()
            if elastic:
                known = locate(place.me, await hidden_name(meeting.visit.addresses))
                place = attrs.evolve(place, address=await mesh.open_door(known))
            yield place
            meeting.visit.end()
        await mesh.close()


def _is_alone(config: Config, elastic: bool) -> bool:
    if config.rendezvous is not None:
        return config.size == 1 and not elastic
    if (config.size or 1) > 1 or config.rank:
        raise ConfigError(
            "a world of more than one rank needs a place to meet: set NEXUS_TRIO_RENDEZVOUS to "
            "host:port, or start the job with `nexus-trio run`"
        )
    return True


def _card(config: Config, token: bytes, addresses: dict[str, list[str]], elastic: bool) -> Card:
    site = SITE.get()
    return Card(
        config.rank,
        config.size,
        site.host,
        site.pid,
        site.machine,
        config.max_unread,
        config.stall_timeout,
        config.topology,
        elastic,
        token,
        addresses,
    )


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
        elastic: bool,
    ) -> None:
        site = SITE.get()
        self._name = (
            f"a process without a rank (host {site.host}, pid {site.pid})"
            if config.rank is None
            else name_rank(config.rank, site.host, site.pid)
        )
        self.visit = Visit(nursery, config, credentials, self._name)
        self._config = config
        self._token = credentials.token
        self._mesh = mesh
        self._elastic = elastic
        self._missing = [0]
        self._progress = trio.CancelScope()

    async def run(self) -> Place:
        self._note_progress()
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
            if self.visit.hosted is not None:
                self.visit.hosted.refuse_all(refusal)
            self.visit.hang_up()  # Or its own rendezvous would wait to hear from this rank.
            await self.visit.stop_hosting()
            raise refusal.as_error(self._name) from None
        if not self._elastic:
            await self.visit.stop_hosting()
        return place

    async def _arrive(self) -> Channel:
        try:
            return await self.visit.arrive()
        except Exception as error:
            if not is_shortage(error):
                raise
            if self.visit.hosted is not None:
                self.visit.hosted.run_out()
            raise _Refused(self._shortage()) from error

    def _shortage(self) -> Refusal:
        return Refusal("transport", describe_shortage(self._name))

    async def _converse(self, channel: Channel) -> Place:
        card = _card(self._config, self._token, await self._listen(channel), self._elastic)
        await self._say(channel, card)
        roster = await self._hear(channel, Roster | Formed)
        if isinstance(roster, Formed):
            if self._mesh.ran_out.is_set():
                raise _Refused(self._shortage())
            hosts = self._mesh.hosts = hosts_of(roster.cards)
            me = complete_card(card, SITE.get().new_member_id(), hosts.get(card.machine, LOOPBACK))
            self._mesh.introduce(me)
            return Place(me, roster.cards, [], self._mesh, channel)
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
        return Place(roster.cards[roster.rank], roster.cards, connections, self._mesh, channel)

    async def _listen(self, channel: Channel) -> dict[str, list[str]]:
        own, *others = await own_hosts(channel.stream, self.visit.addresses)
        if self._config.listen is not None:
            return await self._mesh.listen(split_address(self._config.listen)[0], own)
        addresses = await self._mesh.listen(own, own)
        for host in others:
            for name, more in (await self._mesh.listen(host, host)).items():
                addresses[name] += more
        return addresses

    async def _connect(self, roster: Roster) -> list[Connection]:
        """The higher rank of each pair dials."""
        self._mesh.introduce(roster.cards[roster.rank])
        graph = build_graph(self._config.topology, len(roster.cards))
        others = set(range(len(roster.cards)) if graph is None else graph[roster.rank])
        others.discard(roster.rank)
        with ungrouped():
            async with trio.open_nursery() as nursery:
                for rank in sorted(others):
                    if rank < roster.rank:
                        nursery.start_soon(self._mesh.dial, roster.cards[rank])
        connections = [await self._mesh.connections.receive() for _ in others]
        return sorted(connections, key=lambda connection: connection.profile.member.id)

    async def _say(self, channel: Channel, message: Card | Connected | Heard | Refusal) -> None:
        with suppress(*CHANNEL_ERRORS):  # `_hear` finds out too.
            await channel.send(message)

    async def _hear(self, channel: Channel, expected: Any) -> Any:
        while True:
            try:
                news: object = await channel.receive(Waiting | Refusal | expected)
            except CHANNEL_ERRORS as error:
                text = f"the rendezvous ended before the world had formed ({summarize(error)})"
                raise _Refused(Refusal("exited", text)) from error
            if isinstance(news, Refusal):
                raise _Refused(news)
            self._note_progress()
            if not isinstance(news, Waiting):
                return news
            self._missing = news.missing

    def _note_progress(self) -> None:
        self._progress.deadline = trio.current_time() + self._config.timeout

    def _status(self) -> str:
        where = f"the rendezvous at {self._config.rendezvous}"
        if troubles := "; ".join(dict.fromkeys(self.visit.troubles.values())):
            return (
                f"{where} cannot be reached ({troubles}). Rank 0 or a launcher must listen there."
            )
        return f"{where} is waiting for {name_ranks(self._missing)}"

    async def _warn_while_waiting(self) -> None:
        waited, pause = 0.0, WARN_AFTER
        while True:
            await trio.sleep(pause)
            waited = pause = waited + pause
            logger.warning("%s has waited %d s to start: %s", self._name, waited, self._status())
