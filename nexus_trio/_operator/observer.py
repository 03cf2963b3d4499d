"""Finds a job, and follows it."""

from contextlib import suppress

import attrs
import msgspec
import trio

from .._config.parsers import parse_rendezvous
from .._config.settings import Config
from .._monitor.messages import AskAfter, AskReport, Hearsay, Report
from .._monitor.monitor import process_state
from .._startup.messages import RankInfo
from .answers import STOPPED, Answers, NoJob, SeveralJobs, job_id
from .caller import Caller
from .crawl import Crawl

PATIENCE = 1.0  # Seconds, for one answer.
BETWEEN_RUNS = "The job's world has ended, and some of its processes go on."


class Observer:
    """It stays with the job that it has first found, also into that job's later runs.

    Args:
        target: An address, or the id or the name of a job on this host. With None there must be
            only one job on this host.
    """

    def __init__(self, target: str | None, config: Config, patience: float = PATIENCE) -> None:
        self.caller = Caller(config, patience)
        self._target = target
        self._last: Answers | None = None

    async def survey(self, *, with_history: bool = False) -> Answers:
        """Raises `NoJob` or `SeveralJobs`. Only the senior rank is asked for its history."""
        historian = self._last.senior.me.token if with_history and self._last else None
        crawl = Crawl(self.caller, self._is_wanted, historian)
        async with trio.open_nursery() as crawl.nursery:
            crawl.ask_this_host()
            if self._last is not None:
                crawl.ask_all(self._last.members)
            for address in self._addresses() if self._last is None else ():
                crawl.nursery.start_soon(crawl.ask_the_way, address)
        if not (jobs := crawl.jobs()) and self._last is not None:  # A later run may be elsewhere.
            async with trio.open_nursery() as crawl.nursery:
                for address in self._addresses():
                    crawl.nursery.start_soon(crawl.ask_the_way, address)
            jobs = crawl.jobs()
        if not jobs:
            excuse = crawl.excuse(self._target, is_address=bool(self._addresses()))
            raise NoJob(
                excuse, has_ended=crawl.have_ended(self._last.members if self._last else [])
            )
        if len(jobs) > 1 and self._last is None:
            raise SeveralJobs(jobs)
        answers = self._last = max(jobs, key=lambda each: each.senior.me.run)
        for world in self.caller.rosters.keys() - {answers.senior.world}:
            del self.caller.rosters[world]
        async with trio.open_nursery() as nursery:
            for member in answers.members:
                if member.token in answers.silences:
                    nursery.start_soon(self._ask_after, answers, member)
            if with_history and answers.senior.training and answers.senior.history is None:
                nursery.start_soon(self._add_history, answers)
        return answers

    async def has_job_ended(self) -> bool:
        """Its world has. But while its processes or its launcher live, another may follow."""
        assert self._last is not None
        if any(_is_alive(self.caller.pids.get(each.token)) for each in self._last.members):
            return False
        for address in self._addresses():
            with suppress(NoJob):
                if (await self.caller.locate(address)).is_launcher:
                    return False
        return True

    def _addresses(self) -> list[str]:
        with suppress(ValueError, TypeError):
            return parse_rendezvous(self._target).split(",")
        return []

    def _is_wanted(self, report: Report) -> bool:
        if self._last is not None:
            known = self._last.senior
            is_sequel = report.job.addresses and report.job.addresses == known.job.addresses
            is_same = job_id(report) == self._last.id or report.me.token == known.me.token
            return is_same or bool(is_sequel and report.job.name == known.job.name)
        names = [job_id(report), report.job.name, *report.job.addresses, *report.doors]
        return self._target is None or not {self._target, *self._addresses()}.isdisjoint(names)

    async def _ask_after(self, answers: Answers, member: RankInfo) -> None:
        """A rank on its host can tell whether it is stopped."""
        silence = answers.silences[member.token]
        others = [each.me for each in answers.reports.values()]
        neighbour = min(others, key=lambda each: each.machine != member.machine)
        hearsay = await self.caller.ask(neighbour, AskAfter(member.id), Hearsay)
        if isinstance(hearsay, Hearsay) and silence.state != "ended":
            silence = STOPPED if hearsay.is_stopped else silence
            answers.silences[member.token] = attrs.evolve(silence, doing=hearsay.doing)

    async def _add_history(self, answers: Answers) -> None:
        senior = answers.senior
        report = await self.caller.ask(
            senior.me, AskReport({senior.world: senior.epoch}, True), Report
        )
        if isinstance(report, Report):
            with_history = msgspec.structs.replace(senior, history=report.history)
            answers.reports[senior.me.token] = with_history


def _is_alive(pid: int | None) -> bool:
    return bool(pid and process_state(pid) not in ("", "Z"))
