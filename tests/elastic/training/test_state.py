"""Everything that is state is kept, in checkpoints and for joiners."""

import json
import random

import numpy as np
import pytest

from nexus_elastic.training import (
    Async,
    Cadence,
    Sync,
    TrainingError,
    load_weights,
    open_worker,
    train,
)
from nexus_elastic.training._checkpoints import file_format
from nexus_trio import ConfigError
from support.lazy import nn, torch
from support.models import SGD, Model, fit, fit_points, linear, points, simulate, stop_at, succeeded
from support.torch_models import OPTIMIZERS, WRAPPERS, samples, squared_error, stateful_network

POLICIES = [Sync(), Cadence(2), Async(anchor=2)]


def fit_network(wrapper="plain", **options):
    async def main():
        inner = stateful_network()
        model = WRAPPERS[wrapper](inner)
        await train(model, OPTIMIZERS["adam"](model), samples(24), squared_error, **options)
        return inner

    options = {"batch_size": 3, "epochs": 2} | options
    return main


def assert_same(one, other):
    """Whatever their wrappers call the entries."""
    states = [list(each.state_dict().values()) for each in (one, other)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("wrapper", ["plain", "compiled", "checkpointed", "renaming"])
@pytest.mark.parametrize("ranks", [1, 3])
async def test_a_resumed_run_has_the_bits_of_an_unbroken_one(tmp_path, wrapper, ranks):
    """The network has dropout, batch norm, a running maximum and extra state."""
    unbroken = succeeded(await simulate(ranks, fit_network(wrapper)))
    for on_step in (stop_at(1), stop_at(4), None):
        main = fit_network(wrapper, save_path=tmp_path, on_step=on_step)
        resumed = succeeded(await simulate(ranks, main))
    for model in (*unbroken, *resumed):
        assert_same(model, unbroken[0])
    assert unbroken[0].warm.seen >= 6 and unbroken[0].warm.peak > 0


@pytest.mark.parametrize("wrapper", ["compiled", "checkpointed"])
async def test_a_checkpoint_serves_a_model_with_another_wrapper_or_none(tmp_path, wrapper):
    (trained,) = succeeded(await simulate(1, fit_network(wrapper, save_path=tmp_path)))
    load_weights(model := stateful_network(), tmp_path)
    assert_same(model, trained)
    assert_same(succeeded(await simulate(1, fit_network(save_path=tmp_path)))[0], trained)


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
async def test_a_joiner_ends_with_all_that_the_founders_have(sim, policy):
    async def main():
        model, counts = stateful_network(), {"updates": 0, "losses": []}
        ema = torch.optim.swa_utils.AveragedModel(model)

        def on_update(worker, update):
            ema.update_parameters(model)
            counts["updates"] += 1
            counts["losses"].append(update.loss)

        def backward(model, data):
            (loss := squared_error(model, data)).backward()
            return loss

        options = {"state": {"ema": ema, "counts": counts}, "on_update": on_update}
        options |= {"batch_size": 2, "epochs": 3, "policy": policy, "pause": lambda _: 1}
        await fit(model, OPTIMIZERS["sgd"](model), samples(24), backward, **options)
        return model, ema, counts

    sim.join(at=2.5)
    first, *others = succeeded(await sim.run(2, main))
    assert first[2]["updates"] == first[1].n_averaged == len(first[2]["losses"]) > 3
    for model, ema, counts in others:
        assert_same(model, first[0])
        torch.testing.assert_close(
            list(ema.parameters()), list(first[1].parameters()), rtol=0, atol=0
        )
        assert counts == first[2]


async def test_a_checkpoint_holds_what_the_program_does_after_a_step_and_after_an_epoch(tmp_path):
    async def main():
        model, state = Model(w=0.0), {"steps": 0, "epochs": 0}
        options = {"batch_size": 1, "epochs": 3, "state": state, "save_every": 1, "keep": None}
        async with open_worker(model, SGD(model), range(2), save_path=tmp_path, **options) as w:
            while await w.next_plan():
                while await w.next_batch():
                    await w.step(0)
                    state["steps"] += 1
                state["epochs"] += 1
        return state

    assert await main() == {"steps": 6, "epochs": 3}
    states = [file_format.read(each).state["state"] for each in sorted(tmp_path.glob("check*"))]
    assert states == [{"steps": step, "epochs": step // 2} for step in range(1, 7)]


async def test_entries_that_the_script_has_added_or_dropped_are_named(tmp_path, caplog):
    await fit_points(save_path=tmp_path, state={"old": SGD(Model(w=1.0)), "count": 5})
    await fit_points(save_path=tmp_path, state=(state := {"new": 7}))
    assert state == {"new": 7, "count": 5}
    assert "['old'], which the script has dropped" in caplog.text
    assert "lacks the state ['new']" in caplog.text


async def test_a_stop_for_good_is_kept_and_any_other_is_not(tmp_path):
    def stop(worker, _):
        worker.request_stop(for_good=worker.steps == 2)

    options = {"batch_size": 2, "save_path": tmp_path, "after": stop}
    for expected in [(4, False), (8, True), (8, True)]:
        for state in succeeded(await simulate(2, lambda: fit_points(**options))):
            assert (state.samples, state.complete) == expected
            assert state.stopped_early == state.complete


async def test_another_models_extra_state_is_refused(tmp_path):
    await simulate(1, fit_network(save_path=tmp_path))
    model = stateful_network()
    model.warm.__class__ = nn.Linear
    with pytest.raises(ConfigError, match=r"the extra state is \[\] here, but \['warm._extra"):
        load_weights(model, tmp_path)


async def test_a_buffer_that_appears_in_the_middle_of_a_run_is_not_lost_in_silence(tmp_path):
    def grow(model, data):
        model.register_buffer("late", torch.ones(1))
        return squared_error(model, data)

    model = stateful_network()
    with pytest.raises(TrainingError, match="late has come into the model's state"):
        await train(model, OPTIMIZERS["sgd"](model), samples(4), grow, save_path=tmp_path)


# Random generators


def test_on_real_processes_ranks_draw_differently_and_a_resume_draws_the_same(processes):
    async def main(folder, seed, last):
        import json
        import random

        import numpy as np
        import torch

        from nexus_elastic.training import Sync, train
        from support.models import stop_at

        for seeder in (random.seed, np.random.seed, torch.manual_seed):
            seeder(seed)
        own = {"numpy": np.random.default_rng(seed), "torch": torch.Generator().manual_seed(seed)}
        model = torch.nn.Linear(1, 1)

        def loss_fn(model, data):
            draws = [random.random(), np.random.rand(), torch.rand(()).item()]
            draws += [own["numpy"].random(), torch.rand((), generator=own["torch"]).item()]
            print(json.dumps([data.tolist(), draws]))
            return model.bias.sum()

        options = {"batch_size": 1, "epochs": 2, "policy": Sync(2), "on_step": stop_at(last)}
        optimizer = torch.optim.SGD(model.parameters())
        await train(model, optimizer, range(4), loss_fn, state=own, save_path=folder, **options)

    def draws(ranks, folder, seed=0, last=None):
        job = processes.check(ranks, main, folder, seed, last, options=["--no-prefix"])
        return sorted(map(json.loads, job.stdout.splitlines()))

    unbroken = draws(2, "unbroken")
    assert len({draw for _, each in unbroken for draw in each}) == 8 * 5
    assert sorted(draws(2, "broken", last=1) + draws(1, "broken", seed=5)) == unbroken
    assert not [each for each in draws(1, "other", seed=1) if each in unbroken]


async def test_an_optimizer_that_adds_noise_adds_the_same_on_all_ranks(sim, caplog):
    class Noisy(SGD):
        def step(self):
            self.model.params["w"] += np.random.normal()

    async def main():
        model = Model(w=0.0)
        state = await fit(model, Noisy(model), range(9), lambda *_: random.random(), batch_size=2)
        return float(state.params["w"])

    (end,) = set(await sim.run(2, main))
    assert end != 0 and "differed" not in caplog.text


def test_after_a_run_the_generators_are_as_alike_as_the_script_had_them(processes):
    async def main():
        import os
        import random

        import numpy as np

        from support.models import fit_points

        random.seed(0)
        np.random.seed(int(os.environ["NEXUS_TRIO_RANK"]))
        await fit_points(batch_size=5)
        print(random.random(), np.random.rand())

    lines = processes.check(2, main, options=["--no-prefix"]).stdout.splitlines()
    assert [len(set(column)) for column in zip(*map(str.split, lines), strict=True)] == [1, 2]


def test_a_model_that_is_really_compiled_resumes_with_the_same_bits(processes):
    async def main():
        import torch

        from nexus_elastic.training import train
        from support.models import stop_at
        from support.torch_models import OPTIMIZERS, network, samples, squared_error

        async def run(**options):
            model = torch.compile(network().insert(1, torch.nn.Dropout()), backend="aot_eager")
            optimizer = OPTIMIZERS["adam"](model)
            await train(model, optimizer, samples(16), squared_error, batch_size=4, **options)
            return model.state_dict()

        unbroken = await run()
        await run(save_path="saved", on_step=stop_at(2))
        torch.testing.assert_close(await run(save_path="saved"), unbroken, rtol=0, atol=0)

    processes.check(1, main)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")  # Of quantisation.
async def test_constants_that_cannot_travel_stay_and_what_is_beside_them_is_kept(tmp_path):
    class Head(nn.Linear):
        seen = 0

        def get_extra_state(self):
            return {"dtype": torch.half, "seen": self.seen}

        def set_extra_state(self, state):
            assert state["dtype"] is torch.half
            self.seen = state["seen"]

        def _save_to_state_dict(self, state, prefix, keep_vars):
            super()._save_to_state_dict(state, prefix, keep_vars)
            state[f"{prefix}only saved"] = torch.ones(1)

    def loss_fn(model, data):
        model[1].seen += 1
        return model(data).square().mean()

    for epochs in (1, 2):
        frozen = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 3)))
        optimizer = OPTIMIZERS["sgd"](model := nn.Sequential(frozen, Head(3, 1)))
        await train(model, optimizer, torch.ones(4, 3), loss_fn, epochs=epochs, save_path=tmp_path)
    assert model[1].seen == 2
    Head.get_extra_state = lambda self: object()
    with pytest.raises(TypeError, match=r"the model's 1._extra_state cannot be saved"):
        await train(model, optimizer, torch.ones(4, 3), loss_fn)


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
async def test_what_the_hook_does_to_the_weights_is_the_groups(sim, tmp_path, policy):
    async def main():
        def clip(worker, update):
            np.clip(model.params["w"], -1, 1, out=model.params["w"])

        def push(model, data):
            model.grads["w"][:] = [-9, -0.01]
            return 0

        options = {"batch_size": 1, "policy": policy, "on_update": clip, "save_path": tmp_path}
        return await fit(model := Model(w=[0, 0]), SGD(model), range(20), push, **options)

    (w, _) = [each.params["w"] for each in succeeded(await sim.run(2, main))]
    load_weights(saved := Model(w=[0, 0]), tmp_path)
    assert w.tolist() == saved.params["w"].tolist() == [1, pytest.approx(0.01)]


async def test_a_stop_for_good_is_kept_though_nothing_more_was_trained(tmp_path):
    await fit_points(batch_size=2, save_path=tmp_path, after=stop_at(1))
    async with open_worker(m := linear(), SGD(m), points(24), save_path=tmp_path) as worker:
        worker.request_stop(for_good=True)
    assert (await fit_points(save_path=tmp_path)).samples == 2
