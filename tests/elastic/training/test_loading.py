"""Neither prefetching, nor worker processes, nor a pool changes a result."""

import dataclasses
import os
import re
import signal
import threading

import numpy as np
import pytest

from nexus_elastic.training import (
    CachedDataset,
    SamplePool,
    TrainingError,
    Validation,
    open_worker,
    train,
)
from support import wait_until
from support.lazy import nn, torch
from support.models import SGD, Model, fit, order
from support.processes import is_running
from support.torch_models import OPTIMIZERS, network, samples, squared_error


class Moody:
    """Its samples show its `mood`."""

    def __init__(self):
        self.mood, self.reads, self.buffer = 0, 0, np.zeros((4, 2))

    def __len__(self):
        return 16

    def get_batch(self, indices):
        self.buffer[:] = [(index, self.mood) for index in indices]
        self.reads += 1
        return self.buffer


def read_ahead():
    """Wait until the thread has nothing left to do."""
    (thread,) = [each for each in threading.enumerate() if "prefetch" in each.name]
    executor = thread._args[0]()
    executor.submit(int).result()


@pytest.mark.parametrize("wrapped", [False, True])
async def test_each_batch_is_as_the_dataset_was_when_the_program_asked_for_it(wrapped):
    class Wrapper:
        def __init__(self, dataset):
            self.dataset, self.get_batch = dataset, dataset.get_batch

        def __len__(self):
            return 16

    dataset, model, seen = Moody(), Model(w=0.0), []
    given = Wrapper(dataset) if wrapped else dataset
    async with open_worker(model, SGD(model), given, batch_size=4, epochs=3) as worker:
        while plan := await worker.next_plan():
            assert dataset.reads == [0, 4, 10][plan.epoch]  # In epoch 1 two are loaded in vain.
            dataset.mood = 10 * plan.epoch
            while batch := await worker.next_batch():
                read_ahead()
                assert batch.data.tolist() == [[index, dataset.mood] for index in batch.indices]
                seen += batch.indices
                await worker.step(0)
                dataset.mood += worker.steps == 6
    assert seen == order(0, 0, 16) + order(0, 1, 16) + order(0, 2, 16)


async def test_nothing_is_read_for_training_while_evaluate_or_a_validation_has_switched_it():
    dataset, model, moods = Moody(), Model(w=0.0), set()

    def switch(*_):
        dataset.mood, reads = 1, dataset.reads
        read_ahead()
        dataset.mood = 0
        return dataset.reads - reads

    options = {"evaluate": switch, "validation": Validation([0], switch, every=1)}
    state = await fit(
        *(model, SGD(model), dataset, lambda _, data: moods.update(data[:, 1]) or 0),
        batch_size=4,
        epochs=2,
        **options,
    )
    assert moods == {0} and state.evaluations == {0: 0, 1: 0}
    assert [each.metrics for each in state.validations] == [{"loss": 0}] * 8


async def test_a_collate_fn_may_use_its_buffer_again_and_be_changed_by_the_program():
    @dataclasses.dataclass(frozen=True)
    class Pair:
        x: np.ndarray
        mood: int

    def collate(samples):
        buffer[:] = samples
        return {"pair": Pair(buffer, collate.mood)}

    buffer, model, collate.mood = np.zeros(2), Model(w=0.0), 0

    async with open_worker(model, SGD(model), range(8), batch_size=2, collate_fn=collate) as worker:
        await worker.next_plan()
        while batch := await worker.next_batch():
            read_ahead()
            pair = batch.data["pair"]
            assert (pair.x.tolist(), pair.mood) == (batch.indices, collate.mood)
            await worker.step(0)
            collate.mood += worker.steps == 2


def test_every_way_of_loading_gives_the_same_bits_with_noise_and_dropout(processes):
    async def main():
        import random

        import torch

        from nexus_elastic.training import Shards, Sync, Validation, train
        from support.models import SGD, linear, points
        from support.models import squared_error as numpy_loss
        from support.torch_models import OPTIMIZERS, samples, squared_error, stateful_network

        def jitter(sample, rng=None):
            return sample[0] + random.random() + np.random.rand() + torch.rand(()).item(), sample[1]

        class Noisy(list):
            def __init__(self, rows):
                super().__init__(rows)
                self.rng = np.random.default_rng(0)

            def __getitem__(self, index):
                x, y = jitter(super().__getitem__(index))
                return x + self.rng.random(), y

        async def run(library, kind, **options):
            random.seed(0), np.random.seed(0), torch.manual_seed(0)
            if library == "torch":
                optimizer = OPTIMIZERS["adam"](model := stateful_network())
                rows, loss = samples(30), squared_error
            else:
                optimizer, rows, loss = SGD(model := linear()), points(30), numpy_loss
            options |= {"batch_size": 3, "epochs": 2, "policy": Sync(10)}
            if kind == "shards":
                options |= {"transform": jitter}
            dataset = Shards([rows[:9], rows[9:]], iter) if kind == "shards" else Noisy(rows)
            state = await train(
                model, optimizer, dataset, loss, validation=Validation(dataset, loss), **options
            )
            return state.params, [each.metrics for each in state.validations]

        for case in [("torch", "indexed"), ("torch", "shards"), ("numpy", "indexed")]:
            expected = await run(*case, prefetch=0)
            for options in ({}, {"num_workers": 2}):
                torch.testing.assert_close(await run(*case, **options), expected, rtol=0, atol=0)

    job = processes.check(2, main)
    assert "the dataset draws from a global random generator" in job.stderr


