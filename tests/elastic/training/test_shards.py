"""Streams. As in test_exactly_once.py, the weights show which samples have counted."""

import itertools
from collections import Counter
from functools import partial

import numpy as np
import pytest

from nexus_elastic.training import (
    Async,
    Cadence,
    Shards,
    Sync,
    TrainingError,
    Validation,
    open_worker,
)
from nexus_trio import ConfigError
from nexus_trio.testing import Crashed
from support.lazy import torch
from support.models import SGD, Model, failed, fit, simulate, stop_at, succeeded

LENGTHS = [7, 0, 12, 1, 20, 5]
PARTS = [
    range(stop - n, stop) for n, stop in zip(LENGTHS, itertools.accumulate(LENGTHS), strict=True)
]
POLICIES = [Sync(), Sync(9), Sync(7), Cadence(2), Async(anchor=2)]


def fit_stream(batches, shards=None, **options):
    """Each batch moves a weight of its own."""

    def note(model, data):
        model.grads["slots"][len(batches)] = -1
        batches.append(data.tolist())
        return 0

    model = Model(slots=np.zeros(300))
    shards = shards or Shards(PARTS, iter, shuffle=8)
    return fit(model, SGD(model), shards, note, **{"batch_size": 3} | options)


def counted(batches, state):
    return Counter(n for slot in np.flatnonzero(state.params["slots"]) for n in batches[slot])


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["unknown", "given"])
@pytest.mark.parametrize("death", [1.5, 4.5, 5.5])
async def test_each_sample_counts_once_through_a_death_a_join_and_a_resume(
    tmp_path, policy, lengths, death
):
    def plan(sim):
        sim.crash(0, at=death)
        sim.join(at=2.2)

    def stop(worker, _):
        if worker.steps >= 9:
            worker.request_stop()

    batches, shards = [], Shards(PARTS, iter, shuffle=8, lengths=lengths)
    options = {"epochs": 4, "policy": policy, "pause": lambda _: 1, "save_path": tmp_path}
    crashed, *states = await simulate(
        3, partial(fit_stream, batches, shards, after=stop, **options), plan
    )
    assert isinstance(crashed, Crashed) and not succeeded(states)[0].complete
    (state, _) = succeeded(await simulate(2, partial(fit_stream, batches, shards, **options)))
    assert counted(batches, state) == dict.fromkeys(range(45), 4) and state.samples == 180


async def test_the_order_is_new_in_each_epoch_and_the_same_on_any_number_of_ranks():
    async def updates(ranks, **options):
        batches, seen = [], []

        def note(worker, update):
            if worker.comm.rank == 0:
                seen.append(sorted(itertools.chain(*batches[len(done) :])))
                done[:] = batches

        done, options = [], {"epochs": 2, "policy": Sync(6), "on_update": note} | options
        succeeded(await simulate(ranks, partial(fit_stream, batches, pause=lambda _: 1, **options)))
        return seen

    alone = await updates(1)
    assert alone == await updates(3) and alone[:8] != alone[8:] != (await updates(1, seed=1))[8:]
    assert [len(each) for each in alone] == ([6] * 7 + [3]) * 2
    in_order = await updates(2, shards=Shards(PARTS, iter, shuffle=0))
    assert list(itertools.chain(*in_order)) == list(range(45)) * 2


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
async def test_an_endless_stream_ends_at_max_steps(sim, policy):
    batches, shards = [], Shards([0], itertools.count, shuffle=0)
    results = await sim.run(3, partial(fit_stream, batches, shards, max_steps=5, policy=policy))
    samples = 35 if policy == Sync(7) else 45
    assert counted(batches, succeeded(results)[0]) == dict.fromkeys(range(samples), 1)
    assert results[0].complete


@pytest.mark.parametrize("policy", [Sync(), Sync(6), Cadence(2), Async(anchor=2)], ids=repr)
async def test_drop_last_needs_no_length(sim, policy):
    options = {"epochs": 2, "policy": policy, "drop_last": True}
    results = await sim.run(2, partial(fit_stream, batches := [], **options))
    assert {len(each) for each in batches} == {3}
    # In the first epoch, a whole batch past the last step may have been trained on already.
    assert succeeded(results)[0].samples in ((84,) if policy == Sync(6) else (84, 87))
    assert counted(batches, results[0]).total() in (results[0].samples, 87)


async def test_a_resume_does_not_read_the_shards_that_are_done(tmp_path):
    opened = []
    shards = Shards(range(10), lambda n: opened.append(n) or range(1000), shuffle=0)
    options = {"batch_size": 500, "save_path": tmp_path, "prefetch": 0}
    await fit_stream([], shards, after=stop_at(13), **options)
    assert opened[20:] == list(range(7))  # First it looks at one sample of each.
    opened.clear()
    assert (await fit_stream([], shards, **options)).samples == 10_000
    assert opened[20:] == [6, 7, 8, 9]


