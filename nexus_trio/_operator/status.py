"""What the answers of a job's ranks say together. `nexus-trio status --json` prints a `Status`."""

from typing import Literal

import msgspec

from .._monitor.messages import Load, Pace, PastCall, Report, Training, Wait
from .._printable import printable
from .._startup.messages import MONITOR, RankInfo
from .answers import Answers
from .words import name_frame

State = Literal[
    "running", "waiting", "blocked", "starting", "stopped", "silent", "unreachable", "ended"
]


class RankStatus(msgspec.Struct):
    rank: int
    host: str
    pid: int
    state: State
    detail: str = ""  # In words that follow its name, if it does not answer or is starting.
    transports: list[str] = []
    call: str | None = None  # The one that holds it up, or else one that a task waits in.
    seconds: float | None = None  # In that call, or else since its last.
    waiting_for: list[int] = []
    where: str | None = None
    last_calls: list[PastCall] = []
    waiting_share: float | None = None
    cpu_seconds: float | None = None
    memory: int | None = None
    bytes_sent: list[int] = []  # To each rank.
    pace: Pace | None = None
    load: Load | None = None

    @property
    def answers(self) -> bool:
        return self.cpu_seconds is not None


class Verdict(msgspec.Struct, frozen=True):
    kind: Literal["well", "starting", "slow", "waiting", "deadlock", "silent", "unsaved", "ended"]
    ranks: list[int]  # Those at fault.
    text: str


class Status(msgspec.Struct):
    id: str
    name: str | None
    script: str
    is_elastic: bool
    seconds: float  # For which it has run.
    address: str | None  # For these commands, on another host.
    ranks: list[RankStatus]
    training: Training | None
    verdict: Verdict | None = None


def combine(answers: Answers) -> Status:
    """It has no verdict yet."""
    job, senior = answers.job, answers.senior
    ranks = {member.id: rank for rank, member in enumerate(answers.members)}
    counts = {
        report.me.id: {(context, tag): count for context, tag, count in report.counts}
        for report in answers.reports.values()
    }
    statuses = []
    for rank, member in enumerate(answers.members):
        if (report := answers.reports.get(member.token)) is None:
            statuses.append(_of_silent(rank, member, answers))
        elif not report.world:
            rank = rank if member.rank is None else member.rank
            statuses.append(_of_starting(rank, report))
        else:
            statuses.append(_of_member(rank, report, ranks, counts))
    seconds = max(each.seconds for each in answers.reports.values())
    trainings = (each.training for each in (senior, *answers.reports.values()))
    return Status(
        *(answers.id, job.name, job.script, job.is_elastic, seconds, _address(answers)),
        statuses,
        next(filter(None, trainings), None),
    )


def _address(answers: Answers) -> str | None:
    """A monitor's is the best, since that answers whatever its rank does."""
    answering = [each for each in answers.members if each.token in answers.reports]
    ports = [address for each in answering for address in each.addresses.get(MONITOR, ())]
    address = next(iter([*ports, *answers.senior.doors]), None)
    return address and printable(address)


def _of_silent(rank: int, member: RankInfo, answers: Answers) -> RankStatus:
    silence = answers.silences[member.token]
    status = RankStatus(rank, member.profile.member.host, member.pid, silence.state, silence.text)
    links = [x.links[member.id] for x in answers.reports.values() if member.id in x.links]
    status.transports = sorted({link.transport for link in links})
    if end := next((link.end for link in links if link.end), None):
        status.state, status.detail = "ended", f"has failed: {end}"
    elif silence.doing:
        status.detail += f". At its last heartbeat it was {silence.doing}"
    status.detail = printable(status.detail)
    return status


def _of_starting(rank: int, report: Report) -> RankStatus:
    me = report.me.profile.member
    status = RankStatus(rank, me.host, me.pid, "starting", printable(report.starting))
    status.seconds, status.cpu_seconds = report.seconds, report.cpu_seconds
    status.memory = report.memory
    return status


def _of_member(
    rank: int, report: Report, ranks: dict[int, int], counts: dict[int, dict[tuple[int, int], int]]
) -> RankStatus:
    me, wait = report.me.profile.member, next(iter(report.waits), None)
    # A task that only listens may have waited longer than one that needs a certain rank.
    wait = next(
        (each for each in report.waits if each.turn or (each.members and not each.is_aside)), wait
    )
    last = next((each.seconds_ago for each in report.calls), report.seconds)
    return RankStatus(
        *(rank, me.host, me.pid),
        "blocked" if report.blocked else "waiting" if wait and not wait.is_aside else "running",
        transports=sorted({link.transport for link in report.links.values()}),
        call=printable(wait.call) if wait else None,
        seconds=wait.seconds if wait else last,
        waiting_for=sorted(ranks[x] for x in _awaited(wait, counts) if x in ranks) if wait else [],
        where=printable(name_frame(report.where)) if report.where else None,
        last_calls=[msgspec.structs.replace(x, call=printable(x.call)) for x in report.calls],
        waiting_share=report.waiting,
        cpu_seconds=report.cpu_seconds,
        memory=report.memory,
        bytes_sent=[report.links[id_].sent if id_ in report.links else 0 for id_ in ranks],
        pace=report.pace,
        load=report.load,
    )


def _awaited(wait: Wait, counts: dict[int, dict[tuple[int, int], int]]) -> list[int]:
    """In a collective, the rank from which it needs a chunk may be waiting too. So this goes by
    the calls that each has made. One that does not answer is taken not to have made it."""
    if (turn := wait.turn) is None:
        return wait.members
    return [
        member
        for member, number in turn.numbers.items()
        if member not in counts or counts[member].get((turn.context, turn.tag), 0) <= number
    ]
