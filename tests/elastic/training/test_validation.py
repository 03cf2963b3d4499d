"""Validation that the ranks share, and what follows from it."""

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
    load_weights,
    train,
)
from nexus_trio import ConfigError
from nexus_trio.testing import Crashed
from support.lazy import lr_scheduler, torch
from support.models import (
    assert_close,
    failed,
    fit_points,
    linear,
    plain_loop,
    points,
    saved_samples,
    simulate,
    squared_error,
    stop_at,
    succeeded,
)
from support.torch_models import OPTIMIZERS, samples, stateful_network
from support.torch_models import squared_error as torch_loss

POLICIES = [Sync(6), Cadence(2), Async(anchor=2)]
HELD_OUT = points(23)


def whole_loss(params):
    (model := linear()).params.update(params)
    return squared_error(model, [np.array(column) for column in zip(*HELD_OUT, strict=True)])


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
@pytest.mark.parametrize(
    "dataset", [HELD_OUT, Shards([HELD_OUT[:9], HELD_OUT[9:]], iter)], ids=["list", "shards"]
)
async def test_the_ranks_share_it_and_each_sample_counts_once(sim, policy, dataset):
    takers = []

    def metrics(model, data):
        takers.append((id(model), len(data[1])))
        return {"loss": squared_error(model, data), "y": data[1].mean()}

    options = {"batch_size": 2, "epochs": 2, "policy": policy}
    validation = Validation(dataset, metrics)
    states = succeeded(await sim.run(3, partial(fit_points, validation=validation, **options)))
    assert sum(count for _, count in takers) == 2 * 23 and len(dict(takers)) == 3
    for state in states:
        assert state.validations == states[0].validations
        assert [(each.epochs, each.samples) for each in state.validations] == [(1, 24), (2, 48)]
        expected = {"loss": whole_loss(state.params), "y": np.mean([y for _, y in HELD_OUT])}
        assert state.validations[-1].metrics == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("call", [1, 5, 12])
async def test_it_survives_a_death_with_the_same_bits(sim, monkeypatch, victim, call):
    calls = []

    def metrics(model, data):
        calls.append(None)
        if len(calls) == call:
            sim.crash(victim)
        return data[1].mean(), np.abs(data[0][:, 0]).sum()

    monkeypatch.setattr("nexus_elastic.training._chores.validation._EXCHANGE_EVERY", -1)
    main = partial(fit_points, validation=Validation(HELD_OUT, metrics, batch_size=2))
    results = await sim.run(3, main)
    assert isinstance(results.pop(victim), Crashed)
    pairs = [HELD_OUT[start : start + 2] for start in range(0, 23, 2)]
    weights = [np.abs([x[0] for x, _ in pair]).sum() for pair in pairs]
    total = sum(w * np.mean([y for _, y in pair]) for w, pair in zip(weights, pairs, strict=True))
    for state in succeeded(results):
        assert state.best.metrics == {"loss": total / sum(weights)}


async def test_every_n_steps_and_at_the_end_and_never_twice(tmp_path):
    validation = Validation(HELD_OUT, squared_error, every=3)
    options = {"batch_size": 6, "epochs": 2, "validation": validation, "save_path": tmp_path}
    for after in (stop_at(3), stop_at(4), None, None):
        state = await fit_points(after=after, **options)
    assert [each.steps for each in state.validations] == [3, 6, 8]
    assert_close(state.params, plain_loop(24, 6, 2), atol=0)


async def test_it_runs_in_eval_mode_and_changes_nothing():
    def metrics(model, data):
        assert not (model.training or torch.is_grad_enabled())
        model.warm.seen += 1
        model.warm.peak += 1
        return torch_loss(model, data) + torch.rand(())

    async def run(**options):
        optimizer = OPTIMIZERS["adam"](model := stateful_network())
        await train(model, optimizer, samples(8), torch_loss, batch_size=4, epochs=2, **options)
        return model.state_dict()

    validated = await run(validation=Validation(samples(5), metrics, every=1))
    torch.testing.assert_close(validated, await run(), rtol=0, atol=0)


