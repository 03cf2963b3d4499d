"""What a script's loop sees, and what it is refused. Two iterations make an update here."""

import copy
import json
import pickle
import random
import signal
import sqlite3
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import trio
from torch import nn
from torch.optim import lr_scheduler
from torch.utils import data

from nexus_elastic.pytorch import open_run
from nexus_elastic.training import Preempted, Sync, TrainingError, Validation, load_weights, train
from nexus_trio import ConfigError
from support.torch_loops import Rows, check_against, elastically, plainly


def make(**options):
    torch.manual_seed(0)
    model = nn.Linear(4, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    if not options.keys() & {"batch_sampler", "batch_size"}:
        options["batch_size"] = 4
    return model, optimizer, data.DataLoader(options.pop("dataset", Rows(24)), **options)


def loss_of(model, batch):
    return (model(batch[0])[:, 0] - batch[1]).square().mean()


def learn(model, optimizer, batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()


def fit(epochs, parts=None, body=learn, *, more=(), **options):
    """Returns the model, and the samples of each iteration."""
    seen = []
    with open_run(**{"global_batch": 8} | options) as run:
        model, optimizer, loader, *_ = run.prepare(*(parts or make()), *more)
        for _ in run.epochs(epochs):
            for batch in loader:
                seen.append(torch.as_tensor(batch[2]).tolist())
                body(model, optimizer, batch)
    return model, seen


def fit_plainly(epochs, parts):
    model, optimizer, loader = parts
    for _ in range(epochs):
        for batch in loader:
            learn(model, optimizer, batch)
    return model


def assert_alike(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("order", ["global", "weighted", "own", "stream"])
def test_without_a_launcher_it_is_plain_training(order):
    case = {"order": order, "ema": True, "scaler": True}
    check_against(plainly(**case), elastically(**case, batch=24))


def test_an_earlier_iteration_has_zeros_and_changes_nothing():
    model, optimizer, loader = make()
    scheduler, state, kinds = lr_scheduler.ExponentialLR(optimizer, 0.5), {"count": 0}, []
    with open_run(global_batch=8, state=state) as run:
        prepared = run.prepare(scheduler, loader, optimizer, model)
        assert prepared[0] is scheduler and prepared[2:] == (optimizer, model)
        assert (run.rank, run.size, run.global_batch, len(prepared[1])) == (0, 1, 8, 3)
        assert type(pickle.loads(pickle.dumps(scheduler))) is lr_scheduler.ExponentialLR
        for _ in run.epochs(1):
            for batch in prepared[1]:
                before = model.weight.clone()
                learn(model, optimizer, batch)
                scheduler.step()
                state["count"] += 1
                has_moved = not torch.equal(before, model.weight)
                kinds.append((run.updated, has_moved, bool(model.weight.grad.any())))
                assert scheduler.last_epoch == run.steps + run.updated
            assert run.gather("mine") == ["mine"]
    assert kinds == [(False,) * 3, (True,) * 3] * 3 and state == {"count": 3}


def test_the_block_leaves_pytorch_and_the_objects_as_they_were():
    parts, threads = make(), threading.active_count()
    scheduler = lr_scheduler.StepLR(parts[1], 1)
    before = torch.autograd.backward, torch.amp.GradScaler.scale, parts[1].step, type(scheduler)
    fit(1, parts, more=[scheduler])
    after = torch.autograd.backward, torch.amp.GradScaler.scale, parts[1].step, type(scheduler)
    assert before == after and threading.active_count() == threads
    weight = parts[0].weight.clone()
    assert not torch.equal(fit_plainly(1, parts).weight, weight)


# The loader


def test_a_function_makes_the_scheduler_of_the_updates_in_an_epoch(caplog):
    model, optimizer, loader = make()
    with open_run(global_batch=8) as run:
        *_, scheduler = run.prepare(
            model, optimizer, loader, lambda steps: lr_scheduler.OneCycleLR(optimizer, 1, 2 * steps)
        )
        assert scheduler.total_steps == 6 and not caplog.text
    model, optimizer, loader = parts = make()
    fit(2, parts, more=[lr_scheduler.OneCycleLR(optimizer, 1, 2 * len(loader))])
    assert "made for 12 steps, but the ranks share each epoch and make 6" in caplog.text


class Numpy(data.Sampler):
    def __init__(self):
        self.rng, self.count = np.random.default_rng(1), 0

    def __iter__(self):
        self.count += 1
        order = np.roll(self.rng.permutation(24), self.count + random.randrange(9))
        return iter(order.reshape(-1, 8).tolist())


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"batch_size": 8, "shuffle": True, "num_workers": 1, "persistent_workers": True},
        lambda: {"batch_sampler": Numpy()},
        lambda: {"batch_size": None, "shuffle": True, "dataset": list(make(batch_size=8)[2])},
    ],
    ids=["persistent workers", "batch sampler", "no batch size"],
)
def test_the_order_is_the_loaders_own_also_after_a_resume(options, tmp_path):
    def parts(seed):
        random.seed(seed)
        made = make(**options())
        torch.manual_seed(seed)
        return made

    expected = fit_plainly(4, parts(1))
    fit(4, parts(1), global_batch=None, save_path=tmp_path, max_steps=7)
    assert_alike(fit(4, parts(2), global_batch=None, save_path=tmp_path)[0], expected)


