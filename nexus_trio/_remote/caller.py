"""`call`, `open_remote_stream` and `open_remote_nursery`. `server` shows what they say."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import trio

from .._communicator import Communicator
from .._engine.worlds.group import as_group
from .._errors import NexusError
from .._member import Member
from .._ungrouped import ungrouped
from .client import Client
from .conversation import Callee, CallersEnd

MAX_NAME = 256
STRIDE = 8  # Items of a stream.


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a handler's name must be a str, not {type(name).__name__}")
    if len(name.encode()) > MAX_NAME:
        raise ValueError(f"a handler's name has at most {MAX_NAME} bytes")


async def reach(comm: Communicator | Client, target: int | Member) -> Callee:
    """A client links to the target first, if it has not yet."""
    await trio.lowlevel.checkpoint_if_cancelled()
    if isinstance(comm, Client):
        return await comm._reach(target)
    group = as_group(comm)
    peer = group.find(target)
    return Callee(group, peer, group.ranks.get(peer))


async def _dial(comm: Communicator | Client, target: int | Member, name: str) -> CallersEnd:
    check_name(name)
    callee = await reach(comm, target)
    return CallersEnd(callee, name, f"call of {name!r} at {callee.name}", is_quiet=False)


def _request(args: tuple[Any, ...], kwargs: dict[str, Any], *, expects_stream: bool) -> list[Any]:
    """It is flat, so that an argument may nest as deep as any message."""
    return [expects_stream, list(kwargs), *kwargs.values(), *args]


@trio.lowlevel.enable_ki_protection
async def call(
    comm: Communicator | Client,
    target: int | Member,
    name: str,
    /,
    *args: Any,
    abandon_on_cancel: bool = False,
    **kwargs: Any,
) -> Any:
    """Run ``handler(*args, **kwargs)`` on a rank or a `Member`, and return its result.

    Arguments and result are anything that can be a message. If the target has not begun to `serve`,
    this waits. It raises `RemoteError` if the handler raises, is unknown or is no longer served,
    and `PeerFailed` if the target is gone.

    Cancelling this cancels the handler and, unless `abandon_on_cancel`, waits up to 1 s for it.
    """
    callee = await _dial(comm, target, name)
    try:
        await callee.send(_request(args, kwargs, expects_stream=False))
        return await callee.receive()
    except BaseException:
        await callee.hang_up(wait=not abandon_on_cancel)
        raise


@asynccontextmanager
async def open_remote_stream(
    comm: Communicator | Client,
    target: int | Member,
    name: str,
    /,
    *args: Any,
    abandon_on_cancel: bool = False,
    **kwargs: Any,
) -> AsyncIterator[AsyncIterator[Any]]:
    """As `call`, for a handler that is an async generator. It gives an iterator of the items.

    The generator runs at most 16 items ahead of its reader. An error comes after the items that
    were yielded before it. Leaving the block cancels the generator, if that has not ended. A read
    that is cancelled loses no item.
    """
    callee = await _dial(comm, target, name)
    items = _Items(callee)
    try:
        await callee.send(_request(args, kwargs, expects_stream=True))
        yield items
    finally:
        items.is_closed = True
        await callee.hang_up(wait=not abandon_on_cancel)


class _Items:
    def __init__(self, callee: CallersEnd) -> None:
        self.is_closed = False
        self._callee = callee
        self._taken = 0  # Since the callee was last told.
        self._turn = trio.Lock()

    def __aiter__(self) -> "_Items":
        return self

    async def __anext__(self) -> Any:
        async with self._turn:
            if self.is_closed:
                raise trio.ClosedResourceError("the open_remote_stream block has ended")
            if self._taken == STRIDE:
                with suppress(NexusError):  # The items of a callee that is gone come first.
                    await self._callee.send(None)
                self._taken = 0
            try:
                item = await self._callee.receive()
            except trio.EndOfChannel:
                raise StopAsyncIteration from None
            except NexusError:  # It may be an item that cannot be built, with more to come.
                self._taken += 1
                raise
            self._taken += 1
            return item


class RemoteTask:
    """A call that a `RemoteNursery` has started."""

    def __init__(self) -> None:
        self._results: list[Any] = []

    @property
    def result(self) -> Any:
        """What the handler returned. It is there once the nursery's block has ended."""
        if not self._results:
            raise RuntimeError("the task has no result: it is running, failed or was cancelled")
        return self._results[0]


class RemoteNursery:
    """Starts calls that run at once, and that its block waits for."""

    def __init__(self, comm: Communicator | Client, nursery: trio.Nursery) -> None:
        self.cancel_scope = nursery.cancel_scope
        """Cancelling it cancels the block and all its calls."""
        self._comm = comm
        self._nursery = nursery
        self._has_failed = False

    def start_soon(
        self,
        target: int | Member,
        name: str,
        /,
        *args: Any,
        abandon_on_cancel: bool = False,
        **kwargs: Any,
    ) -> RemoteTask:
        """Start a `call`. Leave arrays among `args` alone until it has ended."""
        task = RemoteTask()
        run = partial(
            call, self._comm, target, name, *args, abandon_on_cancel=abandon_on_cancel, **kwargs
        )
        self._nursery.start_soon(self._run, task, run, name=name)
        return task

    async def _run(self, task: RemoteTask, run_call: partial[Any]) -> None:
        try:
            task._results.append(await run_call())
        except Exception:
            if not self._has_failed:  # Others may fail before its cancellation reaches them.
                self._has_failed = True
                raise


@asynccontextmanager
async def open_remote_nursery(comm: Communicator | Client) -> AsyncIterator[RemoteNursery]:
    """A nursery for remote calls. The first to fail cancels the rest, and raises as itself."""
    if not isinstance(comm, Client):
        as_group(comm)
    with ungrouped(deeply=False):
        async with trio.open_nursery() as nursery:
            yield RemoteNursery(comm, nursery)
