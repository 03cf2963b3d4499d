"""Explores the runs of the real `Machine` in a small group, each member with a program of steps.

    python tests/elastic/explorer.py 4 close crash --delays 1

`process.py` has what stands in for one member's program and engine. Here is what lies between:

- Messages between two processes keep their order, and take any time.
- A process may learn of a loss at any time after it, and then drops what it has not read. So what a
  member sent before it crashed may or may not arrive.
- An exit is proved only to those whom the dead process's host can tell, and only if it has left no
  notice for them. The others, and before the proof all of them, see a connection close.
- A vote may pass on a member at any time after all have cast it.
- Timers and timeouts run out only when nothing else can happen, unless the fault `haste` strikes.

Faults strike at every point of every run. With `delays`, a run leaves the usual order of events at
most so many times, and otherwise all orders are tried. Equal states are explored once.
"""

import argparse
import itertools
import random
from typing import NamedTuple

import attrs

from nexus_elastic._protocol.machine import Machine
from nexus_elastic._protocol.proposal import Counts, EpochInfo
from nexus_elastic._protocol.words import Evidence, Timer

if __package__:
    from .process import FAILED, LIMITS, Process
else:
    from process import FAILED, LIMITS, Process

FAULTS = {
    "crash": "a process is killed",
    "power": "its host goes silent",
    "suspicion": "it gives up another that is well",
    "close": "the connections between two processes close, and each finds out by itself",
    "partition": "all connections between two sides break",
    "raise": "a step's function raises, and the exception ends the block",
    "catch": "a step's function raises, and the program goes on to its next step",
    "wait": "one of its collectives raises, and the program waits until the others have heard",
    "cancel": "a call is cancelled at any point, and the program goes on",
    "stuck": "a program hangs in its own code",
    "leave": "a member asks to leave",
    "haste": "a timer or a timeout runs out while others are still at work",
}
_SHORT_TIMERS = (Timer.SENIOR, Timer.PROOF, Timer.ANSWER)


class Violation(Exception):
    """Its text is the run that leads to it."""


class SplitBrain(Violation):
    pass


class WrongStep(Violation):
    pass


class Hang(Violation):
    pass


class State(NamedTuple):
    processes: tuple  # Equal ones are the same object.
    wires: tuple  # For each receiver and sender, the events on their way.
    broken: frozenset  # Of pairs.
    faults: tuple  # The kinds that may still happen.
    epochs: frozenset  # Every one that anyone has chosen, with its proposal.


class Outcome(NamedTuple):
    """A state in which nothing more happens."""

    finishers: tuple  # Those whose programs have come to their end.
    history: tuple  # For each call, `FAILED` or the members who committed it.
    ends: tuple
    broken: frozenset


