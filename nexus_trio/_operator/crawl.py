"""One round of questions.

Each report names the other members, so one rank leads to all. Every question is put as soon as its
rank is known, and has its own time limit. So those that do not answer cost that time only once.
"""

from collections.abc import Callable

import trio

from .._monitor.messages import AskReport, Report
from .._startup.messages import RankInfo
from .answers import Answers, NoJob, Silence, job_id
from .caller import Caller


class Crawl:
    """The rank whose token is `historian` is asked for its history too."""

    nursery: trio.Nursery

    def __init__(
        self, caller: Caller, is_wanted: Callable[[Report], bool], historian: bytes | None
    ) -> None:
        self._began = trio.current_time()
        self._caller = caller
        self._rosters = caller.rosters
        self._historian = historian
        self._is_wanted = is_wanted
        self._answers: dict[bytes, Report | Silence | None] = {}  # None while it is asked.
        self._located: set[bytes] = set()  # The tokens to which the address has led.
        self._wanted: set[str] = set()  # Ids of jobs.
        self._strangers = 0  # Monitors on this host that have another key.
        self._troubles: list[str] = []

    def ask_this_host(self) -> None:
        tokens, self._strangers = self._caller.local_tokens()
        for token in tokens:
            self._answers[token] = None
            self.nursery.start_soon(self._ask, token, None)

    async def ask_the_way(self, address: str) -> None:
        try:
            infos = (await self._caller.locate(address)).infos
        except NoJob as error:
            self._troubles.append(str(error))
            return
        self._located.update(each.token for each in infos)
        for report in list(self._answers.values()):
            if isinstance(report, Report):
                self._follow(report)
        self.ask_all(infos)

    def ask_all(self, ranks: list[RankInfo]) -> None:
        for rank in ranks:
            if rank.token not in self._answers:
                self._answers[rank.token] = None
                self.nursery.start_soon(self._ask, rank.token, rank)

    async def _ask(self, token: bytes, rank: RankInfo | None) -> None:
        known = {world: epoch for world, (epoch, _) in self._rosters.items()}
        request = AskReport(known, with_history=token == self._historian)
        answer = self._answers[token] = await (
            self._caller.ask_here(token, request, Report, only_own=not self._located)
            if rank is None
            else self._caller.ask(rank, request, Report)
        )
        if isinstance(answer, Report):
            self._follow(answer)

    def _follow(self, report: Report) -> None:
        epoch, _ = self._rosters.get(report.world, (-2, []))
        is_news = report.members is not None and report.epoch > epoch
        if is_news and report.members:
            self._rosters[report.world] = report.epoch, report.members
        if report.me.token in self._located or self._is_wanted(report):
            is_news |= job_id(report) not in self._wanted
            self._wanted.add(job_id(report))
        if is_news and report.world in self._rosters and job_id(report) in self._wanted:
            self.ask_all(self._rosters[report.world][1])

    def jobs(self) -> list[Answers]:
        found: dict[str, dict[bytes, Report]] = {}
        for token, answer in self._answers.items():
            if isinstance(answer, Report) and job_id(answer) in self._wanted:
                found.setdefault(job_id(answer), {})[token] = answer
        jobs = [self._job(id_, reports) for id_, reports in sorted(found.items())]
        # Those that are still starting at the rendezvous of a running world are its joiners.
        homes = {address for each in jobs if each.senior.world for address in _ways_in(each)}
        return [each for each in jobs if each.senior.world or homes.isdisjoint(each.job.addresses)]

    def _job(self, id_: str, reports: dict[bytes, Report]) -> Answers:
        if (world := next(iter(reports.values())).world) in self._rosters:
            members = self._rosters[world][1]
        else:
            members = sorted((each.me for each in reports.values()), key=lambda me: me.rank or 0)
        silences = {}
        for member in members:
            if member.token not in reports:
                answer = self._answers.get(member.token)
                is_starting = not isinstance(answer, Silence)  # It is a moment behind the others.
                silences[member.token] = _STARTING if is_starting else answer
        return Answers(id_, self._began, members, reports, silences)  # type: ignore[arg-type]

    def have_ended(self, ranks: list[RankInfo]) -> bool:
        answers = (self._answers.get(each.token) for each in ranks)
        return all(isinstance(each, Silence) and each.state == "ended" for each in answers)

    def excuse(self, target: str | None, *, is_address: bool) -> str:
        silences = [each for each in self._answers.values() if isinstance(each, Silence)]
        lines = [f"pid {each.pid} on this host {each.text}" for each in silences if each.pid]
        if self._located and not lines:
            lines = [f"a rank {text}" for text in dict.fromkeys(each.text for each in silences)]
        if lines:
            return "\n  ".join(["no rank answers:", *lines])
        if is_address:
            return "; ".join(self._troubles) or f"no rank has come to {target} yet"
        text = f"this user has no job {f'{target!r} ' if target else ''}on this host"
        reports = (each for each in self._answers.values() if isinstance(each, Report))
        if others := sorted({f"{job_id(each)} ({each.job.script})" for each in reports}):
            return f"{text}, but has {', '.join(others)}"
        lines = [
            f"{text}. A rank answers once its script has begun to open its world.",
            "For a job elsewhere, give its rendezvous as host:port.",
        ]
        if self._strangers:
            lines.append(f"{self._strangers} rank(s) on this host have another cluster key.")
        return "\n".join(lines)


_STARTING = Silence("silent", "has not finished starting")


def _ways_in(answers: Answers) -> set[str]:
    reports = answers.reports.values()
    return {address for each in reports for address in (*each.job.addresses, *each.doors)}
