"""Replicas never part in silence."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from nexus_elastic.training import Async, Cadence, Shards, Sync, TrainingError, train
from nexus_trio import ConfigError
from support.lazy import lr_scheduler, nn, torch
from support.models import (
    SGD,
    Model,
    assert_close,
    failed,
    fit,
    linear,
    order,
    plain_loop,
    points,
    simulate,
    squared_error,
    stop_at,
    succeeded,
)
from support.torch_models import OPTIMIZERS, network, samples
from support.torch_models import squared_error as torch_loss

POLICIES = [Sync(), Cadence(2), Async(anchor=2)]


def backward(model, data):
    (loss := torch_loss(model, data)).backward()
    return loss


@pytest.mark.parametrize("occasion", ["epoch", "save", "join"])
@pytest.mark.parametrize("drifter", [0, 2])
async def test_drift_is_mended_from_the_majority(sim, tmp_path, occasion, drifter, caplog):
    ends, after_step = [], {"epoch": 4, "save": 2, "join": 3}[occasion]

    async def main():
        model = linear()
        optimizer = SGD(model, momentum=0.9)

        def drift(worker, _):
            if (worker.comm.rank, worker.steps) == (drifter, 1):
                model.params["weight"] += 1e-9
                optimizer.velocity["weight"] += 1e-9

        def look(worker):
            if worker.steps == after_step:
                ends.append(
                    (model.params["weight"].tobytes(), optimizer.velocity["weight"].tobytes())
                )
            return 1

        options = {"batch_size": 2, "epochs": 2, "policy": Sync(6), "after": drift, "pause": look}
        options |= {"save_path": tmp_path, "save_every": 2} if occasion == "save" else {}
        return await fit(model, optimizer, points(24), squared_error, **options)

    if occasion == "join":
        sim.join(at=1.5)
    for state in succeeded(await sim.run(3, main)):
        assert_close(state.params, plain_loop(24, 6, 2), atol=1e-8)
    assert len(ends) >= 3 and len(set(ends)) == 1
    assert caplog.text.count("the ranks differed in model['weight'], optimizer") == 1


async def test_an_embedding_with_max_norm_trains_as_in_one_process():
    async def main():
        torch.manual_seed(0)
        model = nn.Embedding(16, 4, max_norm=1.0)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        options = {"batch_size": 3, "epochs": 3, "augment": 2, "policy": Sync(8)}
        return await train(
            model, optimizer, range(16), lambda m, x: (m(x) - 1).square().mean(), **options
        )

    torch.manual_seed(0)
    model = nn.Embedding(16, 4, max_norm=1.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for indices in torch.tensor([order(0, epoch, 32) for epoch in range(3)]).view(-1, 8) % 16:
        optimizer.zero_grad()
        (model(indices) - 1).square().mean().backward()
        optimizer.step()
    for state in succeeded(await simulate(3, main)):
        torch.testing.assert_close(state.params["weight"], model.weight.detach())


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
async def test_finish_gives_every_rank_the_same_model_and_state(sim, policy):
    async def main():
        model, state = network(), {"own": []}
        model.teacher = nn.Parameter(torch.zeros(()), requires_grad=False)
        model.register_buffer("pointer", torch.zeros((), dtype=int))

        def loss_fn(model, data):
            model.teacher += data[1].sum()
            model.pointer.fill_(int(data[1].sum() * 1000))
            state["own"].append(float(data[1][0]))
            return torch_loss(model, data)

        optimizer = torch.optim.SGD(model[0].parameters(), lr=0.01)
        await train(
            model, optimizer, samples(23), loss_fn, batch_size=2, policy=policy, state=state
        )
        return model.state_dict(), state

    first, *others = succeeded(await sim.run(3, main))
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)


# Mistakes


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
@pytest.mark.parametrize("library", ["torch", "numpy"])
async def test_a_second_step_of_the_optimizer_raises_before_it_does_harm(policy, library):
    if library == "torch":
        optimizer, data = OPTIMIZERS["sgd"](model := network()), (samples(8), backward)
    else:
        optimizer, data = SGD(model := linear()), (points(8), squared_error)
    with pytest.raises(TrainingError, match=r"has called optimizer.step\(\)"):
        await fit(model, optimizer, *data, policy=policy, after=lambda *_: optimizer.step())
    optimizer.step()  # It is the program's again.


async def test_so_does_a_second_step_of_the_scheduler():
    optimizer = OPTIMIZERS["sgd"](model := network())
    scheduler = lr_scheduler.StepLR(optimizer, 1)
    options = {"batch_size": 2, "scheduler": scheduler, "on_step": lambda *_: scheduler.step()}
    with pytest.raises(TrainingError, match=r"has called scheduler.step\(\)"):
        await train(model, optimizer, samples(8), torch_loss, **options)


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
async def test_schedules_that_differ_by_rank_are_refused(sim, policy):
    powers = iter([1, 2])

    async def main():
        optimizer, power = OPTIMIZERS["sgd"](model := network()), next(powers)
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: (1 + step) ** -power)
        options = {"batch_size": 1, "policy": policy, "scheduler": scheduler}
        await train(model, optimizer, samples(40), torch_loss, **options)

    failed(await sim.run(2, main), TrainingError, r"learning rate is \[.*\] on rank 0 .* on rank 1")


async def test_so_is_any_other_hyperparameter_that_does(sim):
    async def main():
        def decay(worker, _):
            optimizer.param_groups[0]["weight_decay"] = worker.comm.rank / 10

        optimizer = OPTIMIZERS["sgd"](model := network())
        await train(model, optimizer, samples(8), torch_loss, batch_size=2, on_step=decay)

    failed(
        await sim.run(2, main), TrainingError, "weight_decay is 0.0 on rank 0, but 0.1 on rank 1"
    )


async def test_a_rank_without_a_batch_takes_the_rate_that_the_others_have_set(sim, caplog):
    async def main():
        def set_rate(worker):
            optimizer.lr = 1 / (1 + worker.steps)
            return 0

        def loss_fn(model, data):
            model.grads["w"] = 1.0
            return 0

        optimizer = SGD(model := Model(w=0.0))
        state = await fit(model, optimizer, range(3), loss_fn, batch_size=1, pause=set_rate)
        return state.params["w"]

    assert await sim.run(2, main) == [-1.5] * 2 and not caplog.messages


# Datasets


class Lazy:
    def __init__(self, make, size=500):
        self.make, self.size = make, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


def one_changed(array, rank):
    array[777, 1] += rank / 10
    return array


def table():
    return np.random.default_rng(0).normal(size=(5000, 3))


DIFFERENT = {
    "content": lambda rank: Lazy(lambda index: {"x": np.ones(2), "y": index + rank}),
    "order": lambda rank: Lazy(lambda index: np.full(3, (index + rank) % 500 / 500)),
    "text": lambda rank: ["a", "b", "c"][:: 1 - 2 * rank],
    "an array of text": lambda rank: np.array(["a", "b"][:: 1 - 2 * rank]),
    "paths": lambda rank: [Path("a"), Path("b")][:: 1 - 2 * rank],
    "tokens": lambda rank: [{"ids": [*range(99), rank]}],
    "one element of an array": lambda rank: one_changed(table(), rank),
    "one of a list": lambda rank: list(one_changed(table()[:1000], rank)),
    "tensors": lambda rank: torch.utils.data.TensorDataset(
        torch.tensor(one_changed(table(), rank))
    ),
    "shards": lambda rank: Shards([[1, 2], [3, 4]][:: 1 - 2 * rank], iter),
    "the label beside noise": lambda rank: Lazy(
        lambda n: (np.random.default_rng().random(), n + rank)
    ),
}
ALIKE = {
    "rounding": lambda rank: np.float32(table()) * np.float32(1 + rank * 2e-7),
    "global noise": lambda rank: Lazy(lambda index: np.random.rand()),
    "own noise": lambda rank: Lazy(lambda index: (np.random.default_rng().random(), index)),
    "NaN": lambda rank: np.full((9, 2), np.nan),
    "a fingerprint": lambda rank: type("Named", (Lazy,), {"fingerprint": "v1"})(
        lambda _: f"/{rank}"
    ),
}


def fit_each(datasets, **options):
    def main():
        model = Model(w=0.0)
        return fit(model, SGD(model), next(datasets), lambda *_: 0, collate_fn=list, **options)

    return main


@pytest.mark.parametrize("kind", DIFFERENT)
async def test_founders_whose_datasets_differ_are_refused_before_any_batch(sim, kind):
    results = await sim.run(2, fit_each(map(DIFFERENT[kind], range(2)), after=pytest.fail))
    failed(results, ConfigError, r"the dataset of rank 1 \(.*\) differs from rank 0's")


@pytest.mark.parametrize("kind", ALIKE)
async def test_and_those_that_only_seem_to_differ_are_not(sim, kind):
    succeeded(await sim.run(2, fit_each(map(ALIKE[kind], range(2)), max_steps=1)))


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
async def test_a_joiner_whose_dataset_differs_goes_alone(sim, policy):
    sim.join(at=1.5)
    datasets = iter([range(60), range(60), range(1, 61)])
    *states, joiner = await sim.run(
        2, fit_each(datasets, batch_size=2, policy=policy, pause=lambda _: 1)
    )
    failed([joiner], ConfigError, "the dataset of rank 2")
    assert [each.samples for each in succeeded(states)] == [60, 60]


# Buffers


def fit_buffers(first, change, **options):
    async def main():
        def loss_fn(model, data):
            for name, value in model.buffers.items():
                model.buffers[name] = np.asarray(change(value, VALUES[data]), value.dtype)
            return 0

        model = Model({name: np.array(value) for name, value in first.items()}, w=0.0)
        state = await fit(model, SGD(model), range(60), loss_fn, batch_size=2, **options)
        return state.buffers

    return main


VALUES = np.random.default_rng(0).uniform(1, 99, (60, 5))


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
@pytest.mark.parametrize("extreme", [np.maximum, np.minimum], ids=["max", "min"])
async def test_a_running_extreme_is_not_averaged_whatever_its_name(tmp_path, policy, extreme):
    infinite = np.inf if extreme is np.minimum else -np.inf
    first = {"a": [50.0] * 5, "b": [infinite] * 5, "c": [50] * 5, "absmax": [50.0] * 5}
    options = {"policy": policy, "save_path": tmp_path}
    for ranks, after in ((3, stop_at(1)), (2, None)):
        main = fit_buffers(
            first, lambda x, rows: extreme(x, extreme.reduce(rows)), after=after, **options
        )
        results = succeeded(await simulate(ranks, main))
    for buffers, name in itertools.product(results, first):
        assert buffers[name].tolist() == extreme.reduce(VALUES).astype(buffers[name].dtype).tolist()


@pytest.mark.parametrize(("name", "first"), [("level", -1e4), ("smoothed_max", 50.0)])
async def test_a_running_mean_is_averaged_though_it_only_rises_or_has_such_a_name(sim, name, first):
    main = fit_buffers({name: [first] * 5}, lambda x, rows: 0.9 * x + 0.1 * rows.mean(0))
    expected = np.full(5, first)
    for rows in VALUES[order(0, 0, 60)].reshape(-1, 6, 5):
        expected = 0.9 * expected + 0.1 * rows.mean(0)
    for buffers in await sim.run(3, main):
        np.testing.assert_allclose(buffers[name], expected)


async def test_the_observers_of_quantisation_see_all_ranks_samples(sim):
    async def main():
        model = network().insert(0, torch.ao.quantization.MinMaxObserver())
        state = await train(model, OPTIMIZERS["sgd"](model), samples(12), torch_loss, batch_size=2)
        return [state.buffers[name].item() for name in ("0.min_val", "0.max_val")]

    inputs = np.float32([x for x, _ in points(12)])
    assert succeeded(await sim.run(3, main)) == [[inputs.min(), inputs.max()]] * 3
