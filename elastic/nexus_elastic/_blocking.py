"""`open_blocking_elastic_world`: an elastic world for programs that do not run trio themselves."""

import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal, TypeVar

import trio

from nexus_trio import Communicator, Config, Member
from nexus_trio._internal import Portal

from ._change import Change
from ._world import ElasticWorld, open_elastic_world

T = TypeVar("T")


class _Left(BaseException):
    """Ends the block of a member that has left on request."""


@contextmanager
def open_blocking_elastic_world(
    state: Any = None,
    *,
    min_size: int = 1,
    max_size: int | None = None,
    on_failure: Literal["recover", "manual", "abort"] = "recover",
    config: Config | None = None,
    run: int | None = None,
) -> Iterator["BlockingElasticWorld"]:
    """As `open_elastic_world`, for a synchronous program.

    Nothing can cancel such a program's own code. So under ``"abort"``, another member's failure is
    raised by the next call, or else at the end of the block.
    """
    portal = Portal[ElasticWorld]("open_blocking_elastic_world")
    opening = open_elastic_world(
        state, min_size=min_size, max_size=max_size, on_failure=on_failure, config=config, run=run
    )
    with portal.holding(opening), suppress(_Left):
        yield BlockingElasticWorld(portal)


class BlockingElasticWorld:
    """An `ElasticWorld` whose loop runs in a thread, and answers its peers while the program works.

    Ctrl-C cancels a call, and is raised once that has ended.
    """

    def __init__(self, portal: Portal[ElasticWorld]) -> None:
        self._portal = portal
        self._world = portal.value
        self._stepping: threading.Thread | None = None  # The thread of a step's function.

    @property
    def comm(self) -> Communicator:
        """The communicator of all members. Its async methods work only inside `run`."""
        return self._world.comm

    @property
    def epoch(self) -> int:
        """The number of that membership, which is 0 for the founders'."""
        return self._world.epoch

    @property
    def address(self) -> str:
        """What a joiner can take for its `Config.rendezvous`, while this member lives."""
        return self._world.address

    @property
    def left(self) -> bool:
        """Whether this member has left on request."""
        return self._world.left

    def run(self, async_fn: Callable[..., Awaitable[T]], *args: Any, **options: Any) -> T:
        """Return ``await async_fn(world.comm, *args, **options)``.

        In a step's function, this is where a member's failure ends the attempt.
        """
        if threading.current_thread() is self._stepping:
            return trio.from_thread.run(partial(async_fn, self.comm, *args, **options))
        return self._call(async_fn, self.comm, *args, **options)

    def step(self, fn: Callable[..., Any], *args: Any, admit: bool = True) -> Any:
        """Return ``fn(comm, *args)`` on all surviving members or on none, as `ElasticWorld.step`.

        `fn` is a collective or another async function. Or it is a plain function, which runs in a
        thread and makes its calls through `run`.
        """
        return self._call(self._world._step, fn, args, admit, self._run_function)

    def boundary(self) -> Change | None:
        """As `ElasticWorld.boundary`."""
        return self._call(self._world.boundary)

    def recover(self) -> Change | None:
        """As `ElasticWorld.recover`."""
        return self._call(self._world.recover)

    def request_leave(self, member: Member | int | None = None) -> None:
        """As `ElasticWorld.request_leave`. A signal's handler may call this, without `member`."""
        if member is None:
            self._portal.soon(self._world.request_leave)
            return

        async def request(_: Communicator) -> None:
            self._world.request_leave(member)

        self.run(request)

    def _call(self, async_fn: Callable[..., Awaitable[T]], /, *args: Any, **options: Any) -> T:
        if threading.current_thread() is self._stepping:
            raise trio.BusyResourceError("inside a step, only `run` can be called")
        try:
            return self._portal.call(async_fn, *args, **options)
        except trio.ClosedResourceError:
            if self.left and self._portal.is_held:
                raise _Left from None
            raise

    async def _run_function(self, fn: Callable[..., Any], *args: Any) -> Any:
        def work() -> list[Any]:  # trio would refuse a bare coroutine, as a lambda may return.
            self._stepping = threading.current_thread()
            try:
                return [fn(*args)]
            finally:
                self._stepping = None

        if inspect.iscoroutinefunction(fn):
            return await fn(*args)
        (result,) = await trio.to_thread.run_sync(work)
        return await result if inspect.isawaitable(result) else result
