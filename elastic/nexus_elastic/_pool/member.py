"""`open_pool`.

Its elastic world admits joiners only at a step, and a pool's program has none. So a task of the
pool takes one whenever there is something to agree on, and has the other members take it too. In
that step they also pass on the word to shut down, and find out when no task is left anywhere.
"""

import inspect
import signal
import threading
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from math import inf

import numpy as np
import trio

from nexus_collectives import all_reduce
from nexus_trio import (
    CollectiveAborted,
    CollectiveTimeout,
    Communicator,
    Config,
    Member,
    PeerFailed,
)
from nexus_trio._internal import (
    Callee,
    Load,
    as_group,
    ask_for_time_to_save,
    check_handlers,
    integer,
    keep_sigterm_from_children,
    open_dispatcher,
    reach,
)
from nexus_trio.lowlevel import is_simulated, ungrouped

from .._world import ElasticWorld, make_limits, open_run
from .executor import Executor, check_retries
from .messages import VISIT, WATCH
from .submitter import Submitter
from .worker import Handler, Worker


@asynccontextmanager
async def open_pool(
    handlers: Mapping[str, Handler],
    *,
    max_concurrent: int = 1,
    retries: int = 2,
    config: Config | None = None,
    run: int | None = None,
) -> AsyncIterator["Pool"]:
    """Found a pool, or join it if it has formed. Every member serves, and any may submit.

    A block that ends well drains this member first. If it raises or is cancelled, this member's
    tasks are cancelled, and run again elsewhere.

    Args:
        handlers: By name. Async ones run as tasks, and the others in threads.
        max_concurrent: How many tasks this member runs at once. With 0 it only submits.
        retries: How often a task that this member submits runs again after its worker has died.
        run: As in `open_elastic_world`, of which a pool is one.
    """
    check_handlers(handlers)
    if any(map(inspect.isasyncgenfunction, handlers.values())):
        raise TypeError("a pool's handler cannot be an async generator, since it may run again")
    if (max_concurrent := integer(max_concurrent, "max_concurrent")) < 0:
        raise ValueError(f"max_concurrent must be 0 or more, but is {max_concurrent}")
    retries, worker = check_retries(retries), Worker(handlers, max_concurrent)
    answers = {WATCH: worker.answer_watch, VISIT: worker.answer_visit}
    limits = make_limits(1, None)
    async with (
        open_run(None, limits, "recover", config, run, [handlers], is_plain=True) as world,
        open_dispatcher(as_group(world.comm).engine, answers, inf, is_quiet=True),
    ):
        with ungrouped(deeply=False):
            async with trio.open_nursery() as nursery:
                pool = Pool(world, worker, nursery, retries)
                try:
                    nursery.start_soon(pool._take_steps)
                    nursery.start_soon(pool._finish_work)
                    await nursery.start(_drain_on_sigterm, pool)
                    yield pool
                    await pool._leave()
                finally:
                    worker.end()
                    pool._end("open_pool")
                    nursery.cancel_scope.cancel()


