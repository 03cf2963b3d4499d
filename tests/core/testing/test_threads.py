"""Threads and subprocesses in the simulator."""

import sys
import threading
import time

import pytest
import trio

from nexus_collectives import barrier
from nexus_trio import call, open_world, serve
from support.simulated import patient, simulate


async def calling(handler):
    async with open_world() as comm, serve(comm, {"it": handler}):
        results = [await call(comm, rank, "it") for rank in range(comm.size)]
        await barrier(comm)
        return results


async def test_a_sync_handler_may_use_from_thread_takes_no_time_and_is_repeatable():
    def handler():
        began = trio.from_thread.run_sync(trio.current_time)
        time.sleep(0.002)
        trio.from_thread.check_cancelled()
        trio.from_thread.run(trio.sleep, 100)
        return round(trio.from_thread.run_sync(trio.current_time) - began, 9)

    runs = [await simulate(3, calling, handler, seed=seed) for seed in (0, 0, 0, 1)]
    assert all(results == [[100] * 3] * 3 for _, results in runs)
    digests = [sim.digest for sim, _ in runs]
    assert digests[0] == digests[1] == digests[2] != digests[3]


async def test_a_sync_handler_that_waits_for_a_task_does_not_hang_the_simulation():
    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(calling, event.wait)
            await trio.sleep(0.05)
            event.set()
        return "ended"

    event = threading.Event()
    assert (await simulate(1, main))[1] == ["ended"]


async def test_a_crash_during_a_call_from_a_thread_leaves_no_thread_waiting():
    def handler():
        try:
            trio.from_thread.run(trio.sleep_forever)
        finally:
            ended.append(True)

    ended = []
    await simulate(2, calling, handler, plan=lambda sim: sim.crash(0, at=1))
    assert ended == [True, True]


async def in_a_subprocess():
    await trio.run_process([sys.executable, "-S", "-c", "import time; time.sleep(0.1)"])


async def in_a_thread_with_its_own_limiter():
    await trio.to_thread.run_sync(time.sleep, 0.1, limiter=trio.CapacityLimiter(1))


@pytest.mark.parametrize("work", [in_a_subprocess, in_a_thread_with_its_own_limiter])
async def test_the_clock_does_not_jump_past_real_work_and_jumps_again_afterwards(work):
    async def main():
        async with open_world(patient(200)) as comm:
            if comm.rank:
                await work()
            await barrier(comm)
            waited = trio.current_time()
            await trio.sleep(3600)
            return 0 < waited < 200

    assert (await simulate(2, main))[1] == [True, True]


async def test_nor_does_it_jump_past_a_thread_whose_task_has_been_cancelled():
    async def main():
        with trio.move_on_after(0.01):
            await in_a_thread_with_its_own_limiter()
        return trio.current_time() < 1

    assert (await simulate(1, main))[1] == [True]