async def with_workers(library, fault):
    import psutil
    import torch

    from nexus_elastic.training import open_worker
    from support.models import SGD, Model

    class Where:
        mood = 0

        def __len__(self):
            return 12

        def __getitem__(self, index):
            assert os.getpid() != parent
            assert (torch.utils.data.get_worker_info() is not None) == (library == "torch")
            if fault == "unreadable" and index == 5:
                raise OSError("5.png is cut short")
            if fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            # A bare pid would be a difference between the ranks' datasets, and this is noise.
            pid = os.getpid() + int.from_bytes(os.urandom(3)) / 2**24
            return (lambda: 0) if fault == "unpicklable" else (pid, self.mood)

    parent, dataset, pids = os.getpid(), Where(), set()
    model = torch.nn.Linear(1, 1) if library == "torch" else Model(w=0.0)
    optimizer = torch.optim.SGD(model.parameters()) if library == "torch" else SGD(model)
    options = {"batch_size": 1, "epochs": 2, "num_workers": 2, "collate_fn": list}
    options["save_path"] = "saved" if fault == "preempted" else None
    async with open_worker(model, optimizer, dataset, **options) as worker:
        while plan := await worker.next_plan():
            dataset.mood = plan.epoch
            while batch := await worker.next_batch():
                ((pid, mood),) = batch.data
                assert mood == dataset.mood
                pids.add(int(pid))
                if fault == "preempted":  # As Slurm signals every process.
                    for each in (*psutil.Process().children(), psutil.Process()):
                        each.terminate()
                if fault == "killed":
                    print(*(each.pid for each in psutil.Process().children()), flush=True)
                    os.kill(parent, signal.SIGKILL)
                await worker.step(0, weight=0)
                dataset.mood += 5 * (worker.steps == 3)
    assert len(pids) >= 3 and not psutil.Process().children()


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_workers_do_all_the_reading_and_see_each_change(processes, library):
    processes.check(2, with_workers, library, None)


@pytest.mark.parametrize("library", ["torch", "numpy"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("unreadable", "sample 5 cannot be read: OSError: 5.png is cut short"),
        ("crash", "exited unexpectedly|terminated abruptly"),
        ("unpicklable", "Can't (pickle|get) local object"),
    ],
)
def test_a_workers_trouble_is_raised_and_is_no_hang(processes, library, fault, words):
    job = processes.job(1, with_workers, library, fault)
    assert job.returncode == 1 and re.search(words, job.stderr), job.stderr


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_a_signal_that_kills_them_too_is_a_preemption_and_no_crash(processes, library):
    job = processes.job(1, with_workers, library, "preempted")
    assert job.returncode == 143 and "Traceback" not in job.stderr, job.stderr


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_they_end_when_their_rank_is_killed(processes, library):
    rank = processes.start(processes.script(with_workers, library, "killed"))
    pids = list(map(int, rank.stdout.readline().split()))
    assert len(pids) == 2
    wait_until(lambda: not any(map(is_running, pids)), 100)


# Pools


class Counted(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


@pytest.mark.parametrize("transform", [None, lambda sample, rng: [sample[0].mul_(2), sample[1]]])
async def test_a_pool_reads_each_sample_once_and_trains_as_its_dataset_does(transform):
    async def run(dataset, transform):
        model, options = network(), {"batch_size": 50, "epochs": 2, "transform": transform}
        options["validation"] = Validation(dataset, squared_error)
        state = await train(model, OPTIMIZERS["adam"](model), dataset, squared_error, **options)
        return state.params, state.best.metrics

    pool = SamplePool(dataset := Counted(samples(300)))
    expected = await run(samples(300), transform and (lambda x, rng: [x[0] * 2, x[1]]))
    for _ in range(2):
        torch.testing.assert_close(await run(pool, transform), expected, rtol=0, atol=0)
    assert dataset.reads == 300


def test_it_lies_on_the_models_device():
    """The meta device stands in for a GPU."""
    from nexus_elastic.training._models.torch_model import TorchModel

    pool = SamplePool([{"x": np.ones(2), "y": 1}] * 3)
    pool._fill(TorchModel(nn.Linear(1, 1, device="meta")))
    batch = pool.get_batch([2, 0])
    assert [(x.device.type, x.shape) for x in batch.values()] == [("meta", (2, 2)), ("meta", (2,))]


@pytest.mark.parametrize(
    ("samples", "error", "words"),
    [
        (["text"], TypeError, "holds arrays and numbers, not a str"),
        ([1] * 256 + [0.5], ValueError, r"the first is \['int64\(\)'\], and sample 256 is"),
        ([np.ones(2)] * 256 + [np.ones(1)], ValueError, "needs samples that are alike"),
    ],
)
async def test_it_refuses_what_it_cannot_hold(samples, error, words):
    with pytest.raises(error, match=words):
        await fit(model := Model(w=0.0), SGD(model), SamplePool(samples), pytest.fail)


async def test_and_names_a_sample_that_cannot_be_read():
    with pytest.raises(TrainingError, match="sample 1 cannot be read into the pool: KeyError"):
        await fit(model := Model(w=0.0), SGD(model), SamplePool({0: 0, 5: 5}), pytest.fail)


@pytest.mark.parametrize("wrap", [SamplePool, CachedDataset])
async def test_workers_are_refused_where_they_would_be_of_no_use(wrap):
    with pytest.raises(ValueError, match="leave num_workers at 0"):
        await fit(model := Model(w=0.0), SGD(model), wrap([0]), pytest.fail, num_workers=1)
