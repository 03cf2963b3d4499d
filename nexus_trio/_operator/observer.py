"""Finds a job, and asks its ranks' monitors.

Each report names the other members, so one rank leads to all. Every question is put as soon as its
rank is known, and has its own time limit. So those that do not answer cost that time only once.
"""

import errno
import hashlib
import os
import socket
import struct
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal, TypeVar

import attrs
import msgspec
import trio

from .._channel import CHANNEL_ERRORS, Channel
from .._config.parsers import parse_rendezvous
from .._config.settings import Config
from .._errors import AuthError, NexusError
from .._monitor.door import local_name, local_tokens
from .._monitor.messages import AskAfter, AskReport, Hearsay, Job, Report
from .._monitor.monitor import is_stopped
from .._security.auth import ANYONE, Credentials
from .._security.key import cluster_key
from .._startup.descriptors import raise_limit
from .._startup.dialing import explain, first_to_open
from .._startup.endpoints import connect_to
from .._startup.messages import MONITOR, Locate, Located, RankInfo
from .._transport import Traits
from .._unix import UnixSockets

T = TypeVar("T")

PATIENCE = 1.0  # Seconds, for one answer.

_AT_ONCE = 128
_CREDENTIALS = struct.Struct("iII")  # The pid, uid and gid that SO_PEERCRED gives.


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


class Observer:
    """It stays with the job that it has first found, also into that job's later runs.

    Args:
        target: An address, or the id or the name of a job on this host. With None there must be
            only one job on this host.
    """

    def __init__(self, target: str | None, config: Config, patience: float = PATIENCE) -> None:
        raise_limit()
        self._target = target
        self._config = config
        self._patience = patience
        self._credentials = Credentials(cluster_key(config), None, config.encrypt)
        self._limiter = trio.CapacityLimiter(_AT_ONCE)
        self._rosters: dict[bytes, tuple[int, list[RankInfo]]] = {}  # The latest, by world.
        self._last: Answers | None = None

    async def survey(self, *, with_history: bool = False) -> Answers:
        """Raises `NoJob` or `SeveralJobs`. Only the senior rank is asked for its history."""
        crawl = _Crawl(self, self._rosters, self._is_wanted)
        async with trio.open_nursery() as crawl.nursery:
            crawl.ask_this_host(self._credentials.key)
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
        self._rosters = {w: each for w, each in self._rosters.items() if w == answers.senior.world}
        async with trio.open_nursery() as nursery:
            for member in answers.members:
                if member.token in answers.silences:
                    nursery.start_soon(self._ask_after, answers, member)
            if with_history and answers.senior.training is not None:
                nursery.start_soon(self._add_history, answers)
        return answers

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
        hearsay = await self.ask(neighbour, AskAfter(member.id), Hearsay)
        if isinstance(hearsay, Hearsay) and silence.state != "ended":
            silence = _STOPPED if hearsay.is_stopped else silence
            answers.silences[member.token] = attrs.evolve(silence, doing=hearsay.doing)

    async def _add_history(self, answers: Answers) -> None:
        senior = answers.senior
        report = await self.ask(senior.me, AskReport({senior.world: senior.epoch}, True), Report)
        if isinstance(report, Report):
            with_history = msgspec.structs.replace(senior, history=report.history)
            answers.reports[senior.me.token] = with_history

    # One question

    async def ask(self, rank: RankInfo, request: msgspec.Struct, kind: type[T]) -> T | Silence:
        if rank.machine == self._credentials.machine:
            return await self.ask_here(rank.token, request, kind)
        known = (each for _, roster in self._rosters.values() for each in roster)
        rank = next((each for each in known if each.token == rank.token), rank)
        if not (addresses := rank.addresses.get(MONITOR)):
            return Silence("unreachable", "cannot be asked, since it has no port for that")
        connected: list[str] = []
        async with self._limiter:
            try:
                with trio.move_on_after(self._patience):
                    async with first_to_open(
                        addresses, lambda each: self._call(each, rank.token, connected)
                    ) as channel:
                        return await _exchange(channel, request, kind)
            except (AuthError, *CHANNEL_ERRORS) as error:
                if connected or os.strerror(errno.ECONNREFUSED) in str(error):
                    return Silence("ended", f"has ended, or a firewall refuses calls ({error})")
                return Silence("unreachable", f"cannot be reached ({error})")
        if connected:
            return Silence(
                "silent", "does not answer: it is stopped, or in a call that holds the GIL"
            )
        return Silence(
            "unreachable",
            f"cannot be reached at {addresses[0]}: its host is down, or has a firewall",
        )

    async def ask_here(
        self, token: bytes, request: msgspec.Struct, kind: type[T], *, only_own: bool = False
    ) -> T | Silence:
        name, pid = local_name(self._credentials.key, token), None
        async with self._limiter:
            try:
                with trio.move_on_after(self._patience):
                    async with UnixSockets().connect(name) as stream:
                        pid, user = _owner_of(stream)
                        if only_own and user != os.geteuid():
                            return Silence("ended", "is another user's")
                        if is_stopped(pid):
                            return attrs.evolve(_STOPPED, pid=pid)
                        channel = await self._credentials.authenticate(
                            stream, Traits(same_host=True), dialed=True, wanted=token
                        )
                        return await _exchange(channel, request, kind)
            except (AuthError, *CHANNEL_ERRORS):
                return Silence("ended", "has ended, or has no monitor")
        text = "does not answer: it is in a call that holds the GIL, or its host is overloaded"
        return Silence("silent", text, pid)

    async def locate(self, address: str) -> Located:
        """Raises `NoJob`."""
        try:
            with trio.fail_after(self._patience):
                async with self._call(address, ANYONE, []) as channel:
                    return await _exchange(channel, Locate(), Located)
        except trio.TooSlowError:
            raise NoJob(f"{address} does not answer") from None
        except (NexusError, *CHANNEL_ERRORS) as error:
            raise NoJob(f"at {address}, {explain(error)}") from error

    @asynccontextmanager
    async def _call(
        self, address: str, token: bytes, connected: list[str]
    ) -> AsyncIterator[Channel]:
        async with connect_to(address, self._config) as (stream, traits):
            connected.append(address)
            yield await self._credentials.authenticate(stream, traits, dialed=True, wanted=token)