def scripted(values, **rules):
    """Gives the next of `values` at each step, whichever rank asks."""
    workers = []
    validation = Validation(
        [0], lambda *_: {"score": values[workers[-1].steps - 1]}, every=1, monitor="score", **rules
    )
    return {"validation": validation, "on_update": lambda worker, _: workers.append(worker)}


@pytest.mark.parametrize("mode", ["min", "max"])
async def test_early_stopping_is_kept_until_the_script_has_more_patience(tmp_path, mode):
    values = [
        each * (-1 if mode == "max" else 1) for each in (5, 3, np.nan, 2.9, 4, 1, 6, 6, 6, 6, 6)
    ]
    options = {"batch_size": 3, "epochs": 9, "policy": Sync(6), "save_path": tmp_path}
    for patience, steps, best, kept in [(2, 4, 4, [12, 24])] * 2 + [(4, 10, 6, [36, 48, 60])]:
        rules = scripted(values, mode=mode, patience=patience, min_delta=0.5)
        for state in succeeded(await simulate(2, partial(fit_points, **options | rules))):
            assert (state.samples, state.complete, state.stopped_early) == (6 * steps, True, True)
            assert (len(state.validations), state.best.steps) == (steps, best)
        assert saved_samples(tmp_path) == kept
    load_weights(model := linear(), tmp_path, best=True)
    assert_close(model.params, (await fit_points(batch_size=6, max_steps=6)).params)


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
async def test_it_stops_all_ranks_and_a_joiner(sim, policy):
    sim.join(at=1.5)
    validation = Validation([0], lambda *_: 1, every=2, patience=4)
    options = {"batch_size": 1, "epochs": 99, "policy": policy, "pause": lambda _: 1}
    first, *others = succeeded(
        await sim.run(2, partial(fit_points, validation=validation, **options))
    )
    assert first.stopped_early and len(first.validations) == 5
    for state in others:
        assert_close(state.params, first.params, atol=0)
        assert state.validations == first.validations


@pytest.mark.parametrize("resumed_rate", [0.1, 0.4])
async def test_a_scheduler_that_takes_a_metric_gets_it(tmp_path, resumed_rate):
    async def run(lr, **options):
        model, rates = stateful_network(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        options |= scripted([3, 4, 2, 5, 5, 1]) | {"batch_size": 4, "save_path": tmp_path}
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

        def on_step(worker, outcome):
            rates.extend(outcome.update.lr)
            stop_at(3)(worker, outcome)

        await train(
            model,
            optimizer,
            samples(24),
            torch_loss,
            scheduler=scheduler,
            on_step=on_step,
            **options,
        )
        return rates

    assert await run(0.1) == [0.1, 0.1, 0.05]
    assert await run(resumed_rate) == [resumed_rate / each for each in (2, 4, 8)]


async def test_without_a_validation_such_a_scheduler_is_refused():
    optimizer = OPTIMIZERS["sgd"](model := stateful_network())
    with pytest.raises(TypeError, match="ReduceLROnPlateau needs a metric: pass a `validation`"):
        await train(
            model, optimizer, [0], torch_loss, scheduler=lr_scheduler.ReduceLROnPlateau(optimizer)
        )


@pytest.mark.parametrize(
    ("validation", "error", "words"),
    [
        (
            Validation([0], lambda *_: {"accuracy": 1}),
            ConfigError,
            r"monitor 'loss', but .*'accuracy'",
        ),
        (
            Validation({0: 0, 1: 1, 5: 5}, lambda *_: 0),
            TrainingError,
            "validation's dataset, sample 2 cannot",
        ),
    ],
)
async def test_a_mistake_is_named_on_all_ranks_and_the_work_is_saved(
    sim, tmp_path, validation, error, words
):
    failed(
        await sim.run(2, partial(fit_points, validation=validation, save_path=tmp_path)),
        error,
        words,
    )
    assert saved_samples(tmp_path) == [24]


async def test_a_metric_that_is_never_a_number_is_no_reason_to_stop(caplog):
    state = await fit_points(epochs=3, validation=Validation([0], lambda *_: np.nan, patience=1))
    assert (state.samples, state.stopped_early, state.best) == (72, False, None)
    assert "the validation's loss is not finite" in caplog.text
