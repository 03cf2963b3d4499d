"""Holds an async context manager open in a thread, for a program that does not run trio."""

import os
import queue
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from typing import Any, Generic, TypeVar

import trio

from ._arrays.gpu.libraries import note_current_gpu, note_producers
from ._errors import NexusError
from ._fork import end_child
from ._rank import is_clean_exit
from ._ungrouped import without_cancellations

T = TypeVar("T")
R = TypeVar("R")


class Portal(Generic[T]):
    """The way into that thread. Its *owner* is the thread that has made it.

    Args:
        name: Of the function whose block holds it open, for errors.
    """

    value: T  # What the context manager has given.

    def __init__(self, name: str) -> None:
        self.is_held = False  # The program is inside the block.
        self._name = name
        self._pid = os.getpid()
        self._owner = threading.current_thread()
        self._thread: threading.Thread | None = None
        self._errands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._token: Future[trio.lowlevel.TrioToken] = Future()
        self._opened: Future[trio.Nursery] = Future()
        self._closed: Future[None] = Future()
        self._closed.add_done_callback(self._wake_owner)
        self._scope = trio.CancelScope()
        self._leaving = trio.Event()
        self._error: BaseException | None = None  # What has left the program's block.

    @contextmanager
    def holding(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """An exception that leaves this block leaves the manager's too."""
        self._thread = threading.Thread(
            target=self._run_loop, args=[manager], name="nexus-trio", daemon=True
        )
        self._thread.start()
        try:
            self._wait_for(self._opened)
            if self._opened.done():
                try:
                    self.is_held = True
                    yield self.value
                except BaseException as error:
                    self._error = error
                self.is_held = False
                if os.getpid() != self._pid:
                    end_child(self._error)
                self.soon(self._leaving.set)
            self._wait_for(self._closed)
        finally:
            self.soon(self._scope.cancel)  # In case Ctrl-C came while the ranks met or parted.
            self._wait_for(self._closed)
            self._thread.join()
        if self._error is None or is_clean_exit(self._error):
            self._closed.result()
        if self._error is not None:
            raise self._error

    def call(self, async_fn: Callable[..., Awaitable[R]], /, *args: Any, **options: Any) -> R:
        """Ctrl-C cancels the call, and is raised once that has ended."""
        if os.getpid() != self._pid:
            raise NexusError("a forked child cannot use its parent's world")
        if threading.current_thread() is self._thread:
            raise RuntimeError("this is the world's own thread: await the function instead")
        outcome: Future[R] = Future()
        scope = trio.CancelScope()
        select_gpu = note_current_gpu()
        wait_for_producers = note_producers([*args, *options.values()])

        async def run_call() -> None:
            try:
                with scope:
                    select_gpu()
                    await wait_for_producers()
                    outcome.set_result(await async_fn(*args, **options))
                    return
                outcome.cancel()
                outcome.set_running_or_notify_cancel()
            except BaseException as error:  # `sys.exit` and `pytest.fail` raise no `Exception`.
                if (rest := without_cancellations(error)) is None:
                    raise
                outcome.set_exception(rest)

        def begin() -> None:
            with suppress(RuntimeError):  # The nursery has closed.
                self._opened.result().start_soon(run_call)

        try:
            self.soon(begin)
            self._wait_for(outcome)
        except BaseException:
            self.soon(scope.cancel)
            self._wait_for(outcome)
            raise
        if outcome.done():
            return outcome.result()
        if self._error is None:
            self._closed.result()
        raise trio.ClosedResourceError(f"the {self._name} block has ended")

    def soon(self, action: Callable[..., object], *args: object) -> None:
        """Have the loop run it, unless that has ended. It must not raise."""
        with suppress(trio.RunFinishedError):
            self._token.result().run_sync_soon(action, *args)

    def hand_to_owner(self, errand: Callable[[], object]) -> None:
        """The owner runs it when it next waits for the loop."""
        self._errands.put(errand)

    def _wake_owner(self, _: object) -> None:
        self.hand_to_owner(lambda: None)

    def _wait_for(self, future: Future[Any]) -> None:
        if threading.current_thread() is not self._owner:
            wait([future, self._closed], return_when="FIRST_COMPLETED")
            return
        future.add_done_callback(self._wake_owner)
        while not (future.done() or self._closed.done()) or not self._errands.empty():
            self._errands.get()()
        self._wake_owner(None)  # In a signal's handler, this may have taken an outer wait's.

    def _run_loop(self, manager: AbstractAsyncContextManager[T]) -> None:
        try:
            trio.run(self._hold, manager)
        except BaseException as error:
            self._closed.set_exception(error)
        else:
            self._closed.set_result(None)

    async def _hold(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._token.set_result(trio.lowlevel.current_trio_token())
        with self._scope:
            async with manager as self.value:
                async with trio.open_nursery() as nursery:
                    self._opened.set_result(nursery)
                    await self._leaving.wait()
                    nursery.cancel_scope.cancel()
                if self._error is not None:
                    raise self._error  # So that the other ranks see its traceback.
