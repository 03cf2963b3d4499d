"""Runs the simulated processes, as a launcher runs real ones."""

import contextvars
import zlib
from collections.abc import Callable, Sequence
from functools import partial

import trio

from ..._config.settings import Config
from ..._engine.frames import Kind
from ..._errors import NexusError
from ..._site import SITE
from ..._startup.endpoints import listen_at
from ..._startup.rendezvous import Rendezvous, open_rendezvous
from ..._ungrouped import ungrouped
from .faults import ALL_FRAMES, Faults
from .network import End, Network
from .process import KEY, Crashed, Main, Process
from .scheduler import Scheduler
from .timeline import Timeline
from .transport import Frame, transport_for
from .witness import Witnesses

_LAUNCHER = -1
_SLACK = 5.0  # For the engine to act on a timeout.


class Job:
    def __init__(self, scheduler: Scheduler, timeline: Timeline, seed: int) -> None:
        self.timeline = timeline
        self.network = Network(self.timeline, seed)
        self.faults = Faults(self.timeline)
        self.processes: dict[int, Process] = {}
        self.size = 0
        self.sending: End | None = None  # Whose frame is being counted.
        self._scheduler = scheduler
        self._seed = seed
        self._witnesses: Witnesses | None = None
        self._successors: dict[int, int] = {}  # The latest restart of each process.
        self._ips: dict[str, str] = {}
        self._hosts: Sequence[str] = ()
        self._start: Callable[[Process], None] | None = None
        self._rendezvous: Rendezvous | None = None
        self._alive = 0
        self._over = trio.Event()
        self._error: BaseException | None = None

    @property
    def is_running(self) -> bool:
        return self._start is not None and not self._over.is_set()

    @property
    def is_over(self) -> bool:
        return self._over.is_set()

    async def run(self, n: int, main: Main, hosts: Sequence[str], *, witnessed: bool) -> None:
        context = contextvars.copy_context()
        self.size, self._hosts = n, hosts
        self._witnesses = Witnesses(self.timeline) if witnessed else None
        self.timeline.start()
        with ungrouped():
            async with trio.open_nursery() as nursery:
                try:
                    self._rendezvous = await nursery.start(self._host_rendezvous)
                    self._start = partial(self._start_process, nursery, context, main)
                    for index in range(n):
                        self.spawn(index)
                    self.timeline.run_due()
                    await self._watch()
                finally:
                    self._dismantle()
                nursery.cancel_scope.cancel()
        if self._error is not None:
            raise self._error

    async def _host_rendezvous(self, task_status: trio.TaskStatus[Rendezvous]) -> None:
        SITE.set(launcher := self._new_process(_LAUNCHER, "launcher", None))
        async with (
            listen_at(launcher.adapt(Config())) as bound,
            open_rendezvous(bound, self.size, KEY) as rendezvous,
        ):
            task_status.started(rendezvous)
            await trio.sleep_forever()

    def _new_process(self, index: int, host: str, rank: int | None) -> Process:
        ip = self._ips.setdefault(host, "10.0.{}.{}".format(*divmod(len(self._ips), 256)))
        kernel = self.network.add_kernel(index, ip)
        transport = transport_for(self.network, kernel, self._transmit)
        size = None if rank is None else self.size
        return Process(kernel, host, transport, self._witnesses, rank, size, self._seed)

    def _start_process(
        self, nursery: trio.Nursery, context: contextvars.Context, main: Main, process: Process
    ) -> None:
        """It inherits from the caller of `run`, and not from whichever task sets off a `join`."""
        context = context.copy()
        context.run(SITE.set, process)
        context.run(lambda: nursery.start_soon(self._run_process, main, process, name=process.name))

    async def _run_process(self, main: Main, process: Process) -> None:
        try:
            await process.run(main)
        except BaseException as error:
            if BaseExceptionGroup("", [error]).split(trio.Cancelled)[1] is None:
                raise
            self._error = self._error or error
            self._finish()
        self._end(process, "exited", silent=False)

    def _end(self, process: Process, how: str, *, silent: bool) -> None:
        if process.ended:
            return
        process.ended = True
        self._alive -= 1
        self.timeline.record(process.kernel.index, how)
        self.network.kill(process.kernel, silent=silent)
        if self._witnesses is not None:
            self._witnesses.see_end(process.kernel)
        self.network.note_activity()
        if self._rendezvous is not None and not silent:
            index = process.kernel.index
            fate = "failed" if index < self.size else "replaced"  # No world needs a joiner to form.
            if not (isinstance(process.result, BaseException) or self._rendezvous.is_elastic):
                fate = "finished"
            self._rendezvous.rank_exited(index, how, (process.host, process.pid), fate=fate)
        if not self._alive:
            self._finish()

    def _finish(self) -> None:
        self.timeline.stop()
        self._over.set()

    def _dismantle(self) -> None:
        """A crashed process's tasks must end at some time. It is now, when it can harm nothing."""
        self._finish()
        for process in self.processes.values():
            self._scheduler.thaw(process)
            process.scope.cancel()
            self._end(process, "was stopped", silent=False)

    # Faults. Each returns whether it struck.

    def spawn(self, index: int, like: Process | None = None) -> bool:
        """With `like`, it has the host and the environment of that process."""
        if self._start is None or self._over.is_set():
            return False
        host = self._hosts[index] if index < len(self._hosts) else f"sim{index}"
        rank = index if index < self.size else None
        if like is not None:
            host, rank = like.host, like.rank
        process = self.processes[index] = self._new_process(index, host, rank)
        self._alive += 1
        self._start(process)
        return True

    def restart(self, index: int, as_index: int) -> bool:
        if index not in self.processes or not self.spawn(as_index, self.processes[index]):
            return False
        # Only now, or the job might end in between.
        self.crash(self._successors.get(index, index), silent=False)
        self._successors[index] = as_index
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
        self.network.note_activity()
        (self._scheduler.freeze if process.freezes else self._scheduler.thaw)(process)

    # Frames

    def _transmit(self, end: End, frame: Frame) -> None:
        head, payload = frame
        source, dest = end.kernel.index, end.other.kernel.index
        self.timeline.record(source, dest, head, zlib.crc32(payload))
        if head[0] == Kind.HEARTBEAT:
            end.transmit(frame, idle=True)
            return
        count, self.sending = self.faults.count, end
        count((source, dest), 1)
        for counter in (source, ALL_FRAMES):
            count(counter, 0)
        end.transmit(frame, len(head) + len(payload))
        for counter in (source, ALL_FRAMES):
            count(counter, 1)

    # Deadlocks

    async def _watch(self) -> None:
        """Return when the job is over. Raise if it never will be.

        That is so when only heartbeats have moved for longer than any timeout of the engine's.
        """
        stuck_since = None
        while True:
            before = self.timeline.now
            patience = max(each.patience for each in self.processes.values()) + _SLACK
            with trio.move_on_after(patience / 10):
                await self._over.wait()
            if self.is_over:
                return
            now, last_activity = self.timeline.now, self.network.last_activity
            living = [each for each in self.processes.values() if not each.ended]
            if last_activity >= before or self._may_move(living):
                stuck_since = None
            elif stuck_since is None:
                stuck_since = now
            elif now - stuck_since >= max(each.patience for each in living) + _SLACK:
                lines = [f"  {each.name} is {each.doing()}" for each in living]
                headline = f"deadlock: nothing has been sent since {last_activity:.6f} s."
                raise NexusError("\n".join([headline, *lines]))

    def _may_move(self, living: list[Process]) -> bool:
        return self.faults.any_timed() or any(each.freezes or each.may_wake() for each in living)
