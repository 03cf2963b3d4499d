"""`open_client`: remote calls from a process that is no member."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import attrs
import trio

from .._arguments import integer
from .._config.settings import Config, resolve_config
from .._engine.connection import CloseNotice
from .._engine.peer import Peer
from .._engine.worlds.group import Group
from .._engine.worlds.outside import ClientEngine
from .._errors import ConfigError, PeerFailed
from .._fork import end_child
from .._member import Member, name_client, name_rank
from .._rank import CLOSING_TIME, require_trio
from .._site import SITE
from .._startup.outside import Outside
from .._ungrouped import ungrouped
from .conversation import Callee


class Client:
    """It takes the place of a communicator in `call`, `open_remote_stream` and
    `open_remote_nursery`. It links to a member when it first calls it, and again after a break."""

    def __init__(self, outside: Outside, engine: ClientEngine) -> None:
        self._outside = outside
        self._engine = engine
        self._group = Group(engine, [engine.me])
        self._peers: dict[Member, Peer] = {}
        self._turns: dict[Member, trio.Lock] = {}

    def __repr__(self) -> str:
        return f"<nexus_trio client of a world of {self.size}>"

    @property
    def members(self) -> tuple[Member, ...]:
        """By rank, as they were at the start of the block or at the last `refresh`."""
        return tuple(info.profile.member for info in self._outside.members)

    @property
    def size(self) -> int:
        """The number of `members`."""
        return len(self._outside.members)

    async def refresh(self) -> None:
        """Ask who the members of an elastic world are now. Raises `PeerFailed` if none answers."""
        self._engine.lifecycle.check_open()
        if not await self._outside.refresh():
            raise PeerFailed("the world of this client has ended", kind="left")
        members = set(self.members)
        for table in (self._peers, self._turns):
            for gone in table.keys() - members:
                del table[gone]

    async def _reach(self, target: int | Member) -> Callee:
        self._engine.lifecycle.check_open()
        rank = self._rank_of(target)
        info = self._outside.members[rank]
        member = info.profile.member
        if (peer := self._peers.get(member)) is not None and not peer.is_gone:
            return Callee(self._group, peer, rank)
        async with self._turns.setdefault(member, trio.Lock()):
            if (peer := self._peers.get(member)) is None or peer.is_gone:
                try:
                    connection = await self._outside.link(info)
                except PeerFailed as error:
                    error.ranks = (rank,)
                    raise
                name = name_rank(rank, member.host, member.pid)
                peer = self._peers[member] = self._engine.link_outsider(connection, name)
        self._engine.lifecycle.check_open()
        return Callee(self._group, peer, rank)

    def _rank_of(self, target: int | Member) -> int:
        if isinstance(target, Member):
            if target not in (members := self.members):
                raise PeerFailed(f"{target} is no member of this client's world", members=[target])
            return members.index(target)
        if not 0 <= (rank := integer(target, "target")) < self.size:
            raise ValueError(f"target must be from 0 to {self.size - 1}, but is {rank}")
        return rank


@asynccontextmanager
async def open_client(
    address: str | None = None, config: Config | None = None
) -> AsyncIterator[Client]:
    """Call the handlers of a running world, from a process that has its key and is no member.

    A client changes no membership, and its end or its death only cancels its own calls.

    Args:
        address: The world's rendezvous, or where a member listens. Give several with commas. The
            default is `Config.rendezvous`.

    Raises:
        PeerFailed: If nothing answers there for `Config.unreachable_timeout`.
        AuthError: If the world has another key.
    """
    require_trio()
    config = resolve_config(config)
    config = SITE.get().adapt(
        config if address is None else attrs.evolve(config, rendezvous=address)
    )
    if config.rendezvous is None:
        raise ConfigError("a client needs an address: pass host:port, or set NEXUS_TRIO_RENDEZVOUS")
    outcome: BaseException | None = None
    with ungrouped():
        async with trio.open_nursery() as nursery:
            client, scope = await nursery.start(_run_client, config)
            # The block's exception is kept out of the nursery, which would wrap it in a group.
            try:
                await client._outside.find_world()
                yield client
            except BaseException as error:
                outcome = error
            if client._engine.lifecycle.forked:
                end_child(outcome)
            nursery.cancel_scope.shield = True
            scope.relative_deadline = CLOSING_TIME
            client._engine.close(CloseNotice())
    if outcome is not None:
        try:
            raise outcome
        finally:
            del outcome  # Or its traceback, which holds this frame, would form a cycle.


@trio.lowlevel.enable_ki_protection
async def _run_client(
    config: Config, task_status: trio.TaskStatus[tuple[Client, trio.CancelScope]]
) -> None:
    """No cancellation reaches it, so that the members always hear that the block has ended."""
    with trio.CancelScope(shield=True) as scope:
        async with trio.open_nursery() as links:
            outside = Outside(links, config)
            engine = ClientEngine(config, outside.me.profile)
            engine.me.name = name_client(engine.me.member)
            task_status.started((Client(outside, engine), scope))
            await engine.run()
