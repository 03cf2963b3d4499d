"""What the members agree on, and how the leader works it out from what each of them reports."""

import enum
from collections.abc import Mapping

import msgspec


class Counts(msgspec.Struct, frozen=True, array_like=True):
    """How far the calls of `step` and `boundary` have come."""

    committed: int = 0  # Votes that have passed.
    news: bool = False  # Whether the last of them told of a join or a leave.
    abandoned: int = 0  # Calls that some member has left with an exception.


class Limits(msgspec.Struct, frozen=True, array_like=True):
    min_size: int
    max_size: int


class Activity(enum.IntEnum):
    """What a member's program is doing, as far as those who wait for it are concerned."""

    READY = 0  # It would do its part at once.
    ABSENT = 1  # It is running its own code.
    BLOCKED = 2  # It has itself been waiting long for another member.


class Status(msgspec.Struct, frozen=True, array_like=True):
    counts: Counts
    limits: Limits
    has_state: bool = True
    interrupted: bool = False  # It has cancelled an attempt, so the others' cannot succeed.
    voted: bool = False  # That attempt has its result, and may yet be committed.
    aborted: bool = False  # That attempt has failed, since another member gave up a collective.
    missing: frozenset[int] = frozenset()  # Those for whom that attempt has waited in vain.
    is_repeat: bool = False  # So had an earlier attempt at the same call.
    activity: Activity = Activity.READY
    awaited: frozenset[int] = frozenset()  # Those for whom it is `BLOCKED`.
    admitting: bool = True  # It is where joins and leaves may take effect.
    done: bool = False  # Its block has ended.
    leavers: frozenset[int] = frozenset()
    applicants: tuple[tuple[int, bytes], ...] = ()  # Ids and tickets.


class EpochInfo(msgspec.Struct, frozen=True, array_like=True):
    """What every member of an epoch knows about it."""

    counts: Counts
    limits: Limits
    stateless: frozenset[int] = frozenset()  # Joiners that have yet to get the state.
    left: frozenset[int] = frozenset()  # Former members that have not failed.
    behind: frozenset[int] = frozenset()  # Former members that gave up a step which then committed.
    stuck: frozenset[int] = frozenset()  # Former members that never came to a step.
    deadlocked: bool = False  # Whether that is why the last call was abandoned.
    unsettled: bool = False  # A join or a leave is waiting.


class Proposal(msgspec.Struct, frozen=True, array_like=True):
    members: tuple[int, ...]
    tickets: tuple[tuple[int, bytes], ...]  # Of those who are new.
    info: EpochInfo


def propose(former: tuple[int, ...], statuses: Mapping[int, Status]) -> Proposal:
    """`statuses` are those of the voters among the `former` members, by seniority."""
    # A vote that has passed anywhere was cast everywhere, so everyone has the step's result.
    furthest = max((each.counts for each in statuses.values()), key=lambda each: each.committed)
    behind = frozenset(
        id_
        for id_, each in statuses.items()
        if each.counts.committed < furthest.committed and not (each.voted or each.done)
    )
    present = {id_: each for id_, each in statuses.items() if not (each.done or id_ in behind)}
    level = [each for each in present.values() if each.counts.committed == furthest.committed]
    missing = _at_fault(present, frozenset().union(*(each.missing for each in level)))
    stuck = _stuck(present, missing)
    present = {id_: each for id_, each in present.items() if id_ not in stuck}

    # With the same members, a new attempt at a call that has failed would fail in the same way.
    is_whole = tuple(present) == former
    deadlocked = is_whole and (
        {present[id_].activity for id_ in missing} == {Activity.BLOCKED}
        or any(each.missing and each.is_repeat for each in level)
    )
    failed = [each for each in level if each.aborted or (deadlocked and each.missing)]
    abandoned = max(
        [each.counts.abandoned for each in present.values()]
        + [each.counts.abandoned + 1 for each in failed if is_whole],
        default=0,
    )

    limits = next(iter(statuses.values())).limits
    holders = [id_ for id_, status in present.items() if status.has_state]
    leavers = {id_ for status in statuses.values() for id_ in status.leavers if id_ in present}
    applicants = {id_: ticket for each in statuses.values() for id_, ticket in each.applicants}
    is_time = all(
        each.admitting and each.counts.abandoned == abandoned for each in present.values()
    )
    members, joiners = (
        _reseat(list(present), holders, leavers, list(applicants), limits.max_size)
        if is_time
        else (list(present), [])
    )
    waiting = [id_ for id_ in applicants if id_ not in joiners]
    everyone = members + joiners
    holders = [id_ for id_ in holders if id_ in members]
    # By the next admission all will have the state.
    later = _reseat(everyone, holders and everyone, leavers, waiting, limits.max_size)
    info = EpochInfo(
        Counts(furthest.committed, furthest.news, abandoned),
        limits,
        stateless=frozenset(everyone).difference(holders),
        left=frozenset(statuses).difference(members, behind, stuck),
        behind=behind,
        stuck=stuck,
        deadlocked=deadlocked,
        unsettled=later != (everyone, []),
    )
    return Proposal(tuple(everyone), tuple((id_, applicants[id_]) for id_ in joiners), info)


def _at_fault(present: Mapping[int, Status], missing: frozenset[int]) -> frozenset[int]:
    """Those who were waited for, and those for whom they wait in turn."""
    found, pending = set(missing), list(missing)
    for id_ in pending:
        if id_ in present:
            pending += present[id_].awaited - found
            found |= present[id_].awaited
    return frozenset(found)


def _stuck(present: Mapping[int, Status], missing: frozenset[int]) -> frozenset[int]:
    """Those to vote out. A late holder of the state is better than none."""
    stuck = frozenset(
        id_ for id_ in missing.intersection(present) if present[id_].activity is Activity.ABSENT
    )
    is_state_safe = any(each.has_state for id_, each in present.items() if id_ not in stuck)
    return stuck if is_state_safe else frozenset()


def _reseat(
    members: list[int], holders: list[int], leavers: set[int], applicants: list[int], max_size: int
) -> tuple[list[int], list[int]]:
    """Who stays, and who joins."""
    if not holders:
        return members, []
    staying = [id_ for id_ in members if id_ not in leavers]
    if leavers.issuperset(holders) and (staying or (applicants and max_size > 1)):
        # One must stay until it has handed the state on.
        staying = [id_ for id_ in members if id_ not in leavers or id_ == holders[0]]
    # Those with the state stay at least half, so that joiners cannot cost them their quorum.
    room = min(2 * len(set(holders).intersection(staying)), max_size) - len(staying)
    return staying, applicants[: max(room, 0)]
