"""`start`: a collective that runs in the background."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import trio

from nexus_trio import Communicator
from nexus_trio.lowlevel import Call

T = TypeVar("T")


class Handle(Generic[T]):
    """A collective that `start` has started."""

    _result: T

    def __init__(self) -> None:
        self._ended = trio.Event()
        self._error: BaseException | None = None
        self._waiters = 0

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    async def wait(self) -> T:
        """Return the collective's result, or raise its error. Cancelling this lets it run on."""
        self._waiters += 1
        try:
            await self._ended.wait()
        finally:
            self._waiters -= 1
        if isinstance(self._error, Exception):
            raise self._error
        if self._error is not None:
            await trio.lowlevel.checkpoint()
            raise trio.BrokenResourceError("the collective was cancelled with its nursery")
        return self._result


def start(
    nursery: trio.Nursery,
    collective: Callable[..., Awaitable[T]],
    comm: Communicator,
    *args: Any,
    **options: Any,
) -> Handle[T]:
    """Run ``collective(comm, *args, **options)`` in `nursery`.

    The call takes its number before this returns, so calls pair across ranks in the order in which
    they were started. Those on one tag run one after another. Leave their arrays alone until they
    are done.

    An error goes to the tasks that are in `Handle.wait`. If there are none it goes to the nursery,
    so that it is never lost.
    """
    handle = Handle[T]()
    tag = options.get("tag", 0)
    reserved = _Reserved(comm, tag)

    async def run() -> None:
        try:
            try:
                handle._result = await collective(reserved, *args, **options)
            except BaseException:
                if reserved.call is not None:  # It never got that far. The others must be told.
                    async with reserved.call:
                        raise
                raise
            if reserved.call is not None:
                async with reserved.call:
                    raise TypeError(f"start needs a collective, and {collective!r} made no call")
        except BaseException as error:
            handle._error = error
            if not (handle._waiters and isinstance(error, Exception)):
                raise
        finally:
            handle._ended.set()

    nursery.start_soon(run, name=collective)
    return handle


class _Reserved:
    """A communicator whose one call already has its number."""

    def __init__(self, comm: Communicator, tag: int) -> None:
        self.call: AbstractAsyncContextManager[Call] | None = comm.open_call(tag, queued=True)
        self._comm = comm
        self._tag = tag

    def open_call(self, tag: int) -> AbstractAsyncContextManager[Call]:
        if self.call is None or tag != self._tag:
            raise TypeError("start runs one collective call, on the tag that is passed to start")
        call, self.call = self.call, None
        return call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)
