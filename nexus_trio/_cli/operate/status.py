"""``nexus-trio status``."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import click
import msgspec
import trio
from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..._monitor.messages import Load, PastCall, Training
from ..._operator.answers import NoJob, SeveralJobs
from ..._operator.observer import BETWEEN_RUNS, Observer
from ..._operator.status import RankStatus, Status
from ..._operator.verdict import judge
from ..._operator.words import duration, ranges
from ..tables import new_table, open_console, show
from .target import EPILOG, with_observer

_INTERVAL = 1.0  # Seconds.
_CALLS_SHOWN = 3
_LEAST_WIDTHS = {"transport": 120, "pid": 100, "waits": 90, "host": 70, "samples/s": 80, "done": 80}
_COLOURS = {"well": "green", "running": "green", "waiting": "yellow", "slow": "yellow"}
_COLOURS |= {"blocked": "cyan", "starting": "cyan"}


@click.command(epilog=EPILOG)
@with_observer
@click.option("--watch", is_flag=True, help="Keep it up to date, until the job ends.")
@click.option("--json", "as_json", is_flag=True, help="Print one object on a line.")
def status(observer: Observer, watch: bool, as_json: bool) -> None:
    """Show what each rank of a running job is doing, and which holds the others up."""
    trio.run(_show, observer, watch, as_json)


async def _show(observer: Observer, watch: bool, as_json: bool) -> None:
    def print_status(now: Status) -> None:
        click.echo(msgspec.json.encode(now)) if as_json else show(_render(now))

    try:
        now = judge(await observer.survey())
    except SeveralJobs as several:
        jobs = list(map(judge, several.jobs))
        click.echo(msgspec.json.encode({"jobs": jobs})) if as_json else show(_list(jobs))
        return
    if watch and not as_json and (console := open_console()).is_terminal:
        with Live(_render(now, is_live=True), console=console, auto_refresh=False) as live:
            while later := await _next(observer):
                live.update(_render(later, is_live=True), refresh=True)
        return
    print_status(now)
    while watch and (later := await _next(observer)):
        print_status(later)


async def _next(observer: Observer) -> Status | None:
    said = ""
    while True:
        await trio.sleep(_INTERVAL)
        try:
            return judge(await observer.survey())
        except NoJob as error:
            if error.has_ended and await observer.has_job_ended():
                click.echo("The job has ended.", err=True)
                return None
            if (text := BETWEEN_RUNS if error.has_ended else str(error)) != said:
                click.echo(said := text, err=True)


def _list(jobs: list[Status]) -> RenderableType:
    table = new_table("id", "script", "name", "ranks", "for", "verdict", numeric=("ranks", "for"))
    for job in jobs:
        cells = job.id, job.script, job.name or "", str(len(job.ranks)), duration(job.seconds)
        table.add_row(*cells, _verdict(job))
    return Group(table, "", f"Choose one by its id: nexus-trio status {jobs[0].id}")


def _verdict(status: Status) -> Text:
    assert status.verdict is not None
    return Text(status.verdict.text, f"bold {_COLOURS.get(status.verdict.kind, 'red')}")


def _render(status: Status, *, is_live: bool = False) -> RenderableType:
    """A live view is cut off at the bottom of the screen, so there the verdict comes first."""
    parts = [*_heading(status), "", _table(status.ranks), "", *_last_calls(status.ranks)]
    return Group(_verdict(status), "", *parts) if is_live else Group(*parts, "", _verdict(status))


def _heading(status: Status) -> Iterator[RenderableType]:
    name = f" ({status.name})" if status.name else ""
    hosts = len({rank.host for rank in status.ranks})
    world = "an elastic" if status.is_elastic else "a fixed"
    count = "so far " * any(rank.state == "starting" for rank in status.ranks)
    yield Text.assemble(
        (f"Job {status.id}{name}, {status.script}", "bold"),
        f": {world} world of {count}{len(status.ranks)} on {hosts} host(s)",
        f", up {duration(status.seconds)}",
    )
    if status.address and status.is_elastic:
        yield f"Add workers: nexus-trio run --join {status.address} -n 1 SCRIPT [ARGS]"
    elif status.address:
        yield f"From another host: nexus-trio status {status.address}"
    if status.training is not None:
        yield _progress(status.training)
    if loads := [rank.load for rank in status.ranks if rank.load]:
        yield _pool(loads)


def _pool(loads: list[Load]) -> str:
    running, capacity = sum(x.running for x in loads), sum(x.capacity for x in loads)
    longest, clients = max(x.longest for x in loads), max(x.clients_waiting for x in loads)
    retried = sum(x.retried for x in loads)
    facts = [
        f"Pool: {sum(x.queued for x in loads):,} queued",
        f"{clients} client(s) with more" if clients else "",
        f"{running} of {capacity} slots busy",
        f"the longest for {duration(longest)}" if running else "",
        f"{sum(x.done for x in loads):,} done by these members",
        f"{retried:,} run again" if retried else "",
    ]
    return ", ".join(filter(None, facts))


def _progress(training: Training) -> Table:
    total = training.total_steps
    facts = [
        f"step {training.step:,}{f' of {total:,}' if total else ''}",
        f"epoch {training.epoch + 1}{f' of {training.epochs}' if training.epochs else ''}",
        "" if training.loss is None else f"loss {training.loss:.4g}",
        f"{training.throughput:,.0f} samples/s" if training.throughput else "",
        f"{duration(training.seconds_left)} left" if training.seconds_left else "",
    ]
    line = Table.grid(padding=(0, 1))
    bar = [ProgressBar(total, min(total, training.step), width=20)] if total else []
    line.add_row(*bar, ", ".join(filter(None, facts)))
    return line


def _table(ranks: list[RankStatus]) -> Table:
    """On a narrow terminal it has fewer columns, and cuts the calls short."""
    columns: dict[str, Callable[[RankStatus], Text | str]] = {
        "rank": lambda x: str(x.rank),
        "host": lambda x: x.host,
        "pid": lambda x: str(x.pid),
        "transport": lambda x: ", ".join(x.transports),
        "state": lambda x: Text(x.state, _COLOURS.get(x.state, "bold red")),
        "in": lambda x: Text(x.detail or _place(x), no_wrap=True, overflow="ellipsis"),
        "for": lambda x: "" if x.seconds is None else duration(x.seconds),
        "waiting for": lambda x: ranges(x.waiting_for),
        "waits": lambda x: "" if x.waiting_share is None else f"{x.waiting_share:.0%}",
        "samples/s": lambda x: f"{x.pace.speed:,.0f}" if x.pace else "",
        "queued": lambda x: f"{x.load.queued:,}" if x.load else "",
        "busy": lambda x: f"{x.load.running}/{x.load.capacity}" if x.load else "",
        "done": lambda x: f"{x.load.done:,}" if x.load else "",
    }
    width = open_console().width
    shown = [name for name in columns if width >= _LEAST_WIDTHS.get(name, 0)]
    unused = [] if any(rank.pace for rank in ranks) else ["samples/s"]
    unused += ["waits"] if any(rank.load for rank in ranks) else ["queued", "busy", "done"]
    shown = [name for name in shown if name not in unused]
    numeric = ("rank", "pid", "for", "waits", "samples/s", "queued", "busy", "done")
    table = new_table(*shown, numeric=numeric)
    for rank in ranks:
        table.add_row(*(columns[name](rank) for name in shown))
    return table


def _place(rank: RankStatus) -> str:
    if rank.load and rank.load.is_draining:
        return "its drain"
    places = [rank.call] if rank.state == "waiting" else [rank.where, rank.call]
    return ", and a task in ".join(filter(None, places))


def _last_calls(ranks: list[RankStatus]) -> Iterator[RenderableType]:
    """Ranks that have made the same calls share their lines."""

    def names(rank: RankStatus) -> list[str]:
        return [each.call for each in rank.last_calls[:_CALLS_SHOWN]]

    table = new_table("ranks", "last calls, the latest first", "ago", numeric=("ago",))
    groups = groupby(sorted(filter(names, ranks), key=names), names)
    for alike in sorted((list(each) for _, each in groups), key=lambda each: each[0].rank):
        label = ranges(each.rank for each in alike)
        for calls in zip(*(each.last_calls[:_CALLS_SHOWN] for each in alike), strict=True):
            table.add_row(label, _name_run(calls), duration(min(x.seconds_ago for x in calls)))
            label = ""
    yield table if table.rows else "No rank has made a call."


def _name_run(calls: Sequence[PastCall]) -> str:
    """One call, as each of several ranks has repeated it."""
    least, most = min(each.count for each in calls), max(each.count for each in calls)
    times = f"{most:,}" if least == most else f"{least:,} to {most:,}"
    return calls[0].call if most == 1 else f"{calls[0].call}, {times} times"
