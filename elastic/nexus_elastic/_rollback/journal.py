"""The record of one attempt at a step."""

import io
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any

import attrs
import numpy as np
import trio

from nexus_trio._internal import JOURNALS
from nexus_trio.lowlevel import Array, GpuArray, is_tensor

from .._memory import allocation, is_array, is_whole
from .._state import is_stateful
from .guard import Guard, is_on_host, make_exact
from .others import Others
from .reach import Reach, bound_arguments, identify
from .saved import Attributes, Elements, Entries, Saved
from .snapshot import LARGE, TINY, Snapshot
from .writes import Writes

_FIRST_ROOM = 64 * 2**20  # For copies of named arrays that the function is not known to change:
_LATER_ROOM = 256 * 2**10  # in its first step, and in the others.


@attrs.define
class Habits:
    """What the earlier steps of one function have shown."""

    steps: int = 0  # That have returned.
    changed: set[Hashable] = attrs.Factory(set)  # The paths of named arrays.


class Rollback:
    """A world's means to take back attempts. It remembers what each step function has done."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._habits: defaultdict[object, Habits] = defaultdict(Habits)

    def record(self, fn: Callable[..., object], args: Sequence[Any]) -> "Journal":
        """A context manager, in which to call `fn` with `args`."""
        return Journal(fn, [*args, *bound_arguments(fn)], self._state, self._habits[identify(fn)])


class Journal:
    """Records during its ``with`` block. Call `undo` afterwards unless the attempt has committed.

    The end of the block raises `ValueError` if a large argument has changed. It does so also in
    place of a failure or a cancellation, after which the step would otherwise run again.
    """

    def __init__(self, fn: object, args: Sequence[Any], state: Any, habits: Habits) -> None:
        for each in args:
            if hasattr(type(each), "__next__"):
                _check_iterator(each)
        self._habits = habits
        self._writes = Writes()
        self._others: Others | None = None
        self._before: list[tuple[Saved, Any]] = []  # The contents before other tasks' turns.
        self._conflict: str | None = None

        self._copied: set[int] = set()  # The ids of named arrays.
        self._paths: dict[Guard, Hashable] = {}  # For the guards of named arrays.
        self._spares: dict[Guard, Elements] = {}  # To put back only if the guard sees a change.
        # These go by the address of an allocation, which all views of an array share.
        self._written: set[int] = set()
        self._copied_whole: set[int] = set()
        self._active: dict[int, list[Guard]] = {}

        self._snapshot = snapshot = Snapshot()
        snapshot.take([*args, state])
        if type(state) is not dict and isinstance(state, MutableMapping) and not is_stateful(state):
            snapshot.take(snapshot.add(Entries(state)))  # Of the program's own kind.
        self._strict = [Guard(each) for each in snapshot.uncopied]
        self._lost: list[Guard] = []  # Named arrays that changed before they had a copy.
        if named := Reach(fn, snapshot).arrays:
            self._take_named(named)
        if guards := [*self._strict, *self._paths]:
            if (habits.steps + 1).bit_count() == 1:
                make_exact(guards)
            for guard in guards:
                guard.start()
                self._active.setdefault(allocation(guard.array)[0], []).append(guard)

    def _take_named(self, named: Sequence[tuple[Hashable, Any]]) -> None:
        room, first_room = _LATER_ROOM, 0 if self._habits.steps else _FIRST_ROOM
        for path, array in named:
            if isinstance(array, np.ndarray) and not array.flags.writeable:
                continue
            cost = max(array.nbytes, TINY)
            if path in self._habits.changed:
                self._copy(array)
            elif cost <= room:
                room -= cost
                self._copy(array)
            else:
                self._paths[guard := Guard(array)] = path
                if cost <= first_room:
                    first_room -= cost
                    if cost > LARGE and is_on_host(array):
                        self._spares[guard] = Elements(array)
                    else:
                        self._copy(array)

    def _copy(self, array: Any) -> None:
        self._snapshot.add(Elements(array.detach() if is_tensor(array) else array))
        self._copied.add(id(array))
        if array.nbytes > _LATER_ROOM and is_whole(array):
            self._copied_whole.add(allocation(array)[0])

    def __enter__(self) -> "Journal":
        self._journals = [*JOURNALS.get(), self]
        self._token = JOURNALS.set(self._journals)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._journals.clear()  # A task that the function has started may live on, with this list.
        if isinstance(error, GeneratorExit):
            return  # The task is being thrown away, from some other context.
        JOURNALS.reset(self._token)
        if error is None:
            self._habits.steps += 1
        if isinstance(error, KeyboardInterrupt | SystemExit):
            return
        for address, guards in self._active.items():
            for guard in guards:
                # No sample is taken on a GPU, so there it is enough that a call has taken it.
                if not is_on_host(guard.array) and address in self._writes.used():
                    self._learn(guard)
                self._stop(guard)
        self._active.clear()
        for guard in self._strict:
            _check_argument(guard)

    def undo(self) -> None:
        """Put back all that has been recorded. Raises `RuntimeError` if that is not enough."""
        self.close()
        while self._writes.undo:
            self._writes.undo.popitem()[1]()
        self._snapshot.put_back()
        if self._conflict is not None:
            raise RuntimeError(
                f"this step cannot be taken back: it changed part of {self._conflict}, and then "
                "another task changed the same part. Make the step's change after the step."
            )
        if self._lost:
            raise RuntimeError(
                f"this step cannot be taken back: it changed {self._lost[0]} in place, which it "
                "finds by name and had never changed before, so there is no copy. Compute into a "
                "new array, and store that after the step."
            )

    def _stop(self, guard: Guard) -> None:
        if guard.stop() and guard in self._paths:
            self._learn(guard)
            if guard in self._spares:
                self._snapshot.add(self._spares[guard])
            elif id(guard.array) not in self._copied:
                self._lost.append(guard)

    def _learn(self, guard: Guard) -> None:
        if guard in self._paths:
            self._habits.changed.add(self._paths[guard])

    # Other tasks

    def spare_other_tasks(self) -> None:
        """From now until `undo` or `close`, what they change is not the attempt's to take back."""
        if self._snapshot.saved or self._active:
            self._others = Others(self, self._before_others, self._after_others)
            trio.lowlevel.add_instrument(self._others)

    def close(self) -> None:
        others, self._others = self._others, None
        if others is not None:
            with suppress(KeyError, RuntimeError):  # The task may be thrown away after its run.
                trio.lowlevel.remove_instrument(others)

    def _before_others(self) -> None:
        for guards in self._active.values():
            for guard in guards:
                guard.stop()
        for saved in self._snapshot.saved:
            if type(saved) is not Elements or self._may_be_shared(saved.target):
                with suppress(Exception):  # From the program's own `state_dict`.
                    self._before.append((saved, saved.read()))

    def _may_be_shared(self, array: Any) -> bool:
        """Not if it costs too much to compare, or takes a result, which may arrive at any time."""
        if array.nbytes > LARGE or not is_on_host(array):
            return False
        return not self._written or allocation(array)[0] not in self._written

    def _after_others(self) -> None:
        befores, self._before = self._before, []
        for saved, before in befores:
            try:
                self._snapshot.take(saved.keep_changes(before))
            except Exception:  # A `Conflict`, or the two could not even be compared.
                self._conflict = f"a {type(saved.target).__name__}"
        for guards in self._active.values():
            for guard in guards:
                guard.start()

    # What calls report

    def before_change(self, helper: object) -> None:
        if (key := id(helper)) not in self._writes.undo:
            snapshot = Snapshot(is_helper=True)
            snapshot.take(snapshot.add(Attributes(helper)))
            self._writes.undo[key] = snapshot.put_back

    def before_use(self, value: Any) -> None:
        if type(value) is not np.ndarray and is_array(value):
            self._writes.note_use(value)

    def before_write(self, value: Any, array: Array) -> None:
        if not (array.size and array.flags.writeable):
            return
        native: Any = array.native if isinstance(array, GpuArray) else array
        address = allocation(native)[0]
        self._written.add(address)
        for guard in [each for each in self._active.get(address, ()) if each.may_overlap(array)]:
            self._release(guard)
            self._active[address].remove(guard)
        if address not in self._copied_whole and id(value) not in self._copied:
            self._writes.save(value, array, address)

    def _release(self, guard: Guard) -> None:
        """Copy its array. From here on the step may change that."""
        self._stop(guard)
        self._spares.pop(guard, None)
        self._learn(guard)
        if guard not in self._paths:
            _check_argument(guard)
        if id(guard.array) not in self._copied:
            self._copy(guard.array)


def _check_argument(guard: Guard) -> None:
    if guard.stop():
        raise ValueError(
            f"this step has changed {guard} in place. A step may have to run again, and the large "
            "arrays in its arguments and in the state are not copied for that. So it may change "
            "one only after a collective has put a result in it. Compute into a new array, and "
            "store that after the step. Set a large gradient to None before backward."
        )


def _check_iterator(value: Any) -> None:
    """One that is written in Python keeps its place in attributes, and a file may be for output."""
    is_opaque = not hasattr(value.__next__, "__func__") and not isinstance(value, io.IOBase)
    if isinstance(value, Iterator) and is_opaque and not is_stateful(value):
        raise TypeError(
            f"a {type(value).__name__} cannot be an argument of a step: it could not be wound back "
            "if the step had to run again. Take its next item before the step, and pass that."
        )
