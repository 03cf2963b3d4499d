"""Every algorithm's schedules as data, on 1 to 64 ranks. No byte moves, and no runner is used.

An element is the tuple of the inputs that it combines, in their order. The dtypes are so wide that
a chunk holds only four or eight, so short arrays reach every branch.
"""

from collections import Counter, defaultdict, deque

import attrs
import numpy as np
import pytest

from nexus_collectives._algorithms import barrier, broadcast, gather, reduce, scan, scatter, table
from nexus_collectives._algorithms.trees import binomial_subtree
from nexus_collectives._operators import resolve_reduction
from nexus_trio._internal import SCRATCH, Copy, Recv, Reduce, Region, Schedule, Send
from nexus_trio._topology import build_graph
from nexus_trio.lowlevel import MAX_PAYLOAD, Network
from support.marks import exhaustive

FULL, HALF = np.dtype(f"V{MAX_PAYLOAD // 4}"), np.dtype(f"V{MAX_PAYLOAD // 8}")
DIVIDED = "divided"
SAMPLES = (16, 33, 64)  # Of the larger sizes, which take time by their cube.
SIZES = [p if p <= 9 or p in SAMPLES else exhaustive(p) for p in range(1, 65)]


class Rank:
    def __init__(self, rank, schedule, arrays):
        self.rank, self.steps, self.heard = rank, deque(schedule.steps), {rank}
        self.arrays = [*arrays, [None] * schedule.scratch.length]
        self.dtypes = {SCRATCH: schedule.scratch.dtype}

    def place(self, region):
        if region.length:
            assert self.dtypes.setdefault(region.buffer, region.dtype) == region.dtype
            assert 0 <= region.start <= len(self.arrays[region.buffer]) - region.length
        return self.arrays[region.buffer], slice(region.start, region.start + region.length)

    def read(self, region):
        array, where = self.place(region)
        assert None not in array[where], "it reads what nothing has written"
        return array[where]


def play(schedules, arrays, *, hears_all=True):
    """Run each rank as far as it can, in turn. A link holds two chunks, and a loan is read late."""
    ranks = [Rank(rank, *pair) for rank, pair in enumerate(zip(schedules, arrays, strict=True))]
    links = defaultdict(deque)

    def receive(me, source, like):
        region, values, heard, is_lent = links[source, me.rank].popleft()
        assert (region.dtype, region.length) == (like.dtype, like.length)
        assert not is_lent or ranks[source].read(region) == values, "a loan has been overwritten"
        me.heard |= heard
        return values

    def take(me, step):
        if isinstance(step, Send):
            assert step.region.nbytes <= MAX_PAYLOAD and me.rank not in step.dests
            if any(len(links[me.rank, dest]) == 2 for dest in step.dests):
                return False
            is_lent = step.may_lend and step.region.buffer != SCRATCH
            chunk = step.region, me.read(step.region), set(me.heard), is_lent
            for dest in step.dests:
                links[me.rank, dest].append(chunk)
            return True
        if isinstance(step, Copy):
            values = me.read(step.region)
        else:
            operands = [step.source] if isinstance(step, Recv) else step.operands
            if not all(links[each, me.rank] for each in operands if isinstance(each, int)):
                return False
            assert all(isinstance(x, int) or x.dtype == step.target.dtype for x in operands)
            terms = [
                receive(me, each, step.target) if isinstance(each, int) else me.read(each)
                for each in operands
            ]
            mark = (DIVIDED,) * (isinstance(step, Reduce) and step.finish)
            values = [sum(each, ()) + mark for each in zip(*terms, strict=True)]
        array, where = me.place(step.target)
        assert len(values) == step.target.length
        array[where] = values
        return True

    while any(me.steps for me in ranks):
        before = sum(len(me.steps) for me in ranks)
        for me in ranks:
            while me.steps and take(me, me.steps[0]):
                me.steps.popleft()
        assert sum(len(me.steps) for me in ranks) < before, "a deadlock"
    assert not any(links.values()), "a chunk is never received"
    assert not hears_all or all(len(me.heard) == len(ranks) for me in ranks), "one is not heard"


