"""Gives each remote call that comes a task, in which a function holds the callee's end."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager

import trio

from .._engine.messages.mishap import Mishap
from .._engine.messages.tasks import Key
from .._engine.worlds.engine import Engine
from .._engine.worlds.group import Group
from .._ungrouped import ungrouped
from .conversation import Conversation

Answer = Callable[[Conversation], Awaitable[None]]

_CANCELLED = Mishap("closing", "cancelled the call, as its serve block ended")


@asynccontextmanager
async def open_dispatcher(
    engine: Engine, answers: Mapping[str, Answer], limit: float, *, is_quiet: bool = False
) -> AsyncIterator[None]:
    """Up to `limit` calls run at once. When the block ends, those that have come are finished."""
    tasks = engine.tasks
    if tasks.names is not None:
        raise trio.BusyResourceError("this rank serves already: give one serve all the handlers")
    dispatcher = _Dispatcher(engine, answers, limit, is_quiet)
    tasks.open(set(answers))
    try:
        with ungrouped(deeply=False):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(dispatcher.run, nursery)
                yield
                tasks.refusing = True
                engine.me.driver.notify()
    finally:
        tasks.close()


class _Dispatcher:
    def __init__(
        self, engine: Engine, answers: Mapping[str, Answer], limit: float, is_quiet: bool
    ) -> None:
        self._engine = engine
        self._group = Group(engine, [engine.me])  # Callers go by their peers, so any would do.
        self._answers = answers
        self._limit = limit
        self._is_quiet = is_quiet
        self._running: dict[Conversation, None] = {}

    @trio.lowlevel.enable_ki_protection
    async def run(self, nursery: trio.Nursery) -> None:
        try:
            await self._dispatch(nursery)
        finally:
            # The nursery would wait for them too, but in silence. A thread may take any time.
            with trio.CancelScope(shield=True):
                await self._engine.wait(lambda: not self._engine.tasks.running, self._describe)

    def _describe(self) -> str:
        calls = ", ".join(dict.fromkeys(each.name for each in self._running))
        return f"the end of its serve block, for the {calls}"

    async def _dispatch(self, nursery: trio.Nursery) -> None:
        tasks = self._engine.tasks

        def can_start() -> bool:
            return bool(tasks.waiting) and len(tasks.running) < self._limit

        def is_over() -> bool:
            return tasks.refusing and not tasks.waiting

        while not is_over():
            await self._engine.wait(lambda: can_start() or is_over(), None, line=tasks)
            while can_start():
                key, name = tasks.waiting.popitem(last=False)
                scope = tasks.running[key] = trio.CancelScope()
                nursery.start_soon(self._answer, key, name, scope, name=name)

    async def _answer(self, key: Key, name: str, scope: trio.CancelScope) -> None:
        words = f"call of {name!r} from {key[0].name}"
        conversation = Conversation(self._group, *key, words, is_quiet=self._is_quiet)
        self._running[conversation] = None
        mishap: Mishap | None = _CANCELLED
        try:
            with scope:
                await self._answers[name](conversation)
            mishap = None
        except Closing:
            pass
        except Exception as error:
            if not self._engine.lifecycle.closed:  # Or it is this rank that has failed.
                mishap = Mishap.of(error)
        finally:
            del self._running[conversation]
            self._engine.tasks.end(key, mishap)
            self._engine.me.driver.notify()


class Closing(Exception):
    """An answer raises this to end its call as if the block had cancelled it."""
