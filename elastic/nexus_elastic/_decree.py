"""What the members agree on, and how the leader works it out from what each of them brings."""

from collections.abc import Mapping

import msgspec


class Tally(msgspec.Struct, frozen=True, array_like=True):
    """How far the calls of `step` and `boundary` have come."""

    committed: int = 0  # Votes that have passed.
    news: bool = False  # Whether the last of them told of a join or a leave.
    abandoned: int = 0  # Calls that some member has left with an exception.


class Limits(msgspec.Struct, frozen=True, array_like=True):
    min_size: int
    max_size: int


class Status(msgspec.Struct, frozen=True, array_like=True):
    tally: Tally
    limits: Limits
    has_state: bool
    interrupted: bool  # It has cancelled an attempt, so the others' attempts cannot succeed.
    voted: bool  # That attempt has its result, and may yet be committed.
    admitting: bool  # It is where joins and leaves may take effect.
    done: bool  # Its block has ended.
    leavers: frozenset[int]
    applicants: tuple[tuple[int, bytes], ...]  # Ids and tickets.


class Terms(msgspec.Struct, frozen=True, array_like=True):
    """What every member of an epoch knows about it."""

    tally: Tally
    limits: Limits
    stateless: frozenset[int] = frozenset()  # Joiners that have yet to get the state.
    left: frozenset[int] = frozenset()  # Former members that have not failed.
    behind: frozenset[int] = frozenset()  # Former members that gave up a step which then committed.
    unsettled: bool = False  # A join or a leave is waiting.


class Decree(msgspec.Struct, frozen=True, array_like=True):
    members: tuple[int, ...]
    tickets: tuple[tuple[int, bytes], ...]  # Of those who are new.
    terms: Terms


def decide(statuses: Mapping[int, Status]) -> Decree:
    """`statuses` are those of the voters, by seniority."""
    # A vote that has passed anywhere was cast everywhere, so everyone has the step's result.
    furthest = max((each.tally for each in statuses.values()), key=lambda tally: tally.committed)
    behind = frozenset(
        id_
        for id_, each in statuses.items()
        if each.tally.committed < furthest.committed and not (each.voted or each.done)
    )
    present = {id_: each for id_, each in statuses.items() if not (each.done or id_ in behind)}
    abandoned = max((each.tally.abandoned for each in present.values()), default=0)
    tally = Tally(furthest.committed, furthest.news, abandoned)
    limits = next(iter(statuses.values())).limits

    holders = [id_ for id_, status in present.items() if status.has_state]
    leavers = {id_ for status in statuses.values() for id_ in status.leavers if id_ in present}
    applicants = {id_: ticket for each in statuses.values() for id_, ticket in each.applicants}
    is_time = all(each.admitting and each.tally.abandoned == abandoned for each in present.values())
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
    terms = Terms(
        tally,
        limits,
        stateless=frozenset(everyone).difference(holders),
        left=frozenset(statuses).difference(members, behind),
        behind=behind,
        unsettled=later != (everyone, []),
    )
    return Decree(tuple(everyone), tuple((id_, applicants[id_]) for id_ in joiners), terms)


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
