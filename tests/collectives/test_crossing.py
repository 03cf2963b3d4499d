"""Every collective beside plain numpy, where its features cross.

Each job is one network and one runner: the interpreter in the simulator, without the C module; or
the executor, on `shm` within hosts and `tcp` between them. It makes calls of a size on each
side of every threshold, whose dtypes, operators and layouts are dealt from shuffled decks. Every
job calls every collective, and `all_reduce` at all its sizes. The others take turns at theirs, so
that each size comes up in three jobs. Seven seeds bring them all to every job:

    make test PYTEST_ARGS="tests/collectives/test_crossing.py --sim-seeds=7"

The inputs are small whole numbers, so any order of combining them gives the same bits. They repeat
with a prime period, which makes a large array as cheap to check as to copy.
"""

import functools
import itertools
import math
import random
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import trio

import nexus_collectives as nc
from nexus_collectives import _many, _operators
from nexus_collectives._algorithms import barrier, table
from nexus_trio import Config, open_world
from nexus_trio._schedule import reduction
from nexus_trio.lowlevel import MAX_PAYLOAD
from support import KEY
from support.tcp_relay import OwnMachine

KiB = 1024
PERIOD = 251

# A letter for each rank's host, and the topology.
NETWORKS = [
    *((hosts, "full_mesh") for hosts in ["a", "aa", "ab", "aaa", "aabb", "abaca", "aaaaaaaaa"]),
    ("aabb", "hypercube"),
    ("aabbc", "hypercube"),
    ("abcd", "k_regular:2"),
    ("aaabbb", "k_regular:3"),
]

HALVES = [np.dtype("f2"), np.dtype(ml_dtypes.bfloat16)]
DTYPES = [*HALVES, *map(np.dtype, "?bBhHiIlLfdgFDG")]

OPERATORS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    np.subtract: np.subtract,
}


def operators_for(dtype):
    unfit = {"b": ["mean", np.subtract], "i": ["mean"], "u": ["mean"]}
    return [op for op in OPERATORS if op not in unfit.get(dtype.kind, ["and", "or", "xor"])]


# Layouts: the same elements, placed otherwise in memory.


def strided(x):
    return np.empty((len(x), 2, *x.shape[1:]), x.dtype)[:, 1]


def unaligned(x):
    return np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)


LAYOUTS = {
    "contiguous": np.empty_like,
    "column-major": lambda x: np.empty_like(x, order="F"),
    "strided": strided,
    "reversed": lambda x: np.empty_like(x)[::-1],
    "byte-swapped": lambda x: np.empty_like(x, x.dtype.newbyteorder()),
    "unaligned": unaligned,
}


