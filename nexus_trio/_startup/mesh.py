"""Connects a rank to other ranks, each by a lifeline and a link. `messages` shows what they say."""

import errno
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    suppress,
)
from functools import partial
from math import inf
from typing import Any, TypeVar

import attrs
import trio

from .._addresses import LOOPBACK, join_address, split_address
from .._channel import Channel
from .._config.registry import load_transports, skip_transport
from .._config.settings import Config
from .._engine.connection import Connection
from .._engine.links.stripes import open_striped_link
from .._errors import ProtocolError, TransportUnavailable
from .._member import name_member
from .._security.auth import Credentials
from .._site import is_simulated
from .._sockets import ends_of, limit_silence, tcp_socket_of
from .._transport import Link, Traits
from .._ungrouped import ungrouped
from .accepting import serve_authenticated
from .advertised import advertised, is_loopback, locate
from .callers import Callers
from .counter import TaskCounter
from .descriptors import can_open, describe_shortage, is_shortage
from .dialing import expand, explain, first_to_open, keep_trying, network_address
from .directory import ignore_beacon
from .endpoints import listen_on_tcp
from .keeper import keep
from .links import open_link
from .listening import open_listener
from .local import LOCAL, LocalSockets
from .messages import MONITOR, Answer, Chosen, Hello, Locate, Located, RankInfo, Running
from .monitored import Monitor
from .paths import can_stripe, find_paths, name_path, path_key, paths_of
from .rendezvous import as_seen_over

T = TypeVar("T")

# The descriptors that must be free for a new neighbour whose lifeline is open: its link, and two
# that opening the link may take for a moment. Those two are then left to turn later callers away.
_ROOM_FOR_A_LINK = 3

logger = logging.getLogger("nexus_trio")

_Opening = Hello | RankInfo | Running | Locate


class Declined(Exception):
    """The other rank will not take the call: it is making the same one, or has given us up."""

    def __init__(self, *, crossed: bool) -> None:
        super().__init__("it has given this rank up")
        self.crossed = crossed


class _PeerIsFull(OSError):
    """The other rank has run out of descriptors."""


@attrs.define
class _Pair:
    """The streams to one peer, as they come."""

    dialed: bool
    links: dict[str, Any] = attrs.Factory(dict)  # A `Link` or a `DeviceLink` by transport.
    over_tcp: set[str] = attrs.Factory(set)  # The transports of those whose stream is TCP's.
    paths: dict[int, Link] = attrs.Factory(dict)  # By number, if the link is to be striped.
    striping: TaskCounter = attrs.Factory(TaskCounter)  # It ends before its paths do.
    opening: TaskCounter = attrs.Factory(TaskCounter)
    released: trio.Event = attrs.Factory(trio.Event)


