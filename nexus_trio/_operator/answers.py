"""What a job's ranks have answered, and why some have not."""

import hashlib
from typing import Literal

import attrs

from .._errors import NexusError
from .._monitor.messages import Job, Report
from .._startup.messages import RankInfo


class NoJob(NexusError):
    """None is running, or none answers. It `has_ended` unless some rank may still be there."""

    def __init__(self, text: str, *, has_ended: bool = False) -> None:
        super().__init__(text)
        self.has_ended = has_ended


class SeveralJobs(NexusError):
    def __init__(self, jobs: list["Answers"]) -> None:
        listed = "".join(f"\n  {each.id}  {each.job.script}" for each in jobs)
        super().__init__(f"there are {len(jobs)} jobs. Give the id of one:{listed}")
        self.jobs = jobs


@attrs.frozen
class Silence:
    """Why a rank has not answered."""

    state: Literal["stopped", "silent", "unreachable", "ended"]
    text: str
    pid: int | None = None  # If this host's kernel has told it.
    doing: str = ""  # According to its last heartbeat.


STOPPED = Silence("stopped", "is stopped, by a signal or a debugger")


@attrs.define
class Answers:
    """Those of one job, by the ranks' tokens. While it starts, `members` are those that answer."""

    id: str
    began: float  # When they were asked for, by trio's clock.
    members: list[RankInfo]
    reports: dict[bytes, Report]
    silences: dict[bytes, Silence]

    @property
    def job(self) -> Job:
        return self.senior.job

    @property
    def senior(self) -> Report:
        ours = (self.reports[each.token] for each in self.members if each.token in self.reports)
        return next(ours, None) or next(iter(self.reports.values()))


def job_id(report: Report) -> str:
    """Until a world has formed, its ranks have only their rendezvous in common."""
    mark = report.world or ascii([report.job.addresses, report.job.name]).encode()
    return hashlib.sha256(mark).hexdigest()[:6]
