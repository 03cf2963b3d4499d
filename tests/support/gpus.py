"""What the GPU tests do on a GPU, in the same words for PyTorch, CuPy and the stand-in."""

import gc
import os

import numpy as np

from nexus_trio._arrays.host import _view_tensor
from nexus_trio.lowlevel import as_array, to_tensor


def open_gpu(rank=0):
    """Make a GPU current. Ranks share them if there are few."""
    kinds = {"torch": Torch, "torch-on-cpu": TorchOnCpu, "cupy": Cupy, "stand-in": StandIn}
    return kinds[os.environ["TEST_GPU"]](rank)


class Torch:
    def __init__(self, rank):
        import torch

        self.torch, self.cuda = torch, torch.cuda
        torch.cuda.set_device(rank % torch.cuda.device_count())

    def put(self, values):
        return to_tensor(np.array(values, order="C")).cuda()

    def get(self, array):
        assert array.is_cuda
        return as_array(array.cpu())

    def copy(self, target, source):
        target.copy_(source)

    def new_stream(self):
        """A context manager. What is queued inside is not ordered with anything outside."""
        self.cuda.synchronize()
        return self.cuda.stream(self.cuda.Stream())

    def current_stream(self):
        return self.cuda.current_stream().cuda_stream

    def keep_busy(self, seconds):
        self.cuda._sleep(int(seconds * 2e9))

    def memory_in_use(self):
        gc.collect()
        self.cuda.synchronize()
        self.cuda.empty_cache()
        free, total = self.cuda.mem_get_info()
        return total - free


class TorchOnCpu:
    """Has every tensor pass for a CUDA tensor. See `cuda_on_cpu`."""

    def __init__(self, rank):
        import torch

        from support import cuda_on_cpu

        self.torch = torch
        cuda_on_cpu.install()

    def put(self, values):
        return to_tensor(np.array(values, order="C"))

    def get(self, array):
        return _view_tensor(array)


class Cupy:
    def __init__(self, rank):
        import cupy

        self.cupy = cupy
        cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount()).use()

    def put(self, values):
        return self.cupy.asarray(np.array(values, order="C"))

    def get(self, array):
        assert isinstance(array, self.cupy.ndarray)
        return array.get()

    def copy(self, target, source):
        self.cupy.copyto(target, source)

    def new_stream(self):
        self.cupy.cuda.get_current_stream().synchronize()
        return self.cupy.cuda.Stream(non_blocking=True)

    def current_stream(self):
        return self.cupy.cuda.get_current_stream().ptr

    def keep_busy(self, seconds):
        source = """extern "C" __global__ void spin(long long cycles) {
            for (long long start = clock64(); clock64() - start < cycles;) {}
        }"""
        self.cupy.RawKernel(source, "spin")((1,), (1,), (np.int64(seconds * 2e9),))

    def memory_in_use(self):
        gc.collect()
        self.cupy.cuda.Device().synchronize()
        self.cupy.get_default_memory_pool().free_all_blocks()
        free, total = self.cupy.cuda.runtime.memGetInfo()
        return total - free


class StandIn(Cupy):
    def keep_busy(self, seconds):
        self.cupy.keep_busy(seconds)

    def memory_in_use(self):
        import stand_in_gpu

        self.cupy.cuda.get_current_stream().synchronize()
        gc.collect()
        return sum(len(each.data) for each in stand_in_gpu.live_blocks() if not each.pinned)


async def warm_up(comm, gpu):
    """After this, every rank has announced its slots to every other, and knows of theirs."""
    from nexus_collectives import all_gather, barrier

    await all_gather(comm, gpu.put(np.zeros(1)))
    for other in range(comm.size):
        await comm.send(None, other, tag=-1)
    for other in range(comm.size):
        await comm.recv(other, tag=-1)
    await barrier(comm)


def traffic(comm):
    """The bytes that this rank has sent from GPU to GPU, and those through host memory."""
    stats = comm.stats().values()
    direct = sum(each.device_bytes_sent for each in stats)
    return np.array([direct, sum(each.bytes_sent for each in stats) - direct])
