"""Agrees on what follows one epoch. This is single-decree Paxos, with no I/O and no clock.

A *ballot* is a set of suspects, and its *voters* are all the other members. The most senior voter,
who has the lowest rank, leads it. A member's suspects only grow, and it is always in the ballot
that they make. So nobody has to pick ballot numbers, and no two leaders can duel.

    Report    to all voters   Paxos's promise: "these are my suspects, and this I have accepted"
    Accept    from the leader, once every voter has reported that very ballot
    Accepted  to the leader, from a voter that is still in that ballot

A value is chosen when every voter has accepted it. A leader proposes only if the ballot has a
*quorum*: its voters are a majority, or half with the most senior member, or all the suspects have
exited.

Why at most one value is chosen
-------------------------------

Before a member suspects another, it stops talking to it, and leaves a notice with its own host. A
member has *exited* only in the eyes of one who has it from that host that it has ended, with no
notice for the one who asks; and of those who hear that from a member whom they do not suspect.

1. Any two ballots that get as far as a proposal share a voter. If both have a majority, or half
   with the same member in it, that is arithmetic. Otherwise say that all suspects of ballot B have
   exited, and that the voters of A are among them. Take the first time that anyone outside A's
   voters learnt of the exit of one of them, v. It did not have that from v's host, since v had
   reported A, and so had left a notice. So it heard it from a voter w of A. But w's report of A
   does not suspect v, so w learnt of the exit after that, when it talked to no outsider any more.

2. That voter has been in both ballots, so one contains the other. Proposals are thus in a line.

3. The rest is Paxos. Let a value be chosen in A, and let B be a later ballot. B's voters are among
   A's, so each accepted the value before it reported B. B's leader proposes the value of the latest
   ballot in its reports, which by induction is the same.

Why it ends
-----------

Suspects grow until all voters have the same. An exit is believed from anyone. Other accusations go
through the leader: it believes a member that is senior to the accused, and the voters believe it.
An accused that lives finds itself cut off and accuses back, so every quarrel reaches the leader
from its senior side.

A broken link between two members thus costs only the junior one. That one goes on to accuse all who
cut it off, but by then the leader no longer listens to it, and nobody else ever did.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic, TypeVar

import attrs
import msgspec

Status = TypeVar("Status")  # What a member brings to the decision.
Value = TypeVar("Value")

Ballot = frozenset[int]


class Report(msgspec.Struct, Generic[Status, Value], frozen=True, tag=True):
    suspects: Ballot
    exited: frozenset[int]
    status: Status
    accepted: tuple[Ballot, Value] | None


class Accept(msgspec.Struct, Generic[Value], frozen=True, tag=True):
    ballot: Ballot
    value: Value


class Accepted(msgspec.Struct, frozen=True, tag=True):
    ballot: Ballot


@attrs.frozen
class Send(Generic[Status, Value]):
    to: tuple[int, ...]
    message: Report[Status, Value] | Accept[Value] | Accepted


@attrs.frozen
class Cut:
    """Stop talking to this member, and leave the notice. Only then may it be suspected."""

    member: int


@attrs.frozen
class Chosen(Generic[Value]):
    """Tell everyone. Each who hears it passes it on."""

    value: Value


@attrs.frozen
class NoQuorum:
    """This member and all that it can reach are too few, unless more exits are proved."""


class Agreement(Generic[Status, Value]):
    """One member's part. Each method leaves what is to be done in `outbox`.

    Messages between two members must keep their order.
    """

    def __init__(
        self, me: int, members: Sequence[int], decide: Callable[[Mapping[int, Status]], Value]
    ) -> None:
        self.me = me
        self.members = tuple(members)  # By seniority.
        self.outbox: list[Send[Status, Value] | Cut | Chosen[Value] | NoQuorum] = []
        self.suspects: Ballot = frozenset()
        self.exited: frozenset[int] = frozenset()
        self.status: Status | None = None
        self.accepted: tuple[Ballot, Value] | None = None
        self.reports: dict[int, Report[Status, Value]] = {}  # The latest from each.
        self.votes: frozenset[int] | None = None  # Once it has proposed in its present ballot.
        self.lacks_quorum = False
        self.is_over = False
        self._decide = decide

    @property
    def voters(self) -> tuple[int, ...]:
        return tuple(member for member in self.members if member not in self.suspects)

    def take_part(self, status: Status) -> None:
        """Until this is called the member only listens. Its status cannot change afterwards."""
        if self.status is None and not self.is_over:
            self.status = status
            self._report()

    def suspect(self, member: int, *, exited: bool) -> None:
        self._grow(frozenset([member]), frozenset([member] if exited else []))

    def receive(
        self, sender: int, message: Report[Status, Value] | Accept[Value] | Accepted
    ) -> None:
        if self.is_over or sender in self.suspects:
            return
        if isinstance(message, Report):
            self._on_report(sender, message)
        elif message.ballot != self.suspects:
            return
        elif isinstance(message, Accept):
            self.accepted = (message.ballot, message.value)
            self.outbox.append(Send((sender,), Accepted(message.ballot)))
        else:
            self._count(sender)

    def has_quorum(self) -> bool:
        return self.is_majority(self.voters) or self.suspects <= self.exited

    def is_majority(self, some: Collection[int]) -> bool:
        """The most senior member breaks a tie."""
        return 2 * len(some) + (self.members[0] in some) > len(self.members)

    def _on_report(self, sender: int, report: Report[Status, Value]) -> None:
        self.reports[sender] = report
        self.outbox += map(Cut, sorted(report.exited - self.suspects))
        self._grow(report.exited, report.exited)  # The dead need no notice.

    def _grow(self, suspects: frozenset[int], exited: frozenset[int]) -> None:
        if self.is_over:
            return
        is_new_ballot = not suspects <= self.suspects
        is_wanted_proof = not exited <= self.exited and not self.is_majority(self.voters)
        self.suspects |= suspects
        self.exited |= exited
        self.outbox += map(Cut, sorted(self._accused() - self.suspects))
        if is_new_ballot:
            self.votes, self.lacks_quorum = None, False
        if is_new_ballot or is_wanted_proof:
            self._report()
        else:
            self._advance()

    def _accused(self) -> set[int]:
        """Those whom this member gives up on another's word. A new leader makes old words count."""
        leader, *others = voters = self.voters
        if leader != self.me:
            return set(self.reports[leader].suspects if leader in self.reports else ())
        accused: set[int] = set()
        for voter in others:
            if voter in self.reports and voter not in accused:
                accused |= self.reports[voter].suspects.intersection(voters[voters.index(voter) :])
        return accused

    def _report(self) -> None:
        if self.status is not None:
            report = Report(self.suspects, self.exited, self.status, self.accepted)
            self.reports[self.me] = report
            self._send_to_voters(report)
            self._advance()

    def _advance(self) -> None:
        voters = self.voters
        reports = {each: self.reports[each] for each in voters if each in self.reports}
        if len(reports) < len(voters) or self.votes is not None:
            return
        if any(report.suspects != self.suspects for report in reports.values()):
            return
        lacked, self.lacks_quorum = self.lacks_quorum, not self.has_quorum()
        if self.lacks_quorum:
            self.outbox += [] if lacked else [NoQuorum()]
        elif voters[0] == self.me:
            self._propose(reports)

    def _propose(self, reports: Mapping[int, Report[Status, Value]]) -> None:
        if earlier := [report.accepted for report in reports.values() if report.accepted]:
            value = max(earlier, key=lambda accepted: len(accepted[0]))[1]
        else:
            value = self._decide({voter: report.status for voter, report in reports.items()})
        self.accepted, self.votes = (self.suspects, value), frozenset()
        self._send_to_voters(Accept(self.suspects, value))
        self._count(self.me)

    def _count(self, voter: int) -> None:
        assert self.votes is not None and self.accepted is not None
        self.votes |= {voter}
        if len(self.votes) == len(self.voters):
            self.is_over = True
            self.outbox.append(Chosen(self.accepted[1]))

    def _send_to_voters(self, message: Report[Status, Value] | Accept[Value]) -> None:
        self.outbox.append(Send(tuple(each for each in self.voters if each != self.me), message))
