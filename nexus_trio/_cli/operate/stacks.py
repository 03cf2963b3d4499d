"""``nexus-trio stacks``."""

from collections import Counter, defaultdict

import click
import trio
from rich.text import Text

from ..._member import name_rank
from ..._monitor.messages import AskStacks, Frame, Stacks
from ..._operator.answers import Silence
from ..._operator.observer import Observer
from ..._operator.status import combine
from ..._operator.words import name_group
from ..._printable import printable
from ..._startup.messages import RankInfo
from ..tables import open_console
from .target import EPILOG, with_observer


@click.command(epilog=EPILOG)
@with_observer
@click.option("--all", "whole", is_flag=True, help="Show the runtime's own frames and tasks too.")
def stacks(observer: Observer, whole: bool) -> None:
    """Show where each rank's threads and trio tasks are. Equal stacks are merged."""
    trio.run(_show, observer, whole)


async def _show(observer: Observer, whole: bool) -> None:
    answers = await observer.survey()
    ranks = combine(answers).ranks
    found: dict[int, Stacks] = {}
    notes = {each.rank: each.detail for each in ranks if not each.answers}

    async def ask(rank: int, member: RankInfo) -> None:
        answer = await observer.caller.ask(member, AskStacks(whole), Stacks)
        if isinstance(answer, Silence):
            notes[rank] = answer.text
            return
        found[rank] = answer
        if answer.left_out:
            notes[rank] = f"has {answer.left_out} more stacks, which are left out"

    async with trio.open_nursery() as nursery:
        for rank, member in zip(ranks, answers.members, strict=True):
            if rank.answers:
                nursery.start_soon(ask, rank.rank, member)

    console = open_console()
    for text in _merged(found):
        console.print(text, "", sep="\n", soft_wrap=True)
    for each in ranks:
        if each.rank in notes:
            note = f"{name_rank(each.rank, each.host, each.pid)} {notes[each.rank]}."
            console.print(printable(note), style="bold red", soft_wrap=True)


def _merged(found: dict[int, Stacks]) -> list[Text]:
    """The rarest come last, where a terminal shows them: the odd one out is what one looks for."""
    owners: dict[tuple[str, tuple[Frame, ...]], Counter[int]] = defaultdict(Counter)
    names: dict[object, str] = {}
    for rank, answer in sorted(found.items()):
        for stack in answer.stacks:
            owners[key := (stack.kind, stack.frames)][rank] += stack.count
            names.setdefault(key, stack.name)
    texts = []
    for (kind, frames), counts in sorted(owners.items(), key=lambda each: -len(each[1])):
        many = f" ({counts.total()} in all)" if counts.total() > len(counts) else ""
        text = Text()
        text.append(printable(f"{name_group(counts)}: {kind} {names[kind, frames]}{many}"), "bold")
        for frame in frames:
            text.append(printable(f"\n    {frame.function}"))
            text.append(printable(f"  {frame.file}:{frame.line}"), "dim")
        texts.append(text)
    return texts
