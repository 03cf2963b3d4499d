"""`start`: a collective that runs in the background."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Generic, TypeVar

import trio

from nexus_trio import Communicator
from nexus_trio.lowlevel import Call, note_producers

T = TypeVar("T")


class Handle(Generic[T]):
    """A collective that `start` has started."""

    _result: T

    def __init__(self) -> None:
        self._ended = trio.Event()
        self._error: BaseException | None = None
        self._waiters = 0
        self._delivered = False

    @property
    def done(self) -> bool:
        """Whether the collective has ended, well or not."""
        return self._ended.is_set()

    async def wait(self) -> T:
        """Return the collective's result, or raise its error. Cancelling this lets it run on."""
        self._waiters += 1
        try:
            await self._ended.wait()
        finally:
            self._waiters -= 1
        if isinstance(self._error, Exception):
            self._delivered = True
            raise self._error
        if self._error is not None:
            await trio.lowlevel.checkpoint()
            raise trio.BrokenResourceError("the collective was cancelled with its nursery")
        return self._result

    async def _run(self, collective: Callable[[], Awaitable[T]]) -> None:
        try:
            self._result = await collective()
        except BaseException as error:
            self._error = error
            self._ended.set()
            while self._waiters:  # They are about to take the error, unless they were cancelled.
                await trio.lowlevel.cancel_shielded_checkpoint()
            if not self._delivered:
                raise
        self._ended.set()


def start(
    nursery: trio.Nursery,
    collective: Callable[..., Awaitable[T]],
    comm: Communicator,
    *args: Any,
    **options: Any,
) -> Handle[T]:
    """Run ``collective(comm, *args, **options)`` in `nursery`.

    The call takes its number before this returns, so calls pair across ranks in the order in which
    they were started. All calls on one tag run one after another. Leave a call's arrays alone
    until it is done.

    An error goes to the tasks that are in `Handle.wait`. If there are none it goes to the nursery,
    so that it is never lost.
    """
    reserved = _Reserved(comm)
    wait_for_producers = note_producers([*args, *options.values()])

    async def run() -> T:
        try:
            await wait_for_producers()
            result = await collective(reserved, *args, **options)
            if reserved.call is not None:
                raise TypeError(f"start needs a collective, and {collective!r} made no call")
        except BaseException:
            if reserved.call is not None:  # It never got that far, but the others must be told.
                async with reserved.call:
                    raise
            raise
        return result

    handle = Handle[T]()
    # The task comes first, since a number that no task took up would hold up all later calls.
    nursery.start_soon(handle._run, run, name=collective)
    with suppress(Exception):  # A bad tag or a closed communicator is reported like any error.
        reserved.reserve(options.get("tag", 0))
    return handle


class _Reserved:
    """A communicator whose one call already has its number."""

    def __init__(self, comm: Communicator) -> None:
        self.call: AbstractAsyncContextManager[Call] | None = None
        self._comm = comm
        self._tag: int | None = None

    def reserve(self, tag: int) -> None:
        self.call, self._tag = self._comm.open_call(tag, queued=True), tag

    def open_call(self, tag: int) -> AbstractAsyncContextManager[Call]:
        if self._tag is None:
            return self._comm.open_call(tag)  # `reserve` failed, and this fails in the same way.
        if self.call is None or tag != self._tag:
            raise TypeError("start runs one collective call, on the tag that is passed to start")
        call, self.call = self.call, None
        return call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)
