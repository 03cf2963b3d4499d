"""How a caller that may have to take a call back learns what the call is about to overwrite.

An elastic step is such a caller. While it has a journal in `JOURNALS`, each call in its task, and
in the tasks that it starts, reports there before it changes anything that belongs to the program.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol


class Journal(Protocol):
    def before_use(self, value: Any) -> None:
        """A call is about to take `value` for an array, be it only to read it."""

    def before_write(self, value: Any, array: Any) -> None:
        """`array`, which is what `as_array` makes of `value`, is about to take a result."""

    def before_change(self, helper: object) -> None:
        """The attributes of `helper`, such as a compressor, are about to change."""


# More than one only while a step runs inside a step of another world.
JOURNALS = ContextVar[Sequence[Journal]]("nexus_trio_journals", default=())
