import copy
import os

import pytest

from nexus_elastic.training import Async, Cadence, Sync, open_worker, train
from nexus_trio.testing import Crashed, open_simulation
from support.lazy import lr_scheduler, nn, torch
from support.models import fit, order, succeeded
from support.torch_models import OPTIMIZERS, network, plain_loop, samples, squared_error


def backward(model, data):
    (loss := squared_error(model, data)).backward()
    return loss


def assert_close(state, model, atol=1e-12):
    torch.testing.assert_close(state.params, dict(model.named_parameters()), rtol=0, atol=atol)


async def test_a_linear_layer_has_two_parameters_and_both_tiers_give_its_bits():
    dataset = [(x.float(), y.float()) for x, y in samples(16)]
    models = [first := nn.Linear(3, 1), copy.deepcopy(first), copy.deepcopy(first)]
    optimizers = [OPTIMIZERS["adam"](each) for each in models]
    options = {"batch_size": 4, "epochs": 2}
    managed = await train(models[0], optimizers[0], dataset, squared_error, **options)
    cooperative = await fit(models[1], optimizers[1], dataset, backward, **options)
    plain_loop(models[2], optimizers[2], dataset, 4, 2)
    assert (list(managed.params), managed.buffers) == (["weight", "bias"], {})
    assert optimizers[0].state[first.bias]["step"] == 8
    for state in (managed, cooperative):
        assert_close(state, models[0], atol=0)
        assert_close(state, models[2], atol=0)


SCHEDULERS = {
    "sgd": lambda optimizer, total: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total),
    "adam": lambda optimizer, total: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [0, 2], 0.5)],
        [total - 4],
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("churn", [False, True], ids=["calm", "churn"])
async def test_a_global_batch_matches_one_process(sim, name, ranks, churn):
    sizes = set()

    async def main():
        model = network()
        optimizer = OPTIMIZERS[name](model)
        return await fit(
            *(model, optimizer, samples(47), backward),
            batch_size=3,
            epochs=2,
            policy=Sync(global_batch=10),
            scheduler=lambda total: SCHEDULERS[name](optimizer, total),
            max_grad_norm=1,
            pause=lambda _: 1,
            after=lambda worker, _: sizes.add(worker.comm.size),
        )

    if churn:
        sim.join(at=0.5)
        sim.crash(0, at=5.5 if ranks > 1 else 10.5)
    results = await sim.run(ranks, main)
    assert not churn or (isinstance(results.pop(0), Crashed) and sizes == {ranks, ranks + 1})
    optimizer = OPTIMIZERS[name](model := network())
    plain_loop(model, optimizer, samples(47), 10, 2, SCHEDULERS[name](optimizer, 10), max_norm=1)
    for state in succeeded(results):
        assert_close(state, model)


def test_so_it_does_on_real_processes_when_one_is_killed_and_replaced(processes):
    async def main():
        import os
        import signal

        import torch

        from nexus_elastic.training import Sync, train
        from support.torch_models import OPTIMIZERS, network, plain_loop, samples, squared_error

        def on_step(worker, outcome):
            if os.environ.get("NEXUS_TRIO_RANK") == "0" and worker.steps == 2:
                os.kill(os.getpid(), signal.SIGKILL)

        model, reference = network(), network()
        options = {"batch_size": 2, "epochs": 2, "policy": Sync(10), "min_size": 3}
        optimizer = OPTIMIZERS["adam"](model)
        await train(model, optimizer, samples(47), squared_error, on_step=on_step, **options)
        plain_loop(reference, OPTIMIZERS["adam"](reference), samples(47), 10, 2)
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-12)
        print("matches")

    job = processes.check(3, main, options=["--min=2", "--respawn"])
    assert job.stdout.count("matches") == 3, job.stderr