def test_a_dataset_is_read_in_the_scripts_thread_and_its_batches_are_left_as_they_are():
    class Table(Rows):
        base = sqlite3.connect(":memory:")

        def __getitems__(self, indices):
            self.base.execute("select 1")
            return self[indices][0], self.x[indices].sum(1).sin(), np.array(indices)

    def body(model, optimizer, batch):
        assert type(batch[2]) is np.ndarray
        learn(model, optimizer, batch)

    model, _ = fit(1, make(dataset=Table(24), collate_fn=tuple), body)
    Table.base.close()
    assert_alike(model, fit_plainly(1, make(batch_size=8)))


def test_workers_are_set_up_by_the_loaders_function():
    class Late(Rows):
        def __getitem__(self, index):
            return *super().__getitem__(index)[:2], self.worker

    def set_up(number):
        data.get_worker_info().dataset.worker = number

    _, seen = fit(1, make(dataset=Late(24), num_workers=2, worker_init_fn=set_up))
    assert {each[0] for each in seen} == {0, 1}


def test_the_loader_is_the_plain_one_where_it_is_not_trained_on():
    with open_run(global_batch=8) as run:
        model, optimizer, loader = run.prepare(*make())
        assert len(list(loader)) == 6 and len(loader.dataset) == 24
        for _ in run.epochs(2):
            with torch.no_grad():
                assert len(list(loader)) == 6
            assert next(iter(loader))[2].tolist() == [0, 1, 2, 3]  # It is not lost.
            for batch in loader:
                learn(model, optimizer, batch)
            loss_of(model, next(iter(loader))).backward()  # For a saliency map, say.
    assert_alike(model, fit_plainly(2, make(batch_size=8)))


# What is the same as in `train`


def test_a_bad_batch_is_skipped_with_what_it_did_to_the_buffers(caplog, tmp_path):
    def parts(dataset):
        model = nn.Sequential(nn.BatchNorm1d(4), make()[0]).double()
        return model, torch.optim.SGD(model.parameters(), 0.1), data.DataLoader(dataset, 8)

    rows = [Rows(24)[index] for index in range(24)]
    rows[9] = rows[9][0], rows[9][1] * torch.nan, 9
    model, _ = fit(1, parts(rows), metrics_path=tmp_path / "metrics")
    assert_alike(model, fit_plainly(1, parts(rows[:8] + rows[16:])))
    assert "samples 8, 9, 10" in caplog.text
    events = map(json.loads, (tmp_path / "metrics").read_text().splitlines())
    updates = [each for each in events if each["event"] == "average"]
    assert [each["skipped"] for each in updates] == [False, True, False]
    first, _, loader = parts(rows)
    assert updates[0]["loss"] == pytest.approx(loss_of(first, next(iter(loader))).item())


