import threading
from types import SimpleNamespace

import numpy as np
import pytest
import trio

from nexus_collectives import all_reduce
from nexus_elastic.training import (
    Async,
    Cadence,
    DiLoCo,
    EpochPlan,
    SlowMo,
    Sync,
    open_worker,
    train,
)
from nexus_trio import Config, ConfigError
from nexus_trio.testing import Crashed
from support.models import (
    SGD,
    Model,
    assert_close,
    fit_points,
    linear,
    order,
    plain_loop,
    points,
    squared_error,
    succeeded,
)

POLICIES = [Sync(), Sync(global_batch=24), Cadence(4), Async(anchor=4)]
BY_EPOCH = SimpleNamespace(step=lambda epoch, metric=None: 0, state_dict=dict, load_state_dict=dict)


def open_points(size=16, model=None, **options):
    model = model or linear()
    return open_worker(model, SGD(model), points(size), **{"batch_size": 4} | options)


@pytest.mark.parametrize("policy", [Sync(), Cadence(3), Async(anchor=1)], ids=repr)
async def test_one_rank_takes_one_step_for_each_batch_of_each_epoch(policy):
    model, plans, batches, ends = linear(), [], [], []
    optimizer = SGD(model)
    options = {"batch_size": 4, "epochs": 3, "seed": 5, "policy": policy}
    async with open_worker(model, optimizer, points(16), **options) as worker:
        assert (worker.total_steps, worker.comm.size) == (12, 1)
        while plan := await worker.next_plan():
            plans.append(plan)
            while batch := await worker.next_batch():
                batches.append(batch.indices)
                ends.append((await worker.step(squared_error(model, batch.data))).shutdown)
            assert await worker.next_batch() is None
        assert [await worker.next_plan(), await worker.next_batch()] == [None, None]
        state = await worker.finish()
        assert await worker.next_plan() is None
    assert plans == [EpochPlan(epoch, 0, 16) for epoch in range(3)]
    assert batches == [order(5, e, 16)[at : at + 4] for e in range(3) for at in range(0, 16, 4)]
    assert (optimizer.steps, worker.steps, ends) == (12, 12, [False] * 12)
    assert (state.samples, state.complete, state.buffers) == (48, True, {})
    assert_close(state.params, model.params, atol=0)
    assert not np.shares_memory(state.params["weight"], model.params["weight"])


async def test_both_tiers_give_the_bits_of_a_plain_loop():
    model = linear()
    options = {"batch_size": 5, "epochs": 2}
    managed = await train(model, SGD(model, momentum=0.9), points(24), squared_error, **options)
    assert_close(managed.params, plain_loop(24, 5, 2), atol=0)
    assert_close((await fit_points(**options)).params, managed.params, atol=0)


async def test_no_epoch_is_no_plan():
    async with open_points(epochs=0) as worker:
        assert await worker.next_plan() is None
        assert_close((await worker.finish()).params, linear().params, atol=0)


async def test_calls_out_of_order_are_refused_and_cost_nothing():
    model = linear()
    async with open_points(model=model) as worker:
        with pytest.raises(RuntimeError, match="no batch in flight"):
            await worker.step(0.0)
        with pytest.raises(RuntimeError, match="call next_plan"):
            await worker.next_batch()
        await worker.next_plan()
        loss = squared_error(model, (await worker.next_batch()).data)
        for call in (worker.next_batch, worker.next_plan):
            with pytest.raises(RuntimeError, match="call step before"):
                await call()
        with pytest.raises(TypeError, match="loss must be one number"):
            await worker.step(np.ones(4))
        with pytest.raises(ValueError, match="weight must be"):
            await worker.step(loss, weight=-1)
        await worker.step(loss)
        with pytest.raises(RuntimeError, match="no batch in flight"):
            await worker.step(loss)
        assert await worker.next_plan() == EpochPlan(0, 4, 12)


@pytest.mark.parametrize("policy", [Sync(), Cadence()], ids=repr)
async def test_a_step_that_is_cancelled_at_once_has_counted_its_batch(policy):
    model = linear()
    async with open_points(model=model, policy=policy) as worker:
        await worker.next_plan()
        while batch := await worker.next_batch():
            with trio.CancelScope() as scope:
                scope.cancel()
                await worker.step(squared_error(model, batch.data))
            assert scope.cancelled_caught
        assert_close((await worker.finish()).params, plain_loop(16, 4, 1, momentum=0))


