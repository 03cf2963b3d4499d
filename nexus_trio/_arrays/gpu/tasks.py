"""Gives a task current streams of its own.

An array library has a current stream for each thread, and takes new arrays from that stream's pool
of memory. An array that is used on another stream may be handed out again while kernels there still
read it. So a call that runs in another task than its caller must run on the caller's streams. The
tasks of a thread take turns, so those are put in place for each step of such a task.
"""

from collections.abc import Sequence
from contextvars import ContextVar

import trio

from .stream import Stream

# The streams that are current in a task and in those that it starts, unless they are the thread's.
_OWN = ContextVar[Sequence[Stream]]("nexus_trio_own_streams", default=())


class _Switcher(trio.abc.Instrument):
    def __init__(self) -> None:
        self._threads: Sequence[Stream] = ()  # While a task's own streams stand in their place.

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        if own := task.context.get(_OWN):
            self.enter(own)

    def enter(self, own: Sequence[Stream]) -> None:
        self._threads = _swap(own)

    def leave(self) -> Sequence[Stream]:
        threads, self._threads = self._threads, ()
        return _swap(threads)

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        if self._threads:  # The task may have chosen other streams, and must find them again.
            task.context.run(_OWN.set, self.leave())


_SWITCHER = trio.lowlevel.RunVar[_Switcher | None]("nexus_trio_stream_switcher", default=None)


def adopt(streams: Sequence[Stream]) -> None:
    """Make `streams` current for the rest of this task."""
    if not streams:
        return
    if (switcher := _SWITCHER.get()) is None:
        _SWITCHER.set(switcher := _Switcher())
        trio.lowlevel.add_instrument(switcher)
    switcher.leave()
    _OWN.set(streams)
    switcher.enter(streams)


def _swap(streams: Sequence[Stream]) -> list[Stream]:
    """Make `streams` current, and return those that were."""
    before = [type(each)(each.device) for each in streams]
    for each in streams:
        each.make_current()
    return before
