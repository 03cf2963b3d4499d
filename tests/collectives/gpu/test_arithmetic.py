"""Each library's reductions behave as numpy's do."""

import numpy as np

from nexus_collectives import all_reduce, exclusive_scan
from nexus_trio import CollectiveAborted, run_local


async def every_dtype():
    import pytest

    from support.gpu_collectives import check_collectives
    from support.gpus import open_gpu

    gpu = open_gpu()
    ufuncs = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
    bitwise = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

    async def check(comm, by_rank, op, expected):
        for algorithm in ["auto", "direct"]:  # For arrays this small, "auto" computes on the host.
            mine = gpu.put(by_rank[comm.rank])
            got = gpu.get(await all_reduce(comm, mine, op, algorithm=algorithm))
            assert got.dtype == by_rank.dtype
            np.testing.assert_array_equal(got, expected, err_msg=f"{op} of {got.dtype}")

    async def rank(comm):
        numbers = np.array([[-3, 0, 100, 7], [5, 0, 100, -1], [2, 1, 3, 4]])
        for code in "?bBhHiIlLfd":
            x = numbers.astype(code)
            for op, ufunc in (ufuncs if code in "fd" else ufuncs | bitwise).items():
                await check(comm, x, op, ufunc.reduce(x, dtype=code))
        await check(comm, np.array([[1], [np.nan], [3]]), "min", [np.nan])
        await check(comm, np.array([[1 + 2j], [3 + 4j], [1]]), "prod", [-5 + 10j])
        await check(comm, numbers.astype("f"), "mean", numbers.sum(0).astype("f") / 3)
        await check(comm, np.array([[2048], [1], [1]], "e"), "sum", [2050])
        lowest = gpu.get(await exclusive_scan(comm, gpu.put(np.array(5, "b")), "min"))
        assert lowest == (5 if comm.rank else 127)
        if hasattr(gpu, "torch"):
            import ml_dtypes  # It takes seconds.

            await check(comm, np.array([[256], [1], [1]], ml_dtypes.bfloat16), "sum", [258])
            with pytest.raises((TypeError, CollectiveAborted), match="PyTorch has no minimum"):
                await all_reduce(comm, gpu.put([1j]), "min", algorithm="direct")
            with pytest.raises((TypeError, CollectiveAborted), match="PyTorch has no nextafter"):
                await all_reduce(comm, gpu.put([1.0]), np.nextafter)
            await check_collectives(comm, gpu.put, gpu.get, 70_001)

    await run_local(3, rank)


def test_every_dtype_and_operator_gives_numpys_result(processes, gpu):
    processes.check(1, every_dtype, env=gpu)


def test_the_code_for_pytorch_gives_them_on_cpu_tensors(processes):
    """Its kernels and views are PyTorch's own. Its streams and pinned memory are left out."""
    processes.check(1, every_dtype, env={"TEST_GPU": "torch-on-cpu"})
