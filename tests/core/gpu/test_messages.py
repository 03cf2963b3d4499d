"""Messages with GPU arrays, across real processes."""

import os
import time

import numpy as np
import pytest
import trio

from nexus_collectives import (
    all_reduce,
    barrier,
)
from nexus_trio import (
    Config,
    call,
    open_world,
    serve,
)
from support import MiB


@pytest.mark.parametrize("transports", ["cuda_ipc,shm", "cuda_ipc,quic,tcp", "tcp"])
def test_arrays_of_any_layout_arrive_in_any_kind_of_buffer(processes, gpu, transports):
    async def main(transports):
        import pytest

        from support.gpus import open_gpu, traffic, warm_up

        async with open_world(Config(transports=transports, max_unread=MiB)) as comm:
            gpu, peer = open_gpu(comm.rank), 1 - comm.rank
            await warm_up(comm, gpu)
            for shape in [(1, 0), (1, 1), (3, 5), (401, 1001)]:
                values = np.arange(np.prod(shape), dtype="i").reshape(shape)
                for x in (gpu.put(values), gpu.put(values.T).T):
                    assert np.array_equal(gpu.get(await comm.sendrecv(x, peer, peer)), values)
                    wide = gpu.put(np.zeros((shape[0], 2 * shape[1]), "i"))
                    await comm.sendrecv(x, peer, peer, out=wide[:, ::2])
                    assert np.array_equal(gpu.get(wide)[:, ::2], values)
                    assert not gpu.get(wide)[:, 1::2].any()
                host = await comm.sendrecv(x, peer, peer, out=np.zeros(shape, ">i4"))
                assert np.array_equal(host, values)
                x = gpu.put(values * 0)
                assert await comm.sendrecv(host, peer, peer, out=x) is x
                assert np.array_equal(gpu.get(x), values)

            x = gpu.put(np.full(300_000, comm.rank))
            await comm.sendrecv(x, peer, peer, out=x)
            assert (gpu.get(x) == peer).all()

            nested = {"a": [gpu.put(np.int8(7)), np.arange(3)], "b": (gpu.put([1j, 2]), "text")}
            for rank in (peer, comm.rank):
                got = await comm.sendrecv(nested, rank, rank)
                assert (gpu.get(got["a"][0]), got["a"][1].tolist()) == (7, [0, 1, 2])
                assert (gpu.get(got["b"][0]).tolist(), got["b"][1]) == ([1j, 2], "text")

            await comm.send([gpu.put([1, 2]), np.array([3])], peer)
            with pytest.raises(ValueError, match="stays to be received"):
                await comm.recv_into(gpu.put([0, 0]), peer)
            await comm.recv_into(buffers := [np.array([0, 0]), gpu.put([0])], peer)
            assert (buffers[0].tolist(), gpu.get(buffers[1]).tolist()) == ([1, 2], [3])

            async with serve(comm, {"same": lambda array: array}):
                assert gpu.get(await call(comm, peer, "same", gpu.put([4.0]))) == 4
                await barrier(comm)
            assert (traffic(comm)[0] > 0) == ("cuda_ipc" in transports)

    processes.check(2, main, transports, env=gpu)


def test_unread_messages_hold_up_neither_the_sender_nor_later_ones(processes, gpu):
    async def main():
        from support.gpus import open_gpu, warm_up

        async with open_world() as comm:
            gpu = open_gpu(comm.rank)
            await warm_up(comm, gpu)
            if comm.rank == 0:
                for tag in range(40):
                    await comm.send(gpu.put(np.full(1000, tag)), 1, tag=tag)
                open("sent", "w").close()
            else:
                while not os.path.exists("sent"):  # The loop is blocked, so no slot comes back.
                    time.sleep(0.01)
                for tag in reversed(range(40)):
                    assert (gpu.get(await comm.recv(0, tag=tag)) == tag).all()
                assert comm.stats()[0].device_bytes_received == 16 * 8000

    processes.check(2, main, env=gpu)


def test_a_slot_is_not_written_again_before_the_receivers_gpu_has_read_it(processes, gpu):
    async def main():
        from support.gpus import open_gpu, traffic, warm_up

        async with open_world(Config(max_unread=MiB)) as comm:
            gpu = open_gpu(comm.rank)
            await warm_up(comm, gpu)
            values = np.arange(3 * MiB, dtype="i")
            if comm.rank == 0:
                before = traffic(comm)
                await comm.send(gpu.put(values), 1)
                assert (traffic(comm) - before)[0] == values.nbytes
            else:
                x = gpu.put(values * 0)
                gpu.keep_busy(0.5)
                await comm.recv_into(x, 0)
                assert np.array_equal(gpu.get(x), values)

    processes.check(2, main, env=gpu)


def test_a_cancelled_send_delivers_nothing_and_a_cancelled_receive_loses_nothing(processes, gpu):
    async def main():
        from support.gpus import open_gpu, warm_up

        async with open_world() as comm:
            gpu = open_gpu(comm.rank)
            await warm_up(comm, gpu)
            values = np.arange(MiB, dtype="i")
            x, other = gpu.put(values), gpu.put(-values)
            if comm.rank == 0:
                # Its copy into a slot is still queued when the next send has long begun.
                with gpu.new_stream(), trio.move_on_after(0.05) as scope:
                    gpu.keep_busy(1.3)
                    await comm.send(other, 1)
                assert scope.cancelled_caught
                for _ in range(5):
                    await comm.send(x, 1)
                await comm.send(None, 1, tag=1)
            else:
                for _ in range(4):
                    assert np.array_equal(gpu.get(await comm.recv(0)), values)
                await comm.recv(0, tag=1)
                with gpu.new_stream(), trio.move_on_after(0.05) as scope:
                    gpu.keep_busy(0.5)
                    await comm.recv_into(other, 0)
                assert scope.cancelled_caught
                assert np.array_equal(gpu.get(await comm.recv(0)), values)

    processes.check(2, main, env=gpu)


def test_other_libraries_arrays_are_taken_through_either_interface(processes, gpu):
    async def main():
        import pytest

        from support.gpus import open_gpu

        class Interface:
            def __init__(self, array, stream=None, read_only=False):
                interface = array.__cuda_array_interface__
                data = (interface["data"][0], read_only)
                self.__cuda_array_interface__ = interface | {"data": data, "stream": stream}

        class Capsule:
            def __init__(self, array):
                self._array = array

            def __dlpack__(self, **options):
                return self._array.__dlpack__(**options)

            def __dlpack_device__(self):
                return self._array.__dlpack_device__()

        async with open_world() as comm:
            gpu = open_gpu(comm.rank)
            x, ones = gpu.put(np.zeros(8)), gpu.put(np.ones(8))
            with gpu.new_stream():
                gpu.keep_busy(0.3)
                gpu.copy(x, ones)
                foreign = Interface(x, gpu.current_stream())
            await all_reduce(comm, foreign)
            await all_reduce(comm, Capsule(x))
            assert (gpu.get(x) == 4).all()
            await all_reduce(comm, Interface(x, read_only=True), out=ones)
            assert (gpu.get(ones) == 8).all()
            with pytest.raises(ValueError, match="read-only"):
                await all_reduce(comm, Interface(x, read_only=True))

    processes.check(2, main, env=gpu)
