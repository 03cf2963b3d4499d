"""Runs the simulated processes, as a launcher runs real ones."""

import zlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import trio

from ..._config import Config
from ..._engine.frames import Kind
from ..._errors import NexusError, ungrouped
from ..._site import SITE
from ..._startup.rendezvous import Rendezvous, open_rendezvous
from ..._startup.venue import listen_at
from .faults import ALL_FRAMES, Faults
from .network import End, Network
from .process import KEY, Crashed, Process, is_frozen
from .scheduler import Scheduler
from .timeline import Timeline
from .transport import Frame, transport_for

_LAUNCHER = -1
_SLACK = 5.0  # For the engine to act on a timeout.


class Job:
    def __init__(self, scheduler: Scheduler, seed: int) -> None:
        self.timeline = Timeline()
        self.network = Network(self.timeline, seed)
        self.faults = Faults(self.timeline)
        self.processes: dict[int, Process] = {}
        self.size = 0
        self.sending: End | None = None  # Whose frame is being counted.
        self._scheduler = scheduler
        self._seed = seed
        self._ips: dict[str, str] = {}
        self._hosts: Sequence[str] = ()
        self._start: Callable[[Process], None] | None = None
        self._rendezvous: Rendezvous | None = None
        self._over = trio.Event()

    @property
    def is_running(self) -> bool:
        return self._start is not None and not self._over.is_set()

    @property
    def is_over(self) -> bool:
        return self._over.is_set()

    async def run(
        self, n: int, main: Callable[..., Awaitable[Any]], args: Any, hosts: Sequence[str]
    ) -> None:
        self.size, self._hosts = n, hosts
        self.timeline.start()
        self._scheduler.reseed()
        ending = trio.CancelScope(shield=True)  # Ranks need the network even in order to end.
        with ungrouped():
            async with trio.open_nursery() as services:
                try:
                    self._rendezvous = await services.start(self._host_rendezvous)
                    services.start_soon(self._keep_time, ending)
                    await self._run_processes(partial(self._run_process, main, args))
                finally:
                    ending.cancel()
                services.cancel_scope.cancel()

    async def _keep_time(self, scope: trio.CancelScope) -> None:
        with scope:
            await self.timeline.run()

    async def _run_processes(self, run: Callable[[Process], Awaitable[None]]) -> None:
        async with trio.open_nursery() as nursery:
            self._start = lambda process: nursery.start_soon(run, process)
            try:
                for index in range(self.size):
                    self.spawn(index)
                self.timeline.run_due()
                await self._watch()
            finally:
                self._over.set()
                self._dismantle()

    async def _host_rendezvous(self, task_status: trio.TaskStatus[Rendezvous]) -> None:
        SITE.set(launcher := self._new_process(_LAUNCHER, "launcher", None))
        async with (
            listen_at(launcher.adapt(Config())) as venue,
            open_rendezvous(venue, self.size, KEY) as rendezvous,
        ):
            task_status.started(rendezvous)
            await trio.sleep_forever()

    def _new_process(self, index: int, host: str, size: int | None) -> Process:
        ip = self._ips.setdefault(host, "10.0.{}.{}".format(*divmod(len(self._ips), 256)))
        kernel = self.network.add_kernel(index, ip)
        transport = transport_for(self.network, kernel, self._transmit)
        return Process(kernel, host, transport, size, self._seed)

    async def _run_process(
        self, main: Callable[..., Awaitable[Any]], args: Any, process: Process
    ) -> None:
        await process.run(main, args)
        self._end(process, "exited", silent=False)

    def _end(self, process: Process, how: str, *, silent: bool) -> None:
        if process.ended:
            return
        process.ended = True
        self.network.kill(process.kernel, silent=silent)
        self.network.last_activity = self.timeline.now
        if self._rendezvous is not None and process.kernel.index < self.size and not silent:
            self._rendezvous.rank_exited(process.kernel.index, how)
        if all(each.ended for each in self.processes.values()):
            self._over.set()

    def _dismantle(self) -> None:
        """A crashed process's tasks must end at some time. It is now, when it can harm nothing."""
        self._scheduler.is_frozen = None
        self._scheduler.review()
        for process in self.processes.values():
            process.scope.cancel()
            self._end(process, "was stopped", silent=False)

    # Faults. Each returns whether it struck.

    def spawn(self, index: int) -> bool:
        if self._start is None or self._over.is_set():
            return False
        host = self._hosts[index] if index < len(self._hosts) else f"sim{index}"
        size = self.size if index < self.size else None
        process = self.processes[index] = self._new_process(index, host, size)
        self._start(process)
        return True

    def crash(self, index: int, silent: bool) -> bool:
        if (process := self._living(index)) is None:
            return False
        process.result = Crashed(f"{process.name} was crashed at {self.timeline.now:.6f} s")
        self._freeze(process, +1)
        self._end(process, "was killed", silent=silent)
        return True

    def stall(self, index: int, seconds: float) -> bool:
        if (process := self._living(index)) is None:
            return False
        self._freeze(process, +1)
        self.timeline.call_at(self.timeline.now + seconds, partial(self._freeze, process, -1))
        return True

    def _living(self, index: int) -> Process | None:
        process = self.processes.get(index)
        return None if process is None or process.ended else process

    def _freeze(self, process: Process, change: int) -> None:
        process.freezes += change
        self.network.last_activity = self.timeline.now
        if self.is_running:
            self._scheduler.is_frozen = is_frozen
            self._scheduler.review()

    # Frames

    def _transmit(self, end: End, frame: Frame) -> None:
        head, payload = frame
        source, dest = end.kernel.index, end.other.kernel.index
        self.timeline.record(source, dest, head, zlib.crc32(payload))
        if head[0] == Kind.HEARTBEAT:
            end.transmit(frame)
            return
        self.network.last_activity = self.timeline.now
        count, self.sending = self.faults.count, end
        count((source, dest), 1)
        for counter in (source, ALL_FRAMES):
            count(counter, 0)
        end.transmit(frame, len(head) + len(payload))
        for counter in (source, ALL_FRAMES):
            count(counter, 1)

    # Deadlocks

    async def _watch(self) -> None:
        """Return when the job is over. Raise if it never will be."""
        while not self._over.is_set():
            living = [each for each in self.processes.values() if not each.ended]
            patience = max(each.patience for each in living) + _SLACK
            quiet = self.timeline.now - self.network.last_activity
            if quiet >= patience and not self._may_move(living):
                lines = [f"  {each.name} is {each.doing()}" for each in living]
                headline = f"deadlock: nothing has happened for {quiet:.0f} simulated seconds."
                raise NexusError("\n".join([headline, *lines]))
            with trio.move_on_after(max(patience - quiet, patience / 10)):
                await self._over.wait()

    def _may_move(self, living: list[Process]) -> bool:
        threads = trio.to_thread.current_default_thread_limiter().borrowed_tokens
        return bool(
            threads
            or self.faults.any_timed()
            or self.network.has_data_in_flight()
            or any(each.freezes or each.has_timer() for each in living)
        )
