"""An array is read after the kernel that fills it, and results are made on the caller's stream."""

import numpy as np
import trio

from nexus_collectives import all_gather, all_reduce, start
from nexus_trio import open_blocking_world, open_world


def test_an_interface_that_names_no_stream_is_ordered_through_dlpack(processes, gpu):
    async def main():
        import pytest

        from support.gpus import open_gpu

        class Immutable:
            """As JAX's arrays are: of version 2, read-only, and filled on a stream of their own."""

            def __init__(self, gpu):
                self._array, ones = gpu.put(np.zeros(8)), gpu.put(np.ones(8))
                self._stream = gpu.new_stream()
                with self._stream:
                    gpu.keep_busy(0.3)
                    gpu.copy(self._array, ones)
                interface = dict(self._array.__cuda_array_interface__, version=2)
                interface.pop("stream", None)
                self.__cuda_array_interface__ = interface | {"data": (interface["data"][0], True)}
                self.__dlpack_device__ = self._array.__dlpack_device__

            def __dlpack__(self, **options):
                with self._stream:
                    return self._array.__dlpack__(**options)

        async with open_world() as comm:
            gpu = open_gpu()
            (copy,) = await all_gather(comm, x := Immutable(gpu))
            assert gpu.get(copy).tolist() == [1] * 8
            with pytest.raises(ValueError, match="read-only"):
                await all_reduce(comm, x)

    processes.check(1, main, env=gpu)


def test_a_call_for_another_thread_or_task_takes_its_results_from_the_callers_pool(
    processes, stand_in
):
    def main():
        from concurrent.futures import ThreadPoolExecutor

        import cupy

        from support.gpus import open_gpu

        def pool(array):
            return array._block.stream

        def receive(tag):
            with gpu.new_stream():
                got = world.run(lambda comm: comm.recv(0, tag=tag))
                assert pool(got) == gpu.current_stream() != 0

        async def send_both(comm):
            while len(comm.engine.waiting.asleep) < 2:  # noqa: ASYNC110
                await trio.sleep(0.001)
            assert gpu.current_stream() == 0
            for tag in range(2):
                await comm.send(gpu.put(np.ones(3)), 0, tag=tag)

        async def in_the_background(comm):
            async with trio.open_nursery() as nursery:
                with gpu.new_stream():
                    ours = gpu.current_stream()
                    start(nursery, all_gather, comm, gpu.put(np.ones(3)))
                    handle = start(nursery, all_gather, comm, gpu.put(np.ones(3)))
                    await trio.lowlevel.checkpoint()  # It has begun, and waits for its turn.
                assert pool((await handle.wait())[0]) == ours
            assert gpu.current_stream() == 0

        with open_blocking_world() as world, ThreadPoolExecutor(2) as threads:
            world.run(all_reduce, np.ones(3))
            assert not cupy.gpu.contexts
            gpu = open_gpu()
            both = threads.map(receive, range(2))
            world.run(send_both)
            list(both)
            world.run(in_the_background)

    processes.check(1, main, env=stand_in)
