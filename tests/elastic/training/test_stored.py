"""The files in stored/ come from the first code with their format, and must open for ever."""

import shutil
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from nexus_elastic.training import (
    Cadence,
    DiLoCo,
    Shards,
    Sync,
    Validation,
    load_weights,
    open_worker,
    train,
)
from nexus_elastic.training._checkpoints import file_format
from nexus_elastic.training._data.order import LARGEST_TABLE
from nexus_elastic.training._nested import map_leaves
from support import torch_models
from support.lazy import nn, torch
from support.models import SGD, Model, fit, saved_samples, stop_at

STORED = Path(__file__).with_name("stored")


def train_in_format_1(folder, policy, **options):
    """This made the stored files, with ``on_step=stop_at(3)``. It must not change."""
    model = torch_models.network()
    optimizer = torch_models.OPTIMIZERS["adam"](model)
    return train(
        *(model, optimizer, torch_models.samples(20), torch_models.squared_error),
        batch_size=4,
        epochs=2,
        policy=policy,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
        save_path=folder,
        **options,
    )


@pytest.mark.parametrize("policy", [Sync(4), Cadence(3, outer=DiLoCo())], ids=repr)
async def test_a_checkpoint_of_format_1_opens_whole(tmp_path, policy):
    shutil.copytree(STORED / f"format-1-{type(policy).__name__.lower()}", tmp_path / "stored")
    steps = []
    resumed = await train_in_format_1(
        tmp_path / "stored", policy, on_step=lambda worker, _: steps.append(worker.steps)
    )
    await train_in_format_1(tmp_path / "today", policy, on_step=stop_at(3))
    expected = await train_in_format_1(tmp_path / "today", policy)
    assert len(steps) == 7
    torch.testing.assert_close(resumed.params, expected.params, rtol=0, atol=1e-9)


def test_any_reader_of_safetensors_finds_the_weights():
    (path,) = (STORED / "format-1-sync").glob("checkpoint-*")
    assert safetensors.numpy.load_file(path)["model/0.weight"].shape == (8, 3)


@pytest.mark.parametrize("policy", [Sync(4), Cadence(3, outer=DiLoCo())], ids=repr)
async def test_all_that_it_holds_is_in_the_next_checkpoint(tmp_path, policy):
    shutil.copytree(
        STORED / f"format-1-{type(policy).__name__.lower()}", tmp_path, dirs_exist_ok=True
    )
    (path,) = tmp_path.glob("checkpoint-*")
    old = file_format.read(path)
    model = torch_models.network()
    optimizer = torch_models.OPTIMIZERS["adam"](model)
    options = {"batch_size": 4, "epochs": 2, "policy": policy, "save_path": tmp_path}
    options["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    async with open_worker(model, optimizer, torch_models.samples(20), **options) as worker:
        await worker.finish()
    new = file_format.read(path)
    assert (old.format, new.format) == (1, 2)
    for key, value in old.state.items():
        np.testing.assert_equal(as_arrays(new.state[key]), as_arrays(value), key)


def as_arrays(state):
    return map_leaves(lambda x: x.numpy() if isinstance(x, torch.Tensor) else x, state)


async def train_on_many(folder, **options):
    """This made stored/format-1-large, with ``after=stop_at(2)``. It must not change."""
    model, seen = Model(w=0.0), []

    def note(model, data):
        seen.extend(data.tolist())
        return 0

    await fit(model, SGD(model), range(5_000_000), note, batch_size=4, save_path=folder, **options)
    return seen


async def test_a_large_dataset_keeps_its_order_through_every_later_resume(tmp_path):
    assert LARGEST_TABLE < 5_000_000
    shutil.copytree(STORED / "format-1-large", tmp_path, dirs_exist_ok=True)
    seen = [await train_on_many(tmp_path, after=stop_at(step)) for step in (3, 4)]
    expected = np.random.RandomState([0, 0, 0]).permutation(5_000_000)[8:16]
    assert seen == expected.reshape(2, 4).tolist() and saved_samples(tmp_path) == [12, 16]


def train_wrapped(folder, **options):
    """This made stored/format-1-wrapped, with ``on_step=stop_at(3)``. It must not change."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    model = nn.Sequential(checkpoint_wrapper(inner), nn.Linear(4, 1)).double()
    optimizer = torch_models.OPTIMIZERS["adam"](model)
    samples, loss = torch_models.samples(20), torch_models.squared_error
    return train(model, optimizer, samples, loss, batch_size=4, save_path=folder, **options)


async def test_a_wrapped_model_whose_buffers_it_has_missed_goes_on(tmp_path):
    shutil.copytree(STORED / "format-1-wrapped", tmp_path / "stored")
    resumed, expected = [await train_wrapped(tmp_path / each) for each in ("stored", "new")]
    torch.testing.assert_close(resumed.params, expected.params, rtol=0, atol=1e-9)


def test_its_weights_load_for_inference():
    load_weights(model := torch_models.network(), STORED / "format-1-sync")
    (path,) = (STORED / "format-1-sync").glob("checkpoint-*")
    assert model[0].weight.tolist() == safetensors.numpy.load_file(path)["model/0.weight"].tolist()


async def train_in_format_2(folder, **options):
    """This made stored/format-2, with ``on_step=stop_at(5)``. It must not change."""
    model, rows = torch_models.stateful_network(), torch_models.samples(30)
    optimizer, state = torch_models.OPTIMIZERS["adam"](model), {"losses": deque(maxlen=3)}
    result = await train(
        *(model, optimizer, Shards([rows[:13], rows[13:]], iter, shuffle=8)),
        torch_models.squared_error,
        batch_size=4,
        max_steps=12,
        scheduler=lambda total: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total),
        scaler=torch.amp.GradScaler("cpu"),
        state=state,
        on_update=lambda worker, update: state["losses"].append(update.loss),
        validation=Validation(rows[:5], torch_models.squared_error, every=2),
        save_path=folder,
        keep=1,
        **options,
    )
    return model.state_dict(), list(state["losses"]), [each.metrics for each in result.validations]


async def test_a_checkpoint_of_format_2_opens_whole(tmp_path):
    shutil.copytree(STORED / "format-2", tmp_path / "stored")
    steps = []
    resumed = await train_in_format_2(tmp_path / "stored", on_step=lambda *_: steps.append(0))
    assert len(steps) == 7
    torch.testing.assert_close(
        resumed, await train_in_format_2(tmp_path / "new"), rtol=0, atol=1e-6
    )
