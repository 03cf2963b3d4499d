"""`open_simulation`."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import product
from typing import Any, Literal

import trio

from ..._arguments import integer
from ..._errors import NexusError
from ..._rank import require_trio
from .faults import ALL_FRAMES, Fault, check_amount, check_count, check_ranks
from .job import Job
from .network import Signal
from .scheduler import take_over
from .timeline import Timeline


@asynccontextmanager
async def open_simulation(
    seed: int = 0, *, require_faults: bool = True
) -> AsyncIterator["Simulation"]:
    """Simulate one job. `seed` decides the order of its tasks and the delays of its frames.

    In the block, trio's clock starts at 0 and jumps whenever all tasks wait. Timeouts around the
    block count that time. An exception that leaves the block gets a note with the seed.

    Args:
        require_faults: Whether a fault that never fired is an error. Turn it off for random faults.
    """
    require_trio()
    seed = integer(seed, "seed")
    timeline = Timeline()
    with take_over(seed, timeline) as scheduler:
        try:
            yield Simulation(Job(scheduler, timeline, seed), seed, require_faults)
        except trio.Cancelled:
            raise
        except BaseException as error:
            error.add_note(f"To replay this simulation, use open_simulation(seed={seed}).")
            raise


class Simulation:
    """A job to run, and the faults that befall it.

    Faults name ranks as they started, and joiners after them in the order of the `join` and
    `restart` calls. Each happens `at` so many seconds from the start of `run`, or `after_frames`
    frames have been sent, or with neither at once. For `crash`, `stall` and `restart` the frames
    are those that the rank sent, and otherwise everyone's. Heartbeats are not counted.

    A task that sets off its own rank's crash or stall, as by sending a frame, stops when it next
    yields. Nothing that it sends after a crash arrives.
    """

    def __init__(self, job: Job, seed: int, require_faults: bool) -> None:
        self.seed = seed
        """What `open_simulation` was given."""
        self._job = job
        self._require_faults = require_faults
        self._joiners = 0
        self._cut: list[tuple[int, int]] = []

    @property
    def digest(self) -> str:
        """A hash of every frame and fault so far, and of its time."""
        return self._job.timeline.digest

    @property
    def now(self) -> float:
        """Simulated seconds since the start of `run`. They stop when the job ends."""
        return self._job.timeline.now

    async def run(
        self,
        n: int,
        main: Callable[..., Awaitable[Any]],
        *args: Any,
        hosts: Sequence[str] | None = None,
        launcher: bool = True,
    ) -> list[Any]:
        """Run ``main(*args)`` as `n` ranks, and as each joiner, until all have ended or crashed.

        Returns what each returned or raised, and `Crashed` for those that crashed. Raises
        `NexusError` for a deadlock, or if a fault never fired.

        Args:
            hosts: The name of each rank's host. Joiners may follow. By default each has its own.
            launcher: Whether a launcher proves each crash to an elastic world, as `nexus-trio run`
                does. Without one, the members see only that connections have closed.
        """
        job, n = self._job, check_count(n, "n", 1)
        if not callable(main):
            raise TypeError(f"main must be an async function, not {type(main).__name__}")
        if job.size:
            raise RuntimeError("a simulation runs one job: open another for the next")
        hosts = () if hosts is None else _check_hosts(hosts, n)
        for fault in job.faults.all:
            self._check_exist(fault, n)
        await job.run(n, partial(main, *args), hosts, witnessed=launcher)
        unfired = [fault.text for fault in job.faults.all if not fault.fired]
        results = [
            job.processes[index].result if index in job.processes else None
            for index in range(n + self._joiners)
        ]
        if unfired and self._require_faults:
            raise NexusError(
                f"{', '.join(unfired)} never fired: its moment did not come, or by then there was "
                f"nothing for it to strike. The ranks ended with {results}"
            ) from next((each for each in results if isinstance(each, BaseException)), None)
        return results

    def crash(
        self,
        rank: int,
        *,
        silent: bool = False,
        at: float | None = None,
        after_frames: int | None = None,
    ) -> None:
        """Kill a rank's process. If `silent`, nothing closes its connections: a power cut."""
        rank = check_count(rank, "rank")
        fault = Fault(f"crash({rank})", (rank,), lambda: self._job.crash(rank, silent))
        self._plan(fault, at, after_frames, rank)

    def stall(
        self,
        rank: int,
        seconds: float,
        *,
        at: float | None = None,
        after_frames: int | None = None,
    ) -> None:
        """Stop a rank's tasks for a time, as SIGSTOP or a long computation would."""
        rank, seconds = check_count(rank, "rank"), check_amount(seconds, "seconds")
        fault = Fault(f"stall({rank}, {seconds})", (rank,), lambda: self._job.stall(rank, seconds))
        self._plan(fault, at, after_frames, rank)

    def partition(
        self,
        ranks: Iterable[int],
        other_ranks: Iterable[int],
        *,
        at: float | None = None,
        after_frames: int | None = None,
    ) -> None:
        """Hold back all traffic between two sets of ranks, until `repair`."""
        one, other = check_ranks(ranks, "ranks"), check_ranks(other_ranks, "other_ranks")
        if both := set(one) & set(other):
            raise ValueError(f"rank {min(both)} cannot be on both sides of a partition")

        def strike() -> bool:
            self._cut += [*product(one, other), *product(other, one)]
            return self._set_cut(True)

        text = f"partition({list(one)}, {list(other)})"
        self._plan(Fault(text, one + other, strike), at, after_frames)

    def repair(self, *, at: float | None = None, after_frames: int | None = None) -> None:
        """End every partition. What was held back arrives, unless its connection has timed out."""

        def strike() -> bool:
            struck = self._set_cut(False)
            self._cut.clear()
            return struck

        self._plan(Fault("repair()", (), strike), at, after_frames)

    def join(self, *, at: float | None = None, after_frames: int | None = None) -> None:
        """Start `main` in one more process, which has no rank."""
        job, earlier = self._job, self._joiners
        self._check_moment(at, after_frames)
        self._joiners += 1
        self._plan(Fault("join()", (), lambda: job.spawn(job.size + earlier)), at, after_frames)

    def restart(
        self, rank: int, *, at: float | None = None, after_frames: int | None = None
    ) -> None:
        """Crash a rank, if it is running, and start `main` again with its host and environment.

        The new process is numbered as a joiner is.
        """
        job, earlier, rank = self._job, self._joiners, check_count(rank, "rank")
        fault = Fault(f"restart({rank})", (rank,), lambda: job.restart(rank, job.size + earlier))
        self._check_moment(at, after_frames)
        self._check_exist(fault, job.size)
        self._joiners += 1
        self._plan(fault, at, after_frames, rank)

    def close(
        self,
        rank: int,
        other_rank: int,
        connection: Literal["lifeline", "link"] = "lifeline",
        *,
        reset: bool = False,
        at: float | None = None,
        after_frames: int | None = None,
    ) -> None:
        """End one of the two connections between two live ranks, as a proxy between them would.

        Both see a clean close, or with `reset` a reset. What is on its way is lost.
        """
        pair, signal = self._pair(rank, other_rank), Signal.RESET if reset else Signal.CLOSED
        if connection not in ("lifeline", "link"):
            raise ValueError(f"connection must be 'lifeline' or 'link', not {connection!r}")
        strike = partial(self._job.network.sever, *pair, signal, link=connection == "link")
        text = f"close({rank}, {other_rank}, {connection!r})"
        self._plan(Fault(text, pair, strike), at, after_frames)

    def drop(self, src: int, dst: int, nth: int) -> None:
        """Lose the `nth` frame from one rank to another, counting from 1.

        No transport loses a frame unnoticed, so their link breaks.
        """
        self._check_moment(None, None)
        pair, nth = self._pair(src, dst), check_count(nth, "nth", 1)

        def strike() -> bool:
            assert self._job.sending is not None
            self._job.sending.break_off(ConnectionError("a frame was lost"), gently=True)
            return True

        fault = Fault(f"drop({src}, {dst}, {nth})", pair, strike)
        self._check_exist(fault, self._job.size)
        self._job.faults.after(pair, nth, fault)

    def link(
        self,
        src: int,
        dst: int,
        *,
        latency: float | None = None,
        bandwidth: float | None = None,
        at: float | None = None,
        after_frames: int | None = None,
    ) -> None:
        """Set the seconds of `latency`, or the bytes per second, from one rank to another."""
        pair = self._pair(src, dst)
        if latency is None and bandwidth is None:
            raise ValueError("give latency, bandwidth or both")
        if latency is not None:
            latency = check_amount(latency, "latency")
        if bandwidth is not None and bandwidth != math.inf:
            bandwidth = check_amount(bandwidth, "bandwidth")
        if bandwidth == 0:
            raise ValueError("bandwidth must be above 0: use partition for a link that is down")

        def strike() -> bool:
            wire = self._job.network.wire(*pair)
            wire.latency = wire.latency if latency is None else latency
            wire.bandwidth = bandwidth or wire.bandwidth
            return True

        self._plan(Fault(f"link({src}, {dst})", pair, strike), at, after_frames)

    def _plan(
        self, fault: Fault, at: float | None, frames: int | None, counter: Hashable = ALL_FRAMES
    ) -> None:
        job = self._job
        self._check_moment(at, frames)
        self._check_exist(fault, job.size)
        if frames is not None:
            fault.text += f" after {frames} frames"
            job.faults.after(counter, frames, fault)
        elif at is not None:
            fault.text += f" at {at} s"
            job.faults.at(float(at), fault)
        elif job.is_running:
            job.faults.now(fault)
        else:
            job.faults.at(0, fault)

    def _check_moment(self, at: float | None, frames: int | None) -> None:
        if self._job.is_over:
            raise RuntimeError("the job has ended: ask for faults before or during `run`")
        if at is not None and frames is not None:
            raise ValueError("give at or after_frames, not both")
        if at is not None:
            check_amount(at, "at")
        if frames is not None:
            check_count(frames, "after_frames")

    def _check_exist(self, fault: Fault, n: int) -> None:
        if n and max(fault.ranks, default=0) >= n + self._joiners:
            raise ValueError(
                f"{fault.text} names a rank that does not exist: there are {n} ranks and "
                f"{self._joiners} joiners"
            )

    def _pair(self, src: int, dst: int) -> tuple[int, int]:
        if check_count(src, "src") == check_count(dst, "dst"):
            raise ValueError("src and dst must be different ranks")
        return int(src), int(dst)

    def _set_cut(self, cut: bool) -> bool:
        network = self._job.network
        for pair in self._cut:
            network.wire(*pair).cut = cut
        network.note_activity()
        network.review()
        return bool(self._cut)


def _check_hosts(hosts: Sequence[str], n: int) -> list[str]:
    if isinstance(hosts, str) or not isinstance(hosts, Sequence):
        raise TypeError(f"hosts must be a list of names, not {type(hosts).__name__}")
    if len(hosts) < n:
        raise ValueError(f"hosts must have a name for each of the {n} ranks, but has {len(hosts)}")
    return [str(host) for host in hosts]
