"""Connects the machine to the network and the clock, whatever the program is doing meanwhile.

It decides nothing. It gives the machine each event, and does what appears in its outbox.
"""

import logging
from collections.abc import Callable
from contextvars import ContextVar

import msgspec
import trio

from nexus_trio import Member, NexusError
from nexus_trio._internal import Cause, Epoch, Node, sleep_awake
from nexus_trio.lowlevel import printable

from ._change import compare
from ._protocol.agreement import Cut, Report
from ._protocol.machine import Machine
from ._protocol.proposal import Counts, EpochInfo, Limits
from ._protocol.words import (
    Action,
    Changed,
    Evidence,
    Flood,
    Halt,
    Install,
    Interrupt,
    Message,
    Post,
    SetTimer,
    StandAside,
    Timer,
)
from ._reasons import Reasons
from ._view import View

# In the tasks of an attempt it is that attempt's scope, and after an exception its `unwinding`.
WORK: ContextVar[object] = ContextVar("nexus_elastic_work", default=None)

_INQUIRY = 2.0  # A collective times out by itself within this, and can then name who is missing.

logger = logging.getLogger("nexus_trio")


class _Envelope(msgspec.Struct, array_like=True):
    epoch: int
    message: Message
    causes: dict[int, Cause]  # With a report, that of each suspect.


_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(_Envelope | int).decode


class Driver:
    epoch: Epoch  # The latest.

    def __init__(
        self, node: Node, limits: Limits, on_failure: str, *, levels_founders: bool
    ) -> None:
        self.node = node
        self._levels_founders = levels_founders
        self.aborts = on_failure == "abort"
        relayed = node.is_relayed and not self.aborts
        self.machine = Machine(node.me.id, limits, manual=on_failure == "manual", relayed=relayed)
        self.view = View()
        self.reasons = Reasons(node, self.machine)
        self.error: NexusError | None = None  # The machine's fate, in words.
        self.scope = trio.CancelScope()  # Of the latest attempt.
        self.unwinding = object()  # Stands for the latest exception that has ended a call.
        self.events = 0  # A count, by which the program's task sees that something has happened.
        self.highest_sync = -1
        self.has_stale_founders = False  # And this member is a founder too.
        self._members: dict[int, Member] = {}  # Of the latest epoch, and the one before.
        self._timers: dict[Timer, trio.CancelScope] = {}
        self._is_acting = False

    def request_sync(self, number: int) -> None:
        """Raise every other member's `highest_sync` to `number`, wherever its program is."""
        self.node.post(set(self.machine.members) - {self.machine.me}, _encode(number))

    # Events

    def on_epoch(self, epoch: Epoch) -> None:
        former = getattr(self, "epoch", epoch).members
        self._members = {member.id: member for member in former + epoch.members}
        self.epoch = epoch
        if epoch.number:
            info = msgspec.msgpack.decode(epoch.note, type=EpochInfo)
        else:
            stateless = epoch.stale if self._levels_founders else frozenset()
            info = EpochInfo(Counts(), self.machine.info.limits, stateless)
            self.has_stale_founders = bool(stateless) and epoch.comm is not None
        ids = tuple(member.id for member in epoch.members)
        self.tell(self.machine.on_epoch, epoch.number, ids, info)

    def on_message(self, sender: int, message: bytes) -> None:
        envelope = _decode(message)
        if isinstance(envelope, int):
            self.highest_sync = max(self.highest_sync, envelope)
        else:
            self.reasons.hear(envelope.causes)
            self.tell(self.machine.on_message, sender, envelope.epoch, envelope.message)

    def on_applicant(self, member: int, ticket: bytes) -> None:
        self.tell(self.machine.on_applicant, member, ticket)

    def on_loss(self, member: int, cause: Cause, *, hearsay: bool) -> None:
        if cause.is_exit:
            evidence = Evidence.EXIT
        elif hearsay:
            evidence = Evidence.HEARSAY
        else:
            evidence = Evidence.NOTICE if self.machine.me in cause.members else Evidence.SILENCE
        self.reasons.see(member, cause)
        self.tell(self.machine.on_loss, member, evidence)

    def on_cut(self, member: int) -> None:
        self.tell(self.machine.on_cut, member)

    def on_tick(self) -> None:
        machine, timeout = self.machine, self.node.config.timeout
        awaited = self.node.awaited
        if machine.is_unwinding and awaited(WORK, self.unwinding, 0):
            self.tell(machine.on_going_on)
        elif machine.attempt is not None and machine.attempt.running and not self.aborts:
            machine.on_blocked(awaited(WORK, self.scope, timeout / 2))
            if missing := awaited(WORK, self.scope, timeout + _INQUIRY):
                self.tell(machine.on_overdue, missing)

    def tell(self, event: Callable[..., object], *args: object) -> None:
        """Give the machine an event from outside the program's call."""
        event(*args)
        self.act()
        self.events += 1
        self.node.notify()

    # Actions

    def act(self) -> None:
        """Empty the outbox, in order. An action may cause events, which add to it."""
        if self._is_acting:
            return
        self._is_acting = True
        try:
            while self.machine.outbox:
                self._do(self.machine.outbox.pop(0))
        finally:
            self._is_acting = False

    def _do(self, action: Action) -> None:
        node = self.node
        match action:
            case Post(to, epoch, message):
                suspects = message.suspects if isinstance(message, Report) else ()
                node.post(to, _encode(_Envelope(epoch, message, self.reasons.in_short(suspects))))
            case Flood(epoch, message):
                node.post(node.neighbours(), _encode(_Envelope(epoch, message, {})))
            case Cut(member):
                self.reasons.record(member, node.cut(member, self.reasons.for_cutting(member)))
            case Install(number, proposal):
                note = _encode(proposal.info)
                node.install(number, proposal.members, dict(proposal.tickets), note)
            case Interrupt():
                self.scope.cancel()
            case StandAside(has_ended):
                node.stand_aside(None if has_ended else "has left this step with an exception")
            case SetTimer(timer):
                if timer in self._timers:
                    self._timers[timer].cancel()
                scope = self._timers[timer] = trio.CancelScope()
                node.start_soon(self._run_timer, timer, scope)
            case Changed():
                self._note_change(action)
            case Halt(fate):
                self.error = self.reasons.explain_fate(fate)
                node.withdraw(self.error)
        if self.machine.call is None:
            self.view.publish(self.error)

    async def _run_timer(self, timer: Timer, scope: trio.CancelScope) -> None:
        config = self.node.config
        seconds = {
            Timer.SENIOR: config.unreachable_timeout / 2,
            Timer.PROOF: config.unreachable_timeout / 2,
            Timer.ANSWER: config.unreachable_timeout / 2,
            Timer.UNWINDING: min(config.stall_timeout, config.timeout),
            Timer.OTHERS: config.timeout,
            Timer.JOINERS: config.timeout,
        }
        with scope:
            await sleep_awake(seconds[timer], steps=10)
            self.tell(self.machine.on_timer, timer)

    def _note_change(self, changed: Changed) -> None:
        old, new = ([self._members[id_] for id_ in ids] for ids in (changed.old, changed.new))
        change = compare(self.node.me, old, new, changed.left)
        level = logging.WARNING if change.new_rank == 0 else logging.DEBUG
        causes = [self.reasons.for_failure(each, changed.stuck) for each in change.failed]
        for member, cause in zip(change.failed, causes, strict=True):
            logger.log(level, "%d member(s) go on, since %s", len(new), printable(cause.text))
            if not cause.is_exit:
                self.node.dismiss(member.id)
        self.view.note(change, causes)
        self.reasons.forget(set(changed.old).difference(changed.new))
