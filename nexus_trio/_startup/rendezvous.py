"""The rendezvous server. It only introduces ranks; `messages` shows the conversation."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import chain
from math import inf

import trio

from .._addresses import LOOPBACK
from .._awake import sleep_awake
from .._channel import CHANNEL_ERRORS, Channel
from .._member import name_ranks
from .._security.auth import Credentials
from .._site import SITE
from .._ungrouped import ungrouped
from .accepting import serve_authenticated
from .advertised import locate
from .callers import Callers
from .counter import TaskCounter
from .descriptors import describe_shortage, raise_limit
from .dialing import as_ip
from .directory import Directory
from .endpoints import BoundListeners, own_host
from .messages import (
    AGAIN,
    Blame,
    Connected,
    Formed,
    Go,
    Heard,
    Inquiry,
    Locate,
    Located,
    Over,
    RankInfo,
    Refusal,
    Roster,
    Running,
    Waiting,
    too_late,
)
from .round import Process, Round, Seat, complete_info
from .trail import Trail

_CLOSING_TIME = 2.0  # How long a rendezvous that is about to close waits to have been heard.
_STRAGGLERS = 2.0  # How long a later run that has `SIZE` ranks waits for more former members.

logger = logging.getLogger("nexus_trio")

_Opening = RankInfo | Running | Inquiry | Locate


class Rendezvous:
    """Forms worlds of one size, one after another, for as long as it is open.

    While an elastic world is running, it sends every arrival for that run on to the members. Those
    for an earlier run are refused, and those for a later one wait. `open_rendezvous` explains the
    arguments.
    """

    def __init__(
        self,
        size: int,
        address: str,
        *,
        only_run: int | None,
        beacons: bool,
        callers: Callers,
        for_launchers: bool,
        trail: Trail | None,
    ) -> None:
        self.address = address
        self.on_inquiry: Callable[[Channel, Inquiry], Awaitable[None]] | None = None
        self.has_met_member = trio.Event()  # Of an elastic world, of any run.
        self.blames: dict[int, int] = {}
        self.entered: dict[Process, int | None] = {}  # Every elastic member, with its `RANK`.
        self.behind: set[Process] = set()  # Those that were refused since a later run had begun.
        self.directory = Directory(beacons=beacons, trail=trail)
        self.clients = TaskCounter()  # Ranks that have not hung up, and so may have more to say.
        self._size = size
        self._for_launchers = for_launchers
        self._callers = callers
        self._only_run = only_run
        self._beacons = beacons
        self._last_fixed: list[RankInfo] = []  # The ranks of the last world that takes no joiners.
        self._last_member: RankInfo | None = None  # The latest to enter an elastic world.
        self._rounds: dict[int, Round] = {}  # The latest for each run. A fixed world is run 0.
        self._forming: list[Round] = []
        self._moved_on: dict[Channel, int] = {}  # Former members, and the run that each waits for.
        self._has_launcher = False
        self._exited: dict[Process, Refusal | None] = {}  # As in `Round`.
        self._vacant: set[int | None] = set()  # Likewise.
        self._refusal: Refusal | None = None  # For all.
        self._rank_is_missing: Refusal | None = None  # For worlds that need every rank.
        self._short_until = -inf  # Until then, callers hear that the descriptors have run out.
        self._own_address = LOOPBACK
        self._uninformed = TaskCounter()  # Seated ranks that may not know how start-up ended.
        self._open_round(0)

    def rank_exited(
        self,
        rank: int,
        how: str,
        process: Process | None = None,
        *,
        fate: str = "failed",
        job_failed: bool = False,
    ) -> None:
        """A launcher's word that a process is gone, with its `Fate`.

        A world that needs every rank cannot form any more. A later elastic run forms without the
        process, unless it was a member to the last and has finished its program.
        """
        text = f"{name_ranks([rank])} {how} before the world had formed"
        refusal = Refusal("exited", text, [rank])
        self._has_launcher = True
        for each in [process] if process else [p for p, r in self.entered.items() if r == rank]:
            self._exited[each] = refusal if fate == "finished" else None
        if job_failed:
            self.refuse_all(refusal)
        elif fate != "replaced" or rank == 0:  # A replacement can take any seat but the founder's.
            self._rank_is_missing = self._rank_is_missing or refusal
        for round_ in self._forming:
            refusals = [self._refusal_for(seat.info) for seat in round_.seats]
            if refusals and all(refusals) and refusals[0]:
                round_.end(refusals[0])
            round_.review(self._own_address)
        self.directory.notify()

    def stop_waiting_for(self, slots: Iterable[int]) -> None:
        """A later run is to form without the members that have these for their `RANK`."""
        self._vacant.update(slots)
        for round_ in self._forming:
            if round_.is_later_run:
                round_.review(self._own_address)

    async def form_later_run(self) -> None:
        """The rank that hosts this rendezvous has come too late for its own run. If members are
        waiting for a later one, they have nowhere else to meet, so seat them."""
        if self._moved_on:
            self._only_run = max(self._moved_on.values())
            self.directory.notify()
        while self._moved_on and not self.is_elastic:
            await self.directory.changed.wait()

    def _refusal_for(self, info: RankInfo) -> Refusal | None:
        if self._refusal is not None or self._rank_is_missing is None:
            return self._refusal
        if info.has_moved_on or (info.run and self.entered.keys() - self._exited.keys()):
            return None
        return self._rank_is_missing

    def refuse_all(self, refusal: Refusal) -> None:
        self._refusal = self._refusal or refusal
        for round_ in self._forming:
            round_.end(refusal)

    def run_out(self) -> None:
        """This process has no descriptor left. If a world is forming, it cannot seat every rank.

        Those that are seated hang up when they are refused, and so make room to tell the others.
        """
        if forming := [round_ for round_ in self._forming if round_.outcome is None]:
            self._short_until = trio.current_time() + _CLOSING_TIME
            for round_ in forming:
                round_.end(_shortage())

    async def wait_until_heard(self) -> None:
        """Call this before closing. It is not enough to have sent the outcome: with no kernel to go
        on sending for it, a transport such as QUIC drops what has yet to arrive."""
        with trio.move_on_after(_CLOSING_TIME):
            if trio.current_time() < self._short_until:
                await trio.sleep_until(self._short_until)
            await self._uninformed.wait_for_none()

    @property
    def is_elastic(self) -> bool:
        """Whether an elastic world is running, which a new process would join."""
        return bool(self.directory.members())

    @property
    def is_over(self) -> bool:
        """Whether the last elastic world has ended well."""
        return self._last_member is not None and self.directory.has_ended(self._last_member.origin)

    def accepts_call(self) -> bool:
        """False once it has served its only world, and is about to close."""
        if self._only_run is not None and (
            self._last_fixed or (self.is_over and self._has_seen(self._only_run))
        ):
            return False
        self.directory.unidentified += 1
        return True

    def _has_seen(self, run: int) -> bool:
        return self._last_member is not None and self._last_member.run >= run

    async def attend(self, channel: Channel) -> None:
        info: _Opening = await channel.receive(_Opening)
        self.directory.unidentified -= 1
        if isinstance(info, Locate):
            infos = as_seen_over(channel, self._known_ranks())
            await channel.send(Located(infos, self.on_inquiry is not None))
            return
        if isinstance(info, Inquiry):
            if self.on_inquiry is not None:
                await self.on_inquiry(channel, info)
            return
        if isinstance(info, Running) or info.previous is not None:
            self.has_met_member.set()
        if self._for_launchers and (isinstance(info, Running) or info.elastic):
            return  # It calls again, until the ranks' rendezvous answers.
        if (ip := as_ip(own_host(channel.stream))) is not None and not ip.is_loopback:
            self._own_address = str(ip)
        if isinstance(info, Running):
            for round_ in self._forming:
                if round_.is_elastic and round_.infos is None:
                    round_.end(AGAIN)  # They were seated in the belief that no world is running.
            await self.directory.follow_beacon(channel, info)
            return
        if info.previous is None:
            self._exited.pop((info.host, info.pid), None)  # Pids are used again.
            if info.elastic and info.rank is not None:
                self.stop_waiting_for([info.rank])  # It has been started again.
        elif info.previous.ended:
            self.directory.note_end(info.previous.origin)
        if info.has_moved_on:
            self._moved_on[channel] = info.run
        try:
            late = await self._wait_for_turn(channel, info) if info.elastic else None
            with self.clients:
                if late is not None:
                    await channel.send(late)
                elif members := self.directory.members(with_beacons=info.elastic):
                    await self._refer(channel, info, members)
                else:
                    await self._seat(channel, info)
        finally:
            self._moved_on.pop(channel, None)
            self.directory.remove(channel)
            if info.has_moved_on:
                self.directory.notify()

    def _known_ranks(self) -> list[RankInfo]:
        """Of the world that is running, and of any that is forming."""
        if self._for_launchers:
            return []
        rounds = self._rounds.values()
        seated = [each.infos or [seat.info for seat in each.seats] for each in rounds]
        return self.directory.members() or [*self._last_fixed, *chain(*seated)]

    # Elastic worlds

    async def _wait_for_turn(self, channel: Channel, info: RankInfo) -> Refusal | None:
        """Return when the rank can be seated or sent to the members, or with why it is too late."""
        told = None
        while True:
            changed, members = self.directory.changed, self.directory.members()
            running = members[0].run if members else None
            if running is not None and info.run < running:
                return self._left_behind(info, running)
            if running == info.run:
                return None
            if running is None and self.directory.is_current:
                late = self._end_earlier_runs(info)
                if late is not None and late.kind == "over" and self._may_go_on():
                    running = info.run  # Whether a later run follows is not known yet.
                elif late is not None or self._has_seat_for(info):
                    return late
            if told != running:
                await channel.send(Waiting([], told := running))
            await wait_unless_closed(changed, channel)

    def _end_earlier_runs(self, info: RankInfo) -> Refusal | None:
        """No world is running, so a member that has come for a later run shows that all before
        that one are over. Returns the refusal for `info`, if its own is."""
        current = max(self._moved_on.values(), default=0)
        for run, round_ in self._rounds.items():
            if run < current and round_.is_elastic and round_.outcome is None:
                self.behind.update((seat.info.host, seat.info.pid) for seat in round_.seats)
                round_.end(too_late(run, current))
        if info.run < current:
            return self._left_behind(info, current)
        # A rendezvous that stands alone serves the next job, which counts from 0 again.
        serves_one_job = self._has_launcher or self._only_run is not None
        is_retry = info.previous is not None and info.previous.run == info.run
        if serves_one_job and self._has_seen(info.run) and not is_retry:
            return too_late(info.run, None)
        return None

    def _may_go_on(self) -> bool:
        """Whether a launcher's members are all between two runs, as far as it has told."""
        is_ending = self._refusal is not None or any(self._exited.values())
        are_alive = bool(self.entered.keys() - self._exited.keys())
        return self._has_launcher and are_alive and not is_ending

    def _left_behind(self, info: RankInfo, current: int) -> Refusal:
        self.behind.add((info.host, info.pid))
        return too_late(info.run, current)

    def _has_seat_for(self, info: RankInfo) -> bool:
        if self._only_run is not None and (info.run != self._only_run or self._has_seen(info.run)):
            return False  # It calls again when this rendezvous has made way for the next.
        round_ = self._rounds.get(info.run)
        if round_ is None or round_.outcome is not None:
            round_ = self._open_round(info.run)
        # If the world has no room, this is a joiner that has come early.
        return self._refusal_for(info) is not None or not round_.is_full_for(info)

    async def _refer(self, channel: Channel, info: RankInfo, members: list[RankInfo]) -> None:
        self._moved_on.pop(channel, None)
        self._callers.expect(info.token)
        await refer(channel, info, members, at_home=True)
        # Once the joiner is a member it sends its `RankInfo` again, to be named to later ones.
        origin = members[0].origin
        async with self.directory.watching(channel, origin):
            word: RankInfo | Blame | Over = await channel.receive(RankInfo | Over)
            if isinstance(word, RankInfo):
                self._enrol(channel, complete_info(word, word.id, self._own_address, origin))
                word = await channel.receive(Blame | Over)
        if isinstance(word, Over) and origin is not None:
            self.directory.note_end(origin)

    def _enrol(self, channel: Channel, info: RankInfo) -> None:
        assert info.origin is not None
        self._moved_on.pop(channel, None)
        self._last_member = info
        self._vacant.discard(info.rank)
        self.has_met_member.set()
        self.entered[info.host, info.pid] = info.rank
        self.directory.add(channel, Running(info.origin, None, [info]))

    # Forming

    def _open_round(self, run: int) -> Round:
        round_ = Round(self._size, self._beacons, self._exited, self._vacant, self.directory.notify)
        self._forming = [each for each in self._forming if not each.outcome] + [round_]
        self._rounds = {r: each for r, each in self._rounds.items() if not each.outcome}
        self._rounds[run] = round_
        return round_

    async def _seat(self, channel: Channel, info: RankInfo) -> None:
        if trio.current_time() < self._short_until:
            await channel.send(_shortage())
            return
        round_ = self._rounds.get(info.run)
        if round_ is None or round_.infos is not None or round_.outcome is not None:
            round_ = self._open_round(info.run)
        if (refusal := self._refusal_for(info)) is not None:
            await channel.send(refusal)
            return
        seat = round_.admit(info, channel, self._own_address)
        if isinstance(seat, Refusal):
            logger.warning("refused %s: %s", _name(info), seat.text)
            await channel.send(seat)
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._inform, channel, round_, seat)
            if round_.is_later_run and round_.infos is None and len(round_.seats) >= round_.size:
                nursery.start_soon(self._give_up_on_stragglers, round_)
            with suppress(*CHANNEL_ERRORS):
                with self._uninformed:  # A rank that is refused hangs up.
                    await self._follow_start_up(channel, round_, seat)
                await self._follow_world(channel, round_, seat)
            round_.vacate(seat)
            nursery.cancel_scope.cancel()

    async def _give_up_on_stragglers(self, round_: Round) -> None:
        await sleep_awake(_STRAGGLERS, steps=10)
        if round_.infos is None:
            round_.awaits_stragglers = False
            round_.review(self._own_address)

    async def _follow_start_up(self, channel: Channel, round_: Round, seat: Seat) -> None:
        while True:
            message: Connected | Refusal | Heard
            message = await channel.receive(Connected | Refusal | Heard)
            if isinstance(message, Heard):
                return
            if isinstance(message, Refusal):
                round_.end(message)
            elif round_.outcome is None:
                round_.connected(seat)
                if isinstance(round_.outcome, Go):
                    self._note_formed(round_)

    def _note_formed(self, round_: Round) -> None:
        assert round_.infos is not None
        if not round_.is_elastic:
            self._last_fixed = round_.infos
            return
        for seat in sorted(round_.seats, key=lambda seat: seat.rank or 0):
            self._enrol(seat.channel, round_.infos[seat.rank or 0])

    async def _follow_world(self, channel: Channel, round_: Round, seat: Seat) -> None:
        origin = round_.infos[0].origin if round_.infos else None
        word: Blame | Over
        async with self.directory.watching(channel, origin):
            while isinstance(word := await channel.receive(Blame | Over), Blame):
                accuser, blamed = round_.slot_of(seat.rank or 0), round_.slot_of(word.rank)
                if accuser is not None and blamed is not None:
                    self.blames[accuser] = blamed
        if origin is not None:
            self.directory.note_end(origin)

    async def _inform(self, channel: Channel, round_: Round, seat: Seat) -> None:
        introduced = False
        with suppress(*CHANNEL_ERRORS):
            while True:
                changed, news = round_.changed, round_.news(seat, introduced)
                await channel.send(news)
                if news is round_.outcome:
                    return
                introduced = introduced or isinstance(news, Roster)
                await changed.wait()


