"""Python's ints and bools reduce as Python would."""

import functools
import math
import operator
from contextlib import suppress

import numpy as np
import pytest

from nexus_collectives import all_reduce, exclusive_scan, reduce, scan
from nexus_trio import CollectiveAborted, CollectiveMismatch, Config, open_world, run_local

CASES = [
    ("sum", [2**62, 2**62, 2**62], sum),
    ("sum", [-(2**63), -1, 0], sum),
    ("sum", [1, 10**40, -(10**30)], sum),
    ("sum", [True, True, False], sum),
    ("sum", [True, 5, True], sum),
    ("prod", [2**40, -(2**40), 3], math.prod),
    ("prod", [True, True, True], math.prod),
    ("mean", [2**62, 2**62, 1], lambda each: sum(each) / len(each)),
    ("mean", [True, False, True], lambda each: sum(each) / len(each)),
    ("max", [2**64, 5, 2**65], max),
    ("max", [False, True, False], max),
    ("and", [True, True, False], all),
    ("xor", [2**63, 1, -1], functools.partial(functools.reduce, operator.xor)),
    (np.add, [2**62, 2**62, 1], sum),
    (np.subtract, [-(2**62), 2**62, 2**62], functools.partial(functools.reduce, operator.sub)),
    (np.left_shift, [1, 40, 40], functools.partial(functools.reduce, operator.lshift)),
    (np.lcm, [2**40, 3**30, 5], lambda each: math.lcm(*each)),
]


@pytest.mark.parametrize(("hosts", "topology"), [("aab", "full_mesh"), ("abc", "hypercube")])
async def test_every_reduction_gives_pythons_own_result(sim, hosts, topology):
    async def main():
        async with open_world(Config(topology=topology)) as comm:
            rank = comm.rank
            for op, values, python in CASES:
                found = [
                    await all_reduce(comm, values[rank], op),
                    await reduce(comm, values[rank], op, root=1),
                    await scan(comm, values[rank], op),
                ]
                total = python(values)
                expected = [total, total if rank == 1 else None, python(values[: rank + 1])]
                assert repr(found) == repr(expected), (op, values)
            return [await exclusive_scan(comm, 2**62), await exclusive_scan(comm, True)]

    assert await sim.run(3, main, hosts=list(hosts)) == [[0, 0], [2**62, 1], [2**63, 2]]


async def test_a_bool_counts_on_one_rank_too():
    assert repr(await run_local(1, all_reduce, True)) == "[1]"


async def test_a_python_int_pairs_with_numpys_and_each_keeps_its_type():
    async def main(comm):
        return await all_reduce(comm, np.int64(3) if comm.rank else 1)

    assert repr(await run_local(2, main)) == repr([4, np.int64(4)])


async def test_no_rank_gets_a_wrapped_sum_while_another_gets_the_exact_one():
    async def main(comm):
        assert await all_reduce(comm, np.int64(2**62)) == -(2**63)
        if comm.rank:
            with pytest.raises(OverflowError):
                await all_reduce(comm, np.int64(2**62))
        else:
            with suppress(CollectiveAborted):
                assert await all_reduce(comm, 2**62) == 2**63

    await run_local(2, main)


async def test_a_result_that_does_not_fit_its_out_raises():
    async def main(comm):
        out = np.array(0)
        assert await all_reduce(comm, 2, out=out) is out
        with pytest.raises(OverflowError):
            await all_reduce(comm, 2**62, out=out)
        return out.item()

    assert await run_local(2, main) == [4, 4]


async def test_the_operator_and_the_root_must_still_agree():
    async def main(comm):
        with pytest.raises(CollectiveMismatch):
            await all_reduce(comm, 1, ["sum", "max"][comm.rank])
        with pytest.raises(CollectiveMismatch):
            await reduce(comm, 1, root=comm.rank)

    await run_local(2, main)
