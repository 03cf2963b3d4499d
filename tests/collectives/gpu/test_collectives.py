"""Collectives on GPU arrays, across real processes."""

import os
import signal
import sys

import numpy as np
import pytest
import trio

from nexus_collectives import (
    all_gather_values,
    all_reduce,
    all_reduce_many,
    all_to_all,
    broadcast_value,
)
from nexus_trio import (
    CollectiveMismatch,
    Config,
    open_world,
)
from support import MiB
from support.hosts import succeed


async def everything(transports, lengths):
    from support.gpu_collectives import check_collectives
    from support.gpus import open_gpu, traffic

    async with open_world(Config(transports=transports)) as comm:
        gpu = open_gpu(comm.rank)
        for length in lengths:
            await check_collectives(comm, gpu.put, gpu.get, length)
        value = await broadcast_value(comm, {"x": gpu.put(np.arange(3) + comm.rank), "n": 1})
        assert gpu.get(value["x"]).tolist() == [0, 1, 2]
        gathered = await all_gather_values(comm, [gpu.put(comm.rank)])
        assert [gpu.get(each) for (each,) in gathered] == list(range(comm.size))
        assert (traffic(comm)[0] > 0) == ("cuda_ipc" in transports and comm.size > 1)


@pytest.mark.parametrize(
    ("ranks", "transports", "lengths"),
    [
        (1, "cuda_ipc,shm", [5]),
        (3, "cuda_ipc,shm", [5, 70_001]),
        (4, "cuda_ipc,tcp", [5]),
        (2, "tcp", [5, 70_001]),
    ],
)
def test_every_collective_gives_numpys_result(processes, gpu, ranks, transports, lengths):
    processes.check(ranks, everything, transports, lengths, env=gpu)


def test_ranks_may_mix_gpu_and_host_arrays(processes, gpu):
    async def main():
        from support.gpu_collectives import check_collectives
        from support.gpus import open_gpu, warm_up

        def on_host(array):
            assert type(array) is np.ndarray or not array.is_cuda
            return np.asarray(array)

        async with open_world() as comm:
            gpu = open_gpu(comm.rank)
            await warm_up(comm, gpu)  # So even the rank with host arrays gets pieces by GPU.
            for length in (5, 70_001):
                if comm.rank == 1:
                    await check_collectives(comm, np.array, on_host, length, scattered=gpu.get)
                else:
                    await check_collectives(comm, gpu.put, gpu.get, length)
            assert comm.stats()[comm.rank == 0].device_bytes_received or comm.rank == 0

    processes.check(3, main, env=gpu)


def test_a_reduction_stays_on_the_gpu(processes, gpu):
    async def main():
        from support.gpus import open_gpu, traffic, warm_up

        async with open_world() as comm:
            gpu = open_gpu(comm.rank)
            await warm_up(comm, gpu)
            counts = getattr(sys.modules.get("stand_in_gpu"), "counts", {})
            values = np.arange(6 * MiB, dtype="i")  # Three times what the slots hold.
            x = gpu.put(values + comm.rank)
            before, copied = traffic(comm), counts.get("bytes through the host")
            await all_reduce(comm, x)
            # One byte says that it is on a GPU.
            assert (traffic(comm) - before).tolist() == [values.nbytes, 1]
            assert counts.get("bytes through the host") == copied
            assert np.array_equal(gpu.get(x), 2 * values + 1)

    processes.check(2, main, env=gpu)


def test_a_mistake_fails_one_call_and_the_next_works(processes, gpu):
    async def main():
        import pytest

        from support.gpus import open_gpu, warm_up

        async with open_world() as comm:
            gpu = open_gpu(comm.rank)
            await warm_up(comm, gpu)
            for _ in range(20):  # More often than there are slots to lose.
                with pytest.raises(CollectiveMismatch):
                    await all_reduce(comm, gpu.put(np.ones(4 + comm.rank)), algorithm="direct")
            x = gpu.put(np.ones(300_000))
            with pytest.raises(TypeError, match=r"one place, not in .*host memory"):
                await all_reduce(comm, x, out=np.ones(300_000))
            with pytest.raises(TypeError, match="one place"):
                await all_to_all(comm, [x, np.ones(2)])
            with pytest.raises(TypeError, match="one place"):
                await all_reduce_many(comm, [np.ones(2), x])
            with pytest.raises(ValueError, match="overlaps"):
                await all_reduce(comm, x[:10], out=x[5:15])
            with pytest.raises(ValueError, match="share memory"):
                await all_reduce_many(comm, [x, x[7:9]])
            sent = comm.stats()[1 - comm.rank].device_bytes_sent
            assert gpu.get(await all_reduce(comm, x[:4], algorithm="direct")).tolist() == [2] * 4
            assert comm.stats()[1 - comm.rank].device_bytes_sent == sent + 32

    processes.check(2, main, env=gpu)


def test_a_simulated_job_takes_gpu_arrays(processes, gpu):
    def main():
        from trio.testing import MockClock

        from nexus_trio.testing import open_simulation
        from support.gpus import open_gpu

        gpu = open_gpu()

        async def rank():
            async with open_world() as comm:
                return gpu.get(await all_reduce(comm, gpu.put([comm.rank]))).tolist()

        async def simulate():
            async with open_simulation(seed=1) as sim:
                assert await sim.run(3, rank) == [[3]] * 3

        trio.run(simulate, clock=MockClock(autojump_threshold=0))

    processes.check(1, main, env=gpu)


def test_ranks_that_are_relayed_or_in_an_elastic_world_take_gpu_arrays(processes, gpu):
    async def main():
        from nexus_elastic import open_elastic_world
        from support.gpus import open_gpu, traffic

        async def add(comm):
            return await all_reduce(comm, gpu.put(np.full(200_000, 1.0)), algorithm="direct")

        async with open_elastic_world(config=Config(topology="k_regular:2")) as world:
            gpu = open_gpu(world.comm.rank)
            for step in range(4):
                if step == 2 and world.comm.rank == 3:
                    os.kill(os.getpid(), signal.SIGKILL)
                assert (gpu.get(await world.step(add)) == world.comm.size).all()
            assert world.comm.size == 3
            assert traffic(world.comm)[0] > 0

    processes.check(4, main, env=gpu, options=["--min", 3])


def test_arrays_go_from_gpu_to_gpu_within_a_host_and_through_host_memory_between_hosts(hosts, gpu):
    async def main():
        from support.gpus import open_gpu, warm_up

        async with open_world() as comm:
            gpu = open_gpu(comm.rank)
            await warm_up(comm, gpu)
            x = await all_reduce(comm, gpu.put(np.arange(300_000) * comm.rank), algorithm="direct")
            assert np.array_equal(gpu.get(x), 3 * np.arange(300_000))
            direct = [rank for rank, each in comm.stats().items() if each.device_bytes_sent]
            assert direct == [[1], [0], []][comm.rank]

    a, b = hosts.add(2)
    succeed(hosts.start_world([a, a, b], main, env=gpu))
