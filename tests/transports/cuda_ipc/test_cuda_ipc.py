"""The faults that users of CUDA IPC know from other libraries, and life without it."""

import os
import signal
import sys

import numpy as np
import pytest
import trio

from nexus_collectives import (
    all_reduce,
    barrier,
    broadcast,
    broadcast_value,
    scatter,
    start,
)
from nexus_trio import (
    Config,
    NexusError,
    PeerFailed,
    open_blocking_world,
    open_world,
    run_local,
)
from support import ROOT, MiB, until
from support.processes import finish


def test_the_second_of_two_arrays_in_one_allocation_keeps_its_offset(processes, gpu):
    async def main():
        from support.gpus import open_gpu, warm_up

        async with open_world() as comm:
            gpu = open_gpu(comm.rank)
            await warm_up(comm, gpu)
            both = gpu.put(np.arange(128, dtype=np.uint8) * (comm.rank == 0))
            if comm.rank == 0:
                await comm.send(both[64:], 1)
            else:
                await comm.recv_into(both[64:], 0)
                assert gpu.get(both).tolist() == [0] * 64 + list(range(64, 128))
                assert comm.stats()[0].device_bytes_received >= 64

    processes.check(2, main, env=gpu)


def test_memory_stays_flat_and_is_freed_when_the_receiver_is_killed(processes, gpu):
    async def main():
        import pytest

        from support.gpus import open_gpu, warm_up

        async with open_world(on_failure="manual") as comm:
            gpu = open_gpu(comm.rank)
            x = gpu.put(np.ones(16 * 1024, "f"))
            await warm_up(comm, gpu)
            levels = []
            for count in (20, 150):
                for _ in range(count):
                    await (comm.recv(0) if comm.rank else comm.send(x, 1))
                await barrier(comm)
                levels.append(gpu.memory_in_use())
                await barrier(comm)
            assert levels[1] - levels[0] <= 2 * MiB  # A real GPU counts in pages of that size.
            if comm.rank == 1:
                await comm.recv(0)
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(PeerFailed):
                for _ in range(100_000):
                    await comm.send(x, 1)
            with trio.fail_after(30):
                await until(lambda: gpu.memory_in_use() <= levels[0] - 8 * MiB)
            if stand_in := sys.modules.get("stand_in_driver"):
                await until(lambda: not stand_in._memory and not stand_in._events)
                assert stand_in.gpu.counts["allocated"] == 1
            print("freed")

    assert "freed" in processes.check(2, main, env=gpu, options=["--min", 1]).stdout


def test_what_a_rank_sent_before_it_was_killed_still_arrives(processes, gpu):
    async def main():
        import pytest

        from support.gpus import open_gpu, warm_up

        async with open_world(on_failure="manual") as comm:
            gpu = open_gpu(comm.rank)
            await warm_up(comm, gpu)
            if comm.rank == 1:
                await comm.send(gpu.put(np.arange(1000)), 0)
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(PeerFailed):
                await comm.recv(1, tag=1)
            assert np.array_equal(gpu.get(await comm.recv(1)), np.arange(1000))
            assert comm.stats()[1].device_bytes_received >= 8000
            print("arrived")

    assert "arrived" in processes.check(2, main, env=gpu, options=["--min", 1]).stdout


def test_two_ranks_in_one_process_copy_directly(processes, gpu):
    async def main():
        from support.gpus import open_gpu, traffic, warm_up

        gpu = open_gpu()

        async def rank(comm):
            await warm_up(comm, gpu)
            before = traffic(comm)
            x = await all_reduce(comm, gpu.put(np.arange(MiB) + comm.rank), algorithm="direct")
            assert (traffic(comm) - before).tolist() == [8 * MiB, 0]
            assert np.array_equal(gpu.get(x), 2 * np.arange(MiB) + 1)

        await run_local(2, rank)
        if stand_in := sys.modules.get("stand_in_driver"):
            assert not (stand_in._memory or stand_in._events or stand_in.gpu.counts["opened"])

    processes.check(1, main, env=gpu)


