"""One simulated process: the `Site` at which its rank finds itself."""

import copy
import inspect
import random
from collections.abc import Awaitable, Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import trio
from trio.lowlevel import Task

from ..._config.settings import Config
from ..._errors import NexusError
from ..._member import FIRST_JOINER_ID, name_rank
from ..._site import Observed, Site
from ..._witness import Witness
from .network import Kernel
from .scheduler import run_in_lock_step, will_wake
from .transport import SCHEME
from .witness import Witnesses

T = TypeVar("T")
Main = Callable[[], Awaitable[Any]]

KEY = "the key of a simulated cluster"
RENDEZVOUS = f"{SCHEME}://10.0.0.0:1"

_FIRST_PID = 1000
_OURS = {"nexus_trio", "nexus_transports", "nexus_collectives", "nexus_elastic"}
_LIBRARIES = {*_OURS, "trio", "contextlib"}


class Crashed(NexusError):
    """The result of a simulated rank that was crashed."""

    __module__ = "nexus_trio.testing"


class Process(Site):
    """`rank` and `size` are those in its environment, and None for a joiner."""

    is_simulated = True

    def __init__(
        self,
        kernel: Kernel,
        host: str,
        transport: type,
        witnesses: Witnesses | None,
        rank: int | None,
        size: int | None,
        seed: int,
    ) -> None:
        self.rank = rank
        self.kernel = kernel
        self.name = name_rank(kernel.index, host, _FIRST_PID + kernel.index)
        self.scope = trio.CancelScope()
        self.result: Any = None
        self.ended = False
        self.freezes = 0
        self.patience = 0.0  # The longest of its timeouts.
        self._host = host
        self._transport = transport
        self._witnesses = witnesses
        self._size = size
        self._random = random.Random(f"process {kernel.index} {seed}")
        self._task: Task | None = None
        self._engines: list[Observed] = []

    # What the core asks

    @property
    def host(self) -> str:
        return self._host

    @property
    def pid(self) -> int:
        return _FIRST_PID + self.kernel.index

    @property
    def machine(self) -> str:
        return self._host

    def new_token(self) -> bytes:
        return self._random.randbytes(16)

    def new_member_id(self) -> int:
        return FIRST_JOINER_ID + self._random.getrandbits(60)

    def adapt(self, config: Config) -> Config:
        simulated = (config.rendezvous or "").startswith(f"{SCHEME}://")
        settings = {
            "rendezvous": config.rendezvous if simulated else RENDEZVOUS,
            "size": self._size,
            "rank": self.rank,
            "key": KEY,
            "job": None,
            "advertise": None,
            "transports": (self._transport,),
        }
        adapted = copy.copy(config)
        for name, value in settings.items():  # `attrs.evolve` would take None from the environment.
            object.__setattr__(adapted, name, value)
        timeouts = (config.timeout, config.stall_timeout, config.unreachable_timeout)
        self.patience = max([self.patience, *filter(lambda each: each < float("inf"), timeouts)])
        return adapted

    def call_witness(self) -> Witness | None:
        return None if self._witnesses is None else self._witnesses.call(self.kernel)

    def observe(self, engine: Observed) -> None:
        self._engines = [*(each for each in self._engines if not each.is_closing), engine]

    async def run_blocking(self, fn: Callable[[], T], limiter: trio.CapacityLimiter) -> T:
        return await run_in_lock_step(fn, limiter)

    # What the simulation asks

    async def run(self, main: Main) -> None:
        """Raises what is meant for the test, such as `KeyboardInterrupt` or pytest's verdicts."""
        if self.ended:
            return
        self._task = trio.lowlevel.current_task()
        if not inspect.isawaitable(running := main()):
            raise TypeError(f"main must be an async function, but it returned {running!r}")
        with self.scope:
            try:
                result = await running
            except (Exception, SystemExit) as error:
                result = error
            except BaseExceptionGroup as group:
                _, rest = group.split((Exception, SystemExit))
                if rest is not None:
                    raise rest from None
                result = group
            if not self.ended:
                self.result = result

    def may_wake(self) -> bool:
        """Whether a task of the program may go on by itself. Our own timers prove nothing."""
        return any(
            will_wake(task, self.scope)
            for task in _family(self._task)
            if task is self._task or not _is_ours(task)
        )

    def doing(self) -> str:
        engines = [each for each in self._engines if not each.is_closing]
        text = engines[-1].doing() if engines else "outside any world"
        places = sorted({place for task in _family(self._task) if (place := _place(task))})
        return f"{text}, at {' and '.join(places)}" if places else text


def _family(task: Task | None) -> Iterator[Task]:
    if task is not None:
        yield task
        for nursery in task.child_nurseries:
            for child in nursery.child_tasks:
                yield from _family(child)


def _is_ours(task: Task) -> bool:
    packages = [_package(frame) for frame, _ in task.iter_await_frames()]
    return _LIBRARIES.issuperset(packages) and not _OURS.isdisjoint(packages)


def _place(task: Task) -> str | None:
    """The line of the program at which a task waits."""
    for frame, line in reversed(list(task.iter_await_frames())):
        if _package(frame) not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{line}"
    return None


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
