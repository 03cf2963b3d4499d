import inspect
import math
import socket
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import trio

from nexus_collectives import barrier
from nexus_trio import CollectiveTimeout, Config, NexusError, call, open_world, serve
from nexus_trio.testing._simulation import scheduler
from support.simulated import patient, simulate, sums

BRIEF = patient(5)  # A deadlock is then reported after about 10 s.


async def report(n, main, *args, **options):
    with pytest.raises(NexusError, match=r"^deadlock") as caught:
        await simulate(n, main, *args, **options)
    return str(caught.value).splitlines()[1:]


async def test_a_deadlock_is_reported_with_what_each_rank_waits_for():
    async def main():
        async with open_world() as comm:
            await comm.recv((comm.rank + 1) % 3, tag=7)

    line = inspect.getsourcelines(main)[1] + 2
    assert await report(3, main) == [
        f"  rank {rank} (host sim{rank}, pid 100{rank}) is waiting in recv from rank {other} (host "
        f"sim{other}, pid 100{other}) with tag 7, at {__file__}:{line}"
        for rank, other in [(0, 1), (1, 2), (2, 0)]
    ]


async def test_a_deadlock_without_timeouts_is_reported():
    async def main():
        async with open_world(patient(math.inf)) as comm:
            await (barrier(comm) if comm.rank else trio.Event().wait())

    idle, waiting = await report(2, main)
    assert "running its own code" in idle and "waiting in barrier()" in waiting


async def test_a_deadlock_in_start_up_is_reported():
    arrivals = []

    async def main():
        arrivals.append(None)
        if len(arrivals) == 1:
            await trio.sleep_forever()
        await sums(patient(math.inf))

    assert ["outside any world" in line for line in await report(2, main)] == [True, True]


async def test_a_report_leaves_out_the_ranks_that_have_crashed():
    async def main():
        async with open_world(BRIEF, on_failure="manual"):
            await trio.sleep_forever()

    (line,) = await report(2, main, plan=lambda sim: sim.crash(0, at=1))
    assert line.startswith("  rank 1 ")


async def test_a_timeout_around_the_simulation_does_not_hide_a_deadlock():
    with trio.fail_after(1000):
        assert len(await report(1, trio.sleep_forever)) == 1


async def test_the_engines_own_timeout_comes_first():
    async def main():
        async with open_world(BRIEF) as comm:
            await trio.sleep(100)
            await (barrier(comm) if comm.rank else trio.Event().wait())

    _, results = await simulate(2, main)
    assert isinstance(results[1], CollectiveTimeout) and results[1].missing == (0,)


async def sleep(comm):
    await trio.sleep(100)


async def sleep_in_a_child(comm):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep, 100)


async def sleep_in_a_handler(comm):
    async def nap():
        await trio.sleep(100)

    async with serve(comm, {"nap": nap}):
        await call(comm, 0, "nap")


async def time_out(comm):
    with trio.move_on_after(100):
        await comm.recv(1)


@pytest.mark.parametrize("pause", [sleep, sleep_in_a_child, sleep_in_a_handler, time_out])
async def test_a_long_wait_that_will_end_is_no_deadlock(pause):
    sim, results = await simulate(2, pause_then_send, pause)
    assert results == [None, "awake"] and sim.now > 100


async def pause_then_send(pause):
    async with open_world(BRIEF) as comm:
        if comm.rank:
            return await comm.recv(0)
        await pause(comm)
        return await comm.send("awake", 1)


@pytest.mark.parametrize(
    "plan",
    [
        lambda sim: sim.link(0, 1, latency=30, after_frames=0),
        lambda sim: sim.link(0, 1, bandwidth=1000),
        lambda sim: sim.stall(0, 100, after_frames=1),
        lambda sim: (sim.partition([0], [1], after_frames=1), sim.repair(at=100)),
    ],
    ids=["latency", "bandwidth", "stall", "partition"],
)
async def test_a_slow_job_is_no_deadlock(plan):
    async def main():
        async with open_world(patient(math.inf)) as comm:
            other = 1 - comm.rank
            return len(await comm.sendrecv(np.zeros(100_000, np.uint8), other, other))

    sim, results = await simulate(2, main, plan=plan)
    assert results == [100_000] * 2 and sim.now > 30


async def test_a_fault_that_is_still_to_come_may_end_the_wait():
    async def main():
        async with open_world(BRIEF) as comm:
            await comm.recv(1 - comm.rank)

    _, results = await simulate(2, main, plan=lambda sim: sim.crash(0, at=100))
    assert results[1].kind == "exited"


async def test_time_does_not_outrun_a_thread():
    async def main():
        async with open_world(Config(timeout=1)) as comm:
            if comm.rank:
                await trio.to_thread.run_sync(threading.Event().wait, 0.2)
            await barrier(comm)

    sim, results = await simulate(2, main)
    assert results == [None, None] and sim.now < 1


@pytest.mark.parametrize("outside", ["thread", "socket"])
async def test_a_wait_for_the_real_world_is_no_deadlock(outside, monkeypatch):
    monkeypatch.setattr(scheduler, "_THREAD_STEP", 0.5)  # Real time passes quickly here.
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(sleep=lambda _: time.sleep(0.001)))
    ours, theirs = socket.socketpair()

    async def wait(comm):
        if outside == "thread":
            await trio.to_thread.run_sync(ours.recv, 1, limiter=trio.CapacityLimiter(1))
        else:
            await trio.lowlevel.wait_readable(ours)

    async def answer(seconds):
        try:
            await trio.sleep(seconds)
        finally:
            theirs.send(b"!")

    async with trio.open_nursery() as nursery:
        with ours, theirs:
            ours.settimeout(30)
            nursery.start_soon(answer, 100)
            _, results = await simulate(2, pause_then_send, wait)
    assert results == [None, "awake"]
