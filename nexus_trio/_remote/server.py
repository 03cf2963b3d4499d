"""`serve`."""

import inspect
import traceback
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import trio

from .._arguments import integer
from .._communicator import Communicator
from .._engine.contexts import REPLIES, REQUESTS
from .._engine.messages.exchange import Exchange
from .._engine.messages.tasks import Key
from .._engine.worlds.engine import Engine
from .._engine.worlds.group import Group, as_group
from .._site import SITE
from .._ungrouped import ungrouped
from .caller import check_name

Handler = Callable[..., Any]


@asynccontextmanager
async def serve(
    comm: Communicator, handlers: Mapping[str, Handler], *, max_concurrent: int = 64
) -> AsyncIterator[None]:
    """Answer calls from any rank of the world while the block runs.

    Async handlers run as tasks and the others in threads, `max_concurrent` at a time; further calls
    wait their turn. When the block ends, the calls that have arrived are finished and later ones
    are refused. If it raises or is cancelled, they are cancelled.
    """
    group = as_group(comm)
    if not isinstance(handlers, Mapping) or not all(map(callable, handlers.values())):
        raise TypeError("handlers must be a dict of functions by name")
    for name in handlers:
        check_name(name)
    if integer(max_concurrent, "max_concurrent") < 1:
        raise ValueError(f"max_concurrent must be 1 or more, but is {max_concurrent}")
    engine = group.engine
    if engine.tasks.names is not None:
        raise trio.BusyResourceError("this rank serves already: give one serve all the handlers")

    server = _Server(engine, dict(handlers), max_concurrent)
    engine.tasks.open(set(handlers))
    try:
        with ungrouped(deeply=False):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(server.run, nursery)
                yield
                engine.tasks.refusing = True
                engine.me.driver.notify()
    finally:
        engine.tasks.close()


class _Server:
    def __init__(self, engine: Engine, handlers: dict[str, Handler], limit: int) -> None:
        self._engine = engine
        # Callers are named by their peers, so these serve whoever the members are.
        self._requests = Group(engine, [engine.me], REQUESTS)
        self._replies = Group(engine, [engine.me], REPLIES)
        self._handlers = handlers
        self._limit = limit
        self._operations: dict[Key, str] = {}  # Those that are running, in words.
        self._threads = trio.CapacityLimiter(limit)

    @trio.lowlevel.enable_ki_protection
    async def run(self, nursery: trio.Nursery) -> None:
        try:
            await self._dispatch(nursery)
        finally:
            # The nursery would wait for them too, but in silence. A thread may take any time.
            with trio.CancelScope(shield=True):
                await self._engine.wait(lambda: not self._engine.tasks.running, self._describe)

    def _describe(self) -> str:
        calls = ", ".join(dict.fromkeys(self._operations.values()))
        return f"the end of its serve block, for the {calls}"

    async def _dispatch(self, nursery: trio.Nursery) -> None:
        tasks = self._engine.tasks

        def can_start() -> bool:
            return bool(tasks.waiting) and len(tasks.running) < self._limit

        def is_over() -> bool:
            return tasks.refusing and not tasks.waiting

        while not is_over():
            await self._engine.wait(lambda: can_start() or is_over(), None)
            while can_start():
                key, name = tasks.waiting.popitem(last=False)
                scope = tasks.running[key] = trio.CancelScope()
                nursery.start_soon(self._answer, key, name, scope, name=name)

    async def _answer(self, key: Key, name: str, scope: trio.CancelScope) -> None:
        peer, call_id = key
        requests, replies = self._requests, self._replies
        operation = self._operations[key] = f"call of {name!r} from {peer.name}"
        error: str | None = "cancelled the call, as its serve block ended"
        try:
            with scope:
                _, args = await Exchange(requests, call_id, None, (peer,), name=operation).run()
                result = await self._run(self._handlers[name], args)
                await Exchange(replies, call_id, peer, name=operation).run(result)
            error = None
        except Exception as raised:
            error = (
                f"raised an exception:\n\n{''.join(traceback.format_exception(raised)).rstrip()}"
            )
        finally:
            del self._operations[key]
            self._engine.tasks.end(key, error)
            self._engine.me.driver.notify()

    async def _run(self, handler: Handler, args: tuple[Any, ...]) -> Any:
        if inspect.iscoroutinefunction(handler):
            return await handler(*args)
        # In a list, or trio would refuse the coroutine that a lambda or a callable object gives.
        (result,) = await SITE.get().run_blocking(lambda: [handler(*args)], self._threads)
        return await result if inspect.iscoroutine(result) else result
