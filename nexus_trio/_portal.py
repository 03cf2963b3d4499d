"""`open_blocking_world`: a world for programs that do not run trio themselves."""

import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import trio

from ._arrays.gpu.libraries import note_current_gpu, note_producers
from ._communicator import Communicator
from ._config.settings import Config
from ._errors import NexusError
from ._fork import end_child
from ._rank import is_clean_exit
from ._ungrouped import without_cancellations
from ._world import OnFailure, open_world

T = TypeVar("T")


class BlockingWorld:
    """A world whose loop runs in a thread, and answers its peers while the program works."""

    comm: Communicator
    """Its async methods work only inside `run`, and so does `close`."""

    def __init__(self, config: Config | None, on_failure: OnFailure) -> None:
        self._pid = os.getpid()
        self._thread = threading.Thread(
            target=self._run_loop, args=(config, on_failure), name="nexus-trio", daemon=True
        )
        self._token: Future[trio.lowlevel.TrioToken] = Future()
        self._opened: Future[trio.Nursery] = Future()
        self._closed: Future[None] = Future()
        self._scope = trio.CancelScope()
        self._leaving = trio.Event()
        self._error: BaseException | None = None  # What left the program's block.

    def run(self, async_fn: Callable[..., Awaitable[T]], *args: Any, **options: Any) -> T:
        """Return ``await async_fn(world.comm, *args, **options)``. Any thread may call this.

        Ctrl-C cancels the call, and is raised once that has ended. If another rank has failed and
        that has ended the world, this raises what `open_world` would.
        """
        if os.getpid() != self._pid:
            raise NexusError("a forked child cannot use its parent's world")
        if threading.current_thread() is self._thread:
            raise RuntimeError("this is the world's own thread: await the function instead")
        outcome: Future[T] = Future()
        scope = trio.CancelScope()
        select_gpu = note_current_gpu()
        wait_for_producers = note_producers([*args, *options.values()])

        async def run_call() -> None:
            try:
                with scope:
                    select_gpu()
                    await wait_for_producers()
                    outcome.set_result(await async_fn(self.comm, *args, **options))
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
            self._soon(begin)
            self._wait_for(outcome)
        except BaseException:
            self._soon(scope.cancel)
            self._wait_for(outcome)
            raise
        if outcome.done():
            return outcome.result()
        if self._error is None:
            self._closed.result()
        raise trio.ClosedResourceError("the open_blocking_world block has ended")

    def _wait_for(self, future: Future[Any]) -> None:
        wait([future, self._closed], return_when="FIRST_COMPLETED")

    def _soon(self, action: Callable[[], object]) -> None:
        with suppress(trio.RunFinishedError):
            self._token.result().run_sync_soon(action)

    def _run_loop(self, config: Config | None, on_failure: OnFailure) -> None:
        try:
            trio.run(self._hold_world, config, on_failure)
        except BaseException as error:
            self._closed.set_exception(error)
        else:
            self._closed.set_result(None)

    async def _hold_world(self, config: Config | None, on_failure: OnFailure) -> None:
        self._token.set_result(trio.lowlevel.current_trio_token())
        with self._scope:
            async with open_world(config, on_failure=on_failure) as self.comm:
                async with trio.open_nursery() as nursery:
                    self._opened.set_result(nursery)
                    await self._leaving.wait()
                    nursery.cancel_scope.cancel()
                if self._error is not None:
                    raise self._error  # So that the other ranks see its traceback.


@contextmanager
def open_blocking_world(
    config: Config | None = None, *, on_failure: OnFailure = "abort"
) -> Iterator[BlockingWorld]:
    """As `open_world`, for a synchronous program.

    Nothing can cancel such a program's own code. So another rank's failure is raised by the next
    `BlockingWorld.run`, or else at the end of the block.
    """
    world = BlockingWorld(config, on_failure)
    world._thread.start()
    try:
        world._wait_for(world._opened)
        if world._opened.done():
            try:
                yield world
            except BaseException as error:
                world._error = error
            if os.getpid() != world._pid:
                end_child(world._error)
            world._soon(world._leaving.set)
        wait([world._closed])
    finally:
        world._soon(world._scope.cancel)  # In case Ctrl-C came while the ranks met or parted.
        world._thread.join()
    if world._error is None or is_clean_exit(world._error):
        world._closed.result()
    if world._error is not None:
        raise world._error
