"""The rendezvous server. It only introduces ranks; `messages` shows the conversation."""

import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress

import attrs
import msgspec
import trio

from .._addresses import join_address
from .._channel import CHANNEL_ERRORS, Channel
from .._member import name_rank, name_ranks
from .auth import serve_authenticated
from .messages import Blame, Card, Connected, Go, Refusal, Roster, Waiting
from .tally import Tally

logger = logging.getLogger("nexus_trio")


@attrs.define(eq=False)
class _Seat:
    card: Card
    rank: int | None
    connected: bool = False


class _Round:
    """The forming of one world, without I/O."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.seats: list[_Seat] = []
        self.cards: list[Card] | None = None  # By rank, once all seats are taken.
        self.outcome: Go | Refusal | None = None
        self.changed = trio.Event()
        self._world = secrets.token_bytes(16)

    def admit(self, card: Card) -> _Seat | Refusal:
        if card.size not in (None, self.size) or not 0 <= (card.rank or 0) < self.size:
            wrong = f"RANK {card.rank}" if card.size in (None, self.size) else f"SIZE {card.size}"
            return Refusal(
                "config",
                f"NEXUS_TRIO_{wrong} does not fit the world at this rendezvous, which has size "
                f"{self.size}",
            )
        if card.rank != 0 and sum(seat.rank != 0 for seat in self.seats) == self.size - 1:
            return Refusal("config", f"the world at this rendezvous has its {self.size} ranks")
        for other in self.seats:
            if other.card.topology != card.topology:
                return Refusal(
                    "config",
                    f"its topology is {card.topology}, but another rank's is "
                    f"{other.card.topology}. Give every rank the same NEXUS_TRIO_TOPOLOGY.",
                )
            if card.rank is not None and other.rank == card.rank:
                return Refusal(
                    "config",
                    f"{name_rank(card.rank, other.card.host, other.card.pid)} is already at this "
                    "rendezvous. Give each process its own NEXUS_TRIO_RANK, and each job its own "
                    "NEXUS_TRIO_RENDEZVOUS.",
                )
        seat = _Seat(card, card.rank)
        self.seats.append(seat)
        if len(self.seats) == self.size:
            free = iter(self._unclaimed())
            for each in self.seats:
                each.rank = next(free) if each.rank is None else each.rank
            self.cards = [each.card for each in sorted(self.seats, key=lambda s: s.rank or 0)]
        self._touch()
        return seat

    def connected(self, seat: _Seat) -> None:
        seat.connected = True
        if self.cards is not None and all(each.connected for each in self.seats):
            self.end(Go())
        self._touch()

    def vacate(self, seat: _Seat) -> None:
        if self.cards is None:
            self.seats.remove(seat)
            self._touch()
        elif seat.rank is not None:
            name = name_rank(seat.rank, seat.card.host, seat.card.pid)
            self.end(Refusal("exited", f"{name} has exited", [seat.rank]))

    def end(self, outcome: Go | Refusal) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self._touch()

    def news(self, seat: _Seat, introduced: bool) -> msgspec.Struct:
        """The latest that a rank needs to know."""
        if self.outcome is not None:
            return self.outcome
        if self.cards is None:
            arrived_unranked = sum(each.rank is None for each in self.seats)
            founder = [] if any(each.rank == 0 for each in self.seats) else [0]
            return Waiting(founder + self._unclaimed()[arrived_unranked:])
        if not introduced:
            return Roster(self._world, seat.rank or 0, self.cards)
        return Waiting(sorted(each.rank or 0 for each in self.seats if not each.connected))

    def _unclaimed(self) -> list[int]:
        """The ranks for those who have none. Only the founder is rank 0."""
        return sorted(set(range(1, self.size)) - {seat.rank for seat in self.seats})

    def _touch(self) -> None:
        self.changed.set()
        self.changed = trio.Event()


class Rendezvous:
    """Forms worlds of one size, one after another, for as long as it is open."""

    def __init__(self, size: int, address: str) -> None:
        self.address = address
        self.blames: dict[int, int] = {}
        self._round = _Round(size)
        self._forming = [self._round]
        self._refusal: Refusal | None = None
        self.visitors = Tally()  # Ranks that have not hung up, and so may have more to say.
        self.uninformed = Tally()  # Ranks that have not been told how start-up ended.

    def rank_exited(self, rank: int, how: str) -> None:
        """A launcher's word that a rank is gone, so that no world can form any more."""
        text = f"{name_ranks([rank])} {how} before the world had formed"
        self.refuse_all(Refusal("exited", text, [rank]))

    def refuse_all(self, refusal: Refusal) -> None:
        self._refusal = self._refusal or refusal
        for round_ in self._forming:
            round_.end(refusal)

    async def attend(self, channel: Channel) -> None:
        card: Card = await channel.receive(Card)
        if self._round.cards is not None or self._round.outcome is not None:
            self._round = _Round(self._round.size)
            self._forming = [each for each in self._forming if not each.outcome] + [self._round]
        round_ = self._round
        seat = self._refusal or round_.admit(card)
        if isinstance(seat, Refusal):
            if seat is not self._refusal:
                logger.warning("refused pid %d on host %s: %s", card.pid, card.host, seat.text)
            await channel.send(seat)
            return
        with self.visitors:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._inform, channel, round_, seat)
                with suppress(*CHANNEL_ERRORS):
                    await self._listen(channel, round_, seat)
                round_.vacate(seat)
                nursery.cancel_scope.cancel()

    async def _listen(self, channel: Channel, round_: _Round, seat: _Seat) -> None:
        while True:
            message: Connected | Refusal | Blame
            message = await channel.receive(Connected | Refusal | Blame)
            if isinstance(message, Connected):
                round_.connected(seat)
            elif isinstance(message, Refusal):
                round_.end(message)
            elif seat.rank is not None:
                self.blames[seat.rank] = message.rank

    async def _inform(self, channel: Channel, round_: _Round, seat: _Seat) -> None:
        introduced = False
        with self.uninformed, suppress(*CHANNEL_ERRORS):
            while True:
                changed, news = round_.changed, round_.news(seat, introduced)
                await channel.send(news)
                if news is round_.outcome:
                    return
                introduced = introduced or isinstance(news, Roster)
                await changed.wait()


@asynccontextmanager
async def open_rendezvous(
    listeners: list[trio.SocketListener], size: int, key: str
) -> AsyncIterator[Rendezvous]:
    """Serve on `listeners`, and close them at the end."""
    with ExitStack() as sockets:
        for listener in listeners:
            sockets.enter_context(listener.socket)
        rendezvous = Rendezvous(size, join_address(*listeners[0].socket.getsockname()[:2]))
        async with trio.open_nursery() as nursery:
            for listener in listeners:
                nursery.start_soon(serve_authenticated, listener, key, rendezvous.attend)
            yield rendezvous
            nursery.cancel_scope.cancel()


async def listen_on_loopback() -> list[trio.SocketListener]:
    """Listen on a port that the kernel picks, so that jobs never race for one."""
    return await trio.open_tcp_listeners(0, host="127.0.0.1")
