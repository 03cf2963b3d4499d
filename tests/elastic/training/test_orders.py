"""The order of an epoch: a table, a cipher, or the program's own."""

import itertools
import tracemalloc
from functools import partial

import numpy as np
import pytest

from nexus_elastic.training import CachedDataset, Cadence, Sync
from nexus_elastic.training._data.order import Cipher
from nexus_trio import ConfigError
from support.lazy import torch
from support.models import SGD, Model, failed, fit, simulate, stop_at, succeeded


async def indices(dataset, seen=None, **options):
    seen, model = [] if seen is None else seen, Model(w=0.0)
    await fit(model, SGD(model), dataset, lambda _, x: seen.extend(x.tolist()) or 0, **options)
    return seen


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4097])
def test_the_cipher_is_a_permutation(size):
    assert sorted(Cipher(0, 0, size)[np.arange(size)]) == list(range(size))


def test_it_never_changes():
    """A checkpoint's position means nothing without it."""
    assert Cipher(2**40 + 7, 3, 10**9)[np.array([0, 1, 10**9 - 1])].tolist() == [
        337977050,
        726707200,
        634781812,
    ]


def test_it_mixes_as_a_shuffle_does():
    size = 5_000_000
    first, second = (Cipher(0, epoch, size)[np.arange(100_000)] for epoch in (0, 1))
    for other in (np.arange(100_000), np.roll(first, 1), second):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.015
    counts = np.bincount(first * 100 // size), np.bincount(first % 100)
    assert np.min(counts) > 850 and np.max(counts) < 1150


@pytest.mark.parametrize(
    "wrap", [range, lambda n: CachedDataset(range(n))], ids=["plain", "cached"]
)
async def test_a_billion_samples_take_no_more_memory_than_a_few(tmp_path, wrap):
    await indices(wrap(10), save_path=tmp_path / "first")  # It imports what it needs.
    tracemalloc.start()
    try:
        seen = await indices(wrap(10**9), max_steps=3, save_path=tmp_path)
        await indices(wrap(10**9), seen, max_steps=5, save_path=tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    assert seen == await indices(range(10**9), max_steps=5) and len(set(seen)) == 160


def weighted(epoch, rng):
    return rng.choice(10, 12, p=np.arange(10) / 45)


@pytest.mark.parametrize("policy", [Sync(4), Cadence(2)], ids=repr)
async def test_an_order_of_ones_own_is_followed_through_a_resume_on_other_ranks(tmp_path, policy):
    seen, options = [], {"order": weighted, "epochs": 3, "batch_size": 2, "policy": policy}
    for ranks, after in ((2, stop_at(2)), (3, None)):
        main = partial(indices, range(10), seen, after=after, save_path=tmp_path, **options)
        succeeded(await simulate(ranks, main))
    expected = [weighted(epoch, np.random.default_rng([epoch, 0])) for epoch in range(3)]
    assert sorted(seen) == sorted(itertools.chain(*expected))


async def test_length_buckets_stay_together(sim):
    lengths, batches = np.random.default_rng(0).permutation(np.arange(48) // 8), []

    def buckets(epoch, rng):
        return rng.permutation(np.argsort(lengths).reshape(-1, 4)).reshape(-1)

    def main():
        model, options = Model(w=0.0), {"batch_size": 4, "order": buckets}
        return fit(model, SGD(model), lengths, lambda _, x: batches.append(set(x)) or 0, **options)

    succeeded(await sim.run(3, main))
    assert [len(each) for each in batches] == [1] * 12


async def test_a_sampler_of_pytorch_gives_one_order_on_all_ranks_and_a_new_one_each_epoch(sim):
    def main():
        sampler = torch.utils.data.WeightedRandomSampler([0, 1, 1, 1, 0], 20)
        return indices(range(5), order=sampler, epochs=2, batch_size=10)

    first, second = succeeded(await sim.run(2, main))
    assert set(first + second) == {1, 2, 3} and first[:10] != first[10:]


async def test_orders_that_differ_by_rank_are_refused(sim):
    samplers = (torch.utils.data.DistributedSampler(range(8), 2, rank) for rank in range(2))
    results = await sim.run(2, lambda: indices(range(8), order=next(samplers), batch_size=1))
    failed(results, ConfigError, "the order of the samples differs between rank 0")


async def test_so_is_one_that_has_changed_in_the_middle_of_an_epoch(tmp_path):
    options = {"batch_size": 1, "save_path": tmp_path}
    await indices(range(3), order=[2, 1, 0], after=stop_at(1), **options)
    with pytest.raises(ConfigError, match="is not the one with which that epoch has begun"):
        await indices(range(3), order=[1, 2, 0], **options)
    assert await indices(range(3), order=[2, 1, 0], **options) == [1, 0]


@pytest.mark.parametrize(
    ("order", "error", "words"),
    [
        (5, TypeError, "order must be a sampler"),
        ([], ValueError, "is empty"),
        ([[0, 1], [2]], TypeError, "Join any batches into one list"),
        ([0.5], TypeError, "one integer for each sample"),
        ([0, 3], ValueError, "the index 3, but the dataset has 3"),
        ([-1], ValueError, "the index -1"),
        (lambda epoch, rng: [0] * (1 + epoch), ValueError, "2 indices in epoch 1, but had 1"),
    ],
)
async def test_a_bad_order_is_named(order, error, words):
    with pytest.raises(error, match=words):
        await indices(range(3), order=order, epochs=2)


@pytest.mark.parametrize("step", [3, 4, 6])
async def test_a_sampler_with_a_generator_of_its_own_resumes_where_it_was(tmp_path, step):
    def run(**options):
        sampler = torch.utils.data.RandomSampler(
            range(4), generator=torch.Generator().manual_seed(3)
        )
        return indices(range(4), order=sampler, batch_size=1, epochs=3, **options)

    first = await run(save_path=tmp_path, after=stop_at(step))
    assert first + await run(save_path=tmp_path) == await run()


async def test_an_order_that_no_resume_could_follow_is_refused_at_once():
    own = np.random.default_rng(0)
    with pytest.raises(ValueError, match="two orders for one epoch"):
        await indices(range(99), order=lambda epoch, rng: own.permutation(99))
