"""A resume does what the script now says."""

import numpy as np
import pytest

from nexus_elastic.training import Cadence, Shards, Sync, open_worker, train
from nexus_trio import ConfigError
from support.lazy import lr_scheduler, nn, torch
from support.models import (
    SGD,
    failed,
    fit_points,
    linear,
    points,
    simulate,
    squared_error,
    stop_at,
    succeeded,
)
from support.torch_models import network, samples
from support.torch_models import squared_error as torch_loss

SCHEDULERS = {
    "cosine": lambda o, n: lr_scheduler.CosineAnnealingLR(o, n),
    "polynomial": lambda o, n: lr_scheduler.PolynomialLR(o, n),
    "one cycle": lambda o, n: lr_scheduler.OneCycleLR(o, o.defaults["lr"], total_steps=n),
    "lambda": lambda o, n: lr_scheduler.LambdaLR(o, lambda step: 1 - step / n),
    "sequential": lambda o, n: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, n - 2)], [2]
    ),
}
CHANGES = {
    "nothing": {},
    "epochs": {"epochs": 4},
    "batch size": {"batch_size": 2},
    "global batch": {"policy": Sync(12)},
    "policy": {"policy": Cadence(1), "batch_size": 12},
    "rate": {"lr": 0.01},
    "max_steps": {"max_steps": 9},
}


async def rates(scheduler, *, lr=0.1, is_built=False, **options):
    """The rate and the momentum after each update, by the samples so far."""
    model, seen = network(), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    options = {"batch_size": 4, "epochs": 2} | options

    def make(total):
        return SCHEDULERS[scheduler](optimizer, total)

    def note(worker, update):
        seen[update.samples] = (*update.lr, optimizer.param_groups[0]["momentum"])

    options["scheduler"] = make(6 * options["epochs"]) if is_built else make
    await train(model, optimizer, samples(24), torch_loss, on_update=note, **options)
    return seen


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("change", CHANGES)
async def test_the_schedule_is_that_of_an_unbroken_run_with_the_new_settings(
    tmp_path, scheduler, change
):
    options = CHANGES[change]
    await rates(scheduler, save_path=tmp_path, on_step=stop_at(6))
    resumed = await rates(scheduler, save_path=tmp_path, **options)
    unbroken = await rates(scheduler, **options)
    assert resumed and resumed == {n: each for n, each in unbroken.items() if n > 24}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
async def test_so_it_is_for_a_scheduler_that_the_script_has_built(tmp_path, scheduler):
    await rates(scheduler, is_built=True, save_path=tmp_path)
    resumed = await rates(scheduler, is_built=True, epochs=3, save_path=tmp_path)
    assert resumed.items() < (await rates(scheduler, epochs=3)).items() and len(resumed) == 6


@pytest.mark.parametrize("is_built", [False, True])
async def test_and_for_a_second_call_with_the_same_objects(tmp_path, is_built):
    model, seen = network(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5) if is_built else None
    options = {"batch_size": 12, "save_path": tmp_path, "on_update": lambda _, u: seen.extend(u.lr)}
    options["scheduler"] = scheduler or (lambda _: lr_scheduler.ExponentialLR(optimizer, 0.5))
    for epochs in (1, 2, 3):
        await train(model, optimizer, samples(24), torch_loss, epochs=epochs, **options)
    assert seen == [0.1 / 2**step for step in range(6)]


async def test_on_fewer_ranks_a_step_stays_as_large_as_it_was(tmp_path):
    await simulate(
        2, lambda: rates("one cycle", batch_size=2, save_path=tmp_path, on_step=stop_at(3))
    )
    resumed = await rates("one cycle", batch_size=2, is_built=True, save_path=tmp_path)
    assert resumed[48] == (await rates("one cycle"))[48]


async def test_without_a_scheduler_only_what_the_script_has_changed_is_changed(tmp_path):
    async def run(epochs, **given):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), **{"lr": 0.1, "weight_decay": 0} | given)

        def halve(worker, update):
            optimizer.param_groups[0]["lr"] /= 2

        options = {"batch_size": 24, "epochs": epochs, "on_update": halve, "save_path": tmp_path}
        await train(model, optimizer, samples(24), torch_loss, **options)
        return [optimizer.param_groups[0][key] for key in ("lr", "weight_decay")]

    assert await run(1) == [0.05, 0]
    assert await run(2, weight_decay=0.5) == [0.025, 0.5]
    assert await run(3, lr=0.8, weight_decay=0.5) == [0.4, 0.5]
    assert await run(4, lr=0.8) == [0.2, 0]


