"""Work that runs beside the event loop. In a simulation it runs in line, to stay repeatable."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import trio

from nexus_trio.lowlevel import is_simulated

T = TypeVar("T")


async def in_thread(fn: Callable[..., T], *args: Any) -> T:
    """Once `fn` has begun, a cancellation waits for it."""
    if is_simulated():
        await trio.lowlevel.checkpoint()
        return fn(*args)
    return await trio.to_thread.run_sync(fn, *args)


async def result_of(future: Future[T]) -> T:
    """After a cancellation the work goes on."""
    if not future.done():
        done, token = trio.Event(), trio.lowlevel.current_trio_token()

        def wake(_: object) -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(done.set)

        future.add_done_callback(wake)
        await done.wait()
    return future.result()


class Thread:
    """A thread with a queue. Unlike a task, it goes on to its next job while the model computes.

    Unless it is `wanted`, each job runs in line.
    """

    def __init__(self, name: str, *, wanted: bool = True) -> None:
        self.is_real = wanted and not is_simulated()
        self._executor = ThreadPoolExecutor(1, f"nexus-trio {name}")

    def submit(self, fn: Callable[..., T], *args: Any) -> Future[T]:
        if self.is_real:
            context = contextvars.copy_context()
            return self._executor.submit(lambda: context.run(fn, *args))
        future = Future[T]()
        try:
            future.set_result(fn(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    async def run(self, fn: Callable[..., T], *args: Any) -> T:
        """After all that was submitted before."""
        return await result_of(self.submit(fn, *args))

    async def aclose(self) -> None:
        """Wait for the jobs that have not been cancelled."""
        if self.is_real:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self._executor.shutdown)
