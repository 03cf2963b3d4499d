import collections
import os
import threading

import numpy as np
import pytest
import trio

from nexus_elastic.training import CachedDataset, Cadence, Sync, TrainingError, open_worker
from nexus_elastic.training._data.order import permutation
from nexus_trio.testing import open_simulation
from support.lazy import torch
from support.models import SGD, Model, fit, order, succeeded

Pair = collections.namedtuple("Pair", "x name")


async def batches(dataset, **options):
    seen, model = [], Model(w=0.0)
    await fit(model, SGD(model), dataset, lambda _, data: seen.append(data) or 0, **options)
    return seen


class Rows:
    def __init__(self, size):
        self.size, self.reads = size, []

    def __len__(self):
        return self.size

    def get_batch(self, indices):
        self.reads += indices
        return {"x": np.outer(indices, np.ones(100)), "names": [str(each) for each in indices]}


async def test_samples_are_stacked_in_their_own_structure_or_as_collate_fn_says():
    dataset = [{"pair": Pair(np.full(2, n), str(n)), "y": n / 2} for n in range(3)]
    (batch,) = await batches(dataset)
    indices = order(0, 0, 3)
    assert batch["pair"].x.tolist() == [[n, n] for n in indices]
    assert (batch["pair"].name, batch["y"].tolist()) == (
        [*map(str, indices)],
        [n / 2 for n in indices],
    )
    assert await batches("abc", collate_fn="".join) == ["".join("abc"[n] for n in indices)]


async def test_get_batch_is_called_once_for_each_batch():
    rows = Rows(5)
    seen = await batches(rows, batch_size=2, epochs=2, seed=3)
    assert rows.reads == order(3, 0, 5) + order(3, 1, 5)
    assert [len(each["x"]) for each in seen] == [2, 2, 1] * 2


async def test_so_it_is_for_a_subclass_of_pytorchs_dataset_with_a_transform():
    rows = type("Rows", (Rows, torch.utils.data.Dataset), {})(3)
    assert sorted(*await batches(rows, transform=lambda row, _: row["names"])) == ["0", "1", "2"]


def test_the_order_of_samples_never_changes():
    """A checkpoint's position means nothing without it."""
    assert permutation(2**40 + 7, 3, 8).tolist() == [1, 2, 5, 4, 6, 7, 3, 0]


async def test_a_transform_is_seeded_by_sample_repeat_epoch_and_seed_and_by_nothing_else():
    def transform(sample, rng):
        return sample["x"][0], rng.random()

    async def draws(ranks, **options):
        options |= {"augment": 3, "epochs": 2, "transform": transform}
        async with open_simulation() as sim:
            results = succeeded(await sim.run(ranks, lambda: batches(Rows(4), **options)))
        return sorted(pair for seen in results for data in seen for pair in zip(*data, strict=True))

    one = await draws(1, batch_size=5)
    assert [index for index, _ in one] == sorted([0, 1, 2, 3] * 6) and len(set(one)) == 24
    assert await draws(3, batch_size=2, policy=Cadence()) == one
    assert set(await draws(1, seed=1)).isdisjoint(one)


@pytest.mark.parametrize("policy", [Sync(), Sync(3), Cadence()], ids=repr)
async def test_the_next_batch_loads_while_the_program_blocks_its_loop(policy):
    loaded = [threading.Event() for _ in range(6)]
    first, second = order(0, 0, 6)[:2]

    class Watched(list):
        def __getitem__(self, index):
            assert threading.current_thread() is not threading.main_thread()
            loaded[index].set()
            return index

    model = Model(w=0.0)
    async with open_worker(model, SGD(model), Watched(range(6)), batch_size=1, policy=policy) as w:
        await w.next_plan()
        assert (await w.next_batch()).indices == [first]
        assert loaded[second].wait(60)
    assert not [each for each in threading.enumerate() if "prefetch" in each.name]


@pytest.mark.parametrize("prefetch", [0, 2])
async def test_a_datasets_error_comes_out_at_its_own_batch(prefetch):
    class Broken(list):
        def __getitem__(self, index):
            if index == order(0, 0, 6)[2]:
                raise KeyError("unreadable")
            return index

    steps = []
    with pytest.raises(TrainingError, match="KeyError: 'unreadable'"):
        await batches(
            Broken(range(6)), batch_size=1, prefetch=prefetch, after=lambda *_: steps.append(0)
        )
    assert len(steps) == 2


async def test_a_simulation_has_no_threads_and_so_repeats():
    digests = set()
    for _ in range(2):
        options = {"batch_size": 2, "evaluate": lambda model: 1, "policy": Cadence(2)}
        async with open_simulation(3) as sim:
            sim.crash(1, after_frames=20)
            await sim.run(3, lambda o=options: batches(range(30), **o))
        digests.add(sim.digest)
    assert len(digests) == 1


@pytest.mark.parametrize(("spills", "rereads"), [(False, 6), (True, 0)])
async def test_a_cache_holds_what_fits_and_may_spill_the_rest(tmp_path, spills, rereads):
    rows = Rows(10)
    cached = CachedDataset(rows, max_bytes=5000, spill_dir=tmp_path if spills else None)
    seen = await batches(cached, batch_size=10, epochs=2)
    assert len(rows.reads) == 10 + rereads and not os.listdir(tmp_path)
    for epoch, batch in enumerate(seen):
        np.testing.assert_equal(batch, rows.get_batch(order(0, epoch, 10)))


@pytest.mark.parametrize("max_bytes", [0, 10_000])
def test_changing_a_sample_leaves_the_cache_alone(tmp_path, max_bytes):
    cached = CachedDataset([np.zeros(2)], max_bytes=max_bytes, spill_dir=tmp_path)
    for _ in range(3):
        sample = cached[-1]
        assert sample.tolist() == [0, 0]
        sample += 1
    assert len(list(cached)) == 1


def test_a_cache_that_cannot_spill_reads_again(tmp_path, monkeypatch, caplog):
    cached = CachedDataset(["a", "b"], max_bytes=0, spill_dir=tmp_path)
    monkeypatch.setattr(os, "pwrite", lambda *_: 1)
    assert [cached[0], cached[1], cached[0]] == ["a", "b", "a"]
    assert caplog.text.count("spills no more") == 1


def test_a_sample_that_cannot_be_cached_is_named():
    with pytest.raises(TypeError, match="sample 0 cannot be cached"):
        CachedDataset([trio])[0]
