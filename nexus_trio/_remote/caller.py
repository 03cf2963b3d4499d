"""`call` and `open_remote_nursery`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import trio

from .._communicator import Communicator
from .._engine.contexts import REPLIES, REQUESTS
from .._engine.messages.exchange import Exchange
from .._engine.worlds.group import as_group
from .._errors import RemoteError
from .._member import Member
from .._ungrouped import ungrouped

MAX_NAME = 256
_GRACE = 1.0


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a handler's name must be a str, not {type(name).__name__}")
    if len(name.encode()) > MAX_NAME:
        raise ValueError(f"a handler's name has at most {MAX_NAME} bytes")


@trio.lowlevel.enable_ki_protection
async def call(
    comm: Communicator, target: int | Member, name: str, *args: Any, abandon_on_cancel: bool = False
) -> Any:
    """Run the handler `name` on a rank or a `Member`, and return its result.

    Arguments and result are anything that can be a message. If the target has not begun to `serve`,
    this waits. It raises `RemoteError` if the handler raises, is unknown or is no longer served,
    and `PeerFailed` if the target is gone.

    Cancelling this cancels the handler and, unless `abandon_on_cancel`, waits up to 1 s for it.
    """
    group = as_group(comm)
    check_name(name)
    peer, engine = group.find(target), group.engine
    await trio.lowlevel.checkpoint_if_cancelled()
    operation = f"call of {name!r} at {peer.name}"
    outgoing = engine.tasks.call(peer, name)
    try:
        with outgoing.scope:
            await Exchange(group.twin(REQUESTS), outgoing.id, peer, name=operation).run(args)
            reply = Exchange(group.twin(REPLIES), outgoing.id, None, (peer,), name=operation)
            return (await reply.run())[1]
        raise RemoteError(
            f"{operation} failed on {engine.me.name}: {peer.name} {outgoing.error}",
            rank=group.peers.index(peer) if peer in group.peers else None,
        )
    except BaseException:
        engine.tasks.abandon(outgoing)
        if not (abandon_on_cancel or outgoing.ended):
            with trio.move_on_after(_GRACE, shield=True):
                await engine.waiting.sleep(
                    lambda: outgoing.ended or peer.is_gone, (peer,), None, lines=(outgoing,)
                )
        raise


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

    def __init__(self, comm: Communicator, nursery: trio.Nursery) -> None:
        self.cancel_scope = nursery.cancel_scope
        """Cancelling it cancels the block and all its calls."""
        self._comm = comm
        self._nursery = nursery
        self._has_failed = False

    def start_soon(
        self, target: int | Member, name: str, *args: Any, abandon_on_cancel: bool = False
    ) -> RemoteTask:
        """Start a `call`. Leave arrays among `args` alone until it has ended."""
        task = RemoteTask()
        run = partial(call, self._comm, target, name, *args, abandon_on_cancel=abandon_on_cancel)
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
async def open_remote_nursery(comm: Communicator) -> AsyncIterator[RemoteNursery]:
    """A nursery for remote calls. The first to fail cancels the rest, and raises as itself."""
    as_group(comm)
    with ungrouped(deeply=False):
        async with trio.open_nursery() as nursery:
            yield RemoteNursery(comm, nursery)
