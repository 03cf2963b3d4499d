"""What a step finds by name is put back too, or the step raises."""

import functools
import tracemalloc

import numpy as np
import pytest

from nexus_collectives import (
    all_reduce,
)
from nexus_elastic._rollback import Rollback
from nexus_trio.lowlevel import as_array
from support import MiB

from .attempts import LARGE, check_at_each_frame, committed, undone, write

TOTALS = {}


class Summer:
    def __init__(self):
        self.total = np.ones(2)

    def add(self):
        self.total += 1
        return self.total

    async def __call__(self, comm):
        return await all_reduce(comm, self.add())


def by_closure(rank):
    first, second = np.ones(2), np.ones(LARGE)

    async def fn(comm):
        nonlocal first
        first += 1
        second[:] += 1
        await all_reduce(comm, first)
        return first, (await all_reduce(comm, second))[0]

    return fn


def by_global(rank):
    TOTALS[rank] = np.ones(2)

    async def fn(comm):
        TOTALS[rank] = TOTALS[rank] + 1
        return await all_reduce(comm, TOTALS[rank])

    return fn


def only_read(rank):
    total = np.ones(2)

    async def fn(comm):
        total[:] += 1
        return await all_reduce(comm, total, out=np.empty(2))

    return fn


def by_partial(rank):
    async def fn(comm, total):
        total += 1
        return await all_reduce(comm, total)

    return functools.partial(fn, total=np.ones(2))


@pytest.mark.parametrize(
    "make",
    [by_closure, by_global, only_read, by_partial, lambda _: Summer(), lambda _: Summer().__call__],
    ids=["closure", "global", "only read", "partial", "object", "method"],
)
async def test_an_array_that_is_changed_before_it_is_reduced_comes_out_right(make):
    def program(world, state):
        return functools.partial(world.step, make(world.comm.rank))

    await check_at_each_frame(program, steps=2)


def test_an_array_in_an_argument_of_the_programs_own_class_comes_out_right():
    summer = Summer()
    undone(lambda summer: write(summer.add()), summer)
    assert summer.total.tolist() == [1, 1]


@pytest.mark.parametrize("length", [1, 20_000, LARGE])
def test_an_accumulator_is_put_back_although_no_collective_has_taken_it_yet(length):
    total, rollback = np.zeros(length), Rollback(None)

    def add():
        total[-1] += 1

    for steps in range(4):
        undone(add, rollback=rollback)
        assert total[-1] == steps
        committed(add, rollback=rollback)


def test_an_attribute_that_only_a_helper_mentions_is_put_back():
    def add(summer):
        summer.total += 1

    summer = Summer()
    undone(lambda: add(summer))
    assert summer.total.tolist() == [1, 1]


def test_functions_under_one_decorator_each_have_a_first_step():
    def decorate(fn):
        return lambda: fn()

    one, other, rollback = np.zeros(LARGE), np.zeros(LARGE), Rollback(None)
    committed(decorate(lambda: one.fill(1)), rollback=rollback)
    undone(decorate(lambda: other.fill(1)), rollback=rollback)
    assert not other.any()


@pytest.mark.parametrize("then", [len, write])
def test_a_first_change_in_a_later_step_is_put_back_or_raises(then):
    totals = {"first": np.zeros(1), "small": np.zeros(20_000), "large": np.zeros(LARGE)}
    rollback = Rollback(None)

    def add(key):
        totals[key] += 1
        then(totals[key])

    committed(add, "first", rollback=rollback)
    undone(add, "small", rollback=rollback)
    assert not totals["small"].any()
    with pytest.raises(RuntimeError, match="cannot be taken back"):
        undone(add, "large", rollback=rollback)


def test_the_source_of_a_collective_is_not_copied_with_its_result():
    (source, out), rollback = np.zeros((2, LARGE)), Rollback(None)

    def reduce():
        write(out, as_array(source)[0] + 1)

    committed(reduce, rollback=rollback)
    out[:] = 5
    with rollback.record(reduce, ()) as journal:
        reduce()
    source[1] = 3
    journal.undo()
    assert (source[1], out[1]) == (3, 5)


def test_a_large_array_in_a_closure_that_is_only_read_is_copied_once_at_most():
    data, rollback = np.ones(8 * MiB, np.uint8), Rollback(None)

    def read():
        return data[0]

    committed(read, rollback=rollback)
    tracemalloc.start()
    try:
        committed(read, rollback=rollback)
        assert tracemalloc.get_traced_memory()[1] < MiB
    finally:
        tracemalloc.stop()