_STOPPED = Silence("stopped", "is stopped, by a signal or a debugger")


async def _exchange(channel: Channel, request: msgspec.Struct, kind: type[T]) -> T:
    await channel.send(request)
    return await channel.receive(kind)


def _owner_of(stream: Any) -> tuple[int, int]:
    """The pid and the user of the process that listens, even if that cannot run."""
    data = stream.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(data)[:2]


def job_id(report: Report) -> str:
    """Until a world has formed, its ranks have only their rendezvous in common."""
    mark = report.world or ascii([report.job.addresses, report.job.name]).encode()
    return hashlib.sha256(mark).hexdigest()[:6]


class _Crawl:
    """One round of questions."""

    nursery: trio.Nursery

    def __init__(
        self,
        observer: Observer,
        rosters: dict[bytes, tuple[int, list[RankInfo]]],
        is_wanted: Callable[[Report], bool],
    ) -> None:
        self._began = trio.current_time()
        self._observer = observer
        self._rosters = rosters
        self._is_wanted = is_wanted
        self._answers: dict[
            bytes, Report | Silence | None
        ] = {}  # By token. None while it is asked.
        self._located: set[bytes] = set()  # The tokens to which the address has led.
        self._wanted: set[str] = set()  # Ids of jobs.
        self._strangers = 0  # Monitors on this host that have another key.
        self._troubles: list[str] = []

    def ask_this_host(self, key: str) -> None:
        tokens, self._strangers = local_tokens(key)
        for token in tokens:
            self._answers[token] = None
            self.nursery.start_soon(self._ask, token, None)

    async def ask_the_way(self, address: str) -> None:
        try:
            infos = (await self._observer.locate(address)).infos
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
        request = AskReport({world: epoch for world, (epoch, _) in self._rosters.items()})
        answer = self._answers[token] = await (
            self._observer.ask_here(token, request, Report, only_own=not self._located)
            if rank is None
            else self._observer.ask(rank, request, Report)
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
        if self._strangers:
            text += (
                f", but {self._strangers} process(es) here have another cluster key. If they are "
                "yours, set NEXUS_TRIO_KEY as they have it"
            )
        return f"{text}. For a job elsewhere, give its rendezvous as host:port."


_STARTING = Silence("silent", "has not finished starting")


def _ways_in(answers: Answers) -> set[str]:
    reports = answers.reports.values()
    return {address for each in reports for address in (*each.job.addresses, *each.doors)}