def test_checkpoints_pass_between_train_and_a_scripts_loop(tmp_path):
    def managed(epochs):
        model, optimizer, loader = make()
        options = {"epochs": epochs, "policy": Sync(8), "order": range(24), "save_path": tmp_path}
        trio.run(lambda: train(model, optimizer, loader.dataset, loss_of, **options))
        return model

    managed(1)
    assert len(fit(2, save_path=tmp_path, max_steps=5)[1]) == 4
    expected = fit_plainly(3, make(batch_size=8))
    assert_alike(managed(3), expected)
    load_weights(fresh := make()[0], tmp_path)
    assert_alike(fresh, expected)


def test_a_validation_stops_the_run_and_a_resume_replays_the_schedulers_calls(tmp_path):
    def fit_until_stuck(factor, patience):
        model, optimizer, loader = make()
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=factor, patience=0)
        held_out = Validation(Rows(5), lambda *_: 1.0, patience=patience)
        with open_run(validation=held_out, save_path=tmp_path) as run:
            model, optimizer, loader, _ = run.prepare(model, optimizer, loader, scheduler)
            for _ in run.epochs():
                for batch in loader:
                    learn(model, optimizer, batch)
                scheduler.step(run.validations[-1].metrics["loss"])
        return len(run.validations), optimizer.param_groups[0]["lr"]

    assert fit_until_stuck(0.5, 2) == (3, 0.1 * 0.5**2)
    assert fit_until_stuck(0.25, 3) == (4, 0.1 * 0.25**3)


def test_a_loop_that_breaks_keeps_its_last_update(tmp_path):
    with open_run(save_path=tmp_path, state={"note": 1}) as run:
        model, optimizer, loader = run.prepare(*make())
        for _ in run.epochs(2):
            learn(model, optimizer, next(iter(loader)))
            break
    assert fit(1, global_batch=None, save_path=tmp_path)[1][0] == [4, 5, 6, 7]


CHANGES = ["prologue", "forward", "clipping", "stepped", "epilogue"]


@pytest.mark.parametrize("ending", ["signal", "exception"])
@pytest.mark.parametrize("moment", CHANGES)
@pytest.mark.parametrize("place", CHANGES)
def test_what_the_script_changes_counts_once_over_a_resume(tmp_path, place, moment, ending):
    """It decays a small and a large entry of `state`, and between updates also the rate."""

    def script(opening, batch_size, countdown=0):
        model, optimizer, loader = make(batch_size=batch_size)
        state = {"small": 1.0, "large": torch.ones(10**4, dtype=torch.float64)}

        def at(here):
            nonlocal countdown
            if here == place:
                state["small"] *= 0.9
                state["large"] *= 0.95
                optimizer.param_groups[0]["lr"] *= 0.5 if here.endswith("logue") else 1
            if here == moment and (countdown := countdown - 1) == 0:
                if ending == "exception":
                    raise KeyError
                signal.raise_signal(signal.SIGTERM)

        with opening(state) as run:
            loader = run.prepare(model, optimizer, loader)[2] if run else loader
            for _ in run.epochs(3) if run else range(3):
                at("prologue")
                for batch in loader:
                    factor = state["small"] * state["large"][0]
                    at("forward")
                    optimizer.zero_grad()
                    (factor * loss_of(model, batch)).backward()
                    at("clipping")
                    optimizer.step()
                    at("stepped")
                at("epilogue")
        return model.state_dict(), state, optimizer.param_groups[0]["lr"]

    def opening(state):
        return open_run(global_batch=8, state=state, save_path=tmp_path)

    with pytest.raises((KeyError, Preempted)):
        script(opening, 4, countdown=2 if moment.endswith("logue") else 10)
    torch.testing.assert_close(script(opening, 4), script(lambda _: nullcontext(), 8))


def test_a_second_loop_inside_the_first_takes_none_of_its_samples():
    model, optimizer, plain = make()
    seen, sizes = [], []
    with open_run(global_batch=8) as run:
        loader = run.prepare(model, optimizer, plain)[2]
        for _ in run.epochs(1):
            for batch in loader:
                learn(model, optimizer, batch)
                seen += batch[2].tolist()
                sizes.append(len(list(loader)))
    assert seen == list(range(24)) and sizes == [6] * 6
    with pytest.raises(TrainingError, match="a second loop"), open_run() as run:
        loader = run.prepare(*make())[2]
        for _ in run.epochs(1):
            for _ in loader:
                list(loader)


