"""One bad batch harms nothing, and a run that has ceased to learn fails."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import trio

from nexus_elastic.training import (
    Async,
    Cadence,
    Sync,
    TrainingError,
    Validation,
    load_weights,
    open_worker,
    train,
)
from nexus_trio.testing import Crashed
from support.lazy import nn, torch
from support.models import (
    SGD,
    Model,
    assert_close,
    failed,
    fit,
    fit_points,
    linear,
    order,
    plain_loop,
    points,
    saved_samples,
    simulate,
    squared_error,
    succeeded,
)
from support.torch_models import OPTIMIZERS, SCALERS, samples, stateful_network
from support.torch_models import squared_error as torch_loss

POLICIES = [Sync(), Sync(12), Cadence(2), Async(anchor=2)]


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
@pytest.mark.parametrize("scaler", SCALERS)
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e200])
async def test_it_leaves_no_trace_in_any_rank_or_checkpoint(sim, tmp_path, policy, scaler, poison):
    async def main():
        model, dataset = stateful_network(), samples(48)
        dataset[7][0][0] = dataset[7][1][0] = poison
        optimizer = OPTIMIZERS["adam"](model)
        options = {"batch_size": 4, "epochs": 2, "policy": policy, "scaler": SCALERS[scaler]()}
        options |= {"save_path": tmp_path, "save_every": 1, "keep": None}
        return await train(model, optimizer, dataset, torch_loss, **options), optimizer

    for state, optimizer in succeeded(await sim.run(2, main)):
        moments = [each for one in optimizer.state.values() for each in one.values()]
        for tensor in (*state.params.values(), *state.buffers.values(), *moments):
            assert tensor.abs().max() < 100
        assert (state.complete, state.skipped) == (True, 2)
    for path in tmp_path.glob("checkpoint-*"):
        load_weights(model := stateful_network(), path)
        assert model.eval()(torch.ones(1, 3).double()).abs() < 100 and model.warm.peak < 100


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
async def test_a_batch_of_weight_0_changes_no_buffer_and_what_the_program_sets_stays(sim, policy):
    async def main():
        model = Model({"mean": np.zeros(1), "heat": np.zeros(1)}, w=0.0)
        options = {"batch_size": 1, "epochs": 2, "policy": policy}
        async with open_worker(model, SGD(model), range(4), **options) as worker:
            while plan := await worker.next_plan():
                model.buffers["heat"][:] = 5 + plan.epoch
                while await worker.next_batch():
                    model.buffers["mean"] += 1
                    await worker.step(0, weight=0)
            return {name: each[0] for name, each in (await worker.finish()).buffers.items()}

    assert await sim.run(2, main) == [{"mean": 0, "heat": 6}] * 2


def poisoned(indices, size=96):
    data = points(size)
    return [(x * np.nan if index in indices else x, y) for index, (x, y) in enumerate(data)]


@pytest.mark.parametrize("policy", [Sync(), Cadence(2), Async(anchor=2)], ids=repr)
async def test_skip_after_skip_fails_all_ranks_and_spares_the_last_checkpoint(
    sim, tmp_path, policy
):
    bad = order(0, 0, 96)[24:]
    options = {"batch_size": 1, "policy": policy, "save_path": tmp_path, "save_every": 1}
    results = await sim.run(2, lambda: fit_points(dataset=poisoned(bad), **options))
    error = failed(results, TrainingError, r"11 updates in a row .* rank \d \(host sim")
    assert error.samples and set(error.samples) < set(bad)
    assert f"sample {error.samples[0]}" in str(error)
    assert 16 <= saved_samples(tmp_path)[-1] <= 28


async def test_the_rank_whose_gradients_are_bad_is_named_and_not_the_others(sim, caplog):
    async def main():
        model = Model(w=0.0)
        async with open_worker(model, SGD(model), range(60), batch_size=1, max_skips=2) as worker:
            await worker.next_plan()
            while await worker.next_batch():
                model.grads["w"] = np.inf if worker.comm.rank == 2 else 1.0
                await worker.step(1)

    error = failed(await sim.run(3, main), TrainingError, "3 updates in a row")
    assert "rank 2" in str(error) and "rank 0" not in str(error) and "rank 1" not in str(error)
    assert list(error.samples) == order(0, 0, 60)[2:9:3]
    assert caplog.text.count("an update is skipped") == 3


@pytest.mark.parametrize("policy", [Sync(), Cadence()], ids=repr)
@pytest.mark.parametrize(("size", "last"), [(1, 1), (8, 3)])
async def test_a_short_run_does_not_end_as_if_it_had_learnt(policy, size, last):
    dataset = poisoned(order(0, 0, size)[-last:], size)
    with pytest.raises(TrainingError, match=f"{last} updates? in a row"):
        await fit_points(dataset=dataset, batch_size=1, policy=policy)


async def test_a_program_that_skips_every_batch_after_a_good_start_fails_too():
    async with open_worker(model := Model(w=0.0), SGD(model), range(99), batch_size=1) as worker:
        await worker.next_plan()
        with pytest.raises(TrainingError, match="since their weight was 0"):
            while await worker.next_batch():
                await worker.step(0, weight=int(worker.steps == 20))
        assert worker.steps == 32


@pytest.mark.parametrize("policy", [Sync(), Cadence()], ids=repr)
async def test_a_scaler_may_skip_as_often_as_it_needs_to_find_its_level(policy, caplog):
    model = nn.Linear(1, 1)
    options = {"batch_size": 1, "policy": policy, "scaler": torch.amp.GradScaler("cpu", 2.0**120)}
    optimizer = torch.optim.SGD(model.parameters())
    state = await train(model, optimizer, range(30), lambda m, _: m.bias.sum() * 2**27, **options)
    assert (state.skipped, caplog.messages) == (20, [])


@pytest.mark.parametrize("policy", [Sync(), Cadence(1), Async(anchor=1)], ids=repr)
async def test_weights_that_the_optimizer_ruins_are_never_saved(sim, tmp_path, policy):
    class Ruinous(SGD):
        def step(self):
            super().step()
            self.model.params["w"] += np.nan if self.steps == 4 else 0

    async def main():
        options = {"batch_size": 1, "policy": policy, "save_path": tmp_path, "save_every": 1}
        await fit(model := Model(w=0.0), Ruinous(model), range(99), lambda *_: 0, **options)

    failed(await sim.run(2, main), TrainingError, "ceased to be finite on rank 0")
    load_weights(model := Model(w=5.0), tmp_path)
    assert model.params["w"] == 0


# Samples that cannot be read


class Holey(list):
    def __init__(self, holes, size=24):
        super().__init__(points(size))
        self.holes = holes

    def __getitem__(self, index):
        if index in self.holes:
            raise OSError(f"{index}.png is cut short")
        return super().__getitem__(index)


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
async def test_all_ranks_name_an_unreadable_sample_at_once_and_save(tmp_path, policy):
    hole = order(0, 0, 24)[20]
    options = {"batch_size": 2, "policy": policy, "save_path": tmp_path}
    results = await simulate(3, lambda: fit_points(dataset=Holey({hole}), **options))
    error = failed(results, TrainingError, f"sample {hole} cannot be read: OSError: {hole}.png")
    assert error.samples == (hole,) and "in __getitem__" in error.__notes__[0]
    assert 12 <= saved_samples(tmp_path)[-1] < 24
    assert succeeded(await simulate(2, lambda: fit_points(**options)))[0].samples == 24


@pytest.mark.parametrize("batch_size", [1, 3])
async def test_so_many_may_be_left_out_and_the_rest_count_as_ever(tmp_path, batch_size, caplog):
    options = {"batch_size": batch_size, "policy": Sync(6), "max_unreadable": 2}
    options |= {"dataset": Holey({3, 4}), "save_path": tmp_path}
    for epochs in (1, 2):
        states = await simulate(2, partial(fit_points, epochs=epochs, **options))
    model = linear()
    optimizer = SGD(model, momentum=0.9)
    for indices in np.reshape(order(0, 0, 24) + order(0, 1, 24), (-1, 6)):
        batch = [points(24)[index] for index in indices if index not in (3, 4)]
        squared_error(model, [np.array(column) for column in zip(*batch, strict=True)])
        optimizer.step()
    for state in succeeded(states):
        assert_close(state.params, model.params)
        assert state.unreadable == (3, 4)
    assert sum("left out from now on" in each for each in caplog.messages) in (1, 2)
    with pytest.raises(TrainingError, match="raise max_unreadable from 2"):
        await fit_points(dataset=Holey({3, 4, 5}), max_unreadable=2)


async def test_a_rank_whose_disk_has_failed_goes_alone(sim):
    datasets = [Holey(set()) for _ in range(3)]
    each = iter(datasets)

    def lose_disk(worker, _):
        datasets[1].holes = range(24)

    options = {"batch_size": 2, "policy": Sync(6), "after": lose_disk}
    results = await sim.run(3, lambda: fit_points(dataset=next(each), **options))
    lost, *states = sorted(results, key=lambda each: not isinstance(each, Exception))
    failed([lost], TrainingError, "though other ranks have no such trouble")
    for state in succeeded(states):
        assert_close(state.params, plain_loop(24, 6, 1))


@pytest.mark.parametrize("prefetch", [0, 2])
async def test_a_read_that_fails_once_is_tried_again(prefetch, caplog):
    class Flaky(Holey):
        def __getitem__(self, index):
            try:
                return super().__getitem__(index)
            finally:
                self.holes.discard(index)

    state = await fit_points(dataset=Flaky({5}), batch_size=6, prefetch=prefetch)
    assert_close(state.params, plain_loop(24, 6, 1))
    assert "is tried again: OSError: 5.png" in caplog.text


async def test_samples_that_make_no_batch_are_named_together():
    with pytest.raises(TrainingError, match="the samples 0, 1 make no batch: ValueError"):
        await fit_points(dataset=[np.ones(1), np.ones(2)])


# Exceptions


@pytest.mark.parametrize("policy", [Sync(6), Cadence(3)], ids=repr)
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, SystemExit])
async def test_a_run_that_ends_by_an_exception_saves_first(tmp_path, policy, error):
    def fail_in_eighth_batch(model, data):
        if next(batches) == 8:
            raise error
        return squared_error(model, data)

    batches, model = itertools.count(1), linear()
    options = {"batch_size": 2, "policy": policy, "save_path": tmp_path}
    with pytest.raises(error) as caught:
        await train(model, SGD(model, momentum=0.9), points(24), fail_in_eighth_batch, **options)
    assert saved_samples(tmp_path) in ([[12]] if isinstance(policy, Sync) else [[6], [12]])
    if error is KeyError:
        first, second = sorted(order(0, 0, 24)[14:16])
        assert caught.value.__notes__ == [f"The batch in flight had the samples {first}, {second}."]
    if isinstance(policy, Sync):
        assert_close((await fit_points(**options)).params, plain_loop(24, 6, 1))


async def test_so_does_one_that_is_cancelled_or_left(tmp_path):
    options = {"batch_size": 2, "save_path": tmp_path}
    with trio.CancelScope() as scope:
        await fit_points(after=lambda worker, _: worker.steps == 2 and scope.cancel(), **options)
    async with open_worker(model := linear(), SGD(model), points(24), **options) as worker:
        await worker.next_plan()
        await worker.step(squared_error(model, (await worker.next_batch()).data))
    assert saved_samples(tmp_path) == [4, 6]


@pytest.mark.parametrize("policy", [Sync(), Cadence(1)], ids=repr)
async def test_but_not_half_an_update_or_a_run_that_has_not_begun(tmp_path, policy):
    class Halting(SGD):
        def step(self):
            super().step()
            if self.steps == self.last:
                raise MemoryError

    for Halting.last in (1, 3):
        options = {"batch_size": 2, "policy": policy, "save_path": tmp_path}
        with pytest.raises(MemoryError):
            await train(model := linear(), Halting(model), points(24), squared_error, **options)
    assert saved_samples(tmp_path) == []


async def test_a_simulated_crash_saves_nothing(sim, tmp_path):
    sim.crash(0, at=3.5)
    (result,) = await sim.run(
        1, lambda: fit_points(batch_size=2, pause=lambda _: 1, save_path=tmp_path)
    )
    assert isinstance(result, Crashed) and saved_samples(tmp_path) == []


@pytest.mark.parametrize("policy", [Sync(), Cadence(1), Async(anchor=1)], ids=repr)
async def test_a_checkpoint_that_is_put_off_is_written_later_with_a_joiner_too(
    sim, tmp_path, policy
):
    def pause(worker):
        if 2 < sim.now < 3:
            worker.request_save()
        return 1

    sim.join(at=3.5)
    options = {"batch_size": 1, "policy": policy, "save_path": tmp_path, "pause": pause}
    dataset = poisoned(order(0, 0, 40)[2:16], 40)
    succeeded(await sim.run(2, lambda: fit_points(dataset=dataset, **options)))
    assert 16 < saved_samples(tmp_path)[0] < 30


@pytest.mark.parametrize("how", ["patience", "for good"])
async def test_nor_is_a_run_that_has_learnt_nothing_complete_by_stopping_early(how):
    options = {"validation": Validation([0], lambda *_: 1, every=1, patience=3)}
    if how == "for good":
        options = {"after": lambda worker, _: worker.request_stop(for_good=True)}
    with pytest.raises(TrainingError, match="in a row have been skipped"):
        await fit_points(dataset=poisoned(range(96)), batch_size=2, **options)


@pytest.mark.parametrize(("state", "expected"), [(None, [4]), ({"count": 0}, [])])
async def test_a_hook_that_raises_saves_unless_it_may_have_left_state_half_done(
    tmp_path, state, expected
):
    options = {"batch_size": 2, "state": state, "save_path": tmp_path}
    with pytest.raises(ZeroDivisionError):
        await fit_points(on_update=lambda _, update: 1 / (update.step - 2), **options)
    assert saved_samples(tmp_path) == expected
