"""The program's part of one step, which may have to run several times."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic, TypeVar

import trio

from nexus_trio import Communicator

from ._rollback import Journal, Rollback

T = TypeVar("T")
Runner = Callable[..., Awaitable[Any]]


class Work(Generic[T]):
    """Without a `rollback` nothing is undone, and `fn` must itself be fit to run again.

    It is run by ``await runner(fn, comm, *args)``.
    """

    result: T  # Of the latest attempt that had one.

    def __init__(
        self,
        fn: Callable[..., Awaitable[T]],
        args: tuple[Any, ...],
        rollback: Rollback | None,
        runner: Runner,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be an async function, not {type(fn).__name__}")
        self._fn = fn
        self._args = args
        self._runner = runner
        self._rollback = rollback
        self._journal: Journal | None = None

    @property
    def name(self) -> str:
        fn = self._fn
        while isinstance(fn, partial):
            fn = fn.func
        return str(getattr(fn, "__name__", type(fn).__name__))[:200]

    async def run(self, comm: Communicator) -> None:
        if self._rollback is None:
            await self._call(comm)
        else:
            with self._rollback.record(self._fn, self._args) as self._journal:
                self._journal.spare_other_tasks()
                await self._call(comm)

    @trio.lowlevel.disable_ki_protection
    async def _call(self, comm: Communicator) -> None:
        self.result = await self._runner(self._fn, comm, *self._args)

    def undo(self) -> None:
        """The latest attempt has not committed."""
        journal, self._journal = self._journal, None
        if journal is not None:
            journal.undo()

    def close(self) -> None:
        """The latest attempt has committed."""
        if self._journal is not None:
            self._journal.close()
