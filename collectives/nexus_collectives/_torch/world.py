"""The thread in which the event loop runs, from its start to the process's exit.

The default group and all under it are one world. Under another backend, each group is its own.
"""

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` takes ten times as long.
import atexit
import multiprocessing.util
import os
import queue
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any

import trio

from nexus_trio import Communicator, Config, NexusError, open_world
from nexus_trio._internal import as_group, repeat

from .callbacks import Callbacks
from .work import Finished, Work, WorkQueue

if TYPE_CHECKING:
    from .channel import Channel

_LINGER = 0.02
_SIGNALS = [number for number in range(1, 32) if number != signal.SIGINT]

# Those of this process that have not ended. A forked child inherits the entries, not the threads.
_worlds: dict["World", None] = {}


class ProcessFailed(Exception):
    """Carries a script's exception to the other ranks, which leaves that exception as it was."""


class World:
    """Any thread but its own may call the public methods, up to the line that says otherwise."""

    comm: Communicator
    _nursery: trio.Nursery
    _token: trio.lowlevel.TrioToken

    def __init__(self, config: Config) -> None:
        self.timeout = config.timeout  # For the others to leave.
        self._config = config
        self._pid = os.getpid()
        self._running = threading.Event()
        self._opened = threading.Event()  # Or has failed to.
        self._crash: BaseException | None = None
        self.is_closed = self._has_ended = False
        self._pending: dict[Work, None] = {}
        self._callbacks = Callbacks()
        self._orders: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lingering = False  # The loop will look at `_orders` without being woken.
        self._lending = threading.Lock()  # The loop lingers for as long as a caller holds it.
        self._has_lent = False  # In this spell of lingering.
        self._half_done: Work | None = None
        self._spare: Work | None = None

        # For the loop alone.
        self._queues: dict[tuple[object, WorkQueue], deque[Work]] = {}  # By channel and queue.
        self._scope = trio.CancelScope()
        self._may_linger = False
        self._first_order: Callable[[], object] | None = None  # It has ended the lingering.
        self._in_block = False  # The world has formed, and this rank has not begun to leave.
        self._closing = trio.Event()
        self._queue_ended = trio.Event()
        self._failure: BaseException | None = None

        _worlds[self] = None
        if multiprocessing.parent_process() is not None:  # It may end without running `atexit`.
            multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)
        self._thread = threading.Thread(target=self._run, name="nexus-trio", daemon=True)
        self._thread.start()
        self._running.wait()

    @property
    def is_ours(self) -> bool:
        return self._pid == os.getpid()

    def check_is_ours(self) -> None:
        if not self.is_ours:
            raise NexusError("a forked child cannot use its parent's process group")

    def wait_until_open(self, seconds: float) -> bool:
        opened = self._opened.wait(seconds)
        if self._crash is not None:
            raise self._crash
        return opened

    def submit(self, work: Work) -> None:
        """It takes no lock, since a signal's handler may make a call in the middle of it."""
        self.check_is_ours()
        if self.is_closed:
            raise NexusError("this process group has been destroyed") from self._crash
        self._pending[work] = None
        self._soon(self._enqueue, work)
        if self._has_ended:
            self._finish(work, _destroyed(work, self._crash))

    def order(self, action: Callable[[], object]) -> None:
        """Have the loop run it, in order with the calls that are submitted."""
        self._soon(lambda: self._in_block and action())

    def run_here(
        self, channel: "Channel", outputs: list[Any], array: object, name: str, *options: object
    ) -> Work | None:
        """Make a call that has a persistent request in this thread, while the loop lingers.

        That saves two wake-ups, each of which takes longer than a small call. If the call has to
        sleep the loop takes it over, with a `KeyboardInterrupt` that has come meanwhile.
        """
        self.check_is_ours()
        if _handler_may_run():  # It might use the group, and would wait for this call for ever.
            return None
        with self._lending:
            if not self._lingering or self._pending or self.is_closed:
                return None
            if channel.is_closed or channel.loss:
                return None
            # It is made beforehand, so that a call is hardly ever without an owner.
            work = self._spare = self._spare or Work(channel, name, WorkQueue("collective"), [])
            rest = repeat(channel.comm, array, None, 0, name, *options)
            if not isinstance(rest, CoroutineType):
                self._has_lent |= rest is not None
                return None if rest is None else Finished(outputs)
            work.become(channel, name, outputs, rest)
            self._half_done, self._spare = work, None
            self._pending[work] = None
            self._orders.put(lambda: None)
        return work

    def withdraw(self, work: Work, reason: Exception) -> None:
        """Make a call fail, unless it is done by now."""
        self._soon(self._withdraw, work, reason)

    def close(self, failure: BaseException | None = None) -> None:
        """Begin to leave: finish the calls that were made, and wait for the other ranks to leave,
        for the group's timeout at most. With a `failure`, only tell them of it."""
        if self.is_ours:
            self.is_closed = True
            self._soon(self._close, failure)

    def join(self) -> None:
        self._thread.join()

    def _soon(self, action: Callable[..., object], *args: object) -> None:
        self._orders.put(partial(action, *args))
        if not self._lingering:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._take_orders)

    # In the world's own thread

    def _run(self) -> None:
        try:
            trio.run(self._hold_world)
        except ProcessFailed:
            pass
        except BaseException as error:
            self._crash = error
        self.is_closed = self._has_ended = True
        self._running.set()
        self._opened.set()
        for work in list(self._pending):
            self._finish(work, _destroyed(work, self._crash))
        self._callbacks.wait()
        del _worlds[self]

    async def _hold_world(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._running.set()
        with self._scope:
            async with open_world(self._config, on_failure="manual") as self.comm:
                async with trio.open_nursery() as self._nursery:
                    self._in_block = True
                    self._may_linger = self._peers_can_do_without_loop()
                    self._opened.set()
                    await self._closing.wait()
                self._in_block = False
                if self._failure is not None:
                    raise ProcessFailed("the exception above has ended it") from self._failure

    def _close(self, failure: BaseException | None) -> None:
        self._closing.set()
        self._may_linger = False
        if failure is None:
            timeouts = [self.timeout, *(work.channel.timeout for work in list(self._pending))]
            deadline = trio.current_time() + max(timeouts)
            self._scope.deadline = min(self._scope.deadline, deadline)
            self.drop_calls(lambda work: work.queue.kind == "recv")  # No one may ever send to it.
        elif self._in_block:
            self._failure = failure
            self._nursery.cancel_scope.cancel()
        else:
            self._scope.cancel()

    def drop_calls(self, is_dropped: Callable[[Work], bool]) -> None:
        for work in [work for waiting in self._queues.values() for work in reversed(waiting)]:
            if is_dropped(work):
                self._withdraw(work, _destroyed(work))

    async def wait_for_sends(self, channel: object) -> None:
        while any(each is channel and queue.kind == "send" for each, queue in self._queues):
            await self._queue_ended.wait()

    def _enqueue(self, work: Work) -> None:
        if self._closing.is_set():
            self._finish(work, _destroyed(work))
            return
        if (waiting := self._queues.get(key := _key(work))) is not None:
            waiting.append(work)
            return
        self._queues[key] = deque([work])
        with suppress(RuntimeError):  # The world has crashed, and `_run` will fail the call.
            self._nursery.start_soon(self._work_through, key)

    async def _work_through(self, key: tuple[object, WorkQueue]) -> None:
        waiting = self._queues[key]
        while waiting:
            error = await waiting[0].run(waiting[0].channel.comm)
            self._finish(waiting.popleft(), error)
            while not waiting and len(self._queues) == 1 and self._may_linger:
                has_lent = self._linger()
                if (work := self._half_done) is not None:
                    # It has no state in the engine yet, so no other task may run before it.
                    self._half_done = None
                    self._queues = {(key := _key(work)): waiting}
                    waiting.append(work)
                self._take_orders()
                if waiting or not has_lent:
                    break
                await trio.lowlevel.checkpoint()
        del self._queues[key]
        self._queue_ended.set()
        self._queue_ended = trio.Event()

    def _peers_can_do_without_loop(self) -> bool:
        """Between calls, that is. A relay must pass frames on, and QUIC must resend lost ones."""
        transports = {each.transport for each in self.comm.stats().values()}
        return self._config.topology == "full_mesh" and transports <= {"shm", "tcp"}

    def _linger(self) -> bool:
        """Block the loop for a moment, in case another call follows. To hand that one over then
        takes one wake-up, and none of the loop's passes, which cost more than a small call does.

        Returns whether calls have been made in `run_here` meanwhile.
        """
        self._has_lent = False
        with as_group(self.comm).engine.waiting.turn_lent():
            self._lingering = True
            with suppress(queue.Empty):
                self._first_order = self._orders.get(timeout=_LINGER)
            with self._lending:
                self._lingering = False
        return self._has_lent

    def _take_orders(self) -> None:
        if (order := self._first_order) is not None:
            self._first_order = None
            order()
        while not self._orders.empty():
            self._orders.get()()

    def _withdraw(self, work: Work, reason: Exception) -> None:
        waiting = self._queues.get(_key(work), deque())
        if waiting and work is waiting[0]:
            work.cancel(reason)
        elif work in waiting:
            waiting.remove(work)
            self._finish(work, reason)

    def _finish(self, work: Work, error: BaseException | None) -> None:
        work.finish(error, self._callbacks)
        self._pending.pop(work, None)


def _handler_may_run() -> bool:
    """In this thread, and other than Python's own for Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        return False
    on_ctrl_c = _signal.getsignal(signal.SIGINT)
    is_custom = callable(on_ctrl_c) and on_ctrl_c is not signal.default_int_handler
    return is_custom or any(map(callable, map(_signal.getsignal, _SIGNALS)))


def _key(work: Work) -> tuple[object, WorkQueue]:
    return work.channel, work.queue


def _destroyed(work: Work, cause: BaseException | None = None) -> NexusError:
    error = NexusError(f"{work.name} failed: its process group has been destroyed")
    error.__cause__ = cause
    return error


def close_all(failure: BaseException | None) -> None:
    """All at once, since the ranks' groups overlap and each waits for its members."""
    worlds = [world for world in list(_worlds) if world.is_ours]
    for world in worlds:
        world.close(failure)
    try:
        for world in worlds:
            world.join()
    except KeyboardInterrupt as interrupt:
        if failure is None:
            close_all(interrupt)
        raise


def current_failure() -> BaseException | None:
    """The exception that the calling thread is handling, as in a ``finally`` block."""
    error = sys.exception()
    return None if isinstance(error, SystemExit) and not error.code else error


@atexit.register
def _at_exit() -> None:
    unhandled = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    close_all(current_failure() or unhandled)
