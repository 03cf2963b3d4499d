"""Explores every run of the real `Agreement` in a small group, over as many epochs as it takes.

    python tests/elastic/explorer.py 4 link crash    # 4 members, a broken link and a crash

Around the state machine stands a model of what `Membership` and the engine do for it:

- Messages between two members keep their order, and take any time.
- A `Cut` stops the talk at once. The notice and the call of `suspect` follow at any later time.
- A member may learn of a loss at any time after it, and then drops what it has not read. So what a
  member sent before it crashed may or may not arrive.
- The end of a lifeline is an exit only if no notice is on it.
- Whoever learns the next membership passes it on, and starts that epoch with the losses it knows.
- A member that finds no quorum, or a membership without itself, exits.

Equal states are explored once, and each member's answer to an event is worked out once.
"""

import copy
import itertools
import sys
from typing import NamedTuple

import attrs

from nexus_elastic._agreement import Agreement, Chosen, Cut, Send

FAULTS = {
    "crash": "a member is killed, and its lifelines close",
    "power": "a member's host goes silent",
    "suspicion": "a member gives up another that is well",
    "link": "one link carries nothing more, and each end finds out by itself",
    "partition": "all links between two sides break",
}


class Violation(Exception):
    """Its text is the run that leads to it."""


class SplitBrain(Violation):
    pass


class Hang(Violation):
    pass


class Roster(NamedTuple):
    members: tuple


class Member:
    """One process. It is changed only while it is a fresh copy, so that runs can share it."""

    def __init__(self, model, me):
        self.model, self.me = model, me
        self.epoch, self.members, self.agreement = -1, (), None
        self.cut = frozenset()  # Those that it no longer talks to.
        self.lost = frozenset()  # Those of them that it has reported to the agreement.
        self.exited = frozenset()  # Those of them that it has left no notice.
        self.end = None
        self.posts, self.choices = [], []  # What the latest event has made it do.

    def key(self):
        if self.end:
            return self.me, self.end, self.end != "power" and self.lost - self.exited
        fields = dict(vars(self.agreement)) if self.agreement else {}
        if fields:
            # Only the voters' reports are ever looked at.
            reports = fields["reports"].items()
            fields["reports"] = frozenset(r for r in reports if r[0] not in fields["suspects"])
            del fields["outbox"], fields["_decide"]
        return self.me, self.epoch, self.cut, self.lost, self.exited, *fields.values()

    def after(self, event):
        member = copy.copy(self)
        member.posts, member.choices = [], []
        if self.agreement:
            member.agreement = copy.copy(self.agreement)
            member.agreement.outbox, member.agreement.reports = [], dict(self.agreement.reports)
        getattr(member, event[0])(*event[1:])
        member._work()
        return member

    @property
    def is_idle(self):
        return self.agreement is None or self.agreement.status is None

    @property
    def takes_its_time(self):
        return self.model.asked and self.epoch == 0

    # Events

    def take_part(self):
        self.agreement.take_part("status")

    def receive(self, sender, epoch, message):
        if isinstance(message, Roster):
            self.install(epoch, message.members)
        else:
            assert epoch == self.epoch
            self.agreement.receive(sender, message)

    def lose(self, other, exited):
        self.cut |= {other}
        self.lost |= {other}
        self.exited |= {other} if exited else set()
        if self.agreement and other in self.members:
            self.agreement.suspect(other, exited=exited)

    def stop(self, how):
        self.end = how

    def install(self, epoch, members):
        was_member, self.epoch, self.members = self.agreement is not None, epoch, members
        if was_member or self.me in members:
            self._post(range(self.model.size), Roster(members))
        if self.me in members:
            self.agreement = self.model.machine(self.me, members, self._decide())
            for other in sorted(self.lost.intersection(members)):
                self.agreement.suspect(other, exited=other in self.exited)
        elif was_member:
            self.end = "voted out"

    def _decide(self):
        joiners = self.model.joiners if self.epoch == 0 else ()
        return lambda statuses: (*statuses, *joiners)

    def _work(self):
        while not self.end and (agreement := self.agreement):
            if agreement.outbox:
                self._do(agreement.outbox.pop(0))
            elif (
                self.is_idle
                and not self.takes_its_time
                and (agreement.suspects or agreement.reports)
            ):
                self.take_part()
            else:
                return

    def _do(self, order):
        if isinstance(order, Send):
            self._post(order.to, order.message)
        elif isinstance(order, Cut):
            if order.member in self.agreement.exited and order.member not in self.cut:
                self.lose(order.member, True)
            self.cut |= {order.member}
        elif isinstance(order, Chosen):
            self.choices.append((self.epoch + 1, order.value))
            self.install(self.epoch + 1, order.value)
        else:
            self.end = "no quorum"

    def _post(self, others, message):
        for other in others:
            if other != self.me and other not in self.cut:
                self.posts.append((other, ("receive", self.me, self.epoch, message)))


