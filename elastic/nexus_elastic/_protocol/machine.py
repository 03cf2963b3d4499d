"""The state machine of one process. The package's docstring has the theory."""

from collections.abc import Iterable
from functools import partial

import attrs
from msgspec.structs import replace

from .agreement import Agreement, Chosen, Cut, Report, Send
from .proposal import Activity, Counts, EpochInfo, Limits, Proposal, Status, propose
from .words import (
    Action,
    Call,
    Changed,
    Doubt,
    Evidence,
    Failure,
    Fate,
    Flood,
    GiveUp,
    Halt,
    Hurry,
    Install,
    Interrupt,
    Message,
    Order,
    Post,
    SetTimer,
    StandAside,
    Timer,
)


@attrs.define
class Attempt:
    """Work that is good for one epoch. It is kept until it is known whether it has committed."""

    order: Order
    epoch: int
    running: bool = True
    interrupted: bool = False
    voted: bool = False
    committed: bool = False
    aborted: bool = False
    awaited: frozenset[int] = frozenset()  # Those for whom it has been waiting long.
    missing: frozenset[int] = frozenset()  # Those for whom it has waited too long.


class Machine:
    """Processes go by their member ids.

    Args:
        manual: Whether a member's failure makes calls raise until the program recovers.
        relayed: Whether members without a link hear of each other through others.
    """

    def __init__(self, me: int, limits: Limits, *, manual: bool, relayed: bool) -> None:
        self.me = me
        self.outbox: list[Action] = []
        self.fate: Fate | None = None
        self.knows_fate = False  # Whether a call has raised it.
        self._manual = manual
        self._relayed = relayed

        # The agreed epoch.
        self.epoch = -1
        self.members: tuple[int, ...] = ()
        self.info = EpochInfo(Counts(), limits)
        self.agreement: Agreement[Status, Proposal] | None = None  # While this is a member.
        self.has_left = False

        # Other processes.
        self.applicants: dict[int, bytes] = {}  # The ticket of each, oldest first.
        self.leavers: frozenset[int] = frozenset()
        self.cut: frozenset[int] = frozenset()  # Those that it has stopped talking to.
        self.noticed: frozenset[int] = frozenset()  # Those of them whose notice has been left.
        self.exited: frozenset[int] = frozenset()
        self.held: frozenset[int] = frozenset()  # Those that it will cut after `Timer.SENIOR`.
        self.has_hesitated = False  # In this epoch.
        self.doubts: frozenset[Doubt] = frozenset()  # Likewise.
        self.accusers: frozenset[int] = frozenset()  # Members that have given this one up.

        # The program.
        self.call: Call | None = None
        self.attempt: Attempt | None = None
        self.counts = Counts()
        self.has_state = False
        self.adopted = -1  # The epoch of its communicator.
        self.roll_called = -1  # The last epoch in which this call has done that.
        self.was_overdue = False  # In an earlier attempt of this call.
        self.due = False  # All members know that a join or a leave is waiting.
        self.has_failures = False  # Since the program last adopted an epoch.
        self.is_behind = False  # It has missed a committed step, and may only end its block.
        self.is_unwinding = False  # An exception has ended its call, and may yet end its block.
        self.is_short_for_long: bool | None = None  # None until this call has waited for joiners.

    # From the network

    def on_epoch(self, number: int, members: tuple[int, ...], info: EpochInfo) -> None:
        """It comes before any message of that epoch."""
        if self.fate or self.has_left:
            return
        was_member, previous, old = self.agreement is not None, self.epoch, self.members or members
        self.epoch, self.members, self.info = number, members, info
        self.agreement, self.has_hesitated, self.doubts = None, False, frozenset()
        self.accusers = self.accusers.intersection(members)
        self.leavers = self.leavers.intersection(members)
        self.applicants = {id_: each for id_, each in self.applicants.items() if id_ not in members}
        if not was_member and self.me not in members:
            return
        self._interrupt()
        if was_member and (number > previous + 1 or self.me not in {*members, *self.info.left}):
            self._halt(Fate.BEHIND if self.me in self.info.behind else Fate.VOTED_OUT)
            return
        self.has_left = self.me not in members
        self.has_state |= number == 0 and self.me not in info.stateless
        if old != members:
            self.has_failures |= not self.info.left.issuperset(set(old).difference(members))
            self.outbox.append(Changed(old, members, self.info.left, self.info.stuck))
        self._catch_up()
        if self.has_left:
            return
        if self.info.stateless.issuperset(members):
            self._halt(Fate.STATE_LOST)
            return
        self.agreement = Agreement(self.me, members, partial(propose, members))
        self._suspect(self.noticed | self.exited)

    def on_message(self, sender: int, epoch: int, message: Message) -> None:
        if self.agreement is None or epoch != self.epoch:
            return
        if isinstance(message, Hurry):
            self._take_part()
        elif isinstance(message, Doubt):
            self._note_doubt(message)
        elif isinstance(message, GiveUp):
            self._halt(Fate.OUTNUMBERED)
        else:
            if isinstance(message, Report) and message.status.missing and not self._missing():
                self.outbox.append(SetTimer(Timer.ANSWER))
            self.agreement.receive(sender, message)
            self._work()

    def on_loss(self, member: int, evidence: Evidence) -> None:
        """It may come several times for one process, as when an exit is proved later."""
        self.applicants.pop(member, None)
        if evidence is Evidence.NOTICE and member in self.members:
            self.accusers |= {member}
        if evidence is Evidence.EXIT:
            self.exited |= {member}
            self._cut(member)
            self._suspect([member])  # The dead need no notice.
        elif self._must_hesitate(member, evidence):
            if not self.held:
                self.outbox.append(SetTimer(Timer.SENIOR))
            self.held |= {member}
            if evidence is Evidence.SILENCE:
                self._note_doubt(Doubt(self.me, member))
        else:
            self._cut(member)

    def _must_hesitate(self, member: int, evidence: Evidence) -> bool:
        """Where frames are relayed, hearsay must be believed, or no new path would be found.

        The two ends of a broken link would then have each other cut off. So the junior end keeps
        quiet for a while, and so does a member that another has given up. If that other one lives,
        its word has spread by then, and nobody listens to this member any more.
        """
        if not self._relayed or self.has_hesitated or evidence is Evidence.HEARSAY:
            return False
        if self.agreement is None or member not in self.members or member in self.cut:
            return False
        is_senior = self.members.index(member) < self.members.index(self.me)
        return is_senior or evidence is Evidence.NOTICE

    def _note_doubt(self, doubt: Doubt) -> None:
        """If two have lost the same member, it is not one link that is broken. So act at once."""
        if doubt not in self.doubts and doubt.doubter not in self.cut:
            self.doubts |= {doubt}
            self.outbox.append(Flood(self.epoch, doubt))
            doubters = {each.doubter for each in self.doubts if each.member == doubt.member}
            if self.me in doubters and len(doubters) > 1:
                self._cut(doubt.member)

    def on_cut(self, member: int) -> None:
        """The notice for that process has been left with this one's host."""
        self.noticed |= {member}
        self._suspect([member])

    def on_applicant(self, member: int, ticket: bytes) -> None:
        if member not in self.members and member not in self.cut:
            self.applicants[member] = ticket

    # From the clock

    def on_timer(self, timer: Timer) -> None:
        """Timers are never stopped, so what this one was for may be over."""
        agreement = self.agreement
        if timer is Timer.SENIOR:
            self.has_hesitated |= bool(self.held)
            for member in sorted(self.held):
                self._cut(member)
        elif timer is Timer.PROOF and agreement is not None and agreement.lacks_quorum:
            others = tuple(each for each in agreement.voters if each != self.me)
            self.outbox.append(Post(others, self.epoch, GiveUp()))
            self._halt(Fate.OUTNUMBERED)
        elif timer is Timer.ANSWER and agreement is not None:
            # Their event loops are blocked. Without a majority, the others can only wait on.
            silent = self._missing().difference(agreement.reports)
            if agreement.is_majority(set(agreement.voters) - silent):
                for member in sorted(silent):
                    self._cut(member)
        elif timer is Timer.UNWINDING:
            self.on_going_on()
        elif timer is Timer.OTHERS and agreement is not None and agreement.status is not None:
            absent = tuple(each for each in agreement.voters if each not in agreement.reports)
            self.outbox.append(Post(absent, self.epoch, Hurry()))
        elif timer is Timer.JOINERS and self.is_short_for_long is not None:
            self.is_short_for_long = True

    # From the program

    def begin(self, call: Call) -> None:
        self.call, self.is_unwinding = call, False

    def request_leave(self, member: int) -> None:
        if member in self.members:
            self.leavers |= {member}

    def cast_vote(self) -> bool:
        """The attempt has its result. Return the bit that this member's vote is to carry."""
        assert self.attempt is not None
        self.attempt.voted = True
        return self.attempt.order is Order.ATTEMPT and self._has_news

    def on_passed(self, news: bool) -> None:
        """Every member has voted, or for a joiner, the state has come."""
        attempt = self.attempt
        assert attempt is not None
        attempt.running = False
        if attempt.interrupted:  # It has reported otherwise, so the agreement decides.
            return
        attempt.committed = self.has_state = True
        if attempt.order is Order.ATTEMPT:
            self.counts = Counts(self.counts.committed + 1, news, self.counts.abandoned)
            self.due = news

    def on_failed(self, failure: Failure) -> None:
        assert self.attempt is not None
        self.attempt.running = False
        self.attempt.aborted = failure is Failure.ABORTED

    def on_blocked(self, awaited: Iterable[int]) -> None:
        """For whom the running attempt has now been waiting for half the timeout, if for anyone."""
        assert self.attempt is not None
        self.attempt.awaited = frozenset(awaited)

    def on_overdue(self, missing: Iterable[int]) -> None:
        """The attempt has waited for these members for the whole timeout, or they for this one."""
        attempt = self.attempt
        assert attempt is not None
        if self.has_state and not attempt.interrupted:  # A joiner must cost no member.
            attempt.missing = frozenset(missing)
            attempt.awaited = frozenset() if self.me in attempt.missing else attempt.missing
            self.outbox.append(SetTimer(Timer.ANSWER))
            self._take_part()

    def abandon(self) -> None:
        """An exception of the program's own, or a cancellation, has ended the call."""
        attempt, call = self.attempt, self.call
        self._end_call()
        if call in (Call.STEP, Call.STEP_WITHOUT_ADMITTING, Call.BOUNDARY):
            self.counts = replace(self.counts, abandoned=self.counts.abandoned + 1)
            self.is_unwinding = True
            self.outbox.append(SetTimer(Timer.UNWINDING))
            if attempt is not None and attempt.order is Order.ATTEMPT:
                self.is_behind |= attempt.committed

    def on_going_on(self) -> None:
        """The program has caught the exception that ended its call."""
        if self.is_unwinding:
            self.is_unwinding = False
            if self._has_abandoned:
                self._take_part()
            self._work()

    # To the program

    def next_order(self) -> Order:
        """What the program's task must do now. After `WAIT`, it is safe to ask at any time."""
        order = self._choose_order()
        if order is Order.ADOPT:
            self.adopted, self.has_failures = self.epoch, False
        elif order in (Order.ATTEMPT, Order.CALL_THE_ROLL, Order.TAKE_STATE):
            self.attempt = Attempt(order, self.epoch)
        elif order is not Order.WAIT:
            self.knows_fate |= order is Order.RAISE_FATE
            self._end_call()
        return order

    @property
    def wants_call(self) -> bool:
        """Whether a change of membership waits for the program to come to a call."""
        is_agreeing = self.agreement is not None and bool(self.agreement.reports)
        has_changed = self.adopted != self.epoch or self.fate is not None
        return self._has_news or self.due or is_agreeing or has_changed

    def givers(self) -> dict[int, int]:
        """The member that sends the state, for each that lacked it when this epoch began."""
        holders = [id_ for id_ in self.members if id_ not in self.info.stateless]
        takers = [id_ for id_ in self.members if id_ in self.info.stateless]
        return {taker: holders[index % len(holders)] for index, taker in enumerate(takers)}

    def _choose_order(self) -> Order:
        if (attempt := self.attempt) is not None:
            # A boundary votes again after a change, since that is a joiner's first vote.
            is_last = self.call is not Call.BOUNDARY or not self.counts.news
            if attempt.committed and attempt.order is Order.ATTEMPT and is_last:
                return Order.RETURN
            if not (attempt.committed or self.fate) and attempt.epoch == self.epoch:
                return self._agree()
            self.was_overdue |= bool(attempt.missing)
            self.attempt = None
        if self.call is Call.END:
            if self.has_left or self.knows_fate or self.fate is Fate.BEHIND:
                return Order.RETURN
            return Order.RAISE_FATE if self.fate else self._agree()
        if self.is_behind:
            self._halt(Fate.BEHIND)
        if self.fate:
            return Order.RAISE_FATE
        if self.has_left:
            return Order.LEAVE if self.adopted == self.epoch else Order.ADOPT
        if self.call is Call.ENTER:
            return self._enter()
        if self.call is Call.RECOVER:
            is_whole = self.cut.isdisjoint(self.members) and not self._has_taken_part
            return self._once_adopted(Order.RETURN) if is_whole else self._agree()
        return self._prepare_attempt()

    def _enter(self) -> Order:
        if self.has_state:
            return self._once_adopted(Order.RETURN)
        return self._agree() if self._has_taken_part else self._once_adopted(Order.TAKE_STATE)

    def _prepare_attempt(self) -> Order:
        assert self.agreement is not None
        if self.agreement.reports or self._has_abandoned:
            return self._agree()
        if self.counts.abandoned < self.info.counts.abandoned:
            self.counts = replace(self.counts, abandoned=self.counts.abandoned + 1)
            return Order.RAISE_DEADLOCK if self.info.deadlocked else Order.RAISE_ABORTED
        if self._manual and self.has_failures:
            return Order.RAISE_MEMBER_FAILED
        is_short = len(self.members) < self.info.limits.min_size
        if (self.due or is_short) and self.roll_called != self.epoch:
            if self.adopted == self.epoch:
                self.roll_called = self.epoch
            return self._once_adopted(Order.CALL_THE_ROLL)
        if self._is_admitting and (self.due or (is_short and self._has_news)):
            return self._agree()
        if self._is_admitting and is_short:
            return self._wait_for_joiners()
        return self._once_adopted(Order.ATTEMPT)

    def _once_adopted(self, order: Order) -> Order:
        return order if self.adopted == self.epoch else Order.ADOPT

    def _agree(self) -> Order:
        self._take_part()
        return Order.WAIT

    def _wait_for_joiners(self) -> Order:
        if self.is_short_for_long:
            self._halt(Fate.TOO_FEW_JOINERS)
            return Order.RAISE_FATE
        if self.is_short_for_long is None:
            self.is_short_for_long = False
            self.outbox.append(SetTimer(Timer.JOINERS))
        return Order.WAIT

    def _end_call(self) -> None:
        self.call = self.attempt = self.is_short_for_long = None
        self.roll_called, self.was_overdue = -1, False

    # The agreement

    @property
    def _has_taken_part(self) -> bool:
        return self.agreement is not None and self.agreement.status is not None

    @property
    def _has_abandoned(self) -> bool:
        """Whether the others have yet to hear of a call that this member has given up."""
        return self.counts.abandoned > self.info.counts.abandoned

    @property
    def _has_news(self) -> bool:
        has_room = len(self.members) < self.info.limits.max_size
        return bool(self.leavers or (self.applicants and has_room))

    @property
    def _is_admitting(self) -> bool:
        return self.call in (Call.STEP, Call.BOUNDARY) and self.attempt is None

    def _missing(self) -> frozenset[int]:
        """Those for whom any voter has waited too long in this epoch."""
        assert self.agreement is not None
        voters, reports = self.agreement.voters, self.agreement.reports
        missing = (reports[each].status.missing for each in voters if each in reports)
        return frozenset[int]().union(*missing).intersection(voters) - {self.me}

    def _cut(self, member: int) -> None:
        self.held -= {member}
        if member not in self.cut:
            self.cut |= {member}
            self.outbox.append(Cut(member))

    def _suspect(self, members: Iterable[int]) -> None:
        if self.agreement is not None:
            for member in sorted(set(self.members).intersection(members)):
                self.agreement.suspect(member, exited=member in self.exited)
            self._work()

    def _must_take_part(self) -> bool:
        """Whether that cannot wait until the program comes to a call."""
        agreement = self.agreement
        if agreement is None or self._has_taken_part:
            return False
        reports = agreement.reports.values()
        if self.is_unwinding and self._has_abandoned:
            return any(each.status.missing for each in reports)  # Or it would be taken for stuck.
        is_urgent = any(each.suspects or each.status.interrupted for each in reports)
        return bool(agreement.suspects or is_urgent or (reports and not self.has_state))

    def _take_part(self) -> None:
        if self.agreement is None or self._has_taken_part:
            return
        if self.call is Call.END or self._has_abandoned:
            self.outbox.append(StandAside(has_ended=self.call is Call.END))
        status = self._status()
        if not (status.interrupted or self.agreement.suspects):
            self.outbox.append(SetTimer(Timer.OTHERS))
        self.agreement.take_part(status)
        self._interrupt()
        self._work()

    def _status(self) -> Status:
        status = Status(
            self.counts,
            self.info.limits,
            has_state=self.has_state,
            activity=self._activity(),
            admitting=self._is_admitting or not self.has_state,
            done=self.call is Call.END,
            leavers=self.leavers,
            applicants=tuple(self.applicants.items())[: len(self.members) + 1],
        )
        if (attempt := self.attempt) is None or attempt.committed or attempt.epoch != self.epoch:
            return status
        return replace(
            status,
            interrupted=True,
            voted=attempt.voted,
            aborted=attempt.aborted,
            missing=attempt.missing,
            is_repeat=self.was_overdue,
            awaited=attempt.awaited,
        )

    def _activity(self) -> Activity:
        if (attempt := self.attempt) is None:
            return Activity.READY if self.call or self._has_abandoned else Activity.ABSENT
        if attempt.awaited and attempt.epoch == self.epoch:
            return Activity.BLOCKED
        is_working = attempt.running and not attempt.voted
        return Activity.ABSENT if is_working or self.me in attempt.missing else Activity.READY

    def _work(self) -> None:
        """Pass on what the agreement asks for."""
        while (agreement := self.agreement) is not None and agreement.outbox:
            self.exited |= agreement.exited
            match agreement.outbox.pop(0):
                case Send(to, message):
                    self.outbox.append(Post(to, self.epoch, message))
                case Cut(member):
                    self._cut(member)
                case Chosen(proposal):
                    self.outbox.append(Install(self.epoch + 1, proposal))
                case _ if self.accusers:  # No quorum, and the accuser's exit would not count.
                    self._halt(Fate.VOTED_OUT)
                case _:
                    self.outbox.append(SetTimer(Timer.PROOF))
        if self._must_take_part():
            self._take_part()

    def _interrupt(self) -> None:
        if self.attempt is not None and not self.attempt.interrupted:
            self.attempt.interrupted = True
            self.outbox.append(Interrupt())

    def _catch_up(self) -> None:
        """Take over from the new epoch how far the calls have come."""
        agreed, own = self.info.counts, self.counts
        self.due = self.info.unsettled
        if not self.has_state:
            self.counts = agreed
        elif agreed.committed > own.committed:
            self.counts = replace(agreed, abandoned=min(own.abandoned, agreed.abandoned))
            if self.attempt is not None and self.attempt.voted:
                self.attempt.committed = True
            else:  # It has abandoned the call since it reported.
                self.is_behind = True

    def _halt(self, fate: Fate) -> None:
        if self.fate is None:
            self.fate, self.agreement = fate, None
            self._interrupt()
            self.outbox.append(Halt(fate))
