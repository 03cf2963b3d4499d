"""Says in one line what holds a job up, if anything does. The first rule that applies speaks."""

import statistics
from collections.abc import Callable

from .._member import name_rank
from .._printable import printable
from .answers import Answers
from .status import RankStatus, Status, Verdict, combine
from .words import duration, name_group

LONG_WAIT = 1.0  # Seconds.
SLOW = 1.5  # Times the median of the other ranks.

_LEAST_BUSY = 0.02  # A smaller share of the time is mostly the calls' own cost.

Ranks = list[RankStatus]


def judge(answers: Answers) -> Status:
    status = combine(answers)
    verdict = verdict_on(status.ranks)
    status.verdict = (verdict.kind in ("well", "slow") and _unsaved(answers)) or verdict
    return status


def _unsaved(answers: Answers) -> Verdict | None:
    tries = filter(None, (x.training.checkpoint for x in answers.reports.values() if x.training))
    last = min(tries, key=lambda each: each.seconds_ago, default=None)
    if last is None or last.error is None:
        return None
    return Verdict("unsaved", [], printable(f"The last checkpoint has failed: {last.error}"))


def verdict_on(ranks: Ranks) -> Verdict:
    rules: list[Callable[[Ranks], Verdict | None]] = [
        _starting,
        _deadlock,
        _held_up,
        _silent,
        _slow,
        _in_call,
        _aside,
    ]
    for rule in rules:
        if verdict := rule(ranks):
            return verdict
    return Verdict("well", [], f"All is well: no rank of {len(ranks)} holds the others up.")


def _name(rank: RankStatus) -> str:
    return name_rank(rank.rank, rank.host, rank.pid).replace("rank", "Rank", 1)


def _is_stuck(rank: RankStatus) -> bool:
    return rank.state == "waiting" and (rank.seconds or 0) >= LONG_WAIT


def _stuck_on_others(ranks: Ranks) -> dict[int, RankStatus]:
    return {each.rank: each for each in ranks if _is_stuck(each) and each.waiting_for}


def _is_making_calls(rank: RankStatus) -> bool:
    return any(call.seconds_ago < LONG_WAIT for call in rank.last_calls[:1])


def _also(culprits: Ranks) -> str:
    return f" See also {name_group(x.rank for x in culprits[1:])}." if culprits[1:] else ""


def _starting(ranks: Ranks) -> Verdict | None:
    if starting := [each for each in ranks if each.state == "starting"]:
        first = max(starting, key=lambda each: each.seconds or 0)
        text = f"The job has been starting for {duration(first.seconds or 0)}: {first.detail}."
        return Verdict("starting", [], text)
    return None


def _held_up(ranks: Ranks) -> Verdict | None:
    """Follow the long waits to the ranks that wait for nobody."""
    stuck = _stuck_on_others(ranks)
    awaited = {rank for each in stuck.values() for rank in each.waiting_for}
    if not (culprits := [ranks[rank] for rank in sorted(awaited - stuck.keys())]):
        return None
    culprits.sort(key=lambda each: each.answers)
    culprit = culprits[0]
    waiters = [each for each in stuck.values() if culprit.rank in each.waiting_for]
    longest = max(waiters, key=lambda each: each.seconds or 0)
    who = f"{name_group(each.rank for each in waiters)} {'have' if waiters[1:] else 'has'}"
    text = (
        f"{_name(culprit)} {_doing(culprit)}. {who.capitalize()} waited for it for "
        f"{duration(longest.seconds or 0)} in {longest.call}.{_also(culprits)}"
    )
    kind = "waiting" if culprit.answers else "silent"
    return Verdict(kind, sorted(each.rank for each in culprits), text)  # type: ignore[arg-type]


def _doing(rank: RankStatus) -> str:
    if not rank.answers:
        return rank.detail
    if rank.state == "waiting":
        return f"is waiting in {rank.call}"
    place = f"is in {rank.where}" if rank.where else "runs code of its own"
    return f"{place}, and blocks its event loop" if rank.state == "blocked" else place