def test_a_batch_that_is_fetched_before_backward_is_refused_and_one_that_is_skipped_is_not():
    def skip_after_forward(model, optimizer, batch):
        if loss_of(model, batch) is not None and batch[2][0] % 8:
            learn(model, optimizer, batch)

    assert len(fit(1, body=skip_after_forward)[1]) == 6
    with pytest.raises(TrainingError, match="earlier batch"), open_run() as run:
        model, _, loader = run.prepare(*make())
        for _ in run.epochs(1):
            loss = loss_of(model, next(batches := iter(loader)))
            next(batches)
            (2 * loss).backward()


def test_padding_is_found_among_all_batches_of_the_update():
    def only_the_middle(model, optimizer, batch):
        if batch[2][0] % 12 == 4:
            learn(model, optimizer, batch)

    reference = make(dataset=data.Subset(Rows(24), [4, 5, 6, 7, 16, 17, 18, 19]))
    assert_alike(fit(1, body=only_the_middle, global_batch=12)[0], fit_plainly(1, reference))


def test_hooks_and_functions_of_the_scripts_own_give_what_they_do_plainly():
    workspace = torch.zeros(2, 4, dtype=torch.float64)

    class Odd(torch.autograd.Function):
        """One gradient is a view of memory that is used again, and the other is missing."""

        @staticmethod
        def forward(ctx, x, weight, bias):
            ctx.x = x
            return x @ weight.T + bias

        @staticmethod
        def backward(ctx, gradient):
            return None, workspace[:1].copy_(gradient.T @ ctx.x), None

    def double(param):
        param.grad *= 2

    def body(model, optimizer, batch):
        optimizer.zero_grad()
        hook = model.weight.register_post_accumulate_grad_hook(double)
        (Odd.apply(batch[0], model.weight, model.bias)[:, 0] - batch[1]).square().mean().backward()
        hook.remove()
        optimizer.step()

    reference, optimizer, loader = make(batch_size=8)
    for batch in loader:
        body(reference, optimizer, batch)
    assert_alike(fit(1, body=body)[0], reference)


def test_an_update_of_weight_0_is_passed_over():
    (model, optimizer, loader), scaler = make(), torch.amp.GradScaler("cpu")
    with open_run(global_batch=8) as run:
        loader = run.prepare(model, optimizer, loader, scaler)[2]
        for _ in run.epochs(1):
            for batch in loader:
                optimizer.param_groups[0]["lr"] = 0.1 if run.steps else 5
                run.weigh(4 * bool(run.steps))
                optimizer.zero_grad()
                scaler.scale(loss_of(model, batch)).backward()
                scaler.step(optimizer)
                scaler.update()
    reference = make(dataset=data.Subset(Rows(24), range(8, 24)), batch_size=8)
    assert_alike(model, fit_plainly(1, reference))


def test_a_break_on_one_rank_ends_the_run_on_all(processes):
    def main(way):
        import torch

        from nexus_elastic.pytorch import open_run

        model, epochs = torch.nn.Linear(1, 1), 3 if way == "inner" else 10**9
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with open_run() as run:
            loader = run.prepare(model, optimizer, torch.utils.data.DataLoader(torch.ones(8, 1)))[2]
            for epoch in run.epochs(epochs):
                for x in loader:
                    model(x).sum().backward()
                    optimizer.step()
                    if (way, run.rank, run.steps) == ("inner", 0, 9):
                        break
                if (way, run.rank, epoch) == ("outer", 0, 2):
                    break
        print(run.steps, model.bias.item())

    for way, steps in [("outer", "12"), ("inner", "10")]:
        first, second = processes.check(2, main, way, options=["--no-prefix"]).stdout.splitlines()
        assert first == second and first.split()[0] == steps


def test_an_error_inside_the_optimizer_saves_no_half_update(tmp_path, caplog):
    def fail(optimizer, *_):
        if optimizer.state:
            optimizer.param_groups[0]["params"][0].data += 1
            raise KeyError

    parts = make()
    parts[1].register_step_pre_hook(fail)
    with pytest.raises(KeyError):
        fit(1, parts, save_path=tmp_path, save_every=1)
    assert "its last checkpoint stays" in caplog.text
    assert_alike(fit(1, save_path=tmp_path)[0], fit_plainly(1, make(batch_size=8)))


