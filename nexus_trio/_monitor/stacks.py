"""The threads and the trio tasks of this process, as seen from another thread."""

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Literal, NamedTuple

import trio

from .._printable import printable
from .door import THREAD_NAME
from .messages import Frame, Stack, Stacks

_MOST_STACKS = 200
_MOST_FRAMES = 80  # The innermost.
_OURS = ("nexus_trio", "nexus_collectives", "nexus_elastic", "nexus_transports")
_RUNTIME = (*_OURS, "trio", "outcome")


class _Entry(NamedTuple):
    frame: Frame
    package: str

    @property
    def is_runtime(self) -> bool:
        return self.package in _RUNTIME

    @property
    def is_plumbing(self) -> bool:
        return self.is_runtime or self.package in sys.stdlib_module_names

    @property
    def is_own(self) -> bool:
        """Whether it is the program's, and no library's."""
        is_installed = "-packages/" in self.frame.file
        return self.package == "__main__" or not (self.is_plumbing or is_installed)


class Loop:
    """The event loop in which it is made, by the task that opens a world."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._root = trio.lowlevel.current_root_task()
        self._opener = trio.lowlevel.current_task()

    def where(self) -> Frame | None:
        """The innermost of the program's own frames, in whatever is most likely to matter."""
        threads = sys._current_frames()
        main = threads.get(threading.main_thread().ident or 0)
        for entries in (self._running(threads), _of_task(self._opener), _of_thread(main)):
            if own := [each.frame for each in entries if each.is_own]:
                return own[-1]
        return None

    def tasks_aside(self, waiters: set[trio.lowlevel.Task]) -> set[trio.lowlevel.Task]:
        """Those of `waiters` that need not be holding the program up, since others of its tasks
        are at work. The task that has opened the world is never among them."""
        if others := waiters - {self._opener}:
            for task in self._tasks():
                if task not in waiters and _is_at_work(task):
                    return others
        return set()

    def _tasks(self) -> list[trio.lowlevel.Task]:
        tasks = [self._root] if self._root else []
        for task in tasks:
            tasks += [child for each in task.child_nurseries for child in each.child_tasks]
        return tasks

    def stacks(self, *, whole: bool) -> Stacks:
        found: Counter[tuple[Literal["thread", "task"], str, tuple[Frame, ...]]] = Counter()
        for kind, name, entries in self._all():
            if not whole:
                entries = _shortened(entries)
            if entries:
                frames = tuple(each.frame for each in entries[-_MOST_FRAMES:])
                found[kind, printable(name[:200]), frames] += 1
        stacks = [Stack(*key, count) for key, count in found.items()]
        return Stacks(stacks[:_MOST_STACKS], len(stacks[_MOST_STACKS:]))

    def _all(self) -> Iterator[tuple[Literal["thread", "task"], str, list[_Entry]]]:
        threads = sys._current_frames()
        names = {each.ident: each.name for each in threading.enumerate()}
        for ident, frame in threads.items():
            if (name := names.get(ident, "a thread")) != THREAD_NAME:
                yield "thread", name, _of_thread(frame)
        for task in self._tasks():
            if not _is_running(task):  # Or else it is in its thread's stack.
                yield "task", task.name, _of_task(task)

    def _running(self, threads: dict[int, FrameType]) -> list[_Entry]:
        """The frames of the task that has the loop."""
        entries = _of_thread(threads.get(self._thread))
        scheduler = [
            place
            for place, each in enumerate(entries)
            if (each.package, each.frame.function) == ("trio", "run")
        ]
        return entries[scheduler[-1] :] if scheduler else []


def _entry(frame: FrameType, line: int | None) -> _Entry:
    code = frame.f_code
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return _Entry(
        Frame(printable(code.co_qualname), printable(code.co_filename), line or 0), package
    )


def _of_thread(frame: FrameType | None) -> list[_Entry]:
    entries = []
    while frame is not None:
        entries.append(_entry(frame, frame.f_lineno))
        frame = frame.f_back
    return entries[::-1]


def _of_task(task: trio.lowlevel.Task) -> list[_Entry]:
    return [_entry(frame, line) for frame, line in task.iter_await_frames() if frame is not None]


def _is_running(task: trio.lowlevel.Task) -> bool:
    return getattr(task.coro, "cr_running", False)


def _is_at_work(task: trio.lowlevel.Task) -> bool:
    """It is the program's, and waits neither in our code nor for the end of a nursery."""
    if _is_running(task):
        return True
    entries = _of_task(task)
    if not (own := [place for place, each in enumerate(entries) if not each.is_plumbing]):
        return False
    awaited = entries[own[-1] + 1 :]
    return not any(x.package in _OURS or x.frame.function.endswith("__aexit__") for x in awaited)


def _shortened(entries: list[_Entry]) -> list[_Entry]:
    """Of each call into the runtime only the first frame stays. Nothing stays of a stack that has
    only the runtime's and Python's own."""
    if all(each.is_plumbing for each in entries):
        return []
    kept, is_inside = [], False
    for each in entries:
        if not (is_inside and each.is_plumbing):
            kept.append(each)
        is_inside = each.is_runtime or (is_inside and each.is_plumbing)
    return kept
