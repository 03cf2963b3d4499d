"""Why members were lost, and why calls fail, in words. The machine itself knows only ids."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from nexus_trio import (
    CollectiveAborted,
    CollectiveTimeout,
    Evicted,
    Member,
    NexusError,
    PeerFailed,
    QuorumLost,
)
from nexus_trio._internal import Cause, Node, clip, name_member

from ._protocol.machine import Machine
from ._protocol.words import Fate

_IN_A_REPORT = 300  # Characters.


class Reasons:
    def __init__(self, node: Node, machine: Machine) -> None:
        self._node = node
        self._machine = machine
        self._seen: dict[int, Cause] = {}  # The first sign of each loss here.
        self._heard: dict[int, Cause] = {}  # What other members have reported.
        self._accusations: dict[int, str] = {}  # Why each member has given this one up.

    # Losses

    def see(self, member: int, cause: Cause) -> None:
        if self._machine.me in cause.members and member in self._machine.members:
            self._accusations.setdefault(member, cause.text)
        if member not in self._machine.cut:
            self._seen.setdefault(member, cause)

    def record(self, member: int, cause: Cause) -> None:
        """It has been cut off for this cause."""
        self._seen[member] = cause
        if member not in self._machine.members:
            self.forget([member])

    def hear(self, causes: Mapping[int, Cause]) -> None:
        self._heard |= {id_: each for id_, each in causes.items() if id_ in self._machine.members}

    def forget(self, members: Iterable[int]) -> None:
        for member in members:
            self._seen.pop(member, None)
            self._heard.pop(member, None)
            self._accusations.pop(member, None)

    def for_cutting(self, member: int) -> Cause:
        late = Cause("stalled", (member,), f"{self._node.name_of(member)} {self._lateness()}")
        cause = self._seen.get(member) or self._heard.get(member, late)
        if member in self._machine.exited:
            return replace(cause, proven=True)
        # Its exit counts for the one that has reported it. This member must leave a notice.
        return replace(cause, kind="exited", proven=False) if cause.is_exit else cause

    def for_failure(self, member: Member, stuck: frozenset[int]) -> Cause:
        if member.id not in stuck:
            return self._cause(member.id, name_member(member))
        text = f"{self._node.name_of(member.id)} {self._lateness()}"
        return Cause("stalled", (member.id,), text)

    def in_short(self, members: Iterable[int]) -> dict[int, Cause]:
        """For a report."""
        causes = {id_: self._cause(id_) for id_ in sorted(members)}
        return {
            id_: replace(each, members=(id_,), text=clip(each.text, _IN_A_REPORT))
            for id_, each in causes.items()
        }

    def _cause(self, member: int, name: str = "a member") -> Cause:
        # It may have gone before this process became a member.
        unknown = Cause("unreachable", (member,), f"{name} has been given up")
        return self._seen.get(member) or self._heard.get(member, unknown)

    def _lateness(self) -> str:
        return (
            f"kept the others waiting in a step for {self._node.config.timeout:g} s. If it was "
            "only slow, raise NEXUS_TRIO_TIMEOUT."
        )

    # Calls

    def awaited(self) -> str:
        machine, agreement = self._machine, self._machine.agreement
        if agreement is None or agreement.status is None:
            return f"a world that has {self._shortage()}, for joiners"
        if agreement.lacks_quorum:
            return "the agreement on membership, for proof that the lost members have exited"
        names = [
            self._node.name_of(voter)
            for voter in agreement.voters
            if voter not in agreement.reports
            or agreement.reports[voter].suspects != agreement.suspects
            if voter != machine.me
        ]
        return f"the agreement on membership, for {', '.join(names) or 'its last round'}"

    def aborted(self) -> CollectiveAborted:
        return CollectiveAborted(
            f"the step failed on {self._node.name}: another member left it with an exception"
        )

    def deadlock(self) -> CollectiveTimeout:
        return CollectiveTimeout(
            f"the step failed on {self._node.name}: the members have waited for each other for "
            f"{self._node.config.timeout:g} s. Every member must make the same calls."
        )

    def member_failed(
        self, failures: Mapping[Member, Cause], members: Sequence[Member]
    ) -> PeerFailed:
        first = next(iter(failures.values()))
        return PeerFailed(
            f"the step failed on {self._node.name}, which must call world.recover(): "
            + "\n".join(cause.text for cause in failures.values()),
            ranks=[members.index(each) for each in failures if each in members],
            members=failures,
            kind="exited" if first.is_exit else first.kind,
        )

    def explain_fate(self, fate: Fate) -> NexusError:
        machine = self._machine
        if fate is Fate.OUTNUMBERED:
            return self._outnumbered()
        if fate is Fate.STATE_LOST:
            return self._quorum_lost("every member that held the state has gone")
        if fate is Fate.TOO_FEW_JOINERS:
            waited = f"Too few have joined in {self._node.config.timeout:g} s."
            return self._quorum_lost(f"its world has {self._shortage()}. {waited}")
        if fate is Fate.BEHIND:
            why = ": it gave up a step that the others have committed, so its state is out of date."
        elif machine.me in machine.info.stuck:
            why = f": it {self._lateness()}"
        else:
            why = next((f", since {text}" for text in self._accusations.values()), ".")
        return Evicted(
            f"{self._node.name} has been voted out of its world{why} To come back, start it again "
            "as a joiner."
        )

    def _outnumbered(self) -> QuorumLost:
        members = self._machine.members
        lost = [each for each in members if each in self._machine.cut]
        headline = (
            f"it reaches only {len(members) - len(lost)} of the {len(members)} members, and "
            "nothing proves that the others have exited. They may be going on without it."
        )
        return self._quorum_lost("\n  ".join([headline, *(self._cause(id_).text for id_ in lost)]))

    def _quorum_lost(self, text: str) -> QuorumLost:
        return QuorumLost(f"{self._node.name} cannot go on: {text}")

    def _shortage(self) -> str:
        machine = self._machine
        return f"{len(machine.members)} member(s), and min_size is {machine.info.limits.min_size}"
