"""Every rank gets the same bytes, though a GPU would compute other ones than a host."""

import numpy as np
import pytest

from nexus_collectives import all_gather_values, all_reduce, all_reduce_many
from nexus_trio import open_world


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_with_gpu_arrays_and_host_arrays_get_the_same_bytes(processes, gpu, ranks):
    async def main():
        import hashlib

        from support.gpus import open_gpu

        async with open_world() as comm:
            gpu = open_gpu(comm.rank)
            put, get = (gpu.put, gpu.get) if comm.rank == 1 else (np.array, np.asarray)
            treacherous = np.array([1e-45, -np.nan, (-1) ** comm.rank * 0.0, 1], "f")
            for repeats in (1, 70_000):  # Each side of where `auto` stays on the GPU.
                x = np.tile(treacherous, repeats)
                results = [
                    await all_reduce(comm, put(x)),
                    await all_reduce(comm, put(x), "max", out=put(x)),
                    await all_reduce(comm, put(x), algorithm="recursive_doubling"),
                    *await all_reduce_many(comm, [put(x), put(x)]),
                ]
                assert get(results[0])[-1] == comm.size
                digests = tuple(hashlib.sha256(get(each)).hexdigest() for each in results)
                assert len(set(await all_gather_values(comm, digests))) == 1

    processes.check(ranks, main, env=gpu)