class State(NamedTuple):
    members: tuple  # Of `Member`. Equal ones are the same object.
    wires: tuple  # For each receiver and sender, the numbers of the events on their way.
    broken: frozenset  # Of pairs.
    faults: tuple  # The kinds that may still happen.
    history: frozenset  # Every epoch that anyone has chosen, with its members.


@attrs.frozen
class Outcome:
    """A state in which nothing more happens, unless a fault does."""

    survivors: tuple
    broken: frozenset
    ends: tuple


@attrs.define
class Model:
    """With `asked`, the founders agree on a first epoch even if nothing fails, and each takes part
    when it likes. Otherwise a member takes part when it suspects another or hears a report."""

    founders: int
    joiners: tuple = ()  # Linked to all from the start, and admitted by the first agreement.
    asked: bool = False
    machine: type = Agreement
    notices: bool = True
    states: int = attrs.field(default=0, init=False)
    _members: dict = attrs.field(factory=dict, init=False)
    _events: list = attrs.field(factory=list, init=False)
    _numbers: dict = attrs.field(factory=dict, init=False)
    _answers: dict = attrs.field(factory=dict, init=False)

    @property
    def size(self):
        return self.founders + len(self.joiners)

    def start(self, *faults):
        first = ("install", 0, tuple(range(self.founders)))
        members = tuple(self._share(Member(self, me).after(first)) for me in range(self.size))
        wires = (((),) * self.size,) * self.size
        return State(members, wires, frozenset(), tuple(sorted(faults)), frozenset())

    def explore(self, start):
        """Return the outcomes of all runs from `start`, or raise a `Violation`."""
        outcomes, seen, path = set(), {start}, {}

        def visit(state):
            moves = list(self.moves(state))
            if not moves:
                outcomes.add(self._outcome(state))
            for move in itertools.chain(moves, self._faults(state)):
                path[state] = move
                following = self.apply(state, *move)
                if following not in seen:
                    seen.add(following)
                    visit(following)
                elif following in path:
                    raise Hang("the run can go round for ever")
            path.pop(state, None)

        try:
            visit(start)
        except Violation as violation:
            steps = [self._describe(*move) for move in path.values()]
            raise type(violation)("\n".join([str(violation), *steps])) from None
        finally:
            self.states = len(seen)
        return outcomes

    def moves(self, state):
        """What is bound to happen in the end, unless something else comes first."""
        for me, member in enumerate(state.members):
            if member.end:
                continue
            if member.agreement and member.is_idle and member.takes_its_time:
                yield me, self.number("take_part")
            for other, peer in enumerate(state.members):
                if other == me or other in member.lost:
                    continue
                if wire := state.wires[me][other]:
                    yield me, wire[0]
                has_notice = self.notices and me in peer.lost and me not in peer.exited
                is_cut = other in member.cut
                if is_cut or has_notice or peer.end == "power" or (me, other) in state.broken:
                    yield me, self.number("lose", other, False)
                if peer.end and peer.end != "power" and not (has_notice or is_cut):
                    yield me, self.number("lose", other, True)

    def _faults(self, state):
        living = [member.me for member in state.members if not member.end]
        for kind in dict.fromkeys(state.faults):
            if kind in ("crash", "power"):
                yield from ((me, self.number("stop", kind), kind) for me in living)
            elif kind == "suspicion":
                for me, other in itertools.permutations(living, 2):
                    if other not in state.members[me].cut:
                        yield me, self.number("lose", other, False), kind
            elif kind == "link":
                for pair in itertools.combinations(living, 2):
                    yield None, _between(pair[:1], pair[1:]), kind
            else:
                for size in range(1, len(living)):
                    for side in itertools.combinations(living[1:], size):
                        yield None, _between(side, set(living).difference(side)), kind

    def apply(self, state, me, event, fault=None):
        members, wires, broken, faults, history = state
        if fault:
            index = faults.index(fault)
            faults = faults[:index] + faults[index + 1 :]
        if me is None:
            return State(members, wires, broken | event, faults, history)

        before = members[me]
        member, posts, choices = self._answers.get((before, event)) or self._answer(before, event)
        members = (*members[:me], member, *members[me + 1 :])
        wires = list(wires)
        inbox = list(wires[me])
        if (what := self._events[event])[0] == "receive":
            inbox[what[1]] = inbox[what[1]][1:]
        if member.end or member.epoch != before.epoch or member.cut != before.cut:
            inbox = [self._heeded(member, wire) for wire in inbox]
        wires[me] = tuple(inbox)
        for other, events in posts:
            if (me, other) not in broken and (heeded := self._heeded(members[other], events)):
                row = wires[other]
                wires[other] = (*row[:me], row[me] + heeded, *row[me + 1 :])
        for epoch, value in choices:
            if (rival := dict(history).get(epoch, value)) != value:
                raise SplitBrain(f"epoch {epoch} is both {rival} and {value}")
            history |= {(epoch, value)}
        return State(members, tuple(wires), broken, faults, history)

    def number(self, *event):
        if event not in self._numbers:
            self._numbers[event] = len(self._events)
            self._events.append(event)
        return self._numbers[event]

    def _answer(self, before, event):
        member = before.after(self._events[event])
        posts = {}
        for other, each in member.posts:
            posts[other] = (*posts.get(other, ()), self.number(*each))
        answer = self._share(member), list(posts.items()), member.choices
        self._answers[before, event] = answer
        return answer

    def _share(self, member):
        return self._members.setdefault(member.key(), member)

    def _heeded(self, member, wire):
        """What the receiver would ignore is dropped at once, which spares many states."""

        def matters(_, sender, epoch, message):
            is_current = epoch >= member.epoch + isinstance(message, Roster)
            return is_current and sender not in member.cut

        return () if member.end else tuple(each for each in wire if matters(*self._events[each]))

    def _outcome(self, state):
        living = [member for member in state.members if member.agreement and not member.end]
        survivors = tuple(member.me for member in living)
        for member in living:
            if not member.is_idle or member.members != survivors:
                raise Hang(f"{member.me} waits for ever in epoch {member.epoch}")
        return Outcome(survivors, state.broken, tuple(member.end for member in state.members))

    def _describe(self, me, event, fault=None):
        what = sorted(event) if me is None else f"{me}: {self._events[event]}"
        return f"  {fault}! {what}" if fault else f"  {what}"


def _between(side, other_side):
    pairs = list(itertools.product(side, other_side))
    return frozenset(pairs + [pair[::-1] for pair in pairs])


if __name__ == "__main__":
    size, *words = sys.argv[1:]
    model = Model(int(size), asked="asked" in words)
    faults = [word for word in words if word != "asked"]
    if unknown := set(faults).difference(FAULTS):
        sys.exit(f"{min(unknown)} is neither 'asked' nor a fault: {', '.join(FAULTS)}")
    survivors = sorted({each.survivors for each in model.explore(model.start(*faults))})
    print(f"{model.states:,} states, no split brain, no hang. Survivors: {survivors}")
