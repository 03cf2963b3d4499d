"""Persistent requests: a call that is made again with the same arguments is one C function.

Checking a call's arguments and finding its schedule takes several times as long as a small call
itself. So a call that has succeeded leaves all that with its communicator, as MPI's persistent
requests do, and the next begins with::

    if repeated := repeat(comm, array, out, tag, name, *options):
        await repeated

`repeat`, in persistent.c, returns None and does nothing unless all of this holds: there is a
request for these arguments, the arrays are plain numpy arrays, no elastic step keeps a journal, the
task has its turn and is not cancelled, and the request's conditions are met. Then it takes the call
as far as the executor can. If that is not the end, awaiting its result does the rest in the usual
way. If it is the end, and that of the task's turn too, awaiting it lets other tasks run.

Between the two lines a collective may have a number and chunks that no call owns yet. So the
function that has them must be protected from `KeyboardInterrupt`.
"""

import enum
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._arrays.dtypes import DType
from .._arrays.host import Array
from .._arrays.journal import JOURNALS
from .._compiled import native
from .activity import Activity
from .waiting import CROWD, Waiting

_MOST_REQUESTS = 256  # For each communicator. Past it, all are dropped.

# It is met while that attribute of the object is false. It must be in the class's ``__slots__``.
Condition: TypeAlias = tuple[object, str]

# It is given the communicator, the array, `out`, the number of the next step, whether the executor
# has polled for that in vain, and what a signal's handler has raised meanwhile, if anything.
Resume: TypeAlias = Callable[[Any, Any, Any, int, bool, BaseException | None], Awaitable[None]]


class RequestKind(enum.IntEnum):
    COLLECTIVE = 0
    SEND = 1
    RECEIVE = 2


class Requests(dict[int, Any]):
    """Those of one communicator, by a hash of their call. None stands for a call's first time."""

    __slots__ = ("_activity", "_comm_id", "_waiting")

    def __init__(self, comm: object, waiting: Waiting, activity: Activity) -> None:
        self._comm_id, self._waiting, self._activity = id(comm), waiting, activity

    def wants(self, array: Array | None, options: tuple[object, ...]) -> bool:
        """Whether to `add` one for this call, which has just succeeded.

        A request takes some microseconds to make, which a call that is made only once should save.
        """
        key = native and native.request_key(array, *options)
        if key is None or not (array is None or _is_plain(array.dtype)):
            return False
        if key in self:
            return self[key] is None or self[key].is_stale
        if len(self) >= _MOST_REQUESTS:
            self.clear()
        self[key] = None
        return False

    def add(
        self,
        kind: RequestKind,
        array: Array | None,
        options: tuple[object, ...],
        *,
        conditions: Sequence[Condition],
        description: object,
        head: bytes,
        tries: int,
        resume: Resume,
        details: tuple[object, ...],
    ) -> None:
        """Let `repeat` find a request for these `options` and arrays of this layout.

        Args:
            description: The call's `Activity.last_call`.
            head: Of the call's frames, but for their number.
            tries: How often it polls in vain before it resumes in Python.
            details: What the C file of its kind needs.
        """
        layout = (None, ()) if array is None else (array.dtype, array.shape)
        call = (self._comm_id, options, *layout)
        record = self._activity.record
        ring = (None, None) if record is None else (record.calls, record.marks)
        engine = (tuple(conditions), self._waiting, self._activity, *ring)
        request = native.Request(*call, *engine, description, head, tries, resume, kind, details)
        self[native.request_key(array, *options)] = request


def _is_plain(dtype: DType) -> bool:
    """A record may have gaps, and its names can be changed in place."""
    return dtype.isnative and dtype.names is None


def _never(*arguments: Any) -> None:
    return None


repeat: Callable[..., Awaitable[None] | None] = _never
if native is not None:
    native.set_up_requests(np.ndarray, JOURNALS.get, CROWD)
    repeat = native.repeat