def odd_model():
    """Its parameters are tied, frozen, unused, rarely used, sparse, complex, half and strided."""
    model = nn.Module()
    torch.manual_seed(0)
    model.embedding = nn.Embedding(12, 4, sparse=True)
    model.first, model.second = nn.Linear(4, 4), nn.Linear(4, 4)
    model.second.weight = model.first.weight
    model.first.bias.requires_grad = False
    model.unused, model.rare = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(()))
    model.phase = nn.Parameter(torch.ones(4, dtype=torch.complex64) * (1 + 1j))
    model.half_bias = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    model.strided = nn.Parameter(torch.rand(4, 2).T)
    return model


def odd_loss(model, indices):
    hidden = model.second(model.first(model.embedding(indices)).tanh())
    losses = ((hidden * model.phase).abs() @ model.strided.T).square().mean(1)
    if (indices == 5).any():
        losses = losses + model.rare * (indices == 5)
    return losses.mean() + model.half_bias.float().sum() / 8


async def test_odd_parameters_train_as_in_one_process_and_survive_a_checkpoint(tmp_path):
    def make():
        model = odd_model()
        dense = [each for name, each in model.named_parameters() if "embedding" not in name]
        groups = [{"params": dense, "weight_decay": 0.1}, {"params": [model.embedding.weight]}]
        return model, torch.optim.SGD(groups, lr=0.05, momentum=0.5)

    for ranks, epochs in ((2, 1), (3, 2)):
        options = {"batch_size": 2, "epochs": epochs, "policy": Sync(4), "save_path": tmp_path}
        async with open_simulation() as sim:
            results = await sim.run(
                ranks, lambda o=options: train(*make(), range(12), odd_loss, **o)
            )
    model, optimizer = make()
    for epoch in range(2):
        for indices in torch.tensor(order(0, epoch, 12)).split(4):
            optimizer.zero_grad()
            odd_loss(model, indices).backward()
            optimizer.step()
    for state in succeeded(results):
        assert_close(state, model, atol=1e-5)
        assert state.params["unused"].tolist() == [1, 1]


@pytest.mark.parametrize("policy", [Sync(), Cadence(2), Async(anchor=2)], ids=repr)
async def test_batch_norm_ends_equal_and_one_rate_holds_for_all(sim, policy):
    rates = {}

    async def main():
        model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)).double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def after(worker, _):
            assert model.training and not model[1].training
            rate = optimizer.param_groups[0]["lr"]
            assert rates.setdefault(worker.steps, rate) == rate

        model[1].eval()
        return await fit(
            *(model, optimizer, samples(80), backward),
            batch_size=4,
            epochs=2,
            policy=policy,
            scheduler=lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
            evaluate=lambda model: (model.training, torch.is_grad_enabled(), torch.ones(())),
            pause=lambda worker: 1 + 2 * worker.comm.rank,
            after=after,
        )

    first, second = succeeded(await sim.run(2, main))
    assert rates == {step: pytest.approx(0.1 / (1 + step)) for step in rates} and max(rates) == 20
    assert first.evaluations[1] == (False, False, 1.0)
    torch.testing.assert_close(first.params, second.params, rtol=0, atol=0)
    torch.testing.assert_close(first.buffers, second.buffers, rtol=0, atol=0)
    assert first.buffers["0.running_mean"].abs().min() > 0


async def test_buffers_that_are_not_saved_start_as_rank_0_has_them(sim, tmp_path):
    numbers = iter(range(1, 4))

    async def main():
        model, own = network(), next(numbers)
        buffers = {
            "random": torch.full((2,), float(own)),
            "expanded": torch.ones(1).expand(3),
            "cache": torch.ones(own),
            "sparse": torch.eye(2).to_sparse(),
        }
        for name, buffer in buffers.items():
            model.register_buffer(name, buffer, persistent=False)
        optimizer = OPTIMIZERS["sgd"](model)
        options = {"batch_size": 1, "save_path": tmp_path, "pause": lambda _: 1}
        state = await fit(model, optimizer, samples(8), backward, **options)
        assert state.buffers == {} and len(model.cache) == own
        model.cache.resize_(99)
        return own, model.random.tolist()

    sim.join(at=0.5)
    (first, _), *_ = results = succeeded(await sim.run(2, main))
    assert [values for _, values in results] == [[first] * 2] * 3


