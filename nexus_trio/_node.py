"""`open_node`: one process of a world whose members change. Who they are is decided above it."""

from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager, closing, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import attrs
import msgspec
import trio

from ._communicator import Communicator
from ._config.settings import Config
from ._engine import frames
from ._engine.causes import Cause, clip, raised
from ._engine.connection import CloseNotice
from ._engine.failure import lifeline
from ._engine.frames import Kind
from ._engine.peer import Peer
from ._engine.worlds.elastic import ElasticEngine
from ._errors import NexusError
from ._member import Member, name_member
from ._monitor.monitor import Monitor
from ._rank import open_rank
from ._site import SITE
from ._startup.linker import Linker
from ._startup.messages import Over, RankInfo
from ._startup.place import Place
from ._witness import Enter, Notice, VotedOut, Witness

_LAST_FRAMES = 0.1  # How long those of a member that has exited may take to arrive.
_GOLDEN = 0x9E3779B97F4A7C15  # Its multiples are spread evenly, and so far from any tag in use.


@attrs.frozen
class Epoch:
    """One membership: the `number`, `members` and `note` that `Node.install` was given.

    `comm` is None if this process is not in it.
    """

    number: int
    members: tuple[Member, ...]
    note: bytes
    comm: Communicator | None
    stale: frozenset[int]  # The founders that came with an older state than another's.


class Driver(Protocol):
    """The ``on_`` methods are called from the engine's tasks. They must not block or raise."""

    def on_epoch(self, epoch: Epoch) -> None:
        """This comes before anything that was sent in that epoch."""

    def on_message(self, sender: int, message: bytes) -> None:
        """A member has sent this with `Node.post`."""

    def on_applicant(self, member: int, ticket: bytes) -> None:
        """A process is linked up, and asks to join."""

    def on_loss(self, member: int, cause: Cause, *, hearsay: bool) -> None:
        """There is a sign that a process is lost. If `cause` names this one, it is a notice."""

    def on_cut(self, member: int) -> None:
        """It follows `Node.cut`, once this host would tell that process so after our death."""

    def on_tick(self) -> None:
        """Twice a second at least, while the event loop runs."""

    async def leave(self) -> None:
        """The block has ended well."""


T = TypeVar("T", bound=Driver)


class _Announcement(msgspec.Struct, array_like=True):
    infos: list[RankInfo]
    note: bytes


