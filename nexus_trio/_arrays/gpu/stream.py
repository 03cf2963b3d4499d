"""What is needed of an array library, and how a task waits for the GPU.

All work on an array is queued on the stream that was current when the call took the array. So it
runs after the producer's, and the library's allocator stays right about when memory is free.
"""

import abc
import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, TypeAlias

import numpy as np
import trio
from numpy.typing import NDArray

Event: TypeAlias = Callable[[], bool]  # Whether the work that was queued before it has finished.

LEGACY_STREAM = 1  # The handle of CUDA's default stream.

_SPINNING_TIME = 0.002
_LONGEST_NAP = 0.01
_WARN_AFTER = 30.0
_GRACE = 1.0

logger = logging.getLogger("nexus_trio")


class Stream(abc.ABC):
    """One library's queue of work on one GPU. No method waits for the GPU.

    A *native* array is the library's own. Bytes are flat, contiguous arrays of uint8.
    """

    library: ClassVar[str]
    device: int
    handle: int  # The CUstream.

    def shares_arrays_with(self, other: "Stream") -> bool:
        return (self.library, self.device) == (other.library, other.device)

    async def finish(self) -> None:
        """Wait for the work that has been queued so far."""
        await until(self.record())

    @abc.abstractmethod
    def __init__(self, device: int | None = None) -> None:
        """This thread's current stream on that GPU, or on its current one."""

    @abc.abstractmethod
    def make_current(self) -> None:
        """On its own GPU, and for this thread. The thread's current GPU stays."""

    @abc.abstractmethod
    def record(self) -> Event: ...

    @abc.abstractmethod
    def follow(self, handle: int) -> None:
        """Have later work wait for what is now queued on another stream of this GPU."""

    @abc.abstractmethod
    def locate(self, native: Any) -> tuple[int, tuple[int, ...]]:
        """The address of the first element, and the strides in bytes."""

    @abc.abstractmethod
    def dtype_of(self, native: Any) -> np.dtype[Any]: ...

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any: ...

    @abc.abstractmethod
    def reinterpret(self, native: Any, dtype: np.dtype[Any]) -> Any:
        """View a flat, contiguous array that is not empty, and is aligned for `dtype`."""

    @abc.abstractmethod
    def assign(self, target: Any, source: Any) -> None:
        """Copy, with broadcasting and any cast. They do not overlap."""

    @abc.abstractmethod
    def apply(self, ufunc: np.ufunc, operands: Sequence[Any], out: Any) -> None:
        """Do what numpy's binary ufunc would, or raise `TypeError`."""

    @abc.abstractmethod
    def upload(self, data: NDArray[np.uint8]) -> Any:
        """Copy bytes to the GPU through pinned memory. `data` may change once this returns."""

    @abc.abstractmethod
    def download(self, native: Any) -> NDArray[np.uint8]:
        """Pinned memory that will hold these bytes once the stream has got this far."""


async def until(ready: Callable[[], object]) -> None:
    """Poll, ever less often. Nothing else can wait for a GPU and still be cancelled."""
    began, warn_at = trio.current_time(), _WARN_AFTER
    while not ready():
        age = trio.current_time() - began
        if age >= warn_at:
            warn_at *= 2
            logger.warning("a call has waited %.0f s for the work on its GPU array's stream", age)
        await trio.sleep(0 if age < _SPINNING_TIME else min(age / 8, _LONGEST_NAP))


# The streams of the arrays that this task has taken since its last call ended, the latest last.
# With it, no collective has to know that it has left work on a GPU.
IN_USE = ContextVar[tuple[Stream, ...]]("nexus_trio_streams", default=())


def note_use(stream: Stream) -> None:
    key = (stream.device, stream.handle)
    IN_USE.set((*(each for each in IN_USE.get() if (each.device, each.handle) != key), stream))


async def finish_work() -> None:
    """Wait until the GPU has done with the arrays of this task's call."""
    for stream in IN_USE.get():
        await stream.finish()
    IN_USE.set(())


async def abandon_work() -> None:
    """The same for a call that fails, whose work may be queued behind a long kernel."""
    try:
        with trio.move_on_after(_GRACE, shield=True):
            await finish_work()
    except Exception:
        logger.debug("a GPU has failed while a call was failing", exc_info=True)
    IN_USE.set(())
