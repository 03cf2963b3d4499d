"""Connects a rank to each of its neighbours with a link and a lifeline. The higher rank dials.

Transports give their streams as context managers, so each stream lives in a task of its own until
the engine releases it.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import attrs
import trio

from .._channel import Channel
from .._config import Config
from .._engine.connection import Connection, Profile
from .._engine.links import StreamLink
from .._errors import ProtocolError, TransportUnavailable, summarize, ungrouped
from .._member import Member, name_rank
from .._registry import load_transports, skip_transport
from .._topology import build_graph
from .._transport import Link
from .auth import authenticate, serve_authenticated
from .messages import Card, Hello, Roster
from .tally import Tally

_Started = Callable[[object], None]

logger = logging.getLogger("nexus_trio")


def profile_of(rank: int, card: Card) -> Profile:
    member = Member(rank, card.host, card.pid)
    return Profile(member, card.machine, card.max_unread, card.stall_timeout)


@attrs.define
class _Pair:
    """The streams to one peer, as they come."""

    links: dict[str, Link] = attrs.Factory(dict)
    lifeline: tuple[str, Channel] | None = None  # With the transport of the link that it is for.
    complete: trio.Event = attrs.Factory(trio.Event)
    released: trio.Event = attrs.Factory(trio.Event)


class Mesh:
    def __init__(self, nursery: trio.Nursery, config: Config, key: str) -> None:
        self._nursery = nursery
        self._config = config
        self._key = key
        self._transports = load_transports(config)
        self._roster: Roster | None = None
        self._introduced = trio.Event()
        self._pairs: dict[int, _Pair] = {}
        self._held = Tally()
        self._closing = trio.Event()

    async def listen(self, host: str) -> dict[str, str]:
        """Start accepting peers. Return the address of each transport."""
        addresses = {}
        for name in list(self._transports):
            try:
                addresses[name] = await self._start(self._accept_all, name, host)
            except Exception as error:
                skip_transport(self._config, name, error)
                del self._transports[name]
        return addresses

    async def connect(self, roster: Roster) -> list[Connection]:
        """Raises `TransportUnavailable` if there is a peer that this rank cannot dial."""
        self._roster = roster
        graph = build_graph(self._config.topology, len(roster.cards))
        neighbours = range(len(roster.cards)) if graph is None else sorted(graph[roster.rank])
        self._pairs = {rank: _Pair() for rank in neighbours if rank != roster.rank}
        self._introduced.set()
        with ungrouped():
            async with trio.open_nursery() as nursery:
                for rank in self._pairs:
                    if rank < roster.rank:
                        nursery.start_soon(self._dial_pair, roster, rank)
        connections = []
        for rank, pair in self._pairs.items():
            await pair.complete.wait()
            assert pair.lifeline is not None
            name, lifeline = pair.lifeline
            profile = profile_of(rank, roster.cards[rank])
            connections.append(Connection(profile, name, pair.links[name], lifeline, pair.released))
        return connections

    async def close(self) -> None:
        """Have every task end by itself, so that the transports' own clean-up is not cancelled."""
        await self._held.wait_for_none()
        self._closing.set()

    async def _start(self, async_fn: Callable[..., Awaitable[None]], *args: object) -> Any:
        """As `trio.Nursery.start`, with a function to call in place of `task_status`.

        What a transport raises after that must not end the rank. If it breaks a stream, the engine
        finds that out and fails the one peer.
        """

        @trio.lowlevel.enable_ki_protection
        async def contained(task_status: trio.TaskStatus[Any]) -> None:
            running = False

            def started(value: object) -> None:
                nonlocal running
                running = True
                task_status.started(value)

            try:
                with ungrouped():
                    await async_fn(*args, started)
            except Exception:
                if not running:
                    raise
                logger.debug("a transport has raised", exc_info=True)

        return await self._nursery.start(contained)

    # Accepting

    async def _accept_all(self, name: str, host: str, started: _Started) -> None:
        async with self._transports[name].listen(host) as (address, listener):
            if not isinstance(address, str):
                raise TransportUnavailable(f"its address is {address!r}, which is not a str")
            started(address)
            async with trio.open_nursery() as nursery:
                accept = partial(self._accept, name)
                nursery.start_soon(serve_authenticated, listener, self._key, accept)
                await self._closing.wait()
                nursery.cancel_scope.cancel()

    async def _accept(self, name: str, channel: Channel) -> None:
        hello: Hello = await channel.receive(Hello)
        await self._introduced.wait()
        assert self._roster is not None
        pair = self._pairs.get(hello.dialer)
        for_us = (hello.world, hello.acceptor) == (self._roster.world, self._roster.rank)
        if not for_us or pair is None or pair.complete.is_set():
            raise ProtocolError("a rank of another world has called")
        await channel.send(hello)
        # If this raises, the dialer finds the stream closed and tries its next transport.
        await self._hold(name, channel, hello, lambda value: None)

    # Dialing

    async def _dial_pair(self, roster: Roster, rank: int) -> None:
        mine, theirs = roster.cards[roster.rank], roster.cards[rank]
        usable, reasons = [], []
        for name, transport in self._transports.items():
            if name not in theirs.addresses:
                reasons.append(f"{name}: that rank does not offer it")
            elif transport.traits.same_host and theirs.machine != mine.machine:
                reasons.append(f"{name}: it only connects ranks on one host")
            else:
                usable.append(name)

        async def first_that_works(names: list[str], link_transport: str | None) -> str:
            for name in names:
                hello = Hello(
                    roster.world, roster.rank, rank, link_transport or name, bool(link_transport)
                )
                try:
                    await self._start(self._dial, name, theirs.addresses[name], hello)
                except Exception as error:
                    reasons.append(f"{name} at {theirs.addresses[name]}: {summarize(error)}")
                else:
                    return name
            raise TransportUnavailable(
                f"no transport connects {name_rank(roster.rank, mine.host, mine.pid)} to "
                f"{name_rank(rank, theirs.host, theirs.pid)}. " + "; ".join(reasons)
            )

        link = await first_that_works(usable, None)
        lifelines = [name for name in usable[usable.index(link) :] if self._is_lifeline(name)]
        await first_that_works(lifelines if link in lifelines else [*lifelines, link], link)

    def _is_lifeline(self, name: str) -> bool:
        return self._transports[name].traits.lifeline

    async def _dial(self, name: str, address: str, hello: Hello, started: _Started) -> None:
        with trio.move_on_after(self._config.unreachable_timeout) as connecting:
            async with self._transports[name].connect(address) as stream:
                connecting.deadline = math.inf  # From here on a slow answer is a busy rank.
                channel = await authenticate(stream, self._key, dialed=True)
                await channel.send(hello)
                await channel.receive(Hello)
                await self._hold(name, channel, hello, started)
        if connecting.cancelled_caught:
            raise TimeoutError(f"no answer in {self._config.unreachable_timeout:g} s")

    # Both

    async def _hold(self, name: str, channel: Channel, hello: Hello, started: _Started) -> None:
        assert self._roster is not None
        dialed = hello.dialer == self._roster.rank
        pair = self._pairs[hello.acceptor if dialed else hello.dialer]
        transport, stream = self._transports[name], channel.stream
        async with AsyncExitStack() as stack:
            stack.enter_context(self._held)
            await stack.enter_async_context(stream)
            if hello.lifeline:
                pair.lifeline = (hello.link_transport, channel)
            elif hasattr(transport, "open_link"):
                opening = transport.open_link(stream, dialed=dialed)
                pair.links[name] = await stack.enter_async_context(opening)
            else:
                pair.links[name] = StreamLink(stream)
            if pair.lifeline is not None and pair.lifeline[0] in pair.links:
                pair.complete.set()
            started(None)
            await pair.released.wait()
