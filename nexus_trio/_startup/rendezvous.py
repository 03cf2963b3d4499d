"""The rendezvous server. It only introduces ranks; `messages` shows the conversation."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from math import inf

import attrs
import msgspec
import trio

from .._addresses import LOOPBACK, join_address
from .._channel import CHANNEL_ERRORS, Channel
from .._member import name_rank, name_ranks
from .._site import SITE
from .accepting import serve_authenticated
from .auth import Credentials
from .descriptors import describe_shortage, raise_limit
from .dialing import as_ip, network_address
from .messages import Blame, Card, Connected, Formed, Go, Heard, Over, Refusal, Roster, Waiting
from .tally import Tally
from .venue import EVERYWHERE, Venue, own_host
from .whereabouts import locate

_LAST_WORDS = 2.0  # How long a rendezvous that is about to close waits to have been heard.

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

    def admit(self, card: Card, own_address: str) -> _Seat | Refusal:
        """`own_address` is the one by which ranks on other hosts reach the rendezvous."""
        if card.size not in (None, self.size) or not 0 <= (card.rank or 0) < self.size:
            wrong = f"RANK {card.rank}" if card.size in (None, self.size) else f"SIZE {card.size}"
            return Refusal(
                "config",
                f"NEXUS_TRIO_{wrong} does not fit the world at this rendezvous, which has size "
                f"{self.size}",
            )
        if self.is_full_for(card):
            return Refusal("config", f"the world at this rendezvous has its {self.size} ranks")
        for other in self.seats:
            if (disagreement := card.disagreement(other.card)) is not None:
                return Refusal("config", disagreement)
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
            self.cards = [
                complete_card(each.card, rank, own_address)
                for rank, each in enumerate(sorted(self.seats, key=lambda s: s.rank or 0))
            ]
        self._touch()
        return seat

    def is_full_for(self, card: Card) -> bool:
        others = sum(seat.rank != 0 for seat in self.seats)
        return self.cards is not None or (card.rank != 0 and others == self.size - 1)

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
            return Roster(seat.rank or 0, self.cards)
        return Waiting(sorted(each.rank or 0 for each in self.seats if not each.connected))

    def _unclaimed(self) -> list[int]:
        """The ranks for those who have none. Only the founder is rank 0."""
        return sorted(set(range(1, self.size)) - {seat.rank for seat in self.seats})

    def _touch(self) -> None:
        self.changed.set()
        self.changed = trio.Event()


def complete_card(card: Card, member_id: int, own_address: str) -> Card:
    """Fill in the address of a rank that shares this host and could not tell it by itself."""

    def fill(address: str) -> str:
        host, port = network_address(address) or ("", 0)
        return join_address(own_address, port) if host == EVERYWHERE else address

    addresses = {name: list(map(fill, each)) for name, each in card.addresses.items()}
    return msgspec.structs.replace(card, id=member_id, addresses=addresses)


class Rendezvous:
    """Forms worlds of one size, one after another, for as long as it is open.

    While an elastic world is running, it sends every arrival on to that world's members.
    """

    def __init__(self, size: int, address: str) -> None:
        self.address = address
        self.blames: dict[int, int] = {}
        self.entered: set[tuple[str, int]] = set()  # The host and pid of every elastic member.
        self.is_over = False  # Whether the last elastic world has ended well.
        self.has_formed_fixed = False  # Whether a world that takes no joiners has formed.
        self._round = _Round(size)
        self._forming = [self._round]
        self._refusal: Refusal | None = None
        self._short_until = -inf  # Until then, callers hear that the descriptors have run out.
        self._own_address = LOOPBACK
        self._members: dict[Channel, Card] = {}  # Of the elastic world, if they are in touch.
        self.visitors = Tally()  # Ranks that have not hung up, and so may have more to say.
        self._uninformed = Tally()  # Seated ranks that may not know how start-up ended.

    def rank_exited(self, rank: int, how: str) -> None:
        """A launcher's word that a rank is gone, so that no world can form any more."""
        text = f"{name_ranks([rank])} {how} before the world had formed"
        if self.entered:
            text = "the job's elastic world has ended"
        self.refuse_all(Refusal("exited", text, [rank]))

    def refuse_all(self, refusal: Refusal) -> None:
        self._refusal = self._refusal or refusal
        for round_ in self._forming:
            round_.end(refusal)

    def run_out(self) -> None:
        """This process has no descriptor left. If a world is forming, it cannot seat every rank.

        Those that are seated hang up when they are refused, and so make room to tell the others.
        """
        if forming := [round_ for round_ in self._forming if round_.outcome is None]:
            self._short_until = trio.current_time() + _LAST_WORDS
            for round_ in forming:
                round_.end(_shortage())

    async def wait_until_heard(self) -> None:
        """Call this before closing. It is not enough to have sent the outcome: with no kernel to go
        on sending for it, a transport such as QUIC drops what has yet to arrive."""
        with trio.move_on_after(_LAST_WORDS):
            if trio.current_time() < self._short_until:
                await trio.sleep_until(self._short_until)
            await self._uninformed.wait_for_none()

    @property
    def is_elastic(self) -> bool:
        """Whether an elastic world is running, which a new process would join."""
        return bool(self._members)

    async def attend(self, channel: Channel) -> None:
        card: Card = await channel.receive(Card)
        if (ip := as_ip(own_host(channel.stream))) is not None and not ip.is_loopback:
            self._own_address = str(ip)
        while card.elastic and self._round.is_full_for(card) and not self._round.outcome:
            await self._round.changed.wait()  # It is a joiner that has come early.
        with self.visitors:
            try:
                await (self._refer if self._members else self._seat)(channel, card)
            finally:
                self._members.pop(channel, None)

    async def _refer(self, channel: Channel, card: Card) -> None:
        await refer(channel, card, list(self._members.values()))
        # Once the joiner is a member it shows its card again, to be named to later ones.
        word: Card | Blame | Over = await channel.receive(Card | Over)
        if isinstance(word, Card):
            self._enrol(channel, complete_card(word, word.id, self._own_address))
            word = await channel.receive(Blame | Over)
        if isinstance(word, Over):
            self._dissolve()

    def _enrol(self, channel: Channel, card: Card) -> None:
        self._members[channel] = card
        self.entered.add((card.host, card.pid))
        self.is_over = False

    def _dissolve(self) -> None:
        self._members.clear()
        self.is_over = True

    async def _seat(self, channel: Channel, card: Card) -> None:
        if trio.current_time() < self._short_until:
            await channel.send(_shortage())
            return
        if self._round.cards is not None or self._round.outcome is not None:
            self._round = _Round(self._round.size)
            self._forming = [each for each in self._forming if not each.outcome] + [self._round]
        round_ = self._round
        seat = self._refusal or round_.admit(card, self._own_address)
        if isinstance(seat, Refusal):
            if seat is not self._refusal:
                logger.warning("refused %s: %s", _name(card), seat.text)
            await channel.send(seat)
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._inform, channel, round_, seat)
            with suppress(*CHANNEL_ERRORS):
                with self._uninformed:  # A rank that is refused hangs up.
                    await self._follow_start_up(channel, round_, seat)
                await self._follow_world(channel, seat)
            round_.vacate(seat)
            nursery.cancel_scope.cancel()

    async def _follow_start_up(self, channel: Channel, round_: _Round, seat: _Seat) -> None:
        while True:
            message: Connected | Refusal | Heard
            message = await channel.receive(Connected | Refusal | Heard)
            if isinstance(message, Heard):
                return
            if isinstance(message, Refusal):
                round_.end(message)
            else:
                round_.connected(seat)
                self.has_formed_fixed |= isinstance(round_.outcome, Go) and not seat.card.elastic
                if seat.card.elastic and round_.cards is not None:
                    self._enrol(channel, round_.cards[seat.rank or 0])

    async def _follow_world(self, channel: Channel, seat: _Seat) -> None:
        word: Blame | Over
        while isinstance(word := await channel.receive(Blame | Over), Blame):
            self.blames[seat.rank or 0] = word.rank
        self._dissolve()

    async def _inform(self, channel: Channel, round_: _Round, seat: _Seat) -> None:
        introduced = False
        with suppress(*CHANNEL_ERRORS):
            while True:
                changed, news = round_.changed, round_.news(seat, introduced)
                await channel.send(news)
                if news is round_.outcome:
                    return
                introduced = introduced or isinstance(news, Roster)
                await changed.wait()