@attrs.define
class Model:
    founders: int
    joiners: int = 0  # They are linked to all from the start.
    steps: int = 1
    hosts: str | None = None  # A letter for each process. By default launchers prove every exit.
    manual: bool = False
    relayed: bool = False
    machine: type = Machine
    notices: bool = True
    stale: int = 0  # How many of the founders must take the state from the others.
    states: int = attrs.field(default=0, init=False)
    _shared: dict = attrs.field(factory=dict, init=False)
    _answers: dict = attrs.field(factory=dict, init=False)

    @property
    def size(self):
        return self.founders + self.joiners

    def start(self, *faults):
        info = EpochInfo(Counts(), LIMITS, frozenset(range(self.stale)))
        first = ("install", 0, tuple(range(self.founders)), info)
        processes = tuple(self._answer(Process(self, me), first)[0] for me in range(self.size))
        wires = (((),) * self.size,) * self.size
        return State(processes, wires, frozenset(), tuple(sorted(faults)), frozenset())

    def explore(self, start, delays=None):
        """Return the outcomes of all runs from `start`, or raise a `Violation`."""
        outcomes, seen, path = set(), {}, {}

        def visit(state, budget):
            if state in path:
                raise Hang("the run can go round for ever")
            if seen.get(state, -1) >= budget:
                return
            seen[state] = budget
            if not (moves := self.moves(state)):
                outcomes.add(self._outcome(state))
            cost = 0 if delays is None else 1
            choices = [(move, cost * bool(index)) for index, move in enumerate(moves)]
            for move, price in choices + [(fault, 0) for fault in self._faults(state)]:
                if price <= budget:
                    path[state] = move
                    visit(self.apply(state, *move), budget - price)
            path.pop(state, None)

        try:
            visit(start, delays or 0)
        except Violation as violation:
            raise _with_run(violation, path.values()) from None
        finally:
            self.states = len(seen)
        return outcomes

    def walk(self, start, seed):
        """Return the outcome of one random run, or raise a `Violation`."""
        dice, state, run = random.Random(seed), start, []
        rate, speeds = dice.choice([0.02, 0.1]), [dice.choice([1, 5, 25]) for _ in range(self.size)]
        try:
            while moves := self.moves(state):
                faults = list(self._faults(state)) if dice.random() < rate else []
                weights = [speeds[me] for me, _ in moves]
                run.append(dice.choice(faults) if faults else dice.choices(moves, weights)[0])
                state = self.apply(state, *run[-1])
                if len(run) > 2000:
                    raise Hang("the run does not end")
            return self._outcome(state)
        except Violation as violation:
            raise _with_run(violation, run) from None

    # What can happen

    def moves(self, state):
        """What is bound to happen in the end, unless something else comes first."""
        living = [each for each in state.processes if not each.end]
        if moves := [(each.me, event) for each in living for event in self._events(state, each)]:
            return moves
        timers = [(each.me, event) for each in living for event in self._timeouts(state, each)]
        return [move for move in timers if move[1][1] in _SHORT_TIMERS] or timers

    def _events(self, state, process):
        yield from process.own_events(state.processes)
        me, machine = process.me, process.machine
        for other in state.processes:
            if other is process:
                continue
            if wire := state.wires[me][other.me]:
                yield wire[0]
            if other.me not in machine.exited and self._is_proved(state, other, me):
                yield "lose", other.me, Evidence.EXIT
            if other.me in machine.cut or other.me in machine.held:
                continue
            if me in other.machine.noticed and (me, other.me) not in state.broken:
                yield "lose", other.me, Evidence.NOTICE
            elif other.end in ("crash", "power") or (me, other.me) in state.broken:
                yield "lose", other.me, Evidence.SILENCE
            elif other.machine.adopted < 0 and not other.end and process.would_welcome(other.me):
                yield "apply", other.me

    def _is_proved(self, state, dead, me):
        if dead.end in (None, "power") or (self.notices and me in dead.machine.noticed):
            return False
        if dead.end in ("finished", "left") and state.wires[me][dead.me]:
            return False  # It has flushed its links.
        has_sent_close_notice = dead.end != "crash" and (me, dead.me) not in state.broken
        return has_sent_close_notice or self.hosts is None or self.hosts[me] == self.hosts[dead.me]

    def _timeouts(self, state, process):
        yield from (("timer", timer) for timer in Timer if timer in process.timers)
        if missing := process.awaited(state.processes):
            yield "overdue", missing

    def _faults(self, state):
        living = [each for each in state.processes if not each.end]
        ids = [each.me for each in living]
        for kind in dict.fromkeys(state.faults):
            if kind == "suspicion":
                for one, other in itertools.permutations(living, 2):
                    if other.me not in one.machine.cut:
                        yield one.me, ("lose", other.me, Evidence.SILENCE), kind
            elif kind == "close":
                for pair in itertools.combinations(ids, 2):
                    yield None, _between(pair[:1], pair[1:]), kind
            elif kind == "partition":
                for size in range(1, len(ids)):
                    for side in itertools.combinations(ids[1:], size):
                        yield None, _between(side, set(ids).difference(side)), kind
            elif kind == "haste":
                for each in living:
                    yield from ((each.me, event, kind) for event in self._timeouts(state, each))
            else:
                yield from ((each.me, ("suffer", kind), kind) for each in living if each.may(kind))

    # What it does

    def apply(self, state, me, event, fault=None):
        processes, wires, broken, faults, epochs = state
        if fault:
            index = faults.index(fault)
            faults = faults[:index] + faults[index + 1 :]
        if me is None:
            return State(processes, wires, broken | event, faults, epochs)

        process, posts, choices = self._answer(processes[me], event)
        processes = (*processes[:me], process, *processes[me + 1 :])
        wires, inbox = list(wires), list(wires[me])
        if event[0] == "receive":
            inbox[event[1]] = inbox[event[1]][1:]
        wires[me] = tuple(wire and process.heeded(wire) for wire in inbox)
        for other, events in posts:
            if (me, other) not in broken and (heeded := processes[other].heeded(events)):
                row = wires[other]
                wires[other] = (*row[:me], row[me] + heeded, *row[me + 1 :])
        for number, proposal in choices:
            if (rival := dict(epochs).get(number, proposal)) != proposal:
                raise SplitBrain(f"epoch {number} is both {rival.members} and {proposal.members}")
            epochs |= {(number, proposal)}
        return State(processes, tuple(wires), broken, faults, epochs)

    def _answer(self, before, event):
        """Each process's answer to an event is worked out once."""
        if (answer := self._answers.get((before, event))) is None:
            try:
                process = before.after(event)
            except AssertionError as error:
                raise WrongStep(str(error)) from error
            posts = [(other, tuple(events)) for other, events in process.posts.items()]
            answer = self._shared.setdefault(process.key(), process), posts, process.choices
            self._answers[before, event] = answer
        return answer

    def _outcome(self, state):
        finishers = [each for each in state.processes if each.end == "finished"]
        for each in state.processes:
            if not (each.end or _may_stay(each, state.processes)):
                raise Hang(f"{each.me} is {each.place} for ever in epoch {each.machine.epoch}")
        histories = [each.history for each in state.processes if each.end in ("finished", "left")]
        longest = max(histories, key=lambda each: len(_settled(each)), default=())
        for history in map(_settled, histories):
            if history != longest[: len(history)]:
                raise WrongStep(f"one member has had {history}, and another {longest}")
        ends = tuple(each.end for each in state.processes)
        return Outcome(tuple(each.me for each in finishers), longest, ends, state.broken)