async def test_what_is_not_known_is_none():
    async with open_worker(model := Model(w=0.0), SGD(model), Shards(PARTS, iter), epochs=2) as w:
        sizes = []
        while plan := await w.next_plan():
            sizes.append(plan.size)
            while await w.next_batch():
                await w.step(0)
    assert (sizes, w.total_steps) == ([None, 45], None)
    with pytest.raises(ValueError, match="pass max_steps, or their lengths"):
        await fit_stream([], scheduler=lambda total: None)


async def test_an_iterable_dataset_is_told_how_to_become_a_shard():
    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

    with pytest.raises(TypeError, match=r"pass Shards\(\[dataset\], iter\)"):
        await fit_stream([], Numbers())
    assert (await fit_stream([], Shards([Numbers()], iter))).samples == 5


def cut_short(name):
    yield from range(4)
    raise EOFError("the archive is cut short")


@pytest.mark.parametrize(
    ("shards", "words"),
    [
        (
            lambda: Shards(["a.tar"], cut_short),
            "archive is cut short in the shard 'a.tar', after 4",
        ),
        (lambda: Shards([iter(range(4))], iter), "has 0 samples, but should have 4"),
        (lambda: Shards([range(4)], iter, lengths=[3]), "has over 3 samples, but should have 3"),
        (lambda: Shards([range(4)], iter, lengths=[5]), "has 4 samples, but should have 5"),
    ],
)
async def test_a_shard_that_cannot_be_read_or_read_again_is_named(shards, words):
    with pytest.raises(TrainingError, match=words):
        await fit_stream([], shards(), epochs=2)


async def test_so_is_a_sample_that_the_transform_refuses(sim):
    shards = Shards(["abc", "de!"], iter)
    transform = lambda sample, rng: "abcde".index(sample)  # noqa: E731
    results = await sim.run(2, partial(fit_stream, [], shards, transform=transform))
    failed(results, TrainingError, r"samples \[2\] of the shard 'de!' cannot be read")


async def test_ranks_whose_shards_end_differently_are_refused(sim):
    each = (Shards([range(size)], iter, shuffle=0) for size in (12, 11))
    results = await sim.run(2, lambda: fit_stream([], next(each), epochs=2))
    failed(results, ConfigError, "the shards have 1[12] samples on rank")


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Shards("train-*.txt", open), TypeError, "must be a list"),
        (lambda: Shards({"a", "b"}, open), TypeError, "in one order on all ranks"),
        (lambda: Shards([], open), ValueError, "there are no shards"),
        (lambda: Shards(["a"], open, lengths=[1, 2]), ValueError, "one for each shard"),
        (lambda: Shards([[]], iter), ValueError, "the dataset is empty"),
    ],
)
async def test_bad_shards_are_refused(make, error, words):
    with pytest.raises(error, match=words):
        await fit_stream([], make())


async def test_a_read_that_shuffles_by_itself_is_refused(sim):
    results = await sim.run(2, partial(fit_stream, [], Shards([8], np.random.permutation)))
    failed(results, TrainingError, "`read` draws random numbers")


async def test_a_validation_does_not_make_it_read_a_shard_again():
    opened = []
    shards = Shards([0], lambda start: opened.append(start) or itertools.count(), shuffle=16)
    await fit_stream([], shards, max_steps=40, validation=Validation([0], lambda *_: 0, every=3))
    assert opened == [0]


def test_in_workers_a_stream_neither_splits_itself_nor_begins_again(processes):
    async def main():
        import torch

        from nexus_elastic.training import Shards, Validation, train

        class Splitting(torch.utils.data.IterableDataset):
            def __iter__(self):
                print("opened", flush=True)
                info = torch.utils.data.get_worker_info()
                return iter(range(64)[info.id :: info.num_workers] if info else range(64))

        model, options = torch.nn.Embedding(64, 1), {"batch_size": 4, "num_workers": 2}
        options["validation"] = Validation([0], lambda *_: 0, every=4)
        optimizer, shards = torch.optim.SGD(model.parameters()), Shards([Splitting()], iter)
        state = await train(model, optimizer, shards, lambda m, x: m(x).mean(), **options)
        assert state.samples == 64

    assert processes.check(1, main).stdout.count("opened") <= 2


async def test_a_look_at_a_shard_that_can_be_read_only_once_costs_no_sample_in_silence(tmp_path):
    with pytest.raises(ValueError, match="can be read only once"):
        await fit_stream([], Shards([iter(range(4))], iter), save_path=tmp_path)