async def test_after_its_block_only_a_worker_whose_run_has_ended_answers():
    async with open_points() as worker:
        await worker.next_plan()
    for call in (worker.next_plan, worker.next_batch, worker.finish):
        with pytest.raises(trio.ClosedResourceError, match="call finish inside"):
            await call()
    async with open_points() as worker:
        await worker.finish()
    assert await worker.next_plan() is None and not (await worker.finish()).complete


@pytest.mark.parametrize("fault", ["update", "evaluate"])
async def test_a_rank_that_catches_an_error_of_an_average_cannot_harm_the_others(sim, fault):
    failed = []

    def fail_once(place):
        if place == fault and not failed:
            failed.append(place)
            raise MemoryError

    class Fragile(SGD):
        def step(self):
            fail_once("update")
            super().step()

    async def main():
        model = linear()
        options = {"batch_size": 2, "epochs": 2, "evaluate": lambda _: fail_once("evaluate")}
        async with open_worker(
            model, Fragile(model, momentum=0.9), points(24), policy=Sync(6), **options
        ) as worker:
            try:
                while await worker.next_plan():
                    while batch := await worker.next_batch():
                        await worker.step(squared_error(model, batch.data))
            except MemoryError:
                with pytest.raises(MemoryError):
                    await worker.finish()
                return None
            return await worker.finish()

    first, second = filter(None, succeeded(await sim.run(3, main)))
    for state in (first, second):
        assert_close(state.params, plain_loop(24, 6, 2))


@pytest.mark.parametrize("error", [KeyError("mine"), ExceptionGroup("mine", [KeyError()])])
async def test_the_programs_exception_comes_out_as_itself(error):
    with pytest.raises(type(error)) as caught:
        async with open_points():
            raise error
    assert repr(caught.value) == repr(error)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: open_points(batch_size=0), ValueError, "batch_size must be at least 1"),
        (lambda: open_points(epochs=1.5), TypeError, "epochs must be an integer"),
        (lambda: open_points(policy=Sync), TypeError, r"policy must be one of Sync\(\)"),
        (lambda: open_points(save_every=2), ValueError, "needs a save_path"),
        (lambda: open_points(save_path="/dev/null/x"), ConfigError, "save_path must be a folder"),
        (lambda: open_points(metrics_path="/dev/null/x"), ConfigError, "cannot be written"),
        (lambda: open_points(max_grad_norm=0), ValueError, "above 0"),
        (lambda: open_points(evaluate=trio.sleep), TypeError, "must not be async"),
        (lambda: open_points(scheduler=3), TypeError, "scheduler must have"),
        (lambda: open_points(scheduler=BY_EPOCH), TypeError, r"this one needs \['epoch'\]"),
        (lambda: open_points(scaler=3), TypeError, "needs a PyTorch model"),
        (lambda: open_points(size=0), ValueError, "dataset is empty"),
        (lambda: open_worker(object(), None, [1]), TypeError, "model must be"),
        (lambda: open_worker(linear(), object(), [1]), TypeError, "lacks step"),
        (lambda: open_worker(m := linear(), SGD(m), iter([])), TypeError, "a dataset must have"),
        (lambda: Sync(global_batch=0), ValueError, "at least 1"),
        (lambda: Cadence(gamma=float("nan")), ValueError, "gamma must be"),
        (lambda: Cadence(outer=SlowMo), TypeError, "outer must be"),
        (lambda: Async(alpha=1.5), ValueError, "at most 1"),
        (lambda: DiLoCo(momentum=1), ValueError, "below 1"),
    ],
)
async def test_a_bad_argument_is_named(make, error, words):
    with pytest.raises(error, match=words):
        async with make():
            pytest.fail("it has opened")