def test_memory_that_cannot_be_exported_goes_through_our_own(processes, gpu):
    """Such are PyTorch's expandable segments, and all the arrays of the stand-in."""

    async def main():
        from support.gpus import open_gpu, traffic, warm_up

        async with open_world() as comm:
            gpu = open_gpu(comm.rank)
            await warm_up(comm, gpu)
            before = traffic(comm)
            x = await broadcast(comm, gpu.put(np.arange(4 * MiB) * (1 - comm.rank)))
            assert np.array_equal(gpu.get(x), np.arange(4 * MiB))
            assert (traffic(comm) - before).tolist() == [0 if comm.rank else 32 * MiB, 0]

    processes.check(2, main, env=gpu | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


@pytest.mark.parametrize("transports", ["cuda_ipc,shm", "shm"])
def test_a_transfer_waits_for_the_producers_kernel_and_the_loop_does_not(
    processes, gpu, transports
):
    def main(transports):
        from support.gpus import open_gpu, warm_up

        def produce():
            x = gpu.put(np.zeros(1000))
            gpu.keep_busy(0.3)
            gpu.copy(x, ones)
            return x

        async def in_the_loop(comm):
            nonlocal gpu, ones
            gpu = open_gpu(comm.rank)
            await warm_up(comm, gpu)
            ones, peer = gpu.put(np.ones(1000)), 1 - comm.rank
            with gpu.new_stream():
                got = await comm.sendrecv(produce(), peer, peer)
                total = await all_reduce(comm, produce())
            # On another stream, so they must be complete.
            assert (gpu.get(got) == 1).all()
            assert (gpu.get(total) == 2).all()

            async with trio.open_nursery() as nursery:
                with gpu.new_stream():
                    started = start(nursery, all_reduce, comm, produce())
            assert (gpu.get(await started.wait()) == 2).all()

            # This call is cancelled by a task that could not run if the loop were blocked.
            async with trio.open_nursery() as nursery:
                x = produce()
                nursery.start_soon(comm.send, x, comm.rank)
                await trio.sleep(0.01)
                assert nursery.child_tasks
                nursery.cancel_scope.cancel()

        gpu = ones = None
        with open_blocking_world(Config(transports=transports)) as world:
            world.run(in_the_loop)
            gpu = open_gpu(world.comm.rank)
            with gpu.new_stream():
                x = world.run(all_reduce, produce())
            assert (gpu.get(x) == 2).all()

    processes.check(2, main, transports, env=gpu)


def test_a_blocking_world_works_on_its_callers_gpu_and_touches_no_other(processes, gpu):
    def main():
        from support.gpus import open_gpu

        with open_blocking_world() as world:
            gpu, peer = open_gpu(world.comm.rank), 1 - world.comm.rank
            x = world.run(all_reduce, gpu.put(np.ones(3)))
            got = world.run(lambda comm: comm.sendrecv(x, peer, peer))
            assert str(got.device) == str(x.device)
            assert (gpu.get(got) == 2).all()
        if stand_in := sys.modules.get("stand_in_gpu"):
            assert stand_in.contexts == {1 - peer}

    processes.check(2, main, env=gpu)


@pytest.mark.parametrize("trouble", ["STAND_IN_NO_PEER_ACCESS", "STAND_IN_FULL"])
def test_without_ipc_arrays_pass_through_the_host_after_one_warning(processes, stand_in, trouble):
    async def main():
        from support.gpus import open_gpu, traffic, warm_up

        async with open_world() as comm:
            gpu = open_gpu(comm.rank)
            await warm_up(comm, gpu)
            for _ in range(3):
                x = await all_reduce(comm, gpu.put(np.ones(9)), algorithm="direct")
                assert (gpu.get(x) == 2).all()
            assert traffic(comm)[0] == 0

    result = processes.check(2, main, env=stand_in | {trouble: "1"})
    assert result.stderr.count("will pass through host memory: OSError: cu") == 2


def test_a_receiver_whose_gpu_is_full_says_so(processes, stand_in):
    async def main():
        import cupy
        import pytest

        from support.gpus import open_gpu, warm_up

        def refuse(shape, dtype):
            raise MemoryError("out of memory")

        async with open_world(on_failure="manual") as comm:
            gpu = open_gpu(comm.rank)
            await warm_up(comm, gpu)
            x = gpu.put(np.ones(9))
            if comm.rank == 0:
                await comm.recv(1)
                await comm.send(x, 1)
                with pytest.raises(NexusError):
                    await comm.recv(1)
            else:
                cupy.empty = refuse
                await comm.send(None, 0)
                with pytest.raises(PeerFailed, match=r"receiver's GPU 1 could .* out of memory"):
                    await comm.recv_into(x, 0)
                print("explained")

    assert "explained" in processes.job(2, main, env=stand_in, options=["--min", 1]).stdout


def test_a_rank_without_gpu_arrays_makes_no_context(processes, stand_in):
    async def main():
        import stand_in_gpu

        from support.gpus import open_gpu

        async with open_world() as comm:
            await all_reduce(comm, np.ones(MiB))
            await comm.sendrecv({"x": np.ones(3)}, 1 - comm.rank, 1 - comm.rank)
            assert not stand_in_gpu.contexts
            assert not {"cupy", "torch", "cuda.bindings"} & sys.modules.keys()

            x = open_gpu().put(np.ones(MiB)) if comm.rank else np.ones(MiB)
            for _ in range(2):
                await all_reduce(comm, x)
            assert bool(stand_in_gpu.contexts) == bool(comm.rank)
            assert comm.rank or (x == 4).all()

    processes.check(2, main, env=stand_in)


def test_a_gpu_array_reaches_a_rank_that_has_no_gpu_as_a_host_array(processes, stand_in):
    async def main():
        import stand_in_gpu

        from support.gpus import open_gpu

        async with open_world() as comm:
            if comm.rank == 0:
                x = open_gpu().put(np.arange(3))
                await comm.send([x], 1)
                await broadcast_value(comm, x)
                await scatter(comm, [x, x])
            else:
                stand_in_gpu.DEVICES = 0
                got = [*await comm.recv(0), await broadcast_value(comm, 0), await scatter(comm, 0)]
                assert [(type(x), x.tolist()) for x in got] == [(np.ndarray, [0, 1, 2])] * 3

    processes.check(2, main, env=stand_in)


def test_the_doctor_tries_the_gpu(processes, gpu):
    result = processes.command("doctor", "--transports", "cuda_ipc", env=gpu)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_doctor_says_why_a_driver_is_not_enough(processes, stand_in):
    result = processes.command(
        "doctor", "--transports", "cuda_ipc", env=stand_in | {"STAND_IN_GPUS": "0"}
    )
    assert "unavailable  GPU 0 cannot be used: cuInit failed" in result.stdout


def test_a_device_transport_alone_connects_nothing(processes, stand_in):
    async def main():
        async with open_world(Config(transports="cuda_ipc")):
            pass

    assert "cuda_ipc: it only moves GPU memory" in processes.job(2, main, env=stand_in).stderr


@pytest.mark.parametrize(
    ("code", "rule"),
    [
        ("open_memory(export_memory(a))", "opens its own handle"),
        ("export_memory(a + 64)", "only the base"),
        ("free(a); copy(a, b, 8, 0)", "not in GPU memory"),
        ("export_event(create_event(interprocess=False))", "only an interprocess event"),
        ("destroy_event(e := create_event(interprocess=True)); is_done(e)", "after it was"),
        ("q.put(go.wait); copy(a, b, 8, 0); free(a); go.set(); q.mark().wait()", "under a queued"),
    ],
)
def test_the_stand_in_enforces_the_drivers_rules(processes, stand_in, code, rule):
    setup = "a, b, q, go = allocate(128), allocate(128), gpu.queue_for(0, 0), threading.Event()"
    script = f"from stand_in_driver import *\nwith using(0): {setup}; {code}"
    result = finish(processes.start("-c", script, env=stand_in))
    assert result.returncode == 70
    assert rule in result.stderr.splitlines()[-1]


def test_the_benchmark_gives_no_figure_without_a_gpu(processes):
    result = finish(
        processes.start(ROOT / "benchmarks" / "gpu.py", env={"CUDA_VISIBLE_DEVICES": ""})
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert "finds no GPU" in result.stderr


@pytest.mark.exhaustive
def test_the_benchmark_runs_on_cpu_tensors_and_calls_that_a_dry_run(processes):
    options = ["--device", "cpu", "--rounds", "1", "--sizes", "8"]
    result = finish(processes.start(ROOT / "benchmarks" / "gpu.py", *options))
    assert result.returncode == 0, result.stderr
    assert "no GPU: a dry run" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("| 8 | ")
