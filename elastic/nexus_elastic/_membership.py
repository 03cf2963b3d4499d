"""Runs one agreement after another over a `Node`, whatever the program is doing meanwhile.

A member *takes part* by reporting its status, and from then until the next epoch it commits nothing
by itself. It does so at once when a member has failed. For anything else, it waits until the
program comes to the start of a call.
"""

import logging
from collections.abc import Callable

import attrs
import msgspec
import trio
from msgspec.structs import replace

from nexus_trio import Evicted, NexusError, QuorumLost
from nexus_trio.lowlevel import Epoch, Loss, Node

from ._agreement import Accept, Accepted, Agreement, Chosen, Cut, Report, Send
from ._change import Change, compare
from ._decree import Decree, Limits, Status, Tally, Terms, decide

_MAX_REASON = 300

logger = logging.getLogger("nexus_trio")


class _Envelope(msgspec.Struct, array_like=True):
    epoch: int
    message: Report[Status, Decree] | Accept[Decree] | Accepted
    reasons: dict[int, tuple[str, str]]  # The kind and the text of each suspect's `Loss`.


_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(_Envelope | int).decode


@attrs.define
class Attempt:
    """Work that is good for one epoch. Its scope is cancelled when the member takes part."""

    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    voted: bool = False
    committed: bool = False
    news: bool = False


