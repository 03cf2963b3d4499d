"""Every rank gets the same bytes, though the hosts' processors would compute different ones."""

import functools
import itertools

import attrs
import ml_dtypes
import numpy as np
import pytest

from nexus_collectives import Quantize8, TopK, all_reduce, all_reduce_compressed
from nexus_collectives._algorithms.table import all_reduce_schedule, make_plan
from nexus_trio import Config, open_world, run_local
from nexus_trio._internal import run_schedule


@pytest.mark.parametrize("size", [2, 4, 5])
async def test_a_complex_product_is_computed_by_only_one_rank(size):
    """Fused multiply-add changes its bits. Here each rank errs in its own way."""

    async def main(comm):
        def multiply(left, right, out=None):
            return np.multiply(left * right, 1 + 1e-9 * comm.rank, out=out)

        x = np.full(5, 1 + 2j)
        plan = make_plan(x.dtype, x.shape, "prod", "recursive_doubling", comm.network)
        plan = attrs.evolve(plan, reduction=attrs.evolve(plan.reduction, ufunc=multiply))
        async with comm.open_call(0) as call:
            await call.begin("prod")
            await run_schedule(call, all_reduce_schedule(plan, comm.rank), x, x)
        assert np.allclose(x, (1 + 2j) ** size)
        return x.tobytes()

    assert len(set(await run_local(size, main))) == 1


@pytest.mark.parametrize("hosts", ["ab", "abc", "aabb", "aabcd"])
async def test_between_hosts_every_nan_has_the_same_bits(sim, hosts):
    async def main():
        async with open_world() as comm:
            dtypes = ["f2", ml_dtypes.bfloat16, "f4", "f8", "c8"]
            for dtype, algorithm in itertools.product(dtypes, ["auto", "recursive_doubling"]):
                x = np.array([-np.nan, 1]).astype(dtype)
                await all_reduce(comm, x, algorithm=algorithm)
                assert x.tobytes() == np.array([np.nan, comm.size]).astype(dtype).tobytes()

    assert await sim.run(len(hosts), main, hosts=list(hosts)) == [None] * len(hosts)


@pytest.mark.parametrize("dtype", ["f4", "g"])
@pytest.mark.parametrize("make", [Quantize8, lambda: TopK(1)])
async def test_a_compressed_sum_has_one_nan_and_the_same_padding(make, dtype):
    async def main(comm):
        x = np.array([-np.nan, 127], dtype)
        if np.finfo(dtype).nmant == 63:  # x86 uses the first 10 bytes.
            x.view(np.uint8).reshape(2, -1)[:, 10:] = comm.rank + 1
        await all_reduce_compressed(comm, x, make())
        assert np.isnan(x[0]) and not np.signbit(x[0]) and x[1] == 254
        return x.tobytes()

    assert len(set(await run_local(2, main))) == 1


@pytest.mark.parametrize(
    ("topology", "hosts"),
    [("full_mesh", "aabbc"), ("k_regular:2", "abcde"), ("hypercube", "aaabb")],
)
async def test_the_bits_of_ordered_depend_on_neither_hosts_nor_topology(sim, topology, hosts):
    inputs = np.random.default_rng(0).normal(size=(5, 1000)).astype("f4")

    async def main():
        async with open_world(Config(topology=topology)) as comm:
            total = await all_reduce(comm, inputs[comm.rank].copy(), algorithm="ordered")
            return total.tobytes()

    expected = functools.reduce(np.add, inputs).tobytes()
    assert await sim.run(5, main, hosts=list(hosts)) == [expected] * 5
