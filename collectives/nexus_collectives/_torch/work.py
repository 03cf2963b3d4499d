"""One call on its way, and how its outcome reaches threads and futures."""

import threading
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import trio

from nexus_trio import CollectiveTimeout, Communicator, NexusError, PeerFailed, RemoteError

from .aliases import bare
from .callbacks import Callbacks
from .errors import for_pytorch
from .overloads import eager

if TYPE_CHECKING:
    from .channel import Channel


class WorkQueue(NamedTuple):
    """The calls of one queue run in the order in which they were made. Queues run side by side."""

    kind: Literal["collective", "send", "recv"]
    peer: int | None = None
    tag: int = 0


class Work(dist.Work):  # type: ignore[misc]
    """The caller's thread fills in `steps`, and the world's thread runs them."""

    def __init__(
        self,
        channel: "Channel",
        name: str,
        queue: WorkQueue,
        outputs: list[torch.Tensor],
        limit: float | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.queue = queue
        self.source = queue.peer
        self.needs_everyone = queue.kind == "collective"
        self.steps: list[Callable[[Communicator], Awaitable[object]]] = []
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []  # To an output, from a buffer.
        self.is_blocking = False  # Its caller has no handle on it.
        self.gpu: torch.device | None = None
        self.channel = channel
        self.overwritten: list[torch.Tensor] = []  # Autograd is told of these when the call ends.
        self._outputs = outputs
        self._limit = limit
        self._scope = trio.CancelScope()
        self._error: BaseException | None = None
        self._lock = threading.Lock()  # Orders `finish` and `get_future`.
        self._done = False
        self._unfinished = threading.Lock()  # An `Event` would cost a tenth of a small call.
        self._unfinished.acquire()
        self._promise: torch.futures.Future | None = None
        self._future: torch.futures.Future | None = None

    def become(
        self, channel: "Channel", name: str, outputs: list[torch.Tensor], rest: Awaitable[object]
    ) -> None:
        """Take over a blocking call that has begun. This one has been made ahead, for any."""
        self.name, self._outputs, self.steps = name, outputs, [lambda _: rest]
        self.channel, self.is_blocking = channel, True
        self._storages = [each.untyped_storage() for each in outputs]  # `rest` only borrows them.

    def add(self, function: Callable[..., Awaitable[object]], *args: Any, **options: Any) -> None:
        """Add the step ``await function(comm, *args, **options)``."""
        args = tuple(map(bare, args))
        options = {name: bare(each) for name, each in options.items()}
        self.steps.append(lambda comm: function(comm, *args, **options))

    # For the world's thread

    async def run(self, comm: Communicator) -> BaseException | None:
        if self.needs_everyone and self.channel.loss is not None:
            return self.channel.loss  # A rank that has destroyed the group tells only one call.
        if self._limit is not None:
            self._error = self._overdue(self._limit)
            self._scope.relative_deadline = self._limit
        try:
            with self._scope:
                for step in self.steps:
                    await step(comm)
                return None
        except (PeerFailed, RemoteError) as error:
            if self.needs_everyone:
                self.channel.loss = error
            return error
        except (Exception, KeyboardInterrupt) as error:  # Ctrl-C comes with `World.run_here`.
            return error
        return self._error

    def cancel(self, reason: Exception) -> None:
        self._error = reason
        self._scope.cancel()

    def finish(self, error: BaseException | None, callbacks: Callbacks) -> None:
        """Only the first outcome counts."""
        with self._lock:
            if self._done:
                return
            self._error = error and for_pytorch(error, self.channel.global_ranks)
            self.steps.clear()
            if self.overwritten:
                torch.autograd.graph.increment_version(self.overwritten)
            promise = self._promise
            self._done = True
            self._unfinished.release()
        if promise is not None:
            callbacks.start(lambda: self._keep(promise))

    def _keep(self, promise: torch.futures.Future) -> None:
        """Callbacks run on the GPU that is current now."""
        with nullcontext() if self.gpu is None else torch.cuda.device(self.gpu):
            promise.set_result(None)

    # For PyTorch

    @eager
    def wait(self, timeout: timedelta | None = None) -> bool:
        """As on Gloo, a collective goes on after `timeout`, and a send or a receive does not."""
        if not self._done:
            self.channel.world.check_is_ours()
            try:
                self._wait(timeout.total_seconds() if timeout else None)
            except BaseException:
                if not self._done and (self.is_blocking or self.queue.kind == "recv"):
                    self._give_up()
                raise
        if self._future is not None:
            with suppress(RuntimeError):
                self._future.wait()
        self.result()
        return True

    def _wait(self, seconds: float | None) -> None:
        if self.queue.kind == "collective":  # The engine keeps the group's timeout.
            if seconds is not None and not self._ends_within(seconds):
                raise for_pytorch(self._overdue(seconds), self.channel.global_ranks)
        elif not self._ends_within(seconds := seconds or self.channel.timeout):
            self.channel.world.withdraw(self, self._overdue(seconds))
        while not self._ends_within(1.0):
            pass  # A signal that comes just before a lock blocks is seen only when that returns.

    def _give_up(self) -> None:
        """A signal's handler has raised. The script may go on, and use its tensor again."""
        self.channel.world.withdraw(self, NexusError(f"{self.name} was interrupted"))
        while not self._ends_within(1.0):
            pass

    def _ends_within(self, seconds: float) -> bool:
        if self._unfinished.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            self._unfinished.release()
        return self._done

    def _overdue(self, seconds: float) -> CollectiveTimeout:
        peer = self.queue.peer
        return CollectiveTimeout(
            f"{self.name} on rank {self.channel.rank} was not done after {seconds:g} s",
            missing=[] if peer is None else [peer],
        )

    @eager
    def get_future(self) -> torch.futures.Future:
        """A future's `set_exception` works only for Python: DDP would take the exception for the
        result. The one way to fail a future for C++ too is to raise in a `then`."""
        with self._lock:
            if self._future is None:
                # Only if it knows the GPU does it order a callback's kernels before the waiter's.
                self._promise = torch.futures.Future(devices=[self.gpu] if self.gpu else None)
                self._future = self._promise.then(lambda _: self.result())
                if self._done:
                    self._keep(self._promise)
            return self._future

    def in_cpp(self) -> dist.Work:
        """C++ keeps only its own half of a `Work` that is written in Python, and would wait for
        that for ever. This one is wholly C++."""
        return torch._C._distributed_c10d._create_work_from_future(self.get_future())

    def boxed(self) -> Any:
        return self.in_cpp().boxed()

    def record(self, name: str) -> None:
        """Have the profiler show the call from now until it is done."""
        with torch.profiler.record_function(name) as record:
            self._future = record._call_end_callbacks_on_future(self.get_future())

    def result(self) -> list[torch.Tensor]:
        if not self._done:
            raise RuntimeError(f"{self.name} has no result yet: wait for it first")
        if self._error is not None:
            raise self._error
        return self._outputs

    def is_completed(self) -> bool:
        return self._done and (self._future is None or self._future.done())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._error if self._done else None

    def source_rank(self) -> int:
        if self.queue.kind != "recv" or self.source is None:
            raise RuntimeError(f"{self.name} has no source: only a finished receive has one")
        return self.source

    _source_rank = source_rank


class Finished(Work):
    """A call that has ended in its caller's thread. A whole `Work` would take much longer."""

    name, queue, source, gpu = "a blocking call", WorkQueue("collective"), None, None
    _done, _error, _future, _lock = True, None, None, threading.Lock()

    def __init__(self, outputs: list[torch.Tensor]) -> None:
        dist.Work.__init__(self)
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True