class Linear:
    def __init__(self, optimizer, total):
        self.optimizer, self.state = optimizer, {"first": optimizer.lr, "total": total, "step": 0}

    def step(self):
        self.state["step"] += 1
        self.optimizer.lr = self.state["first"] * (1 - self.state["step"] / self.state["total"])

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("is_scheduled", [False, True])
async def test_a_numpy_optimizer_takes_the_new_rate_and_keeps_its_velocity(tmp_path, is_scheduled):
    async def run(epochs, lr):
        optimizer = SGD(model := linear(), lr=lr, momentum=0.9)
        scheduler = (lambda total: Linear(optimizer, total)) if is_scheduled else None
        options = {"epochs": epochs, "scheduler": scheduler, "save_path": tmp_path}
        async with open_worker(model, optimizer, points(4), **options) as worker:
            start = optimizer.lr, optimizer.velocity["weight"].any()
            while await worker.next_plan():
                while batch := await worker.next_batch():
                    await worker.step(squared_error(model, batch.data))
        return start

    assert await run(1, 0.1) == (0.1, False)
    assert await run(4, 0.4) == (pytest.approx(0.3) if is_scheduled else 0.4, True)


def two_layers(swapped):
    torch.manual_seed(0)
    layers = {"a": nn.Linear(3, 3), "b": nn.Linear(3, 3)}
    model = nn.ModuleDict(sorted(layers.items(), reverse=swapped)).double()
    model.forward = lambda x: model.b(model.a(x).tanh()).sum(1, keepdim=True)
    return model


GROUPINGS = {
    "same": lambda model: [{"params": model.parameters()}],
    "reversed": lambda model: [{"params": list(model.parameters())[::-1]}],
    "split": lambda model: [{"params": each.parameters()} for each in model.values()],
    "named": lambda model: model.named_parameters(),
}


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("swapped", [False, True])
async def test_the_optimizers_state_follows_the_parameters_by_name(tmp_path, grouping, swapped):
    async def run(grouping, swapped, **options):
        optimizer = torch.optim.Adam(GROUPINGS[grouping](model := two_layers(swapped)), lr=0.01)
        return await train(model, optimizer, samples(24), torch_loss, batch_size=4, **options)

    await run("same", False, save_path=tmp_path, on_step=stop_at(3))
    resumed, unbroken = await run(grouping, swapped, save_path=tmp_path), await run("same", False)
    torch.testing.assert_close(resumed.params, unbroken.params, rtol=0, atol=0)


async def test_an_optimizer_of_another_kind_is_refused(tmp_path):
    async def run(kind):
        model = network()
        await train(model, kind(model.parameters()), samples(4), torch_loss, save_path=tmp_path)

    await run(torch.optim.Adam)
    await run(torch.optim.AdamW)
    with pytest.raises(ConfigError, match=r"that of Adam.?, and this is Adamax"):
        await run(torch.optim.Adamax)


async def test_one_line_says_what_was_resumed_and_from_where(tmp_path, caplog):
    await rates("lambda", save_path=tmp_path, on_step=stop_at(3))
    assert not caplog.messages
    succeeded(await simulate(2, lambda: rates("lambda", save_path=tmp_path)))
    assert caplog.messages == [
        f"the run resumes from {tmp_path}/checkpoint-000000000012.safetensors: 12 samples, "
        "epoch 0, step 3 of 12, learning rate 0.075"
    ]


@pytest.mark.parametrize(
    "kind", [list, lambda rows: Shards([rows[:8], rows[8:16], rows[16:]], iter)]
)
@pytest.mark.parametrize(
    ("after", "words"), [(stop_at(2), "count twice or never"), (None, "to its end")]
)
async def test_another_dataset_is_refused_and_one_that_is_mended_is_not(
    tmp_path, kind, after, words
):
    options = {"batch_size": 4, "save_path": tmp_path}
    await fit_points(dataset=kind(rows := points(24)), after=after, **options)
    results = await simulate(2, lambda: fit_points(dataset=kind(rows[::-1]), **options))
    failed(results, ConfigError, f"the dataset, or its order, is not the one in .*{words}")
    assert (await fit_points(dataset=kind([rows[1], *rows[1:]]), **options)).complete


async def test_a_dataset_may_change_between_epochs_or_be_noisy_or_vouched_for(tmp_path, caplog):
    class Shifting(list):
        shift = 0

        def __getitem__(self, index):
            return index + self.shift, np.random.default_rng().random()

    async def run(dataset, last, epochs=2):
        options = {"batch_size": 2, "epochs": epochs, "save_path": tmp_path}
        async with open_worker(model := linear(), SGD(model), dataset, **options) as worker:
            while plan := await worker.next_plan():
                dataset.shift = plan.epoch
                while await worker.next_batch():
                    stop_at(last)(worker, await worker.step(0))
            return (await worker.finish()).samples

    assert [await run(Shifting(range(8)), last) for last in (1, 4, 6, 0, 0)] == [2, 8, 12, 16, 16]
    assert caplog.text.count("the dataset has changed since") == 1
    await run(Shifting(range(8)), 9, epochs=3)
    other = type("Other", (list,), {"fingerprint": "the same"})(range(8))
    assert await run(other, 0, epochs=3) == 24