def _may_stay(process, processes):
    """Whether it is stuck, or a joiner that is not let in or waits for one that is stuck."""
    machine = process.machine
    if process.place == "taking":
        return processes[machine.givers()[process.me]].place == "stuck"
    return process.place == "stuck" or (machine.adopted < 0 and process.me not in machine.members)


def _settled(history):
    """A member that ends its block after a failed call has left, and the others may try again."""
    while history and history[-1] == FAILED:
        history = history[:-1]
    return history


def _between(side, other_side):
    pairs = list(itertools.product(side, other_side))
    return frozenset(pairs + [pair[::-1] for pair in pairs])


def _with_run(violation, moves):
    def describe(me, event, fault=None):
        what = sorted(event) if me is None else f"{me}: {event}"
        return f"  {fault}! {what}" if fault else f"  {what}"

    return type(violation)("\n".join([str(violation), *(describe(*move) for move in moves)]))


def main():
    faults = "\n".join(f"  {name:<10} {text}" for name, text in FAULTS.items())
    parser = argparse.ArgumentParser(epilog=faults, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("founders", type=int)
    parser.add_argument("faults", nargs="*", metavar="fault")
    for name in ("joiners", "steps", "delays", "walks"):
        parser.add_argument(f"--{name}", type=int, default={"joiners": 0, "steps": 1}.get(name))
    parser.add_argument("--hosts", help="a letter for each process: no launcher proves exits")
    parser.add_argument("--manual", action="store_true")
    parser.add_argument("--relayed", action="store_true")
    given = parser.parse_intermixed_args()
    if unknown := set(given.faults).difference(FAULTS):
        parser.error(f"{min(unknown)} is not a fault")
    model = Model(
        given.founders, given.joiners, given.steps, given.hosts, given.manual, given.relayed
    )
    start = model.start(*given.faults)
    if given.walks:
        outcomes = {model.walk(start, seed) for seed in range(given.walks)}
    else:
        outcomes = model.explore(start, given.delays)
        print(f"{model.states:,} states.", end=" ")
    print(f"No violation. Finishers: {sorted({each.finishers for each in outcomes})}")


if __name__ == "__main__":
    main()
