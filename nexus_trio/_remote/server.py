"""`serve`.

A call opens with ``[whether a stream is expected, the keywords, their values..., the other
arguments...]``. A plain handler answers with its result. A stream answers with each item, and its
caller sends None for each `STRIDE` of them that it takes.
"""

import inspect
import itertools
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import trio

from .._arguments import integer
from .._communicator import Communicator
from .._engine.worlds.group import as_group
from .._site import run_blocking
from .caller import STRIDE, check_name
from .conversation import Conversation
from .dispatcher import Closing, open_dispatcher

Handler = Callable[..., Any]


@asynccontextmanager
async def serve(
    comm: Communicator, handlers: Mapping[str, Handler], *, max_concurrent: int = 64
) -> AsyncIterator[None]:
    """Answer calls from any rank of the world, and from its clients, while the block runs.

    Async handlers and async generators run as tasks, and the others in threads, `max_concurrent` at
    a time; further calls wait their turn. When the block ends, the calls that have arrived are
    finished and later ones are refused. A stream gets `Config.timeout` for that. If the block
    raises or is cancelled, the calls are cancelled.
    """
    engine = as_group(comm).engine
    check_handlers(handlers)
    if integer(max_concurrent, "max_concurrent") < 1:
        raise ValueError(f"max_concurrent must be 1 or more, but is {max_concurrent}")
    server = _Server(max_concurrent)
    answers = {name: partial(server.answer, handler) for name, handler in handlers.items()}
    async with open_dispatcher(engine, answers, max_concurrent):
        yield
        server.end_streams_at(trio.current_time() + engine.config.timeout)


def check_handlers(handlers: Mapping[str, Handler]) -> None:
    if not isinstance(handlers, Mapping) or not all(map(callable, handlers.values())):
        raise TypeError("handlers must be a dict of functions by name")
    for name in handlers:
        check_name(name)


class _Server:
    def __init__(self, limit: int) -> None:
        self._threads = trio.CapacityLimiter(limit)
        self._streams: set[trio.CancelScope] = set()
        self._deadline = float("inf")

    def end_streams_at(self, deadline: float) -> None:
        """A stream may be endless."""
        self._deadline = deadline
        for scope in self._streams:
            scope.deadline = deadline

    async def answer(self, handler: Handler, caller: Conversation) -> None:
        expects_stream, keywords, *values = await caller.receive()
        args, kwargs = values[len(keywords) :], dict(zip(keywords, values, strict=False))
        result = await self._run(partial(handler, *args, **kwargs))
        if inspect.isasyncgen(result):
            async with aclosing(result):
                if not expects_stream:
                    raise TypeError("the handler is an async generator: use open_remote_stream")
                await self._stream(result, caller)
        elif expects_stream:
            raise TypeError("the handler is no async generator: use call")
        else:
            await caller.send(result)

    async def _run(self, handler: Callable[[], Any]) -> Any:
        if inspect.iscoroutinefunction(handler):
            return await handler()
        if inspect.isasyncgenfunction(handler):
            return handler()
        # In a list, or trio would refuse the coroutine that a lambda or a callable object gives.
        (result,) = await run_blocking(lambda: [handler()], self._threads)
        return await result if inspect.iscoroutine(result) else result

    async def _stream(self, items: AsyncIterator[Any], caller: Conversation) -> None:
        """It is at most two strides ahead of its reader."""
        self._streams.add(scope := trio.CancelScope(deadline=self._deadline))
        try:
            with scope:
                counts = itertools.count(1)
                async for item in items:
                    await caller.send(item)
                    if (count := next(counts)) > STRIDE and count % STRIDE == 0:
                        await caller.receive()
                return
            raise Closing
        finally:
            self._streams.remove(scope)