class Case(NamedTuple):
    collective: str
    dtype: np.dtype
    op: object
    shape: tuple
    layouts: tuple  # By rank.
    root: int
    with_out: bool

    # The reference, which knows nothing of the product.

    def pattern(self, rank):
        numbers = (np.arange(PERIOD) * (2 * rank + 3) + 7 * rank) % PERIOD
        if self.op == "prod" or self.dtype.kind == "b":
            numbers = np.array([1, -1, 2, 1, 0 if self.dtype.kind == "b" else 1])[numbers % 5]
        if self.dtype.kind == "c":
            numbers = numbers + 1j * np.roll(numbers, 1)
        return numbers.astype(self.dtype)

    def spread(self, pattern):
        length = math.prod(self.shape)
        return np.tile(pattern, length // PERIOD + 1)[:length].reshape(self.shape)

    def values(self, rank):
        return self.spread(self.pattern(rank))

    def total(self, count):
        """Of the first `count` ranks."""
        wide = np.float32 if self.dtype in HALVES and isinstance(self.op, str) else self.dtype
        terms = [self.pattern(rank).astype(wide) for rank in range(count)]
        total = functools.reduce(OPERATORS[self.op], terms)
        return self.spread((total / count if self.op == "mean" else total).astype(self.dtype))

    def identity(self):
        value = {"prod": 1, "and": -1}.get(self.op, 0)
        if self.op in ("min", "max"):
            if self.dtype.kind in "iu":
                low, high = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
            else:
                high = {"b": True, "c": complex(np.inf, np.inf)}.get(self.dtype.kind, np.inf)
                low = False if self.dtype.kind == "b" else -high
            value = high if self.op == "min" else low
        return np.full(self.shape, np.array(value).astype(self.dtype))


class Rank:
    """One rank's part in a case. Each public method makes a call, and checks all that it gives."""

    def __init__(self, comm, case):
        self.comm, self.case = comm, case
        self.rank, self.ranks = comm.rank, range(comm.size)
        self.is_root = comm.rank == case.root
        self.x = self._lay_out(case.values(comm.rank))

    def _room_for(self, values):
        return LAYOUTS[self.case.layouts[self.rank]](values)

    def _lay_out(self, values):
        (array := self._room_for(values))[...] = values
        return array

    async def _check(self, expected, collective, *args, **options):
        """`expected` is an array, a list of them, or None."""
        out = None
        if self.case.with_out and expected is not None:
            is_list = isinstance(expected, list)
            out = list(map(self._room_for, expected)) if is_list else self._room_for(expected)
        result = await collective(self.comm, *args, out=out, **options)
        assert out is None or result is out
        require_equal(result, expected)
        if args[0] is self.x and result is not self.x:
            require_equal(self.x, self.case.values(self.rank))

    async def all_reduce(self, algorithm="auto"):
        total = self.case.total(self.comm.size)
        await self._check(total, nc.all_reduce, self.x, self.case.op, algorithm=algorithm)

    async def all_reduce_many(self):
        total = self.case.total(self.comm.size)
        cuts = [1, len(total) // 3 + 1]
        arrays = await nc.all_reduce_many(self.comm, np.split(self.x, cuts), self.case.op)
        require_equal(arrays, np.split(total, cuts))

    async def all_reduce_compressed(self):
        await nc.all_reduce_compressed(self.comm, self.x, nc.TopK(1), self.case.op)
        require_equal(self.x, self.case.total(self.comm.size))

    async def reduce(self):
        total = self.case.total(self.comm.size) if self.is_root else None
        await self._check(total, nc.reduce, self.x, self.case.op, self.case.root)

    async def reduce_scatter(self):
        part = np.array_split(self.case.total(self.comm.size), self.comm.size)[self.rank]
        await self._check(part, nc.reduce_scatter, self.x, self.case.op)

    async def scan(self):
        await self._check(self.case.total(self.rank + 1), nc.scan, self.x, self.case.op)

    async def exclusive_scan(self):
        total = self.case.total(self.rank) if self.rank else self.case.identity()
        await self._check(total, nc.exclusive_scan, self.x, self.case.op)

    async def broadcast(self):
        await nc.broadcast(self.comm, self.x, self.case.root)
        require_equal(self.x, self.case.values(self.case.root))

    async def broadcast_value(self):
        value = await nc.broadcast_value(self.comm, [self.x], self.case.root)
        require_equal(value, [self.case.values(self.case.root)])

    # In these the case's size is that of all parts together, and the parts differ in length.

    def _parts(self, values):
        return np.array_split(values, self.comm.size)

    def _part_of_each(self, index=None):
        return [self._parts(self.case.values(r))[r if index is None else index] for r in self.ranks]

    async def all_gather(self):
        await self._check(self._part_of_each(), nc.all_gather, self._parts(self.x)[self.rank])

    async def all_gather_values(self):
        parts = await nc.all_gather_values(self.comm, self._parts(self.x)[self.rank])
        require_equal(parts, self._part_of_each())

    async def gather_values(self):
        parts = await nc.gather_values(self.comm, self._parts(self.x)[self.rank], self.case.root)
        require_equal(parts, self._part_of_each() if self.is_root else None)

    async def scatter_values(self):
        part = await nc.scatter_values(self.comm, self._parts(self.x), self.case.root)
        require_equal(part, self._parts(self.case.values(self.case.root))[self.rank])

    async def all_to_all_values(self):
        parts = await nc.all_to_all_values(self.comm, self._parts(self.x))
        require_equal(parts, self._part_of_each(self.rank))

    async def all_reduce_value(self):
        parts = await nc.all_reduce_value(self.comm, [self._parts(self.x)[self.rank]], list.__add__)
        require_equal(parts, self._part_of_each())

    async def gather(self):
        expected = self._part_of_each() if self.is_root else None
        await self._check(expected, nc.gather, self._parts(self.x)[self.rank], self.case.root)

    async def scatter(self):
        expected = self._parts(self.case.values(self.case.root))[self.rank]
        parts = self._parts(self.x) if self.is_root else None
        await self._check(expected, nc.scatter, parts, self.case.root)

    async def all_to_all(self):
        await self._check(self._part_of_each(self.rank), nc.all_to_all, self._parts(self.x))

    async def run(self):
        name, *algorithm = self.case.collective.split()
        await getattr(self, name)(*algorithm)


def require_equal(found, expected):
    """Not by `assert`, for which pytest would spell out megabytes."""
    if expected is None or isinstance(expected, list):
        assert type(found) is type(expected)
        for pair in zip(found or [], expected or [], strict=True):
            require_equal(*pair)
        return
    assert (found.dtype.name, found.shape) == (expected.dtype.name, expected.shape)
    found = found.astype(expected.dtype, copy=False)
    bits = "u2" if expected.dtype in HALVES else expected.dtype  # Halves are slow to compare.
    if (wrong := np.flatnonzero(found.view(bits) != expected.view(bits))).size:
        first = f"[{wrong[0]}] is {found.flat[wrong[0]]}, not {expected.flat[wrong[0]]}"
        raise AssertionError(f"{wrong.size} elements are wrong: {first}")


# The cases

OTHER_COLLECTIVES = [
    *(f"all_reduce {algorithm}" for algorithm in table.ALGORITHMS),
    *(name for name in vars(Rank) if name in nc.__all__ and name != "all_reduce"),
]


def test_no_collective_is_left_out():
    """But for those that take no array of their own."""
    functions = {name for name in nc.__all__ if name.islower()}
    assert functions - set(vars(Rank)) == {"barrier", "split", "start"}


def sizes_around(thresholds):
    """As bytes and a side. The first two are no element, and one."""
    return [(0, 0), (0, 1), *itertools.product(sorted(set(thresholds)), [-2, 2])]


def shape_for(size, dtype):
    length = size[0] // dtype.itemsize // 2 * 2 + size[1]
    return (length // 2, 2) if length > 1 else (length,)


def deck(cards, dice):
    while True:
        yield from dice.sample(cards, len(cards))


def deal(ranks, turn, dice):
    dtypes, halves, layouts = (deck(each, dice) for each in (DTYPES, HALVES, list(LAYOUTS)))
    floats = deck([each for each in DTYPES if each.kind in "fV"], dice)

    def case(collective, size, dtype, operators):
        by_rank = tuple(itertools.islice(layouts, ranks))
        op, root, with_out = dice.choice(operators), dice.randrange(ranks), dice.random() < 0.5
        return Case(collective, dtype, op, shape_for(size, dtype), by_rank, root, with_out)

    # A chunk of partial sums holds half as many halves, and p chunks fill a chain or a stripe.
    in_chunks = [MAX_PAYLOAD // 2, MAX_PAYLOAD, ranks * MAX_PAYLOAD]
    cells = itertools.product(OTHER_COLLECTIVES, sizes_around([KiB, *in_chunks]))
    for index, (collective, size) in enumerate(cells):
        if (index + turn) % 7 == 0:
            if collective == "all_reduce_compressed":
                yield case(collective, size, next(floats), ["sum", "mean"])
            else:
                operators = operators_for(dtype := next(dtypes))
                if collective == "exclusive_scan":  # Subtraction has no identity.
                    operators = [op for op in operators if isinstance(op, str)]
                yield case(collective, size, dtype, operators)

    # Where `auto` changes its algorithm. Sums of halves have their own paths, and their own kernel.
    choices = [
        table._FEW,
        2 * table._FEW // ranks,
        32 * KiB,
        64 * KiB,
        ranks * 64 * KiB,
        table._DETOUR,
        _many._BUCKET,
    ]
    for size in sizes_around([*choices, *in_chunks]):
        yield case("all_reduce", size, next(halves), ["sum", "mean"])
        if (size[1] > 0) == turn % 2:
            yield case("all_reduce", size, dtype := next(dtypes), operators_for(dtype))
    if ranks <= 4:  # It is the same on more, and takes longer.
        size = (table._BLOCK, 2 if turn % 2 else -2)
        yield case("all_reduce", size, dice.choice([*HALVES, np.dtype("f4")]), ["sum", "mean"])


@pytest.fixture
def without_c(monkeypatch):
    monkeypatch.setattr(reduction, "native", None)
    caches = [_operators._resolve, table.make_plan, _many._plan, barrier.vote_schedule]
    for each in caches:
        each.cache_clear()
    yield
    for each in caches:
        each.cache_clear()


def cases_for(hosts, topology, seed, runner):
    turn = seed + 2 * NETWORKS.index((hosts, topology)) + runner
    return list(deal(len(hosts), turn, random.Random(f"{seed} {turn}")))


async def run_cases(cases, config):
    async with open_world(config) as world:
        await nc.barrier(world)
        same_ranks = await nc.split(world, 0)
        for case in cases:
            try:
                await Rank(same_ranks if case.root % 2 else world, case).run()
            except Exception as error:
                error.add_note(f"on rank {world.rank}, in {case}")
                raise


@pytest.mark.parametrize(("hosts", "topology"), NETWORKS)
async def test_the_interpreter_gives_what_numpy_does(sim, hosts, topology, without_c):
    cases, config = cases_for(hosts, topology, sim.seed, 0), Config(topology=topology)
    results = await sim.run(len(hosts), lambda: run_cases(cases, config), hosts=list(hosts))
    for error in sorted(filter(None, results), key=lambda each: not hasattr(each, "__notes__")):
        raise error


@pytest.mark.parametrize(("hosts", "topology"), NETWORKS)
async def test_the_executor_gives_what_numpy_does(hosts, topology, free_address, c_module):
    c_module("nexus_trio._native")
    # It takes only plain arrays, so every other case has those on all ranks.
    plain = itertools.cycle([("contiguous", "unaligned", "contiguous") * 3, None])
    cases = cases_for(hosts, topology, 0, 1)
    cases = [case._replace(layouts=next(plain) or case.layouts) for case in cases]
    settings = {"rendezvous": free_address, "size": len(hosts), "key": KEY, "topology": topology}

    async def run(rank):
        OwnMachine(hosts[rank]).enter()
        config = Config(rank=rank, transports="shm,tcp", encrypt=False, **settings)
        await run_cases(cases, config)

    async with trio.open_nursery() as nursery:
        for rank in range(len(hosts)):
            nursery.start_soon(run, rank)
