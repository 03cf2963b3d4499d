"""The forming of one world at a rendezvous, without I/O.

A world forms when its `SIZE` seats are taken, one of them by rank 0. A later run of an elastic job
needs neither: it forms as soon as those have come who were members when the previous run ended.
Some of them may have died unnoticed, so with `SIZE` seats taken it waits only briefly for the rest.
"""

import time
from collections.abc import Callable, Container, Mapping

import attrs
import msgspec
import trio

from .._addresses import join_address
from .._channel import Channel
from .._member import name_rank
from .._site import is_simulated
from .dialing import network_address
from .endpoints import EVERYWHERE
from .messages import AGAIN, Go, Origin, Participant, Previous, RankInfo, Refusal, Roster, Waiting

Process = tuple[str, int]  # A host and a pid.


@attrs.define(eq=False)
class Seat:
    info: RankInfo
    rank: int | None
    channel: Channel
    connected: bool = False


class Round:
    """The seats of one world, from the first arrival until all have connected.

    Args:
        beacons: Whether the members of an elastic world are to keep beacons to this rendezvous.
        exited: The processes whose exit a launcher has reported, each with the refusal for a run
            that waits for it, or None if that run may form without it.
        vacant: Each `RANK` whose member is taken to be gone. If it is not, it comes as a joiner.
    """

    def __init__(
        self,
        size: int,
        beacons: bool,
        exited: Mapping[Process, Refusal | None],
        vacant: Container[int | None],
        on_change: Callable[[], None],
    ) -> None:
        self.size = size
        self.seats: list[Seat] = []
        self.infos: list[RankInfo] | None = None  # By rank, once all have come.
        self.outcome: Go | Refusal | None = None
        self.changed = trio.Event()
        self.is_later_run = False
        self.awaits_stragglers = True  # Former members, when `SIZE` seats are taken.
        self._beacons = beacons
        self._exited = exited
        self._vacant = vacant
        self._on_change = on_change

    @property
    def is_elastic(self) -> bool:
        return bool(self.seats) and self.seats[0].info.elastic

    def admit(self, info: RankInfo, channel: Channel, own_address: str) -> Seat | Refusal:
        """`own_address` is the one by which ranks on other hosts reach the rendezvous."""
        if (objection := self._objection(info)) is not None:
            return Refusal("config", objection)
        self.seats.append(seat := Seat(info, info.rank, channel))
        self._note_seats()
        self.review(own_address)
        return seat

    def _objection(self, info: RankInfo) -> str | None:
        # One that has been a member may have come as a joiner, whose rank and size mean nothing.
        is_new = not info.has_moved_on
        if is_new and (info.size not in (None, self.size) or not 0 <= (info.rank or 0) < self.size):
            wrong = f"RANK {info.rank}" if info.size in (None, self.size) else f"SIZE {info.size}"
            return (
                f"NEXUS_TRIO_{wrong} does not fit the world at this rendezvous, which has size "
                f"{self.size}"
            )
        if self.is_full_for(info):
            return f"the world at this rendezvous has its {self.size} ranks"
        for other in self.seats:
            if (disagreement := info.disagreement(other.info)) is not None:
                return disagreement
            if is_new and info.rank is not None and other.rank == info.rank:
                return (
                    f"{name_rank(info.rank, other.info.host, other.info.pid)} is already at this "
                    "rendezvous. Give each process its own NEXUS_TRIO_RANK, and each job its own "
                    "NEXUS_TRIO_RENDEZVOUS."
                )
        return None

    def is_full_for(self, info: RankInfo) -> bool:
        grown = len(info.previous.members) if info.previous and info.has_moved_on else 0
        if self.infos is not None or len(self.seats) >= max(self.size, grown):
            return True
        if self.is_later_run or info.has_moved_on:
            return False
        return info.rank != 0 and sum(seat.rank != 0 for seat in self.seats) == self.size - 1

    def review(self, own_address: str) -> None:
        """Give out the ranks, if all have come."""
        if self.infos is None and self.outcome is None:
            absent = self._absent()
            if refusal := next(filter(None, (self._exited.get(e.process) for e in absent)), None):
                self.end(refusal)
            elif self._is_complete():
                self._give_out_ranks(own_address)
        self._touch()

    def _is_complete(self) -> bool:
        if self.is_later_run:
            grown = len(self._last_epoch().members) if self.awaits_stragglers else 0
            return len(self.seats) >= max(self.size, grown) or not self._awaited()
        # Those that try a run again, having lost its quorum, may be the small side of a partition.
        tried = (len(seat.info.previous.members) for seat in self.seats if seat.info.previous)
        return len(self.seats) == self.size and 2 * self.size > max(tried, default=0)

    def _absent(self) -> list[Participant]:
        """The last members of the previous run that have not come."""
        if not self.is_later_run:
            return []
        present = {seat.info.previous.token for seat in self.seats if seat.info.previous}
        return [each for each in self._last_epoch().members if each.token not in present]

    def _last_epoch(self) -> Previous:
        known = [seat.info.previous for seat in self.seats if seat.info.previous]
        return max(known, key=lambda each: (each.run, each.epoch))

    def _awaited(self) -> list[Participant]:
        absent = [each for each in self._absent() if each.slot not in self._vacant]
        return [each for each in absent if each.process not in self._exited]

    def _give_out_ranks(self, own_address: str) -> None:
        if self.is_later_run:
            for rank, seat in enumerate(sorted(self.seats, key=_seniority)):
                seat.rank = rank
        else:
            free = iter(self._unclaimed())
            for seat in self.seats:
                seat.rank = next(free) if seat.rank is None else seat.rank
        holders = self._holders()
        infos = [
            msgspec.structs.replace(seat.info, needs_state=seat not in holders)
            for seat in sorted(self.seats, key=lambda seat: seat.rank or 0)
        ]
        origin = new_origin(infos[0], self._beacons) if self.is_elastic else None
        self.infos = [
            complete_info(info, rank, own_address, origin) for rank, info in enumerate(infos)
        ]

    def _holders(self) -> list[Seat]:
        """The founders whose state counts. There is at least one, and the others take it."""
        former = {seat: seat.info.previous for seat in self.seats if seat.info.previous}
        if not former:
            return self.seats
        last = self._last_epoch()
        if last.run < self.seats[0].info.run:
            tokens = {each.token for each in last.members}
            return [seat for seat, previous in former.items() if previous.token in tokens]
        # A run that is tried again was broken off, so even one epoch's members may be a step apart.
        latest = [
            s for s, each in former.items() if (each.run, each.epoch) == (last.run, last.epoch)
        ]
        return [min(latest, key=_former_rank)]

    def slot_of(self, rank: int) -> int | None:
        """The launcher's number for a rank of this world, if that is known."""
        if self.is_later_run and self.infos is not None:
            return self.infos[rank].rank if 0 <= rank < len(self.infos) else None
        return rank

    def connected(self, seat: Seat) -> None:
        seat.connected = True
        if self.infos is not None and all(each.connected for each in self.seats):
            self.end(Go())
        self._touch()

    def vacate(self, seat: Seat) -> None:
        if self.infos is None:
            self.seats.remove(seat)
            self._note_seats()
            self._touch()
        elif self.is_later_run:
            self.end(AGAIN)  # It can form without that process.
        elif seat.rank is not None:
            name = name_rank(seat.rank, seat.info.host, seat.info.pid)
            self.end(Refusal("exited", f"{name} has exited", [seat.rank]))

    def end(self, outcome: Go | Refusal) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self._touch()

    def news(self, seat: Seat, introduced: bool) -> msgspec.Struct:
        """The latest that a rank needs to know."""
        if self.outcome is not None:
            return self.outcome
        if self.infos is None and self.is_later_run:
            return Waiting([each.rank for each in self._awaited()])
        if self.infos is None:
            arrived_unranked = sum(each.rank is None for each in self.seats)
            founder = [] if any(each.rank == 0 for each in self.seats) else [0]
            return Waiting(founder + self._unclaimed()[arrived_unranked:])
        if not introduced:
            return Roster(seat.rank or 0, self.infos)
        return Waiting(sorted(each.rank or 0 for each in self.seats if not each.connected))

    def _unclaimed(self) -> list[int]:
        """The ranks for those who have none. Only the founder is rank 0."""
        return sorted(set(range(1, self.size)) - {seat.rank for seat in self.seats})

    def _note_seats(self) -> None:
        self.is_later_run = any(seat.info.has_moved_on for seat in self.seats)

    def _touch(self) -> None:
        self.changed.set()
        self.changed = trio.Event()
        self._on_change()


def _seniority(seat: Seat) -> tuple[bool, bool, int, int]:
    """Members of the previous run come first: by `RANK`, and then in the order that they had."""
    info = seat.info
    return info.previous is None, info.rank is None, info.rank or 0, _former_rank(seat)


def _former_rank(seat: Seat) -> int:
    previous = seat.info.previous
    tokens = [each.token for each in previous.members] if previous else []
    return tokens.index(previous.token) if previous and previous.token in tokens else 0


def new_origin(founder: RankInfo, beacons: bool) -> Origin:
    return Origin(founder.token, trio.current_time() if is_simulated() else time.time(), beacons)


def complete_info(
    info: RankInfo, member_id: int, own_address: str, origin: Origin | None
) -> RankInfo:
    """The `RankInfo` of a member. It fills in the address of a rank that shares this host and
    could not tell it by itself."""

    def fill(address: str) -> str:
        host, port = network_address(address) or ("", 0)
        return join_address(own_address, port) if host == EVERYWHERE else address

    addresses = {name: list(map(fill, each)) for name, each in info.addresses.items()}
    return msgspec.structs.replace(
        info, id=member_id, addresses=addresses, origin=origin, previous=None
    )
