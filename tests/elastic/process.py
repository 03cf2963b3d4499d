"""One process for `explorer`: the real `Machine`, between a program and an engine that stand in.

The program takes steps until its history is full, and goes on after a step that has failed. The
history is its state, which joiners get. The engine passes each new roster on to all its peers, and
tells them when a member stands aside or gives up a vote. Neither decides anything.
"""

import copy

import attrs

from nexus_elastic._protocol.agreement import Cut
from nexus_elastic._protocol.proposal import Limits
from nexus_elastic._protocol.words import (
    Call,
    Failure,
    Flood,
    Halt,
    Install,
    Order,
    Post,
    SetTimer,
    StandAside,
)

FAILED = "failed"
LIMITS = Limits(1, 8)

_IN_AN_ATTEMPT = ("working", "voting", "taking")


class Process:
    """It is changed only while it is a fresh copy, so that runs can share it."""

    def __init__(self, model, me):
        self.model, self.me = model, me
        self.machine = model.machine(me, LIMITS, manual=model.manual, relayed=model.relayed)
        self.end = None
        self.posts, self.choices = {}, []  # What the latest event has made it do.

        # The engine
        self.roster = -1
        self.timers = frozenset()
        self.troubles = frozenset()  # Epochs whose votes may fail, each with how.
        self.offer = None  # An epoch, and the state that has come in it.

        # The program
        self.place = "outside"
        self.next_call = Call.ENTER
        self.history = ()
        self.view = (-1, ())  # The adopted epoch, and its members.
        self.takers = ()
        self.votes = ()  # All that it has cast: the epoch, the order, the call, and the bit.

    def key(self):
        if self.end:
            history = self.history if self.end in ("finished", "left") else None
            return self.me, self.end, self.machine.noticed, self.votes, history
        machine = dict(vars(self.machine), outbox=None, applicants=tuple(self.machine.applicants))
        if (attempt := self.machine.attempt) is not None:
            machine["attempt"] = attrs.astuple(attempt, recurse=False)
        if (agreement := self.machine.agreement) is not None:
            # Only the voters' reports are ever looked at.
            reports = frozenset(r for r in agreement.reports.items() if r[0] in agreement.voters)
            fields = dict(vars(agreement), reports=reports, outbox=None, _decide=None)
            machine["agreement"] = tuple(fields.values())
        own = dict(vars(self), model=None, posts=None, choices=None)
        return tuple((own | {"machine": tuple(machine.values())}).values())

    def after(self, event):
        process = copy.copy(self)
        process.posts, process.choices = {}, []
        machine = process.machine = copy.copy(self.machine)
        machine.outbox, machine.applicants = [], dict(machine.applicants)
        machine.attempt = copy.copy(machine.attempt)
        if machine.agreement is not None:
            agreement = machine.agreement = copy.copy(machine.agreement)
            agreement.outbox, agreement.reports = [], dict(agreement.reports)
        getattr(process, event[0])(*event[1:])
        process._act()
        if process.place == "waiting" and not _is_agreeing(machine, self.machine.epoch):
            process.place = "woken"
        return process

    # What can happen to it

    def own_events(self, processes):
        machine = self.machine
        for member in sorted(machine.cut - machine.noticed - machine.exited):
            yield "leave_notice", member
        if self.place == "outside" and (self.me in machine.members or machine.adopted >= 0):
            yield ("begin",)
        elif self.place == "woken":
            yield ("wake",)
        elif self.place == "holding":
            others = [processes[each] for each in machine.members if each != self.me]
            busy = (
                each for each in others if not each.end and each.place not in ("stuck", "taking")
            )
            if all(len(each.history) >= len(self.history) for each in busy):
                yield ("begin",)
        elif self.place in _IN_AN_ATTEMPT:
            yield from self._ends_of_attempt(processes)

    def _ends_of_attempt(self, processes):
        epoch = self.view[0]
        if self.machine.attempt.interrupted:
            yield "fail", Failure.INTERRUPTED
        elif self.place == "working":
            yield ("vote",)
        if self.place == "taking" and self.offer and self.offer[0] == epoch:
            yield ("take",)
        if self.place == "voting" and None not in (ballots := self._ballots(processes).values()):
            yield "pass_vote", frozenset(ballots)
        if self.place != "working":
            yield from (("fail", how) for how in Failure if (epoch, how) in self.troubles)

    def _ballots(self, processes):
        """Each member's part in the vote that this one is in, or None."""
        epoch, members = self.view
        number = sum(vote[0] == epoch for vote in self.votes) - 1
        casts = {id_: [v for v in processes[id_].votes if v[0] == epoch] for id_ in members}
        return {id_: each[number] if number < len(each) else None for id_, each in casts.items()}

    def awaited(self, processes):
        if self.place != "voting" or self.machine.attempt.interrupted:
            return None
        return frozenset(id_ for id_, vote in self._ballots(processes).items() if vote is None)

    def would_welcome(self, joiner):
        machine = self.machine
        return machine.agreement and joiner not in (*machine.members, *machine.applicants)

    def may(self, fault):
        is_stepping = self.next_call is Call.STEP and len(self.history) < self.model.steps
        if fault == "cancel":
            return is_stepping and self.machine.call is Call.STEP and self.place != "stuck"
        if fault == "stuck":
            return is_stepping and self.place in ("outside", "working")
        if fault == "leave":
            return is_stepping and self.place == "outside"
        return fault in ("crash", "power") or self.place == "working"

    def heeded(self, events):
        """What it would ignore is dropped at once, which spares many states."""

        def matters(_, sender, epoch, kind, *rest):
            is_current = epoch >= self.roster + (kind == "roster")
            return is_current and sender not in self.machine.cut

        return () if self.end else tuple(each for each in events if matters(*each))

    # The engine's events

    def install(self, number, members, info):
        if number and self.me in (*self.machine.members, *members):
            self._post(range(self.model.size), number, "roster", members, info)
        self.roster = number
        self.machine.on_epoch(number, members, info)

    def receive(self, sender, epoch, kind, *content):
        if kind == "roster":
            self.install(epoch, *content)
        elif kind == "control":
            self.machine.on_message(sender, epoch, *content)
        elif kind == "state":
            self.offer = (epoch, *content)
        else:
            self.troubles |= {(epoch, *content)}

    def lose(self, member, evidence):
        self.machine.on_loss(member, evidence)

    def leave_notice(self, member):
        self.machine.on_cut(member)

    def apply(self, joiner):
        self.machine.on_applicant(joiner, b"")

    def timer(self, timer):
        self.timers -= {timer}
        self.machine.on_timer(timer)

    def _act(self):
        while self.machine.outbox and not self.end:
            match self.machine.outbox.pop(0):
                case Post(to, epoch, message):
                    self._post(to, epoch, "control", message)
                case Flood(epoch, message):
                    self._post(self.machine.members, epoch, "control", message)
                case Install(number, proposal):
                    self.choices.append((number, proposal))
                    self.install(number, proposal.members, proposal.info)
                case StandAside(has_ended):
                    how = Failure.INTERRUPTED if has_ended else Failure.ABORTED
                    self._post(self.machine.members, self.roster, "trouble", how)
                case SetTimer(timer):
                    self.timers |= {timer}
                case Halt(fate):
                    self.end = fate.name.lower()
                case Cut(member) if member in self.machine.exited:
                    self.machine.on_cut(member)

    def _post(self, others, epoch, *content):
        for other in others:
            if other != self.me and other not in self.machine.cut:
                self.posts.setdefault(other, []).append(("receive", self.me, epoch, *content))

    # The program's events

    def begin(self):
        is_over = self.next_call is Call.STEP and len(self.history) >= self.model.steps
        self.machine.begin(Call.END if is_over else self.next_call)
        self.wake()

    def wake(self):
        machine, call = self.machine, self.machine.call
        while (order := machine.next_order()) is Order.ADOPT:
            self.view = (machine.epoch, machine.members)
            self.takers = tuple(each for each, id_ in machine.givers().items() if id_ == self.me)
        self.place = "outside"
        if order is Order.WAIT:
            self.place = "waiting"
        elif order is Order.TAKE_STATE:
            self.place = "taking"
        elif order in (Order.ATTEMPT, Order.CALL_THE_ROLL):
            self._post(self.takers, self.view[0], "state", self.history)
            self.place, self.takers = "working", ()
            if order is Order.CALL_THE_ROLL:
                self.vote()
        elif order is Order.LEAVE:
            self.end = "left"
        elif order is Order.RAISE_MEMBER_FAILED:
            self.next_call = Call.RECOVER
        elif call is Call.END:
            self.end = "finished"
        elif order is not Order.RAISE_FATE:
            self.next_call = Call.STEP
            if call is Call.STEP:
                self.history += (self.view[1] if order is Order.RETURN else FAILED,)

    def vote(self):
        order, news = self.machine.attempt.order, self.machine.cast_vote()
        self.votes += ((self.view[0], order, self.history, news),)
        self.place = "voting"

    def pass_vote(self, ballots):
        assert len({each[:3] for each in ballots}) == 1, f"these have paired up: {set(ballots)}"
        self.machine.on_passed(any(each[3] for each in ballots))
        self.wake()

    def take(self):
        if not self.machine.attempt.interrupted:
            self.history = self.offer[1]
        self.machine.on_passed(False)
        self.wake()

    def fail(self, how):
        self.machine.on_failed(how)
        self.wake()

    def overdue(self, missing):
        self.machine.on_failed(Failure.INTERRUPTED)
        self.machine.on_overdue(missing)
        self.wake()

    def suffer(self, fault):
        if fault in ("crash", "power", "raise"):
            self.end = fault
        elif fault == "stuck":
            self.place = "stuck"
        elif fault == "leave":
            self.machine.request_leave(self.me)
        else:
            if self.place == "voting" or fault == "wait":
                self._post(self.view[1], self.view[0], "trouble", Failure.ABORTED)
            self.machine.abandon()
            self.history += (FAILED,)
            self.place = "holding" if fault == "wait" else "outside"


def _is_agreeing(machine, epoch):
    """Then its program has nothing to wake for."""
    return machine.epoch == epoch and machine.agreement and machine.agreement.status