async def test_a_buffer_that_changes_its_shape_is_named():
    def grow(model, data):
        model.table = torch.ones(3)
        return squared_error(model, data)

    (model := network()).register_buffer("table", torch.ones(1))
    with pytest.raises(RuntimeError, match=r"'table' has changed its shape from \(1,\) to \(3,\)"):
        await train(model, OPTIMIZERS["sgd"](model), samples(4), grow)


async def test_one_ranks_overflow_skips_the_update_and_lowers_the_scale_on_all(sim):
    async def main():
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler("cpu")
        options = {"batch_size": 1, "epochs": 3, "scaler": scaler}
        async with open_worker(model, optimizer, range(2), **options) as worker:
            while plan := await worker.next_plan():
                while await worker.next_batch():
                    overflows = (plan.epoch, worker.comm.rank) == (1, 1)
                    loss = model.weight.sum() * (1e38 if overflows else 1)
                    scaler.scale(loss).backward()
                    await worker.step(loss)
        return model.weight.item(), scaler.get_scale()

    assert await sim.run(3, main) == [(-2, 2**15)] * 3  # The third never has a batch.


async def test_mistakes_that_would_train_wrongly_in_silence_are_refused():
    model = network()
    stranger = nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match="parameters that are not the model's"):
        await train(model, torch.optim.SGD([*model.parameters(), stranger]), [1], squared_error)
    with pytest.raises(RuntimeError, match=r"call loss.backward\(\)"):
        await fit(model, OPTIMIZERS["sgd"](model), samples(4), squared_error)

    def thaw(worker, outcome):
        model.requires_grad_(True)

    model[0].requires_grad_(False)
    options = {"batch_size": 1, "policy": Cadence(), "on_step": thaw}
    with pytest.raises(RuntimeError, match="has become trainable"):
        await train(model, OPTIMIZERS["sgd"](model), samples(4), squared_error, **options)


def test_batches_are_moved_to_the_models_device():
    """The meta device stands in for a GPU. It holds no values, so no worker can open on it."""
    from nexus_elastic.training._models.torch_model import TorchModel

    model = nn.Linear(1, 1, device="meta")
    batch = {"x": (torch.ones(2), torch.ones(2).numpy()), "name": "rows"}
    moved = TorchModel(model).place(batch)
    assert [each.device.type for each in moved["x"]] == ["meta"] * 2 and moved["name"] == "rows"


def test_large_gradients_are_summed_in_shared_memory_that_no_fork_has_to_copy(processes):
    async def main(batch_size):
        import torch

        from nexus_elastic.training import Sync, open_worker
        from nexus_trio._internal import is_shared
        from support.torch_models import plain_loop, samples, squared_error

        def make():
            torch.manual_seed(0)
            sizes = [(3, 800), (800, 800), (800, 1)]
            model = torch.nn.Sequential(*(torch.nn.Linear(*each) for each in sizes)).double()
            return model, torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

        (model, optimizer), (reference, _) = pair = make(), make()
        options = {"batch_size": batch_size, "epochs": 2, "policy": Sync(8)}
        shared = []

        def look(*_):
            shared.append(is_shared(gradient := model[1].weight.grad.numpy()))
            if not (child := os.fork()):
                os._exit(int(gradient.any()))
            assert gradient.any() and os.waitpid(child, 0)[1] == 0

        optimizer.register_step_pre_hook(look)
        async with open_worker(model, optimizer, samples(27), **options) as worker:
            while await worker.next_plan():
                while batch := await worker.next_batch():
                    for _ in range(2):
                        ((loss := squared_error(model, batch.data)) / 2).backward()
                    await worker.step(loss)
        plain_loop(*pair[1], samples(27), 8, 2)
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-12)
        squared_error(model, samples(1)[0]).backward()
        assert shared == [True] * 8 and not is_shared(model[1].weight.grad.numpy())

    for ranks, batch_size in ((2, 4), (3, 2)):
        processes.check(ranks, main, batch_size)