class Membership:
    epoch: Epoch
    _agreement: Agreement[Status, Decree]

    def __init__(self, node: Node, limits: Limits) -> None:
        self.node = node
        self.terms = Terms(Tally(), limits)
        self.tally = Tally()
        self.error: NexusError | None = None  # Why this member cannot go on.
        self.changes: list[Change] = []  # Those that the program has yet to take.
        self.losses: dict[int, Loss] = {}  # Likewise.
        self.on_change: Callable[[], None] = lambda: None
        self.highest_nudge = -1

        # What the program is doing.
        self.attempt: Attempt | None = None
        self.calling = False
        self.admitting = False
        self.done = False
        self.has_state = False
        self.leavers: set[int] = set()
        self.due = False  # All members know that a join or a leave is waiting.
        self.behind = False  # It has missed a step that the others have committed.

        self._was_member = False
        self._is_voter = False
        self._reasons: dict[int, tuple[str, str]] = {}
        self._busy = False

    # For the program's task

    @property
    def is_member(self) -> bool:
        return self.epoch.comm is not None

    @property
    def has_taken_part(self) -> bool:
        return self._agreement.status is not None

    @property
    def is_asked(self) -> bool:
        """Whether any member has taken part."""
        return bool(self._agreement.reports)

    @property
    def has_abandoned(self) -> bool:
        """Whether the others have yet to hear of a call that this member has given up."""
        return self.tally.abandoned > self.terms.tally.abandoned

    @property
    def is_short(self) -> bool:
        return len(self.epoch.members) < self.terms.limits.min_size

    def has_news(self) -> bool:
        has_room = len(self.epoch.members) < self.terms.limits.max_size
        return bool(self.leavers or (self.node.applicants and has_room))

    def commit(self, attempt: Attempt, news: bool) -> None:
        self.tally = Tally(self.tally.committed + 1, news, self.tally.abandoned)
        attempt.committed = True
        attempt.news = self.due = news

    def abandon(self) -> None:
        self.tally = replace(self.tally, abandoned=self.tally.abandoned + 1)

    def take_part(self) -> None:
        if not self._is_voter or self.has_taken_part:
            return
        if self.done:
            self.node.stand_aside(None)
        elif self.has_abandoned:
            self.node.stand_aside("has left this step with an exception")
        applicants = list(self.node.applicants.items())[: len(self.epoch.members) + 1]
        self._agreement.take_part(
            Status(
                self.tally,
                self.terms.limits,
                self.has_state,
                self.attempt is not None,
                self.attempt is not None and self.attempt.voted,
                self.admitting or not self.has_state,
                self.done,
                frozenset(self.leavers),
                tuple(applicants),
            )
        )
        self._interrupt()
        self._work()

    def nudge(self, number: int) -> None:
        """Raise every other member's `highest_nudge` to `number`, wherever its program is."""
        others = [member.id for member in self.epoch.members if member != self.node.me]
        self.node.post(others, _encode(number))

    def give_up(self, error: NexusError) -> None:
        self.error = self.error or error
        self._is_voter = False
        self._interrupt()
        self.on_change()
        self.node.notify()

    # For the node

    def on_epoch(self, epoch: Epoch) -> None:
        if self.error is not None or (self._was_member and not self.is_member):
            return
        me = self.node.me
        previous, self.epoch = getattr(self, "epoch", epoch), epoch
        ids = [member.id for member in epoch.members]
        self._agreement = Agreement(me.id, ids, decide)
        self._is_voter = self.is_member
        self.leavers.intersection_update(ids)
        self._reasons = {}
        if epoch.note:
            self.terms = msgspec.msgpack.decode(epoch.note, type=Terms)
        if not (self._was_member or self.is_member):
            return
        self._interrupt()
        if self._was_member and (epoch.number > previous.number + 1 or self._is_voted_out()):
            self.behind = me.id in self.terms.behind
            self.give_up(self.evicted())
            return
        self._was_member = True
        self.has_state = self.has_state or epoch.number == 0
        self._catch_up()
        change = compare(me, previous.members, epoch.members, self.terms.left)
        if change.joined or change.left or change.failed:
            self._log(change)
            self.changes.append(change)
            self.on_change()
        if self.is_member and self.terms.stateless.issuperset(ids):
            text = "every member that held the state has gone"
            self.give_up(QuorumLost(f"{self.node.name} cannot go on: {text}"))

    def on_message(self, sender: int, message: bytes) -> None:
        envelope = _decode(message)
        if isinstance(envelope, int):
            self.highest_nudge = max(self.highest_nudge, envelope)
        elif self._is_voter and envelope.epoch == self.epoch.number:
            self._reasons = envelope.reasons | self._reasons
            self._agreement.receive(sender, envelope.message)
            self._work()

    def on_loss(self, loss: Loss) -> None:
        if self._is_voter:
            self.losses.setdefault(loss.id, loss)
            self._reasons[loss.id] = (loss.kind, _shorten(loss.text))
            self._agreement.suspect(loss.id, exited=loss.exited)
            self._work()

    # The agreement

    def _work(self) -> None:
        """Do what the agreement asks, in order. Doing it may come back here, and ask for more."""
        if self._busy:
            return
        self._busy = True
        try:
            while self._is_voter and (self._agreement.outbox or self._must_take_part()):
                if self._agreement.outbox:
                    self._do(self._agreement.outbox.pop(0))
                else:
                    self.take_part()
        finally:
            self._busy = False

    def _must_take_part(self) -> bool:
        # A member whose call has raised may be about to exit. Then the others should only retry.
        if self.has_taken_part or (self.has_abandoned and not (self.calling or self.done)):
            return False
        agreement = self._agreement
        urgent = any(
            each.suspects or each.status.interrupted for each in agreement.reports.values()
        )
        return bool(agreement.suspects or urgent or (self.is_asked and not self.has_state))

    def _do(self, order: object) -> None:
        if isinstance(order, Send):
            reasons = self._reasons if isinstance(order.message, Report) else {}
            self.node.post(order.to, _encode(_Envelope(self.epoch.number, order.message, reasons)))
        elif isinstance(order, Cut):
            kind, text = self._reasons[order.member]
            if order.member in self._agreement.exited and kind != "raised":
                kind = "exited"
            self.node.evict(order.member, kind, text)
        elif isinstance(order, Chosen):
            decree: Decree = order.value
            note = _encode(decree.terms)
            self.node.install(self.epoch.number + 1, decree.members, dict(decree.tickets), note)
        else:
            self.give_up(self.evicted() if self.node.accusation else self._outnumbered())

    def _interrupt(self) -> None:
        if self.attempt is not None:
            self.attempt.scope.cancel()

    def _is_voted_out(self) -> bool:
        return not self.is_member and self.node.me.id not in self.terms.left

    def _catch_up(self) -> None:
        agreed, own = self.terms.tally, self.tally
        self.due = self.terms.unsettled
        if not self.has_state:
            self.tally = agreed
        elif agreed.committed > own.committed:
            self.tally = replace(agreed, abandoned=min(own.abandoned, agreed.abandoned))
            if self.attempt is not None and self.attempt.voted:
                self.attempt.committed, self.attempt.news = True, agreed.news
            else:
                self.behind = True

    # Words

    def awaited(self) -> str:
        agreement = self._agreement
        names = [
            self.node.name_of(voter)
            for voter in agreement.voters
            if voter not in agreement.reports
            or agreement.reports[voter].suspects != agreement.suspects
            if voter != agreement.me
        ]
        return f"the agreement on membership, for {', '.join(names) or 'its last round'}"

    def evicted(self) -> Evicted:
        why = f", since {self.node.accusation}" if self.node.accusation else "."
        if self.behind:
            why = ": it gave up a step that the others have committed, so its state is out of date."
        return Evicted(
            f"{self.node.name} has been voted out of its world{why} To come back, start it again "
            "as a joiner."
        )

    def _outnumbered(self) -> QuorumLost:
        agreement = self._agreement
        reasons = [f"  {text}" for _, (_, text) in sorted(self._reasons.items())]
        headline = (
            f"{self.node.name} cannot go on: it reaches only {len(agreement.voters)} of the "
            f"{len(agreement.members)} members, and the others may be going on without it."
        )
        return QuorumLost("\n".join([headline, *reasons]))

    def _log(self, change: Change) -> None:
        level = logging.WARNING if change.new_rank == 0 else logging.DEBUG
        for loss in (self.losses[each.id] for each in change.failed if each.id in self.losses):
            logger.log(level, "%d member(s) go on, since %s", change.new_size, loss.text)


def _shorten(text: str) -> str:
    half = _MAX_REASON // 2
    return text if len(text) <= _MAX_REASON else f"{text[:half]} [...] {text[-half:]}"
