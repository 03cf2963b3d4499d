"""`open_node`: one process of a world whose members change. Who they are is decided above it."""

from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Generic, Protocol, TypeVar

import attrs
import msgspec
import trio

from ._communicator import Communicator
from ._config import Config
from ._engine import frames, lifeline
from ._engine.causes import Cause, cause_of, clip, raised
from ._engine.connection import Farewell
from ._engine.frames import Kind
from ._engine.overlay import Overlay
from ._engine.peer import Peer
from ._errors import NexusError
from ._member import Member
from ._printable import printable
from ._rank import open_rank
from ._startup.join import Place
from ._startup.linker import Linker
from ._startup.messages import Card, Over


@attrs.frozen
class Epoch:
    """One membership: the `number`, `members` and `note` that `Node.install` was given.

    `comm` is None if this process is not in it.
    """

    number: int
    members: tuple[Member, ...]
    note: bytes
    comm: Communicator | None


@attrs.frozen
class Loss:
    """A member that this process has cut off for good.

    It has `exited` if it has ended without ever giving up the one who saw it end. Otherwise it may
    be alive, and its lifeline holds our notice.

    Attributes:
        id: Its `Member.id`.
        kind: As in `PeerFailed`, or ``"raised"``.
        text: What has happened, in words.
    """

    id: int
    exited: bool
    kind: str
    text: str


class Observer(Protocol):
    """The ``on_`` methods are called from the engine's tasks. They must not block or raise."""

    def on_epoch(self, epoch: Epoch) -> None:
        """This comes before anything that was sent in that epoch."""

    def on_message(self, sender: int, message: bytes) -> None:
        """A member has sent this with `Node.post`."""

    def on_loss(self, loss: Loss) -> None:
        """Repeated after `on_epoch`, for each of the new epoch's members that is already lost."""

    async def leave(self) -> None:
        """The block has ended well."""


T = TypeVar("T", bound=Observer)


class _Announcement(msgspec.Struct, array_like=True):
    cards: list[Card]
    note: bytes