async def test_ranks_start_from_rank_0_and_may_differ_in_batch_size(sim):
    ranks = iter(range(3))

    async def main():
        model = linear(seed=(rank := next(ranks)))
        optimizer = SGD(model, momentum=0.9)
        async with open_worker(model, optimizer, points(24), batch_size=1 + rank) as worker:
            first = await all_reduce(worker.comm, rank * (worker.comm.rank == 0))
            assert_close(model.params, linear(seed=first).params, atol=0)
            model.params.update(linear().params)
            while await worker.next_plan():
                while batch := await worker.next_batch():
                    assert len(batch.indices) == 1 + rank
                    await worker.step(squared_error(model, batch.data))
            return worker.total_steps, await worker.finish()

    for total_steps, state in succeeded(await sim.run(3, main)):
        assert total_steps == 4
        assert_close(state.params, plain_loop(24, 6, 1))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"seed": 1}, "seed"), ({"size": 25}, "dataset size"), ({"policy": Cadence()}, "policy")],
)
async def test_founders_that_disagree_are_told_on_what(sim, options, words):
    each = iter([options, {}])
    for result in await sim.run(2, lambda: fit_points(**next(each))):
        assert isinstance(result, ConfigError) and f"the {words} is" in str(result)


async def test_a_joiner_that_disagrees_is_refused_and_the_run_goes_on(sim):
    sim.join(at=0.5)
    seeds = iter([0, 0, 1])
    options = {"batch_size": 2, "pause": lambda _: 0.2}
    *states, joiner = await sim.run(2, lambda: fit_points(seed=next(seeds), **options))
    assert isinstance(joiner, ConfigError) and "the seed is 1 here, but 0" in str(joiner)
    assert_close(succeeded(states)[0].params, plain_loop(24, 4, 1))


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
@pytest.mark.parametrize("how", ["request_stop", "finish", "request_stop and return"])
async def test_one_rank_stops_all(sim, policy, how):
    async def main():
        model, steps = linear(), 0
        async with open_points(400, model, epochs=9, policy=policy, batch_size=2) as worker:
            while await worker.next_plan():
                while batch := await worker.next_batch():
                    await trio.sleep(0.01)
                    await worker.step(squared_error(model, batch.data))
                    steps += 1
                    if (worker.comm.rank, steps) == (1, 6):
                        if how == "finish":
                            return steps, await worker.finish()
                        worker.request_stop()
                        if how.endswith("return"):
                            return steps, None
            assert await worker.next_plan() is None
            return steps, await worker.finish()

    steps, states = zip(*succeeded(await sim.run(3, main)), strict=True)
    assert steps[1] == 6 and max(steps) <= 8
    for state in filter(None, states):
        assert not state.complete
        assert state.samples == (24 if policy == Sync(24) else 2 * sum(steps))
        assert_close(state.params, states[0].params, atol=0)


async def test_shutdown_says_that_a_stop_was_requested():
    seen = []

    def pause(worker):
        if len(seen) == 2:
            worker.request_stop()
        return 0

    await fit_points(batch_size=2, pause=pause, after=lambda _, step: seen.append(step.shutdown))
    assert seen == [False, False, True]


def test_a_request_that_comes_after_the_event_loop_has_ended_is_no_error():
    async def main():
        async with open_points() as worker:
            return worker

    trio.run(main).request_stop()


@pytest.mark.sim_seeds(5)
@pytest.mark.parametrize("policy", [Cadence(50), Async(anchor=50)], ids=repr)
@pytest.mark.parametrize("ranks", [1, 3])
async def test_a_requested_sync_runs_in_each_ranks_next_step(sim, policy, ranks):
    async def main():
        model, averaged = linear(), []
        async with open_points(10 * ranks, model, batch_size=1, policy=policy) as worker:
            await worker.next_plan()
            while batch := await worker.next_batch():
                await trio.sleep(0.5)
                if (worker.comm.rank, len(averaged)) == (0, 2):  # All are amid their third batch.
                    worker.request_sync()
                await trio.sleep(0.5)
                averaged.append((await worker.step(squared_error(model, batch.data))).averaged)
        return averaged

    expected = [False, False, True] + [False] * 6 + [True]
    assert await sim.run(ranks, main) == [expected] * ranks


async def test_a_rank_that_leaves_its_block_hands_its_samples_on(sim):
    async def main():
        model = linear()
        options = {"batch_size": 2, "policy": Sync(6)}
        async with open_worker(model, SGD(model, momentum=0.9), points(24), **options) as worker:
            while await worker.next_plan():
                while batch := await worker.next_batch():
                    if worker.comm.size == 3 and worker.comm.rank == 0 and worker.steps == 1:
                        return None
                    await worker.step(squared_error(model, batch.data))
            return await worker.finish()

    _, *states = succeeded(await sim.run(3, main))
    assert_close(states[0].params, plain_loop(24, 6, 1))