class Pool(Executor):
    """One member's end of a pool."""

    def __init__(
        self, world: ElasticWorld, worker: Worker, nursery: trio.Nursery, retries: int
    ) -> None:
        self._world, self._worker, self._node = world, worker, world._node
        super().__init__(Submitter(nursery, self._node.config, self._node.me, retries, self._reach))
        self._changed = trio.lowlevel.ParkingLot()  # The members have, or it takes no more calls.
        self._meet_members()
        self._nursery = nursery
        self._is_shutting_down = False
        self._has_no_tasks = False  # Of its own, since the shutdown began.
        self._is_leaving = False
        self._draining, self._closed, self._last_step = trio.Event(), trio.Event(), trio.Event()
        monitor = self._node.monitor
        monitor.commands |= {"drain": self.drain, "stop": self.shutdown}
        monitor.load = self._load

    def __repr__(self) -> str:
        return f"<pool: rank {self.rank} of {len(self.members)}>"

    @property
    def members(self) -> tuple[Member, ...]:
        """By seniority, as they are now."""
        return tuple(self._world.comm.members)

    @property
    def rank(self) -> int:
        """This member's place in `members`. It falls when a more senior one goes."""
        return self._world.comm.rank

    @property
    def address(self) -> str:
        """What a joiner or a client can take for its rendezvous, while this member lives."""
        return self._world.address

    def shutdown(self) -> None:
        """Close the whole pool, once the tasks that its members have submitted are done."""
        if not (self._is_shutting_down or self._has_ended):
            self._is_shutting_down = True
            self._refusal = "the pool has been shut down"
            self._changed.unpark_all()
            self._nursery.start_soon(self._tell_when_idle)

    def drain(self) -> None:
        """Close this member alone, as SIGTERM does. It takes no more work, and finishes the tasks
        that it runs and those that it has submitted. The others go on."""
        self._refusal = self._refusal or "this member of the pool is draining"
        self._submitter.expects_no_joiners = True
        self._worker.close()
        self._draining.set()
        self._changed.unpark_all()

    async def wait_closed(self) -> None:
        """Return once this member has finished its work, after a `shutdown` or a `drain`."""
        await self._closed.wait()

    async def wait_to_lead(self) -> bool:
        """Return True once this member has rank 0, or False if it begins to close before that.

        So a front end, or a program's one submitter, can be replaced by the next member.
        """
        await trio.lowlevel.checkpoint()
        while self._refusal is None and self.rank:
            await self._changed.park()
        return self._refusal is None

    def _end(self, block: str) -> None:
        super()._end(block)
        self._changed.unpark_all()

    def _meet_members(self) -> None:
        self._changed.unpark_all()
        self._worker.note_members(self.members)
        self._submitter.meet(self.members)

    async def _reach(self, member: Member) -> Callee:
        try:
            return await reach(self._world.comm, member)
        except ValueError:
            raise PeerFailed(f"{member} has gone") from None

    def _load(self) -> Load:
        """The monitor's thread calls this."""
        worker, submitter = self._worker, self._submitter
        began = list(worker.running.values())
        return Load(
            queued=submitter.backlog.size,
            running=len(began),
            capacity=worker.slots.capacity,
            done=worker.done,
            retried=submitter.retried,
            longest=time.monotonic() - min(began) if began else 0.0,
            clients_waiting=worker.knocking_clients,
            is_draining=worker.is_closing,
        )

    # Ending

    async def _tell_when_idle(self) -> None:
        self._node.notify()
        await self._submitter.wait_idle()
        self._has_no_tasks = True
        self._node.notify()

    async def _finish_work(self) -> None:
        await self._draining.wait()
        await self._submitter.wait_idle()
        await self._worker.wait_idle()
        self._closed.set()

    async def _leave(self) -> None:
        if not self._is_shutting_down:
            self.drain()
        await self.wait_closed()
        self._is_leaving = True
        self._node.notify()
        await self._last_step.wait()  # To cancel a step would fail it on the others.

    # Steps

    def _ballot(self) -> tuple[bool, bool]:
        return self._is_shutting_down, not self._has_no_tasks

    async def _take_steps(self) -> None:
        calls, cast = self._world._calls, None

        def is_due() -> bool:
            has_been_asked = calls.highest_sync >= calls.machine.counts.committed
            return self._ballot() != cast or has_been_asked or calls.machine.wants_call

        while True:
            # Another member may give a step up on its way out, after an exception.
            with suppress(CollectiveAborted, CollectiveTimeout):
                await self._take_step(ballot := self._ballot())
                cast = ballot
            await self._node.wait(lambda: is_due() or self._is_leaving, None)
            if self._is_leaving and self._ballot() == cast:
                self._last_step.set()
                return
            calls.request_sync(calls.machine.counts.committed)

    async def _take_step(self, ballot: tuple[bool, bool]) -> None:
        is_shutting_down, has_tasks = await self._world.step(_agree_on_pool, ballot)
        self._meet_members()
        if is_shutting_down:
            self.shutdown()
        if not has_tasks:
            self.drain()


async def _agree_on_pool(comm: Communicator, ballot: tuple[bool, bool]) -> list[bool]:
    return list(await all_reduce(comm, np.array(ballot), "or"))


async def _drain_on_sigterm(pool: Pool, task_status: trio.TaskStatus[None]) -> None:
    """Only the main thread can handle signals."""
    if threading.current_thread() is not threading.main_thread() or is_simulated():
        task_status.started()
        return
    ask_for_time_to_save()
    with keep_sigterm_from_children(), trio.open_signal_receiver(signal.SIGTERM) as signals:
        task_status.started()
        async for _ in signals:
            pool.drain()