def test_a_compiled_step_and_a_parameter_that_is_thawed():
    parts = make()
    parts[0].bias.requires_grad_(False)
    compiled, bias = torch.compile(learn, backend="aot_eager"), parts[0].bias.clone()

    def body(model, optimizer, batch):
        if batch[2][0] == 16:
            assert torch.equal(model.bias.requires_grad_(), bias)
        compiled(model, optimizer, batch)

    expected, optimizer, loader = make(batch_size=8)
    for number, batch in enumerate(loader):
        expected.bias.requires_grad_(number == 2)
        learn(expected, optimizer, batch)
    assert_alike(fit(1, parts, body)[0], expected)


# Refusals


def twice(model, optimizer, batch):
    loss_of(model, batch).backward()
    learn(model, optimizer, batch)


def twice_and_caught(model, optimizer, batch):
    with pytest.raises(TrainingError):
        twice(model, optimizer, batch)


def with_a_counter(model, optimizer, batch):
    optimizer.param_groups[0]["lr"] = 1 / (1 + batch[2][0].item())
    learn(model, optimizer, batch)


def in_a_thread(model, optimizer, batch):
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        thread.submit(loss_of(model, batch).backward).result()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (twice, "second backward pass"),
        (twice_and_caught, "second backward pass"),
        (with_a_counter, "from run.steps"),
        (in_a_thread, "in the thread that"),
        (lambda model, _, batch: loss_of(model, batch).backward(), "larger global_batch"),
        (lambda _, optimizer, __: optimizer.step(), "one loss.backward"),
        (lambda *args: (learn(*args), args[1].step()), "then one optimizer.step"),
        (lambda _, optimizer, __: optimizer.step(lambda: 0), "closure"),
        (lambda model, *_: torch.optim.Adam(model.parameters()).step(), "this Adam would step"),
        (lambda *args: (learn(*args), lr_scheduler.StepLR(args[1], 1)), "would run too fast"),
        (lambda *_: torch.amp.GradScaler("cpu").scale(torch.ones(())), "pass this GradScaler"),
    ],
)
def test_an_iteration_that_cannot_be_right_raises(body, words):
    with pytest.raises(TrainingError, match=words):
        fit(1, body=body)


def test_loops_that_cannot_be_right_raise():
    with open_run() as run:
        with pytest.raises(RuntimeError, match="prepare"):
            run.epochs(1)
        model, optimizer, loader = make()
        *_, loader, scheduler = run.prepare(
            model, optimizer, loader, lr_scheduler.StepLR(optimizer, 1)
        )
        with pytest.raises(TrainingError, match=r"run\.epochs"):
            learn(model, optimizer, next(iter(loader)))
        with pytest.raises(TrainingError, match="epoch 0 has samples left"):
            for _ in run.epochs(2):
                learn(model, optimizer, next(iter(loader)))
        with pytest.raises(RuntimeError, match="one loop over"):
            run.epochs(3)
        with pytest.raises(RuntimeError, match="after an epoch's inner loop"):
            run.gather(1)
        next(iter(loader))
        with pytest.raises(TrainingError, match=r"after optimizer\.step"):
            scheduler.step()
    parts = make()
    lr_scheduler.StepLR(parts[1], 1)
    with pytest.raises(ConfigError, match="has not been given"):
        fit(1, parts)


def test_prepare_names_what_is_wrong_with_its_objects():
    class Own(data.DataLoader):
        def __iter__(self):
            return iter(())

    model, optimizer, loader = make()
    for objects, words in [
        ((model, loader), "needs the optimizer"),
        ((model, optimizer, loader, copy.copy(loader)), "only the one for training"),
        ((nn.DataParallel(model), optimizer, loader), "remove the DataParallel"),
        ((model, optimizer, [1]), "not a list"),
        ((model, optimizer, Own(Rows(1))), "__iter__ of its own"),
        (make(batch_sampler=[[0], [1, 2]]), "batches of different sizes"),
    ]:
        with open_run() as run, pytest.raises((TypeError, ValueError), match=words):
            run.prepare(*objects)