async def test_a_gradient_that_is_not_finite_skips_the_update_everywhere(sim, caplog):
    async def main():
        model = Model(w=[0.0])
        async with open_worker(model, SGD(model, lr=1), range(6), batch_size=1) as worker:
            await worker.next_plan()
            while await worker.next_batch():
                is_bad = (worker.steps, worker.comm.rank) == (1, 1)
                model.grads["w"][0] = np.inf if is_bad else 1
                await worker.step(0)
            return (await worker.finish()).params["w"].tolist()

    assert await sim.run(2, main) == [[-2], [-2]]
    assert caplog.text.count("update is skipped") == 1


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
async def test_evaluate_sees_the_average_once_after_each_epoch(sim, policy):
    seen = []

    def evaluate(model):
        seen.append(model.params["weight"].copy())
        return {"bias": model.params["bias"], "count": len(seen)}

    options = {"batch_size": 2, "epochs": 3, "policy": policy, "evaluate": evaluate}
    states = succeeded(await sim.run(3, lambda: fit_points(**options)))
    assert len(seen) == 3 and (seen[-1] == states[0].params["weight"]).all()
    for state in states:
        assert [each["count"] for each in state.evaluations.values()] == [1, 2, 3]
        assert state.evaluations[2]["bias"] == state.params["bias"]


async def test_the_next_rank_evaluates_if_the_first_dies_at_it(sim):
    calls = []

    def evaluate(model):
        calls.append(None)
        if len(calls) == 1:
            sim.crash(0)
        return len(calls)

    crashed, *states = await sim.run(3, lambda: fit_points(evaluate=evaluate))
    assert isinstance(crashed, Crashed)
    assert [each.evaluations for each in succeeded(states)] == [{0: 2}] * 2


async def test_evaluate_may_stop_the_run_from_its_thread():
    workers = []

    def evaluate(model):
        assert threading.current_thread() is not threading.main_thread()
        workers[0].request_stop()

    state = await fit_points(epochs=5, evaluate=evaluate, pause=lambda w: workers.append(w) or 0)
    assert (state.samples, state.evaluations) == (24, {0: None})


async def test_a_long_evaluation_counts_as_progress(sim, monkeypatch):
    async def slow_thread(fn):
        await trio.sleep(100)
        return fn()

    monkeypatch.setattr("nexus_elastic.training._chores.evaluation.in_thread", slow_thread)
    options = {"evaluate": lambda model: "done", "config": Config(timeout=2, stall_timeout=2)}
    states = succeeded(await sim.run(2, lambda: fit_points(**options)))
    assert [each.evaluations for each in states] == [{0: "done"}] * 2


@pytest.mark.parametrize("policy", ["Sync", "Async"])
def test_after_ctrl_c_in_the_middle_of_an_update_finish_stops_all(processes, policy):
    async def main(policy):
        import signal

        from nexus_collectives import all_gather_values
        from nexus_elastic import training
        from support.models import SGD, linear, points, squared_error

        class Interrupted(SGD):
            def step(self):
                if (worker.comm.rank, self.steps) == (0, 25):
                    signal.raise_signal(signal.SIGINT)
                super().step()

        model, interrupted = linear(), False
        optimizer = Interrupted(model)
        options = {"batch_size": 2, "epochs": 10**6, "policy": getattr(training, policy)()}
        async with training.open_worker(model, optimizer, points(400), **options) as worker:
            try:
                while await worker.next_plan():
                    while batch := await worker.next_batch():
                        await worker.step(squared_error(model, batch.data))
            except KeyboardInterrupt:
                interrupted = True
            state = await worker.finish()
            assert interrupted == (worker.comm.rank == 0)
            first, second = await all_gather_values(worker.comm, state.params["weight"].tolist())
            assert first == second and not state.complete

    processes.check(2, main, policy)


def test_under_async_train_computes_in_a_thread_and_torch_is_never_imported(processes):
    async def main():
        import sys
        import threading

        from nexus_elastic.training import Async, train
        from support.models import SGD, linear, points, squared_error

        def loss_fn(model, data):
            assert threading.current_thread() is not threading.main_thread()
            return squared_error(model, data)

        model, policy = linear(), Async(anchor=2)
        state = await train(model, SGD(model), points(900), loss_fn, batch_size=8, policy=policy)
        assert np.abs(state.params["weight"] - [1, -2, 0.5]).max() < 0.5
        assert "torch" not in sys.modules

    processes.check(2, main)