class Node:
    """One process of a world whose members change. Members go by their ids.

    Attributes:
        config: Its settings.
        me: Its own `Member`.
        address: What a joiner can take for its `Config.rendezvous`.
        monitor: What answers an operator's commands.
    """

    monitor: Monitor
    _driver: Driver
    _nursery: trio.Nursery

    def __init__(
        self, config: Config, place: Place, observer: "_ElasticWorld[T]", aborts: bool
    ) -> None:
        assert place.mesh is not None
        self.config = config
        self.me = place.me.profile.member
        self.address = place.address
        self.callers = place.mesh.callers
        self._place = place
        self._engine = ElasticEngine(config, place.me.profile, observer, aborts=aborts)
        self._linker = Linker(self._engine, place)
        self._members: tuple[Member, ...] = ()
        self._former: dict[int, RankInfo] = {}  # The members of the epoch before.
        self._witness = SITE.get().call_witness()
        self._tell_witness(Enter(place.me.token))
        self._engine.handle(Kind.ROSTER, self._on_roster)
        self._engine.handle(Kind.APPLY, self._on_apply)
        self._engine.handle(Kind.CONTROL, self._on_control)

    @property
    def name(self) -> str:
        """The words by which messages refer to this process."""
        return self._engine.me.name

    @property
    def is_relayed(self) -> bool:
        """Whether its topology leaves some members without a link."""
        return self._engine.is_sparse

    def name_of(self, member: int) -> str:
        """The words by which messages refer to a member."""
        peer = self._engine.peers.by_id.get(member)
        return "a member that has gone" if peer is None else peer.name

    def neighbours(self) -> list[int]:
        """The members to which it has a link."""
        ids = (peer.member.id for peer in self._engine.peers.neighbours)
        return [id_ for id_ in ids if id_ in self._engine.roster]

    # What the driver decides

    def post(self, members: Iterable[int], message: bytes) -> None:
        """Send a small message without waiting. It keeps its order with all other traffic."""
        head, payload = frames.head(Kind.CONTROL), memoryview(message)
        for id_ in members:
            if (peer := self._engine.peers.by_id.get(id_)) is not None:
                peer.driver.post(head, payload)

    def cut(self, member: int, cause: Cause) -> Cause:
        """Talk to a process no more. Return the cause with which the calls that need it fail."""
        if not cause.is_exit:
            self._tell_witness(Notice(member))
        self._engine.cut(member, cause)
        return self._engine.departed.get(member, cause)

    def install(
        self, number: int, members: Sequence[int], tickets: Mapping[int, bytes], note: bytes
    ) -> None:
        """Begin an epoch that has been agreed, here and on every process that can be reached."""
        if number > self._engine.epoch:
            new = {
                id_: msgspec.msgpack.decode(each, type=RankInfo) for id_, each in tickets.items()
            }
            infos = self._linker.roster | new
            self._install(number, _Announcement([infos[id_] for id_ in members], note))

    def dismiss(self, member: int) -> None:
        """Have its launcher end a member of the last epoch, which may still be running."""
        if (info := self._former.get(member)) is not None:
            self._tell_witness(VotedOut(info.token))

    def retire(self, number: int) -> None:
        """Close the communicators of the epochs before this one."""
        self._engine.retire(number)

    def stand_aside(self, why: str | None) -> None:
        """Until the next epoch, calls that wait for this process raise `CollectiveAborted`. Without
        a reason they raise `PeerFailed`, as for a rank that has left its block."""
        me = self._engine.me
        aborted = why and Cause("aborted", (self.me.id,), clip(f"{me.name} {why}"))
        self._engine.stand_aside(aborted or lifeline.left(me))

    def set_calls_apart(self, generation: int) -> None:
        """From now on, collectives pair only with those of the same generation, and count from 0.

        After a step has failed, the members may have made different numbers of calls in it, or may
        still be in it. Generation 0 is the usual one.
        """
        self._engine.calls.tag_salt = generation * _GOLDEN % 2**63

    def withdraw(self, error: NexusError) -> None:
        """End as a member now, as if `error` had left the block. Every later call raises it."""
        self._engine.lifecycle.withdrawal = error
        self._engine.close(CloseNotice(raised(self.me, self.name, error)))

    async def finish_remote_calls(self) -> None:
        """Take no more of them, and wait up to `Config.timeout` for those that have been taken."""
        tasks = self._engine.tasks
        if tasks.names is not None:
            tasks.refusing = True
            with trio.move_on_after(self.config.timeout):
                await self.wait(
                    lambda: not (tasks.waiting or tasks.running),
                    lambda: "its leave, for the remote calls that it has taken",
                )

    def cancel(self) -> None:
        """Cancel the block, which then ends without an error."""
        self._engine.lifecycle.scope.cancel()

    # Tasks and their waits

    def check_open(self) -> None:
        """Raise if the block has ended, or this is a forked child."""
        if self._engine.lifecycle.forked or self._engine.lifecycle.withdrawal is None:
            self._engine.lifecycle.check_open()

    def start_soon(self, fn: Callable[..., Awaitable[object]], *args: object) -> None:
        """Run a task for as long as this is a member, at most."""
        if not self._engine.lifecycle.close_notice:
            self._nursery.start_soon(fn, *args)

    async def wait(self, ready: Callable[[], object], describe: Callable[[], str] | None) -> None:
        """Wait until `ready()`, which is tested after all that happens here and on `notify`.

        `describe` says for what, in warnings and in other ranks' errors.
        """
        await self._engine.wait(ready, describe)

    def notify(self) -> None:
        """Have each `wait` test its condition again."""
        self._engine.waiting.notify_all()

    def awaited(self, variable: ContextVar[Any], value: object, seconds: float) -> set[int]:
        """The others for whom a send, a receive or a collective has been asleep for over `seconds`,
        among the tasks in which `variable` has that value."""
        return {
            peer.member.id
            for wait in self._engine.waiting.asleep
            if wait.overdue and wait.age > seconds and wait.task.context.get(variable) is value
            for peer in wait.peers
        } - {self.me.id}

    # Frames

    def _install(self, number: int, announcement: _Announcement) -> None:
        infos = announcement.infos
        frame = frames.head(Kind.ROSTER, number=number), msgspec.msgpack.encode(announcement)
        profiles = [info.profile for info in infos]
        self._former = self._linker.roster
        self._linker.note_roster(infos)
        self._place.note_epoch(number, infos)
        self._members = tuple(profile.member for profile in profiles)
        comm = self._engine.install(number, profiles, (frame[0], memoryview(frame[1])))
        stale = frozenset(info.id for info in infos if info.needs_state)
        self._driver.on_epoch(Epoch(number, self._members, announcement.note, comm, stale))

    def _on_roster(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if (number := frames.HEAD.unpack_from(head)[3]) > self._engine.epoch:
            self._install(number, msgspec.msgpack.decode(payload, type=_Announcement))

    def _on_apply(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        info = msgspec.msgpack.decode(payload, type=RankInfo)
        if info.id == peer.member.id:
            self.callers.arrived(info.token)
            self._driver.on_applicant(info.id, bytes(payload))

    def _on_control(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if peer.member.id in self._engine.roster:
            self._driver.on_message(peer.member.id, bytes(payload))

    # The launcher

    def _tell_witness(self, message: Enter | Notice | VotedOut) -> None:
        if self._witness is not None:
            self._witness.tell(message)

    async def _hear_witness(self, witness: Witness) -> None:
        while True:
            exit = await witness.hear()
            for info in self._linker.roster.values():
                if info.token == exit.token and self.me.id not in exit.given_up:
                    self.start_soon(self._prove_exit, info.profile.member)

    async def _prove_exit(self, member: Member) -> None:
        engine = self._engine
        if (peer := engine.peers.by_id.get(member.id)) is not None:
            with trio.move_on_after(_LAST_FRAMES):
                await engine.wait(lambda: peer.failed or _has_said_all(peer), None)
        if member.id in engine.roster and not engine.lifecycle.close_notice:
            name = name_member(member) if peer is None else peer.name
            self._driver.on_loss(member.id, lifeline.killed(member.id, name), hearsay=False)


def _has_said_all(peer: Peer) -> bool:
    """Its link may hold last frames, and its lifeline the reason for its end."""
    return peer.driver.ended.is_set() and not peer.liveness.awaits_verdict


class _ElasticWorld(Generic[T]):
    """The side of a `Node` that faces the core."""

    def __init__(
        self,
        drive: Callable[[Node], T],
        aborts: bool,
        config: Config,
        place: Place,
        monitor: Monitor,
    ) -> None:
        self.node = node = Node(config, place, self, aborts)
        node.monitor = monitor
        self.engine = node._engine
        self.driver = node._driver = driver = drive(node)
        self.leave, self.on_loss = driver.leave, driver.on_loss
        self.on_cut, self.on_tick = driver.on_cut, driver.on_tick
        self.on_links_changed = node._linker.review
        for connection in place.connections:
            self.engine.attach(connection, founding=True)
        if place.me in place.infos:
            node._install(0, _Announcement(place.infos, b""))

    async def run(self) -> None:
        node, witness = self.node, self.node._witness
        with nullcontext() if witness is None else closing(witness):
            async with trio.open_nursery() as node._nursery:
                node.start_soon(node._linker.run)
                if witness is not None:
                    node.start_soon(node._hear_witness, witness)
                await self.engine.run()
                node._nursery.cancel_scope.cancel()
        if not self.engine.roster and self.engine.epoch > 0:
            await node._place.tell(Over())

    def error(self, fatal_cause: Cause) -> NexusError:
        members = self.node._members
        rank = members.index(self.node.me) if self.node.me in members else -1
        return fatal_cause.as_error(f"open_elastic_world on {self.node.name}", members, rank)


@asynccontextmanager
async def open_node(
    drive: Callable[[Node], T],
    config: Config | None = None,
    *,
    aborts: bool = False,
    run: int | None = None,
    retry_key: Sequence[object] = (),
) -> AsyncIterator[T]:
    """Found or join an elastic world. Gives ``drive(node)`` once this process is a member.

    The founders make up epoch 0, whose note is empty. If it `aborts`, the first failure of a member
    cancels the block, as in `open_world`. `run` is as in `open_elastic_world`. After `Evicted` or
    `QuorumLost`, a call with the very same objects in `retry_key` tries the same run again.
    """
    start = partial(_ElasticWorld, drive, aborts)
    async with open_rank(config, start, elastic=True, run=run, retry_key=retry_key) as world:
        await world.node._linker.apply()
        yield world.driver