async def wait_unless_closed(event: trio.Event, channel: Channel) -> None:
    """A rank that waits says nothing, so this raises if it hangs up."""

    async def listen() -> None:
        await channel.stream.receive_some()
        raise EOFError("the connection was closed")

    with ungrouped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            await event.wait()
            nursery.cancel_scope.cancel()


def as_seen_over(channel: Channel, infos: list[RankInfo]) -> list[RankInfo]:
    """The caller reaches those on this host by the address by which it has reached this process."""
    machine, host = SITE.get().machine, own_host(channel.stream)
    return [locate(each, host) if each.machine == machine else each for each in infos]


async def refer(
    channel: Channel, info: RankInfo, members: list[RankInfo], *, at_home: bool = False
) -> None:
    """Answer a process that has arrived at a running elastic world."""
    members = as_seen_over(channel, members)
    run = members[0].run
    if (disagreement := info.disagreement(members[0])) is not None:
        await channel.send(Refusal("config", disagreement))
    elif info.run < run:
        await channel.send(too_late(info.run, run))
    elif info.run > run:
        await channel.send(Waiting([], run))
        await channel.stream.receive_some()  # It calls again when this member's block has ended.
    else:
        await channel.send(Formed(members, at_home))


def _shortage() -> Refusal:
    site = SITE.get()
    who = f"the rendezvous (host {site.host}, pid {site.pid})"
    return Refusal("transport", describe_shortage(who))