class Mesh:
    """Every connection that is complete, whichever end dialed, comes out of `connections`, or out
    of `clients` if a client has dialed."""

    def __init__(
        self,
        nursery: trio.Nursery,
        config: Config,
        credentials: Credentials,
        monitor: Monitor | None,
        *,
        elastic: bool,
    ) -> None:
        self.monitor = monitor
        self.members: Callable[[], list[RankInfo]] = list
        self.callers = Callers()
        self.unwanted: Container[int] = ()  # The ids of those whose calls are declined.
        self.hosts: dict[str, str] = {}  # An address of each machine, as far as that is known.
        self.on_arrival: Callable[[Channel, RankInfo], Awaitable[None]] | None = None
        self.on_beacon: Callable[[Channel, Running], Awaitable[None]] = ignore_beacon
        self.ran_out = trio.Event()  # Of descriptors, in listening or in accepting.
        self._completed, self.connections = trio.open_memory_channel[Connection](inf)
        self._completed_for_clients, self.clients = trio.open_memory_channel[Connection](inf)
        self._nursery = nursery
        self._config = config
        self._credentials = credentials
        self._transports = load_transports(config)
        self.callers.need_listening = not any(
            each.traits.lifeline for each in self._transports.values()
        )
        if elastic and not is_simulated():
            self._transports = {LOCAL: LocalSockets(config)} | self._transports
        self._me: RankInfo | None = None
        self._introduced = trio.Event()
        self._pairs: dict[int, _Pair] = {}
        self._listeners: dict[tuple[str, str], str] = {}  # Their addresses, by transport and host.
        self._answered: set[str] = set()  # Addresses that have won a race.
        self._warned_of: set[str] = set()
        self._held = TaskCounter()
        self._closing = trio.Event()

    async def listen(self, host: str, own_address: str) -> dict[str, list[str]]:
        """Start accepting peers on `host`. Return what to tell them, by transport."""
        addresses, advertise = {}, partial(advertised, self._config.advertise, own_address)
        for name, transport in list(self._transports.items()):
            try:
                address = await self._listen_once(name, host)
            except Exception as error:
                if is_shortage(error):
                    self.ran_out.set()
                elif name != LOCAL:
                    skip_transport(self._config, name, error)
                del self._transports[name]
            else:
                local = transport.traits.same_host
                addresses[name] = [address] if local else advertise(address)
        striped = [name for name in addresses if can_stripe(self._transports[name].traits)]
        for number, own in (find_paths(self._config.paths, host) if striped else {}).items():
            for name in striped:
                told = addresses[name] if own == host else [await self._on_path(name, host, own)]
                addresses[path_key(name, number)] = list(told)
        # Without a port it still answers on its own host.
        with suppress(OSError):
            if self.monitor is not None and (port := self.monitor.listen(host)):
                told = advertise(join_address(host, port))
                addresses[MONITOR] = [join_address(split_address(x)[0], port) for x in told]
        return addresses

    async def _listen_once(self, name: str, host: str) -> str:
        if (name, host) not in self._listeners:
            listening = self._listening(name, host)
            self._listeners[name, host] = await keep(self._nursery, listening, self._closing)
        return self._listeners[name, host]

    async def _on_path(self, name: str, host: str, own: str) -> str:
        """A listener on all addresses of `own`'s family will do, and might hold its fixed port."""
        everywhere = "::" if ":" in own else "0.0.0.0"
        address = await self._listen_once(name, host if host == everywhere else own)
        return join_address(own, parts[1]) if (parts := network_address(address)) else address

    async def open_door(self, info: RankInfo) -> str:
        """An address that a joiner can take for its rendezvous."""
        for name in sorted(self._transports, key=lambda name: name != "tcp"):
            address = info.addresses[name][0]
            if network_address(address) and not self._transports[name].traits.same_host:
                return address if name == "tcp" else f"{name}://{address}"
        bound = await keep(self._nursery, listen_on_tcp(LOOPBACK, 0, LOOPBACK), self._closing)
        await keep(self._nursery, self._serving("", bound.listeners[0], Traits()), self._closing)
        return bound.address

    def locate(self, info: RankInfo) -> RankInfo:
        return locate(info, self.hosts.get(info.machine))

    def introduce(self, me: RankInfo) -> None:
        """No call is made or answered before this."""
        self._me = me
        self._introduced.set()

    async def close(self) -> None:
        """Have every task end by itself, so that the transports' own clean-up is not cancelled."""
        self._completed.close()
        self._completed_for_clients.close()
        for pair in self._pairs.values():
            pair.released.set()
        await self._held.wait_for_none()
        self._closing.set()

    # Accepting

    @asynccontextmanager
    async def _listening(self, name: str, host: str) -> AsyncIterator[str]:
        transport = self._transports[name]
        async with (
            open_listener(name, transport, host, self._config) as (address, listener),
            self._serving(name, listener, transport.traits),
        ):
            yield address

    @asynccontextmanager
    async def _serving(
        self, name: str, listener: trio.abc.Listener[Any], traits: Traits
    ) -> AsyncIterator[None]:
        async with trio.open_nursery() as nursery:
            accept = partial(self._accept, name)
            serve = partial(
                serve_authenticated,
                ranks=self._config.size or 0,
                on_shortage=self.ran_out.set,
                callers=self.callers,
            )
            nursery.start_soon(serve, listener, traits, self._credentials, accept)
            yield
            nursery.cancel_scope.cancel()

    async def _accept(self, name: str, channel: Channel) -> None:
        """If this raises, the dialer finds the stream closed and tries its next transport."""
        limit_silence(channel.stream, self._config.unreachable_timeout)
        hello: _Opening = await channel.receive(_Opening)
        if isinstance(hello, Locate):
            await channel.send(Located(as_seen_over(channel, self.members())))
            return
        if isinstance(hello, Running):
            await self.on_beacon(channel, hello)
            return
        if isinstance(hello, RankInfo):
            if self.on_arrival is not None:
                self.callers.expect(hello.token)
                await self.on_arrival(channel, hello)
            return
        await self._introduced.wait()
        self.callers.expect(hello.dialer.token)
        if hello.lifeline:
            await self._accept_lifeline(name, channel, hello.dialer)
            return
        pair = self._pairs[hello.dialer.id]
        with pair.opening:
            await channel.send(Answer("welcome"))
            link = self._open_link(name, channel, pair)
            try:
                if hello.path is None:
                    pair.links[name] = await self._keep(link, pair)
                else:
                    pair.paths[hello.path] = await self._keep(link, pair)
            except Exception as error:
                if is_shortage(error):  # Or the dialer would go on to a slower transport.
                    self._forget(hello.dialer, pair)
                raise
        await pair.released.wait()

    async def _accept_lifeline(self, name: str, channel: Channel, info: RankInfo) -> None:
        assert self._me is not None
        if info.id in self.unwanted:
            await channel.send(Answer("unwanted"))
            return
        ours = self._pairs.get(info.id)
        if ours is not None and not (ours.dialed and self._me.id < info.id and not ours.links):
            await channel.send(Answer("crossed"))
            return
        if not can_open(_ROOM_FOR_A_LINK):
            await channel.send(Answer("full"))
            raise OSError(errno.EMFILE, "no room for a link")
        pair = self._pairs[info.id] = _Pair(dialed=False)
        with self._held:
            try:
                async with channel.stream:
                    await channel.send(Answer("welcome"))
                    chosen: Chosen = await channel.receive(Chosen)
                    await pair.opening.wait_for_none()
                    if chosen.paths:
                        await self._stripe(chosen.transport, chosen.paths, pair)
                    self._complete(info, pair, chosen, channel, name)
                    await pair.released.wait()
            finally:
                self._forget(info, pair)

    # Dialing

    async def dial(self, info: RankInfo) -> None:
        """Connect to a rank, unless that is done or under way.

        Raises `TransportUnavailable` or `Declined`.
        """
        if info.id in self._pairs:
            return
        pair = self._pairs[info.id] = _Pair(dialed=True)
        reasons: list[str] = []
        usable = self._usable(info, reasons, device=False)
        try:
            by_fitness = sorted(usable, key=lambda name: not self._transports[name].traits.lifeline)
            if self._shares_host_with(info):
                by_fitness.insert(0, LOCAL)
            first, lifeline = await self._first(by_fitness, self._lifeline, info, pair, reasons)
            failed = by_fitness[: by_fitness.index(first)]
            untried = [name for name in usable if name not in failed]
            name, link = await self._first(untried, self._link, info, pair, reasons)
            pair.links[name] = link
            if paths := await self._dial_paths(name, info, pair):
                await self._stripe(name, paths, pair)
            chosen = Chosen(name, await self._dial_device_link(info, pair), paths)
            await lifeline.send(chosen)
            self._complete(info, pair, chosen, lifeline, first)
        except BaseException as error:
            self._forget(info, pair)
            if isinstance(error, _PeerIsFull):
                who = name_member(info.profile.member)
                raise TransportUnavailable(describe_shortage(who, here=False)) from error
            if isinstance(error, Exception) and is_shortage(error):
                raise TransportUnavailable(describe_shortage(self._name)) from error
            if isinstance(error, OSError | trio.BrokenResourceError | trio.ClosedResourceError):
                raise self._unavailable(info, [explain(error)]) from error
            raise
        self._warn_of_fallback(usable[: usable.index(name)], name, reasons)
        self._nursery.start_soon(self._forget_later, info, pair)

    async def _dial_paths(self, name: str, info: RankInfo, pair: _Pair) -> list[int]:
        """The numbers of those that work."""

        async def dial_path(number: int) -> None:
            opener = partial(self._link, path=number)
            try:
                _, pair.paths[number] = await self._first([name], opener, info, pair, [])
            except TransportUnavailable as error:
                path = name_path(self._config.paths, number)
                self._warn_once(path, f"{path} is left out, since {error}")

        assert self._me is not None
        ours, theirs = paths_of(name, self._me), paths_of(name, info)
        if ours != theirs and not self._me.is_client:
            who, shared = name_member(info.profile.member), len(ours & theirs)
            text = f"{self._name} has {len(ours)} path(s) and {who} has {len(theirs)}"
            self._warn_once("paths", f"{text}, of which they share {shared}. Check `paths`.")
        if numbers := ours & theirs:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    for number in numbers:
                        nursery.start_soon(dial_path, number)
        return sorted(pair.paths)

    def _warn_of_fallback(self, failed: list[str], chosen: str, reasons: list[str]) -> None:
        """No firewall stands between the ranks of a host, so there a failure is never routine."""
        for name in failed:
            if self._transports[name].traits.same_host:
                why = "; ".join(each for each in reasons if each.startswith(f"{name}: "))
                self._warn_once(name, f"{self._name} uses {chosen} on its own host. {why}")

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            logger.warning("%s", text)

    @property
    def _name(self) -> str:
        assert self._me is not None
        return name_member(self._me.profile.member)

    async def _dial_device_link(self, info: RankInfo, pair: _Pair) -> str | None:
        """Without one, GPU arrays pass through host memory."""
        with suppress(TransportUnavailable):
            usable = self._usable(info, [], device=True)
            name, link = await self._first(usable, self._link, info, pair, [])
            pair.links[name] = link
            return name
        return None

    def _shares_host_with(self, info: RankInfo) -> bool:
        assert self._me is not None
        has_sockets = LOCAL in self._transports and LOCAL in info.addresses
        return has_sockets and info.machine == self._me.machine

    def _usable(self, info: RankInfo, reasons: list[str], *, device: bool) -> list[str]:
        assert self._me is not None
        usable = []
        for name, transport in self._transports.items():
            if name == LOCAL:
                continue
            if transport.traits.device != device:
                reasons.append(f"{name}: it only moves GPU memory")
            elif name not in info.addresses:
                reasons.append(f"{name}: that rank does not offer it")
            elif transport.traits.same_host and info.machine != self._me.machine:
                reasons.append(f"{name}: it only connects ranks on one host")
            else:
                usable.append(name)
        return usable

    async def _first(
        self,
        names: list[str],
        opener: Callable[[str, RankInfo, _Pair], AbstractAsyncContextManager[T]],
        info: RankInfo,
        pair: _Pair,
        reasons: list[str],
    ) -> tuple[str, T]:
        for name in names:
            try:
                return name, await self._keep(opener(name, info, pair), pair)
            except Declined:
                raise
            except Exception as error:
                if is_shortage(error):
                    raise
                reasons.append(
                    f"{name}: {error if type(error) is ConnectionError else explain(error)}"
                )
        raise self._unavailable(info, reasons)

    def _unavailable(self, info: RankInfo, reasons: list[str]) -> TransportUnavailable:
        theirs = name_member(info.profile.member)
        return TransportUnavailable(
            f"no transport connects {self._name} to {theirs}. " + "; ".join(reasons)
        )

    @asynccontextmanager
    async def _lifeline(self, name: str, info: RankInfo, pair: _Pair) -> AsyncIterator[Channel]:
        async with self._call(name, info, lifeline=True) as channel, channel.stream:
            yield channel

    @asynccontextmanager
    async def _link(
        self, name: str, info: RankInfo, pair: _Pair, path: int | None = None
    ) -> AsyncIterator[Link]:
        async with (
            self._call(name, info, lifeline=False, path=path) as channel,
            self._open_link(name, channel, pair) as link,
        ):
            yield link

    @asynccontextmanager
    async def _call(
        self, name: str, info: RankInfo, *, lifeline: bool, path: int | None = None
    ) -> AsyncIterator[Channel]:
        assert self._me is not None
        addresses = self.locate(info).addresses[name if path is None else path_key(name, path)]
        if not self._transports[name].traits.same_host:
            addresses = sorted(await expand(addresses), key=lambda each: each not in self._answered)
        reach = partial(keep_trying, partial(self._reach, name, info))
        async with first_to_open(addresses, reach) as channel:
            await channel.send(Hello(self._me, lifeline, path))
            answer: Answer = await channel.receive(Answer)
            if answer.verdict == "full":
                raise _PeerIsFull(errno.EMFILE, "the other rank has no room for a link")
            if answer.verdict != "welcome":
                raise Declined(crossed=answer.verdict == "crossed")
            yield channel

    @asynccontextmanager
    async def _reach(self, name: str, info: RankInfo, address: str) -> AsyncIterator[Channel]:
        transport = self._transports[name]
        seconds = self._config.unreachable_timeout
        with trio.move_on_after(seconds) as connecting:
            async with transport.connect(address) as stream:
                connecting.deadline = inf  # From here on a slow answer is a busy rank.
                limit_silence(stream, seconds)
                channel = await self._credentials.authenticate(
                    stream, transport.traits, dialed=True, wanted=info.token
                )
                self._answered.add(address)
                yield channel
        if connecting.cancelled_caught:
            raise TimeoutError(f"no answer in {seconds:g} s")

    # Both

    @asynccontextmanager
    async def _open_link(self, name: str, channel: Channel, pair: _Pair) -> AsyncIterator[Link]:
        if tcp_socket_of(channel.stream) is not None:
            pair.over_tcp.add(name)
        async with open_link(self._transports[name], channel.stream, dialed=pair.dialed) as link:
            yield link
            await pair.striping.wait_for_none()

    async def _stripe(self, name: str, numbers: list[int], pair: _Pair) -> None:
        @asynccontextmanager
        async def striping() -> AsyncIterator[Link]:
            with pair.striping:
                patience = self._config.unreachable_timeout
                async with open_striped_link(pair.links[name], links, patience) as link:
                    yield link

        if name not in pair.links or not pair.paths.keys() >= set(numbers):
            raise ProtocolError(f"a path of the {name} link works at one end only")
        links = {name_path(self._config.paths, number): pair.paths[number] for number in numbers}
        pair.links[name] = await self._keep(striping(), pair)

    async def _keep(self, manager: AbstractAsyncContextManager[T], pair: _Pair) -> T:
        @asynccontextmanager
        async def held() -> AsyncIterator[T]:
            with self._held:
                async with manager as value:
                    yield value

        return await keep(self._nursery, held(), pair.released)

    def _complete(
        self, info: RankInfo, pair: _Pair, chosen: Chosen, lifeline: Channel, carrier: str
    ) -> None:
        """`carrier` is the lifeline's transport."""
        name = chosen.transport
        if name not in pair.links:
            raise ProtocolError(f"the {name} link works at one end only")
        if (ends := ends_of(lifeline.stream)) and not is_loopback(ends[1]):
            self.hosts.setdefault(info.machine, ends[1])
        connection = Connection(
            info.profile,
            name,
            pair.links[name],
            lifeline,
            pair.released,
            pair.links.get(chosen.device_transport or ""),
            is_local=carrier == LOCAL,
            link_is_tcp=name in pair.over_tcp,
            lifeline_is_tcp=tcp_socket_of(lifeline.stream) is not None,
        )
        if info.is_client:
            self.callers.arrived(info.token)
        (self._completed_for_clients if info.is_client else self._completed).send_nowait(connection)

    async def _forget_later(self, info: RankInfo, pair: _Pair) -> None:
        await pair.released.wait()
        self._forget(info, pair)

    def _forget(self, info: RankInfo, pair: _Pair) -> None:
        pair.released.set()
        if self._pairs.get(info.id) is pair:
            del self._pairs[info.id]
