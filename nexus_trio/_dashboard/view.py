"""What the page shows, kept up to date from a running job."""

import time
from collections.abc import Callable

import msgspec
import trio

from .._monitor.curves import MOST_MARKS, MOST_POINTS, halved
from .._monitor.messages import History, Mark, Point
from .._operator.answers import Answers, NoJob
from .._operator.observer import BETWEEN_RUNS, Observer
from .._operator.status import RankStatus, Status, Verdict
from .._operator.verdict import judge

_INTERVAL = 1.0  # Seconds.


class View(msgspec.Struct):
    status: Status
    history: History = History()
    is_live: bool = False
    time: float = 0.0  # Of the status, since 1970.
    cpu: list[float | None] = []  # Cores in use, by rank.
    traffic: list[list[int]] = []  # Bytes a second, by sender and receiver.


class Follower:
    """It keeps the history, since the ranks that remember its beginning may die."""

    def __init__(self, observer: Observer, first: Answers) -> None:
        self.view = View(judge(first))
        self._observer = observer
        self._began = first.began
        self._take(first)

    async def follow(self, on_end: Callable[[], None]) -> None:
        """Until cancelled. The job may come back after `on_end`, at the same address."""
        while True:
            await trio.sleep(_INTERVAL)
            try:
                self._take(await self._observer.survey(with_history=True))
            except NoJob as error:
                if not error.has_ended:
                    self._conclude(Verdict("silent", [], f"{error}."), is_live=True)
                elif not await self._observer.has_job_ended():
                    self._conclude(Verdict("ended", [], BETWEEN_RUNS), is_live=True)
                elif self.view.is_live:
                    self._conclude(Verdict("ended", [], "The job has ended."), is_live=False)
                    on_end()

    def _conclude(self, verdict: Verdict, *, is_live: bool) -> None:
        ranks = [
            RankStatus(each.rank, each.host, each.pid, verdict.kind, pace=each.pace)  # type: ignore[arg-type]
            for each in self.view.status.ranks
        ]
        status = msgspec.structs.replace(self.view.status, ranks=ranks, verdict=verdict)
        self.view = View(status, self.view.history, is_live, self.view.time, [], self.view.traffic)

    def _take(self, answers: Answers) -> None:
        before, status = self.view.status, judge(answers)
        seconds, self._began = answers.began - self._began, answers.began
        history = self.view.history if status.id == before.id else History()
        history = _joined(history, answers.senior.history or History())
        if status.training is None and status.id == before.id:
            history = _joined(history, History(marks=_changes(before.ranks, status.ranks)))
        cpu, traffic = _rates(before.ranks, status.ranks, seconds)
        self.view = View(status, history, True, time.time(), cpu, traffic)


def _process(rank: RankStatus) -> tuple[str, int]:
    return rank.host, rank.pid


def _rates(
    before: list[RankStatus], now: list[RankStatus], seconds: float
) -> tuple[list[float | None], list[list[int]]]:
    """The ranks may have been numbered anew in between."""
    places = {_process(each): place for place, each in enumerate(before)}
    olds = [places.get(_process(each)) for each in now]
    cpu: list[float | None] = [None] * len(now)
    traffic = [[0] * len(now) for _ in now]
    for place, (rank, old) in enumerate(zip(now, olds, strict=True)):
        if old is None or not (seconds and rank.bytes_sent and before[old].bytes_sent):
            continue
        earlier = before[old]
        cpu[place] = max(0, (rank.cpu_seconds or 0) - (earlier.cpu_seconds or 0)) / seconds
        for peer, (sent, former) in enumerate(zip(rank.bytes_sent, olds, strict=True)):
            already = 0 if former is None else earlier.bytes_sent[former]
            traffic[place][peer] = round(max(0, sent - already) / seconds)
    return cpu, traffic


def _changes(before: list[RankStatus], now: list[RankStatus]) -> list[Mark]:
    """Training notes these itself, with their steps."""
    marks = []
    for kind, these, those, what in (
        ("loss", before, now, "is gone"),
        ("join", now, before, "has joined"),
    ):
        others = set(map(_process, those))
        for each in these:
            if _process(each) not in others:
                text = f"rank {each.rank} ({each.host}, pid {each.pid}) {what}"
                marks.append(Mark(kind, time.time(), 0, text))  # type: ignore[arg-type]
    return marks


def _joined(old: History, new: History) -> History:
    """`new` is from the senior rank, which knows nothing of the time before it joined."""
    marks = {(each.kind, each.step, each.text): each for each in [*new.marks, *old.marks]}
    latest = sorted(marks.values(), key=lambda mark: mark.time)[-2 * MOST_MARKS :]
    return History(_spliced(old.curves, new.curves), _spliced(old.scalars, new.scalars), latest)


def _spliced(old: dict[str, list[Point]], new: dict[str, list[Point]]) -> dict[str, list[Point]]:
    curves = dict(old)
    for name, points in new.items():
        # A point stands in the middle of its steps, and those of the first begin before it.
        start = (3 * points[0].step - points[1].step) / 2 if points[1:] else points[0].step
        earlier = [each for each in old.get(name, ()) if each.step < start - 0.5]
        curves[name] = (halved(earlier) if len(earlier) > MOST_POINTS else earlier) + points
    return curves
