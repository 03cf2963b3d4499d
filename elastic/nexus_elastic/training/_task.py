"""Work that goes on when the program's task stops waiting for it."""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import trio

T = TypeVar("T")


class Task(Generic[T]):
    """Runs ``await fn(*args)``. Its error, and any Ctrl-C, are raised in the program's task."""

    _result: T

    def __init__(self, nursery: trio.Nursery, fn: Callable[..., Awaitable[T]], *args: Any) -> None:
        self.ended = trio.Event()
        self.error: Exception | None = None
        nursery.start_soon(self._run, fn, args, name=fn)

    @trio.lowlevel.enable_ki_protection
    async def _run(self, fn: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> None:
        try:
            self._result = await fn(*args)
        except Exception as error:
            self.error = error
        self.ended.set()

    def result(self) -> T:
        """Once it has `ended`."""
        if self.error is not None:
            raise self.error
        return self._result
