"""`drain`, `save` and `stop`. Each returns once it has taken effect, with a line that says so."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial

import trio

from .._errors import NexusError
from .._member import name_rank
from .._monitor.messages import Attend, Command, CommandName, Ending, Report
from .._printable import printable
from .._startup.messages import Heard, RankInfo
from .._ungrouped import ungrouped
from .answers import Answers, NoJob, Silence
from .observer import PATIENCE, Observer
from .verdict import judge

_POLL = 0.2  # Seconds.
_QUIET = 5.0  # How long it waits before it says what for.
_MOST_ATTENDED = 8

_NEEDS = {
    "drain": "only a member of an elastic world can be drained, and this job needs all its ranks",
    "save": "only training that has a save_path can save",
    "stop": "only training or a pool can be stopped. To end another job, send its launcher SIGTERM",
}

Say = Callable[[str], None]


async def drain(observer: Observer, rank: int, say: Say) -> str:
    answers = await _ready_for(observer, "drain")
    if rank >= (size := len(answers.members)):
        raise NexusError(f"there is no rank {rank}: the job has {size}, which count from 0")
    member = answers.members[rank]
    name = name_rank(rank, member.profile.member.host, member.pid)

    def outcome(now: Answers) -> str | None:
        has_left = all(each.token != member.token for each in now.members)
        return f"{name} has left, and {len(now.members)} go on." if has_left else None

    # Of two drains at once, at least one sees the other, since each marks its rank and then looks.
    async with _attending(observer, answers, member) as conclude:
        _check_enough_stay(await observer.survey(), member)
        if silence := await _tell(observer, member, "drain"):
            raise NexusError(f"{name} {silence.text}. If you kill it, the others go on.")
        if line := await _follow(observer, answers, outcome, say):
            return line
        await conclude()
        return f"The run has come to its end, and {name} with it."


def _check_enough_stay(answers: Answers, leaver: RankInfo) -> None:
    others = [each.token for each in answers.members if each.token != leaver.token]
    stayers = [x for x in filter(None, map(answers.reports.get, others)) if not x.is_leaving]
    if (staying := len(stayers)) < answers.job.min_size:
        why = ", since others are leaving or do not answer" if staying < len(others) else ""
        raise NexusError(
            f"the job needs {answers.job.min_size} rank(s), and would have {staying}{why}. "
            "Add one first, or else stop the job."
        )
    if _can_save(answers.reports.values()) and not _can_save(stayers):
        raise NexusError("no other rank has a save_path. Add one that has, or else stop the job.")


def _can_save(reports: Iterable[Report]) -> bool:
    return any("save" in each.job.commands for each in reports)


async def save(observer: Observer, say: Say) -> str:
    answers = await _ready_for(observer, "save")
    async with _attending(observer, answers) as conclude:
        saved = await _save(observer, answers, say)
        return saved or f"The run has come to its end. {await conclude()}".strip()


async def _save(observer: Observer, answers: Answers, say: Say, sequel: str = "") -> str | None:
    asked = trio.current_time()

    def outcome(now: Answers) -> str | None:
        for report in now.reports.values():
            last = report.training and report.training.checkpoint
            if last and last.seconds_ago <= now.began - asked:
                if last.error is not None:
                    raise NexusError(printable(last.error) + sequel)
                if last.path is not None:
                    return _name_saved(last.path, report.me)
        return None

    await _tell_two(observer, answers, "save")
    return await _follow(observer, answers, outcome, say)


async def stop(observer: Observer, say: Say) -> str:
    """It tries a save first, since a run whose last checkpoint fails has lost its work."""
    answers = await _ready_for(observer, "stop")
    async with _attending(observer, answers) as conclude:
        can_save = _can_save(answers.reports.values())
        if not can_save or await _save(observer, answers, say, "\nSo the run goes on."):
            await _tell_two(observer, answers, "stop")
            await _follow(observer, answers, lambda _: None, say)
        return f"The run has stopped. {await conclude()}".strip()


def _name_saved(path: str, writer: RankInfo) -> str:
    return printable(f"Saved {path} on {writer.host}.")


@asynccontextmanager
async def _attending(
    observer: Observer, answers: Answers, leaver: RankInfo | None = None
) -> AsyncIterator[Callable[[], Awaitable[str]]]:
    """Stay on the line to the senior ranks, since a run that has gone cannot be asked how.

    It gives a function for when the run has ended. That raises unless the run has ended well, and
    returns a sentence on its last checkpoint, if it has one.
    """
    tokens = answers.reports.keys() - {leaver and leaver.token}
    seniors = [each for each in answers.members if each.token in tokens][:_MOST_ATTENDED]
    lines = [_Line(each, is_leaver=each is leaver) for each in filter(None, [*seniors, leaver])]
    with ungrouped():
        async with trio.open_nursery() as nursery:
            for line in lines:
                nursery.start_soon(line.hold, observer)
            for line in lines:
                await line.heard.wait()
            try:
                yield partial(_conclude, lines)
            finally:
                nursery.cancel_scope.cancel()


class _Line:
    """To one rank, which says how its block has ended."""

    def __init__(self, member: RankInfo, *, is_leaver: bool) -> None:
        self.member = member
        self.heard, self.ended = trio.Event(), trio.Event()
        self.ending: Ending | None = None
        self._is_leaver = is_leaver

    async def hold(self, observer: Observer) -> None:
        request = Attend(self._is_leaver)
        answer = await observer.caller.ask(self.member, request, Ending, self.heard.set)
        if isinstance(answer, Ending) and not self._is_leaver:
            self.ending = answer
        self.heard.set()
        self.ended.set()


async def _conclude(lines: list[_Line]) -> str:
    with trio.move_on_after(PATIENCE):
        for line in lines:
            await line.ended.wait()
    endings = [(line.ending, line.member) for line in lines if line.ending]
    if all(ending.failure for ending, _ in endings):
        how = endings[0][0].failure if endings else "its ranks have died. See its output."
        raise NexusError(printable(f"the run has failed meanwhile: {how}"))
    files = [(x.checkpoint, member) for x, member in endings if x.checkpoint and not x.failure]
    files.sort(key=lambda each: each[0].seconds_ago)
    return next((_name_saved(last.path, member) for last, member in files if last.path), "")


async def _ready_for(observer: Observer, name: CommandName) -> Answers:
    answers = await observer.survey()
    if not any(name in each.job.commands for each in answers.reports.values()):
        is_starting = not answers.senior.world or (
            answers.job.is_elastic and not answers.job.commands
        )
        raise NexusError("the job is still starting" if is_starting else _NEEDS[name])
    return answers


async def _tell(observer: Observer, member: RankInfo, name: CommandName) -> Silence | None:
    answer = await observer.caller.ask(member, Command(name), Heard)
    return answer if isinstance(answer, Silence) else None


async def _tell_two(observer: Observer, answers: Answers, name: CommandName) -> None:
    """So that it is not lost with one. They pass it on to the others."""
    takers = [each.me for each in answers.reports.values() if name in each.job.commands]
    silences = [await _tell(observer, each, name) for each in takers[:2]]
    if None not in silences:
        raise NexusError("the ranks have ceased to answer")


async def _follow(
    observer: Observer, first: Answers, outcome: Callable[[Answers], str | None], say: Say
) -> str | None:
    """Until there is an `outcome`. None if the run ends first."""
    speak_at = trio.current_time() + _QUIET
    while True:
        await trio.sleep(_POLL)
        try:
            now = await observer.survey()
        except NoJob as error:
            if error.has_ended:
                return None
            continue
        if now.id != first.id:
            return None
        if line := outcome(now):
            return line
        if trio.current_time() > speak_at and (verdict := judge(now).verdict):
            say(f"The request waits for the next step. {verdict.text}")
            speak_at = float("inf")