def _deadlock(ranks: Ranks) -> Verdict | None:
    """A cycle of long waits. It is none while other tasks of those ranks are making calls."""
    stuck = {rank: x for rank, x in _stuck_on_others(ranks).items() if not _is_making_calls(x)}
    while free := [rank for rank, x in stuck.items() if stuck.keys().isdisjoint(x.waiting_for)]:
        for rank in free:
            del stuck[rank]
    if not stuck:
        return None
    awaited = {rank: min(stuck.keys() & x.waiting_for) for rank, x in stuck.items()}
    path = [min(stuck)]
    while (next_ := awaited[path[-1]]) not in path:
        path.append(next_)
    cycle = path[path.index(next_) :]
    steps = [f"rank {x} waits for rank {awaited[x]} in {stuck[x].call}" for x in cycle[:3]]
    more = f", and so on through {len(cycle)} ranks" if cycle[3:] else ""
    return Verdict("deadlock", sorted(cycle), f"Deadlock: {'; '.join(steps)}{more}.")


def _silent(ranks: Ranks) -> Verdict | None:
    if silent := [each for each in ranks if not each.answers]:
        text = f"{_name(silent[0])} {silent[0].detail}.{_also(silent)}"
        return Verdict("silent", [each.rank for each in silent], text)
    return None


def _slow(ranks: Ranks) -> Verdict | None:
    """In training it goes by the time for a sample, and otherwise by the time outside of waits."""
    if all(each.pace and each.pace.speed for each in ranks):
        costs = [1 / each.pace.speed for each in ranks if each.pace]
    else:
        costs = [max(_LEAST_BUSY, 1 - (each.waiting_share or 0)) for each in ranks]
        # Ranks that share no call may have different roles, and of two neither is the odd one.
        calls = [{call.call for call in each.last_calls} for each in ranks]
        if len(ranks) < 3 and not set.intersection(*calls):
            return None
    usual = statistics.median_low(costs)
    slow = sorted((x for x in ranks if costs[x.rank] >= SLOW * usual), key=lambda x: -costs[x.rank])
    if not slow:
        return None
    pace = slow[0].pace
    cause = " It mostly waits for its data." if pace and pace.loading > pace.computing else ""
    factor = costs[slow[0].rank] / usual
    how = (
        "the others mostly wait"
        if usual == _LEAST_BUSY
        else f"it takes {factor:.1f} times as long as the others"
    )
    text = f"{_name(slow[0])} is slow: {how}."
    return Verdict("slow", sorted(each.rank for each in slow), text + cause + _also(slow))


def _in_call(ranks: Ranks) -> Verdict | None:
    """No rank is missing from a call. Yet one may keep its part from being done."""
    if not (stuck := [each for each in ranks if _is_stuck(each)]):
        return None
    longest = max(stuck, key=lambda each: each.seconds or 0)
    wait = f"has waited for {duration(longest.seconds or 0)} in {longest.call}"
    if blocked := [each for each in ranks if each.state == "blocked"]:
        text = f"{_name(blocked[0])} {_doing(blocked[0])}. Rank {longest.rank} {wait}."
        return Verdict("waiting", [each.rank for each in blocked], text + _also(blocked))
    if len(stuck) == len(ranks):
        return Verdict("waiting", [], f"All ranks are in a call. Rank {longest.rank} {wait}.")
    return None


def _aside(ranks: Ranks) -> Verdict | None:
    """A task that only listens may wait for ever. But no call is being made, so it may matter."""
    waiters = [
        x for x in ranks if x.state == "running" and x.call and (x.seconds or 0) >= LONG_WAIT
    ]
    if not waiters or any(map(_is_making_calls, ranks)):
        return None
    rank = max(waiters, key=lambda each: each.seconds or 0)
    wait = f"has waited for {duration(rank.seconds or 0)} in {rank.call}"
    return Verdict("waiting", [], f"{_name(rank)} {_doing(rank)}, while another task {wait}.")
