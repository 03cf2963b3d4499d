"""One simulated process: the `Site` at which its rank finds itself."""

import copy
import random
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import trio
from trio.lowlevel import Task

from ..._config import Config
from ..._engine.engine import Engine
from ..._errors import NexusError
from ..._member import FIRST_JOINER_ID, name_rank
from ..._site import SITE, Site
from .network import Kernel
from .scheduler import has_deadline
from .transport import SCHEME

T = TypeVar("T")

KEY = "the key of a simulated cluster"
RENDEZVOUS = f"{SCHEME}://10.0.0.0:1"

_FIRST_PID = 1000


class Crashed(NexusError):
    """The result of a simulated rank that was crashed."""


class Process(Site):
    """`size` is None for a joiner."""

    def __init__(
        self, kernel: Kernel, host: str, transport: type, size: int | None, seed: int
    ) -> None:
        self.kernel = kernel
        self.name = name_rank(kernel.index, host, _FIRST_PID + kernel.index)
        self.scope = trio.CancelScope()
        self.result: Any = None
        self.ended = False
        self.freezes = 0
        self.patience = 0.0  # The longest of its timeouts.
        self._host = host
        self._transport = transport
        self._size = size
        self._random = random.Random(f"process {kernel.index} {seed}")
        self._task: Task | None = None
        self._engines: dict[Task, Engine] = {}  # By the task that holds all of the engine's.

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
            "rank": None if self._size is None else self.kernel.index,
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

    def observe(self, engine: Engine) -> None:
        self._engines = {task: each for task, each in self._engines.items() if not each.farewell}
        self._engines[trio.lowlevel.current_task()] = engine

    async def run_blocking(self, fn: Callable[[], T], limiter: trio.CapacityLimiter) -> T:
        await trio.lowlevel.checkpoint()
        return fn()

    # What the simulation asks

    async def run(self, main: Callable[..., Awaitable[Any]], args: tuple[Any, ...]) -> None:
        self._task = trio.lowlevel.current_task()
        SITE.set(self)
        with self.scope:
            try:
                result = await main(*args)
            except BaseException as error:
                if self.scope.cancel_called:
                    return
                if BaseExceptionGroup("", [error]).subgroup((trio.Cancelled, KeyboardInterrupt)):
                    raise
                result = error
            if not self.ended:
                self.result = result

    def has_timer(self) -> bool:
        """Whether a task of the program will wake by itself."""
        return any(has_deadline(task, self.scope) for task in self._own_tasks(self._task))

    def doing(self) -> str:
        engines = [each for each in self._engines.values() if not each.farewell]
        text = engines[-1].doing() if engines else "outside any world"
        assert self._task is not None
        places = [
            f"{frame.f_code.co_filename}:{line}"
            for frame, line in self._task.iter_await_frames()
            if not frame.f_globals["__name__"].startswith(("trio.", "nexus_", "contextlib"))
        ]
        return f"{text}, at {places[-1]}" if places else text

    def _own_tasks(self, task: Task | None) -> Iterator[Task]:
        if task is not None and task not in self._engines:
            yield task
            for nursery in task.child_nurseries:
                for child in nursery.child_tasks:
                    yield from self._own_tasks(child)


def is_frozen(task: Task) -> bool:
    site = task.context.get(SITE)
    return isinstance(site, Process) and site.freezes > 0