def inputs(rank, length):
    return [((rank, index),) for index in range(length)]


def assert_combines(result, ranks, *, start=0, in_order=False, divided=True):
    for index, element in enumerate(result, start):
        expected = (*((rank, index) for rank in ranks), *[DIVIDED] * divided)
        assert Counter(element) == Counter(expected)
        assert not divided or element[-1] == DIVIDED
        assert not in_order or element == expected


def networks(size):
    yield Network((0,) * size, shares_memory=True)
    yield Network(tuple(rank % 3 if rank < 7 else 0 for rank in range(size)))
    yield Network(tuple(rank // 2 for rank in range(size)))
    for topology in ("hypercube", "k_regular:3"):
        yield Network(tuple(range(size)), build_graph(topology, size))


def operator(size, *, commutes=True):
    mean = resolve_reduction("mean", np.dtype("f4"), size)
    return attrs.evolve(mean, accumulator=FULL, commutes=commutes)


def lengths(size):
    if size <= 9:
        return [0, 1, 2, 7, 4 * size + 1, 12 * size + 3]
    return [1, 7, 2 * size + 1] if size in SAMPLES else [size + 1]


@pytest.mark.parametrize("size", SIZES)
def test_every_all_reduce_gives_all_ranks_one_combination_of_all_inputs(size):
    flat, shape = Network((0,) * size), (2**24,)
    plans = [table.make_plan(np.dtype("f4"), (1,), "mean", name, flat) for name in table.ALGORITHMS]
    for network in networks(size):
        for each in ((1,), (2**15,), shape)[:: 1 if size <= 9 else 2]:
            plans.append(table.make_plan(np.dtype("f4"), each, "mean", "auto", network))
    for turn, plan in enumerate(plans):
        for case, length in enumerate(lengths(size), turn):
            dtype, in_place = [FULL, HALF][case % 2], case // 2 % 2
            wide = attrs.evolve(plan, dtype=dtype, length=length, reduction=operator(size))
            sources = [inputs(rank, length) for rank in range(size)]
            results = sources if in_place else [[None] * length for _ in sources]
            schedules = [table.all_reduce_schedule(wide, rank) for rank in range(size)]
            play(schedules, list(zip(sources, results, strict=True)))
            is_ordered = plan.algorithm is table.ALGORITHMS["ordered"]
            assert_combines(results[0], range(size), in_order=is_ordered, divided=size > 1)
            assert results == [results[0]] * size


@pytest.mark.parametrize("size", SIZES)
def test_barrier_broadcast_and_reduce_reach_every_rank_from_any_root(size):
    ranks = range(size)
    play([barrier.vote_schedule(size, rank) for rank in ranks], [[inputs(r, 1)] for r in ranks])
    for network in networks(size):
        play([barrier.barrier_schedule(network, rank) for rank in ranks], [[]] * size)
        for case, length in enumerate(lengths(size)):
            root, dtype = 5 * case % size, [FULL, HALF][case % 2]
            arrays = [inputs(root, length) if r == root else [None] * length for r in ranks]
            play(
                [
                    broadcast.broadcast_schedule(network, r, root, length, dtype, True)
                    for r in ranks
                ],
                [[each] for each in arrays],
            )
            assert arrays == [inputs(root, length)] * size

            op, result = operator(size, commutes=case % 4 != 2), [None] * length
            play(
                [reduce.reduce_schedule(network, r, root, length, dtype, op) for r in ranks],
                [[inputs(r, length), *[result] * (r == root)] for r in ranks],
            )
            assert_combines(result, ranks, in_order=not op.commutes)


@pytest.mark.parametrize("size", SIZES)
def test_scans_and_reduce_scatter_combine_in_the_order_of_the_ranks(size):
    ranks, op, network = range(size), operator(2), Network((0,) * size)
    for case, length in enumerate([0, 1, 4, 5, 11] * 2):
        dtype = [FULL, HALF][case % 2]
        for inclusive in (True, False):
            results = [[None] * length for _ in ranks]
            play(
                [scan.scan_schedule(network, r, length, dtype, op, inclusive) for r in ranks],
                [[inputs(r, length), results[r]] for r in ranks],
            )
            for rank in ranks[not inclusive :]:
                assert_combines(results[rank], range(rank + inclusive), in_order=True)
    for length in lengths(size):
        cuts = tuple(length * rank // size for rank in range(size + 1))
        results = [[None] * (cuts[r + 1] - cuts[r]) for r in ranks]
        play(
            [reduce.reduce_scatter_schedule(r, cuts, FULL, op) for r in ranks],
            [[inputs(r, length), results[r]] for r in ranks],
        )
        for rank in ranks:
            assert_combines(results[rank], ranks, start=cuts[rank], in_order=True)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [FULL, np.dtype("u1")], ids=["many chunks", "one chunk"])
def test_gathers_and_scatters_put_every_part_in_its_place(size, dtype):
    """Their layouts go first, and it is in those that the ranks hear from all."""
    ranks, root = range(size), size // 3
    counts = tuple(5 * rank % 11 for rank in ranks)
    parts = [inputs(rank, counts[rank]) for rank in ranks]

    def only(rank):
        return [list(parts[r]) if r == rank else [None] * counts[r] for r in ranks]

    for network in networks(size):
        arrays = [only(rank) for rank in ranks]
        play([gather.all_gather_schedule(network, r, counts, dtype) for r in ranks], arrays)
        assert arrays == [parts] * size
        rows = [[[(r,) if r == rank else None for r in ranks]] for rank in ranks]
        play([gather.rows_schedule(network, r, 1, dtype) for r in ranks], rows)
        assert rows == [[[(r,) for r in ranks]]] * size

    arrays = [only(root) if rank == root else [parts[rank]] for rank in ranks]
    play([gather.gather_schedule(r, root, counts, dtype) for r in ranks], arrays, hears_all=False)
    assert arrays[root] == parts

    described = tuple((count, dtype) for count in counts)
    arrays = [parts if rank == root else [[None] * counts[rank]] for rank in ranks]
    play([scatter.scatter_schedule(r, root, described) for r in ranks], arrays, hears_all=False)
    assert all(arrays[rank] == [parts[rank]] for rank in ranks if rank != root)

    below = [[x for r in binomial_subtree(rank, size, root) for x in parts[r]] for rank in ranks]
    arrays = [[below[r] if r == root else [None] * len(below[r])] for r in ranks]
    play([scatter.scatter_down_schedule(r, root, counts) for r in ranks], arrays, hears_all=False)
    assert [each for (each,) in arrays] == below

    arrays = [[[((r, to),)] * counts[to] for to in ranks] for r in ranks]
    arrays = [arrays[r] + [[None] * counts[r] for _ in ranks] for r in ranks]
    play([scatter.all_to_all_schedule(r, described, (described[r],) * size) for r in ranks], arrays)
    assert all(arrays[r][size + s] == arrays[s][r] for r in ranks for s in ranks if r != s)

    arrays = [[[(r, to) for to in ranks], [(r, r)] * size] for r in ranks]
    play([scatter.transpose_schedule(r, size, 1, dtype) for r in ranks], arrays)
    assert all(arrays[r][1] == [(s, r) for s in ranks] for r in ranks)


X = Region(0, 0, 1, FULL)


@pytest.mark.parametrize(
    ("steps", "complaint"),
    [
        (lambda other: [Recv(X, other), Send(X, (other,))], "a deadlock"),
        (lambda other: [Send(X, (other,))] * 3 + [Recv(X, other)] * 3, "a deadlock"),
        (lambda other: [Send(X, (other,))], "never received"),
        (lambda other: [Send(X, (other,)) if other else Recv(X, other)], "not heard"),
        (lambda other: [Send(X, (other,), may_lend=True), Reduce(X, (X, other))], "overwritten"),
    ],
)
def test_the_check_finds_a_faulty_schedule(steps, complaint):
    with pytest.raises(AssertionError, match=complaint):
        play([Schedule(steps(1)), Schedule(steps(0))], [[inputs(0, 1)], [inputs(1, 1)]])