def _name(info: RankInfo) -> str:
    return f"pid {info.pid} on host {info.host}"


@asynccontextmanager
async def open_rendezvous(
    bound: BoundListeners,
    size: int,
    key: str,
    job: str | None = None,
    encrypt: bool | None = None,
    *,
    once: bool = False,
    run: int = 0,
    beacons: bool = False,
    callers: Callers | None = None,
    ranks_job: str | None = None,
    trail: Trail | None = None,
) -> AsyncIterator[Rendezvous]:
    """Serve a rendezvous on the listeners in `bound`.

    Args:
        once: Whether it is to close with its first world, which if it is elastic is `run`. It seats
            nobody for the next, so that the ranks keep calling until that one's own answers.
        beacons: Whether an elastic world may have outlived an earlier rendezvous at this address.
        callers: Those of the rank in whose loop it runs.
        ranks_job: Given if launchers meet here: the job of their ranks, or "" if it has no name.
            Members of its elastic world may call, if they have outlived an earlier launcher.
        trail: Where it keeps the members' addresses for the next rendezvous at this address.
    """
    raise_limit()
    callers, only_run = callers or Callers(), run if once else None
    rendezvous = Rendezvous(
        size,
        bound.address,
        only_run=only_run,
        beacons=beacons,
        callers=callers,
        for_launchers=ranks_job is not None,
        trail=trail,
    )
    credentials = Credentials(key, job, encrypt, guest_job=ranks_job)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rendezvous.directory.wait_for_beacons)
        serve = partial(
            serve_authenticated, ranks=size, on_shortage=rendezvous.run_out, callers=callers
        )
        for listener in bound.listeners:
            nursery.start_soon(
                serve,
                listener,
                bound.traits,
                credentials,
                rendezvous.attend,
                rendezvous.accepts_call,
            )
        yield rendezvous
        nursery.cancel_scope.cancel()
