"""Tells when the program's other tasks run, such as a handler of remote calls.

Tasks take turns, so whatever changes during another task's turn is that task's doing. Most programs
have no such task, and then nothing is ever compared.
"""

from collections.abc import Callable
from typing import Any

import trio
from trio.lowlevel import Task

from nexus_trio._internal import JOURNALS

# The tasks that begin in these modules run none of the program's code.
_PLUMBING = (
    "nexus_trio._engine",
    "nexus_trio._node",
    "nexus_trio._startup",
    "nexus_elastic._driver",
    "trio._core",
)


class Others(trio.abc.Instrument):
    """Calls `begin` before a series of other tasks' turns, and `end` before the attempt goes on."""

    def __init__(self, journal: object, begin: Callable[[], None], end: Callable[[], None]) -> None:
        self._journal, self._begin, self._end = journal, begin, end
        self._host = trio.lowlevel.current_task()
        self._own = {self._host}
        self._has_begun = False
        self._has_thread = False

    def __dir__(self) -> list[str]:
        """trio looks through all these names, each time that it is added."""
        return ["before_task_step", "after_task_step"]

    def before_task_step(self, task: Task) -> None:
        if task is self._host or self._journal in task.context.get(JOURNALS, ()):
            self._own.add(task)
            self._finish()
        elif not self._has_begun and not _is_plumbing(task):
            self._has_begun = True
            self._own = {each for each in self._own if _frame(each.coro) is not None}
            self._has_thread = any(map(_waits_for_thread, self._own))
            self._begin()

    def after_task_step(self, task: Task) -> None:
        if self._has_thread:  # What changes between turns is the doing of the attempt's thread.
            self._finish()

    def _finish(self) -> None:
        if self._has_begun:
            self._has_begun = False
            self._end()


def _frame(coroutine: Any) -> Any:
    return getattr(coroutine, "cr_frame", None)


def _is_plumbing(task: Task) -> bool:
    frame = _frame(task.coro)
    return frame is not None and frame.f_globals.get("__name__", "").startswith(_PLUMBING)


def _waits_for_thread(task: Task) -> bool:
    module = trio.to_thread.run_sync.__code__.co_filename
    return any(frame.f_code.co_filename == module for frame, _ in task.iter_await_frames())