async def refer(channel: Channel, card: Card, members: list[Card]) -> None:
    """Answer a process that has arrived at a running elastic world."""
    machine, host = SITE.get().machine, own_host(channel.stream)
    members = [locate(each, host) if each.machine == machine else each for each in members]
    disagreement = card.disagreement(members[0])
    await channel.send(Formed(members) if disagreement is None else Refusal("config", disagreement))


def _shortage() -> Refusal:
    site = SITE.get()
    who = f"the rendezvous (host {site.host}, pid {site.pid})"
    return Refusal("transport", describe_shortage(who))


def _name(card: Card) -> str:
    return f"pid {card.pid} on host {card.host}"


@asynccontextmanager
async def open_rendezvous(
    venue: Venue,
    size: int,
    key: str,
    job: str | None = None,
    encrypt: bool | None = None,
    *,
    once: bool = False,
) -> AsyncIterator[Rendezvous]:
    """With `once`, it is to close when a fixed world has formed. It then seats nobody for the next,
    so that the ranks keep calling until that world's own rendezvous answers."""
    raise_limit()
    rendezvous = Rendezvous(size, venue.address)
    credentials = Credentials(key, job, encrypt)

    def is_open() -> bool:
        return not (once and rendezvous.has_formed_fixed)

    async with trio.open_nursery() as nursery:
        serve = partial(serve_authenticated, ranks=size, on_shortage=rendezvous.run_out)
        for listener in venue.listeners:
            nursery.start_soon(
                serve, listener, venue.traits, credentials, rendezvous.attend, is_open
            )
        yield rendezvous
        nursery.cancel_scope.cancel()