class Node:
    """One process of a world whose members change. Members go by their ids.

    Attributes:
        config: Its settings.
        me: Its own `Member`.
        address: What a joiner can take for its `Config.rendezvous`.
    """

    def __init__(self, config: Config, place: Place, observer: "_Tenant[T]", aborts: bool) -> None:
        self.config = config
        self.me = place.me.profile.member
        self.address = place.address
        self.applicants: dict[int, bytes] = {}
        """The ticket of each process that is linked up and asks to join, oldest first."""
        self._tenant = observer
        self._place = place
        self._engine = Overlay(config, place.me.profile, observer, aborts=aborts)
        self._linker = Linker(self._engine, place)
        self._members: tuple[Member, ...] = ()
        self._engine.handle(Kind.ROSTER, self._on_roster)
        self._engine.handle(Kind.APPLY, self._on_apply)
        self._engine.handle(Kind.CONTROL, self._on_control)

    @property
    def name(self) -> str:
        """The words by which messages refer to this process."""
        return self._engine.me.name

    @property
    def accusation(self) -> str | None:
        """Why a member has given this process up, if one has."""
        return printable(self._engine.accuser.text) if self._engine.accuser else None

    def name_of(self, member: int) -> str:
        """The words by which messages refer to a member."""
        peer = self._engine.peers.get(member)
        return "a member that has gone" if peer is None else peer.name

    def post(self, members: Iterable[int], message: bytes) -> None:
        """Send a small message without waiting. It keeps its order with all other traffic."""
        head, payload = frames.head(Kind.CONTROL), memoryview(message)
        for id_ in members:
            if (peer := self._engine.peers.get(id_)) is not None:
                peer.post(head, payload)

    def evict(self, member: int, kind: str, text: str) -> None:
        """Cut a member off on another's word, given as in that one's `Loss`. A `Loss` follows."""
        if (peer := self._engine.peers.get(member)) is not None:
            self._engine.lose(peer, msgspec.convert((kind, [member], text), Cause))

    def install(
        self, number: int, members: Sequence[int], tickets: Mapping[int, bytes], note: bytes
    ) -> None:
        """Begin an epoch that has been agreed, here and on every process that can be reached."""
        if number > self._engine.epoch:
            new = {id_: msgspec.msgpack.decode(each, type=Card) for id_, each in tickets.items()}
            cards = self._linker.roster | new
            self._install(number, _Announcement([cards[id_] for id_ in members], note))

    def retire(self, number: int) -> None:
        """Close the communicators of the epochs before this one."""
        self._engine.retire(number)

    def stand_aside(self, why: str | None) -> None:
        """Until the next epoch, calls that wait for this process raise `CollectiveAborted`. Without
        a reason they raise `PeerFailed`, as for a rank that has left its block."""
        me = self._engine.me
        aborted = why and Cause("aborted", (self.me.id,), clip(f"{me.name} {why}"))
        self._engine.stand_aside(aborted or lifeline.left(me))

    def withdraw(self, error: BaseException) -> None:
        """End as a member now, as if `error` had left the block."""
        self._engine.close(Farewell(raised(self.me, self.name, error)))

    def cancel(self) -> None:
        """Cancel the block, which then ends without an error."""
        self._engine.scope.cancel()

    def check_open(self) -> None:
        """Raise if the block has ended, or this is a forked child."""
        self._engine.check_open()

    def is_loss(self, error: BaseException, members: Collection[Member]) -> bool:
        """Whether `error` says only that some of `members` have failed or left."""
        if isinstance(error, BaseExceptionGroup):
            return all(self.is_loss(inner, members) for inner in error.exceptions)
        cause = cause_of(error)
        gone = cause.members if cause and (cause.is_fatal or cause.kind == "left") else ()
        return any(member.id in gone for member in members)

    def is_whole(self) -> bool:
        """Whether no member of the latest epoch is cut off, even one whose `Loss` is to come."""
        return not any(peer.failed for peer in self._engine.others)

    async def wait(self, ready: Callable[[], object], describe: Callable[[], str] | None) -> None:
        """Wait until `ready()`, which is tested after all that happens here and on `notify`.

        `describe` says for what, in warnings and in other ranks' errors.
        """
        await self._engine.wait(ready, describe)

    def notify(self) -> None:
        """Have each `wait` test its condition again."""
        self._engine.waiting.notify_all()

    def _install(self, number: int, announcement: _Announcement) -> None:
        cards = announcement.cards
        frame = frames.head(Kind.ROSTER, number=number), msgspec.msgpack.encode(announcement)
        profiles = [card.profile for card in cards]
        self._linker.roster = {card.id: card for card in cards}
        self._place.note_epoch(number, cards)
        self._members = tuple(profile.member for profile in profiles)
        for card in cards:
            self.applicants.pop(card.id, None)
        comm = self._engine.install(number, profiles, (frame[0], memoryview(frame[1])))
        self._tenant.observer.on_epoch(Epoch(number, self._members, announcement.note, comm))
        for id_, cause in self._engine.losses():
            if self._engine.epoch == number:
                self._tenant.on_loss(id_, cause)
        self.notify()

    def _on_roster(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if (number := frames.HEAD.unpack_from(head)[3]) > self._engine.epoch:
            self._install(number, msgspec.msgpack.decode(payload, type=_Announcement))

    def _on_apply(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        card = msgspec.msgpack.decode(payload, type=Card)
        if card.id == peer.member.id and card.id not in self._engine.roster:
            self.applicants[card.id] = bytes(payload)
            self.notify()

    def _on_control(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if peer.member.id in self._engine.roster:
            self._tenant.observer.on_message(peer.member.id, bytes(payload))
            self.notify()


class _Tenant(Generic[T]):
    """The side of a `Node` that faces the core."""

    def __init__(
        self, observe: Callable[[Node], T], aborts: bool, config: Config, place: Place
    ) -> None:
        self._place = place
        self.node = node = Node(config, place, self, aborts)
        self.engine = node._engine
        self.observer = observe(node)
        for connection in place.connections:
            self.engine.attach(connection, founding=True)
        if place.me in place.cards:
            node._install(0, _Announcement(place.cards, b""))

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.node._linker.run)
            await self.engine.run()
            nursery.cancel_scope.cancel()
        if not self.engine.roster and self.engine.epoch > 0:
            await self._place.tell(Over())

    async def leave(self) -> None:
        await self.observer.leave()

    def error(self, doom: Cause) -> NexusError:
        members = self.node._members
        rank = members.index(self.node.me) if self.node.me in members else -1
        return doom.as_error(f"open_elastic_world on {self.node.name}", members, rank)

    def on_loss(self, id_: int, cause: Cause) -> None:
        self.node.applicants.pop(id_, None)
        if self.engine.is_member and id_ in self.engine.roster and not self.engine.doom:
            self.observer.on_loss(Loss(id_, cause.is_exit, cause.kind, printable(cause.text)))
            self.node.notify()

    def on_links_changed(self) -> None:
        self.node._linker.review()


@asynccontextmanager
async def open_node(
    observe: Callable[[Node], T],
    config: Config | None = None,
    *,
    aborts: bool = False,
    run: int | None = None,
    retry_key: Sequence[object] = (),
) -> AsyncIterator[T]:
    """Found or join an elastic world. Gives ``observe(node)`` once this process is a member.

    The founders make up epoch 0, whose note is empty. If it `aborts`, the first failure of a member
    cancels the block, as in `open_world`. `run` is as in `open_elastic_world`. After `Evicted` or
    `QuorumLost`, a call with the very same objects in `retry_key` tries the same run again.
    """
    move_in = partial(_Tenant, observe, aborts)
    async with open_rank(config, move_in, elastic=True, run=run, retry_key=retry_key) as tenant:
        await tenant.node._linker.apply()
        yield tenant.observer
