"""`drain`, `save` and `stop`. Each returns once it has taken effect, with a line that says so."""

from collections.abc import Callable

import trio

from .._errors import NexusError
from .._member import name_rank
from .._monitor.messages import Command, CommandName
from .._printable import printable
from .._startup.messages import Heard, RankInfo
from .answers import Answers, NoJob, Silence
from .observer import Observer
from .verdict import judge

_POLL = 0.2  # Seconds.
_QUIET = 5.0  # How long it waits before it says what for.

_NEEDS = {
    "drain": "only a member of an elastic world can be drained, and this job needs all its ranks",
    "save": "only training that has a save_path can save",
    "stop": "only training can be stopped. To end another job, send its launcher SIGTERM",
}

Say = Callable[[str], None]


async def drain(observer: Observer, rank: int, say: Say) -> str:
    answers = await _ready_for(observer, "drain")
    size, least = len(answers.members), answers.job.min_size
    if rank >= size:
        raise NexusError(f"there is no rank {rank}: the job has {size}, which count from 0")
    if size <= least:
        raise NexusError(
            f"the job needs {least} rank(s), and has {size}. Add one first, or else stop the job."
        )
    member = answers.members[rank]
    name = name_rank(rank, member.profile.member.host, member.pid)
    if silence := await _tell(observer, member, "drain"):
        raise NexusError(f"{name} {silence.text}. If you kill it, the others go on.")

    def outcome(now: Answers) -> str | None:
        has_left = all(each.token != member.token for each in now.members)
        return f"{name} has left, and {len(now.members)} go on." if has_left else None

    return await _follow(observer, answers, outcome, say) or f"The run has ended, {name} too."


async def save(observer: Observer, say: Say) -> str:
    answers, asked = await _ready_for(observer, "save"), trio.current_time()
    await _tell_any(observer, answers, "save")

    def outcome(now: Answers) -> str | None:
        for report in now.reports.values():
            last = report.training and report.training.checkpoint
            if last and last.seconds_ago <= now.began - asked:
                if last.error is not None:
                    raise NexusError(printable(last.error))
                if last.path is not None:
                    return printable(f"Saved {last.path} on {report.me.host}.")
        return None

    saved = await _follow(observer, answers, outcome, say)
    return saved or "The run has ended before it could be seen to save. Its output says how."


async def stop(observer: Observer, say: Say) -> str:
    answers = await _ready_for(observer, "stop")
    await _tell_any(observer, answers, "stop")
    await _follow(observer, answers, lambda _: None, say)
    return "The run has stopped."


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


async def _tell_any(observer: Observer, answers: Answers, name: CommandName) -> None:
    """Two are told, so that it is not lost with one. They pass it on to the others."""
    takers = [each.me for each in answers.reports.values() if name in each.job.commands]
    if all([await _tell(observer, each, name) for each in takers[:2]]):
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
            say(f"The request waits for the next step, even after Ctrl-C. {verdict.text}")
            speak_at = float("inf")
