"""The record of one attempt at a step."""

from collections import defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from types import TracebackType
from typing import Any

import numpy as np

from nexus_trio._internal import JOURNALS
from nexus_trio.lowlevel import Array, GpuArray

from .._memory import allocation, is_array
from .._state import is_stateful
from .copies import save
from .guard import ADVICE, Guard, make_writable
from .reach import Habits, Reach, function_of
from .snapshot import Snapshot
from .writes import Writes


class Rollback:
    """A world's means to take back attempts. It remembers what each step function has done."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._habits: defaultdict[object, Habits] = defaultdict(Habits)

    def record(self, fn: Callable[..., object], args: Sequence[Any]) -> "Journal":
        """A context manager, in which to call `fn` with `args`."""
        code = getattr(function_of(fn), "__code__", None)
        return Journal(fn, args, self._state, self._habits[code])


class Journal:
    """Records during its ``with`` block. Call `undo` afterwards unless the attempt has committed.

    The end of the block raises `ValueError` if a guarded array has changed. It does so also in
    place of a failure or a cancellation, after which the step would otherwise run again.
    """

    def __init__(self, fn: object, args: Sequence[Any], state: Any, habits: Habits) -> None:
        self._habits = habits
        self._undo: list[Callable[[], object]] = []  # For what was there as the attempt began.
        self._writes = Writes()

        # These go by the address of an allocation, which all views of an array share.
        self._written: set[int] = set()
        self._guards: dict[int, list[Guard]] = {}
        self._released: dict[int, bool] = {}  # From its guards. Whether all of it was copied.

        self._snapshot = Snapshot(self._undo)
        self._snapshot.take([*args, state])
        if type(state) is not dict and isinstance(state, MutableMapping) and not is_stateful(state):
            self._snapshot.take(self._snapshot.save_mapping(state))  # Of the program's own kind.
        self._reach = Reach(fn, self._snapshot, habits)
        for guard in self._snapshot.guards:
            self._guards.setdefault(allocation(guard.array)[0], []).append(guard)

    def __enter__(self) -> "Journal":
        self._journals = [*JOURNALS.get(), self]
        self._token = JOURNALS.set(self._journals)
        for guard in self._snapshot.guards:
            guard.lock()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._journals.clear()  # A task that the function has started may live on, with this list.
        guards = [guard for each in self._guards.values() for guard in each]
        for guard in guards:
            guard.unlock()
        if isinstance(error, GeneratorExit):
            return  # The task is being thrown away, from some other context.
        JOURNALS.reset(self._token)
        if used := self._writes.used():
            self._reach.learn(used, self._written & used)
        if error is None:
            self._habits.has_returned = True
        elif any(guard.is_locked for guard in guards) and _is_refused_write(error):
            error.add_note(ADVICE)
        if not isinstance(error, KeyboardInterrupt | SystemExit):
            for guard in guards:
                guard.check()

    def undo(self) -> None:
        """Put back all that has been recorded. Raises only what a ``load_state_dict`` does."""
        while self._writes.undo:
            self._writes.undo.popitem()[1]()
        self._reach.undo()
        while self._undo:
            self._undo.pop()()

    # What calls report

    def before_change(self, helper: object) -> None:
        if (key := id(helper)) not in self._writes.undo:
            undo: list[Callable[[], object]] = []
            snapshot = Snapshot(undo, is_helper=True)
            snapshot.take(snapshot.save_attributes(helper))
            self._writes.undo[key] = lambda: [each() for each in reversed(undo)]

    def before_use(self, value: Any) -> None:
        if is_array(value):
            self._writes.note_use(value)

    def before_write(self, value: Any, array: Array) -> None:
        if not array.size:
            return
        native: Any = array.native if isinstance(array, GpuArray) else array
        address = allocation(native)[0]
        self._written.add(address)
        if address in self._guards:
            self._release(address)
        if address in self._released and not array.flags.writeable:
            for view in (value, array):  # One that was made of a locked array is locked too.
                if isinstance(view, np.ndarray):
                    make_writable(view)
        is_copied = self._released.get(address) or id(value) in self._reach.copied
        if array.flags.writeable and not is_copied:
            self._writes.save(value, array, address)

    def _release(self, address: int) -> None:
        """Copy the guarded arrays in an allocation. From here on the step may change them."""
        for guard in self._guards[address]:
            guard.check()
        for guard in self._guards.pop(address):
            guard.unlock()
            self._undo.append(save(guard.array))
            is_whole = guard.array.nbytes == allocation(guard.array)[1]
            self._released[address] = is_whole or self._released.get(address, False)


def _is_refused_write(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_refused_write, error.exceptions))
    return isinstance(error, ValueError) and "read-only" in str(error)
