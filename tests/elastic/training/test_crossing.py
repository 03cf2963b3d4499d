"""Policies, wrappers, schedulers, scalers and datasets, each beside each of the others.

Every case has a death, a join, a bad batch and a resume. Under `Sync(global_batch=...)` it must end
where a plain PyTorch loop does, and under the other policies with all ranks alike.
"""

import itertools
import math
import os
import random
import signal

import numpy as np
import pytest
import trio

from nexus_elastic.training import (
    Async,
    CachedDataset,
    Cadence,
    DiLoCo,
    SamplePool,
    Shards,
    Sync,
    Validation,
    open_worker,
)
from nexus_trio.testing import Crashed
from support.lazy import lr_scheduler, nn, torch
from support.models import order, simulate, succeeded
from support.processes import finish
from support.torch_models import SCALERS, WRAPPERS, samples, squared_error, stateful_network

SIZE, BATCH, EPOCHS, BAD = 58, 12, 4, 17
STEPS = EPOCHS * math.ceil(SIZE / BATCH)

POLICIES = {
    "global": Sync(BATCH),
    "sync": Sync(),
    "cadence": Cadence(1),
    "diloco": Cadence(1, outer=DiLoCo()),
    "async": Async(anchor=1),
}
SCHEDULERS = {
    "none": lambda optimizer, total: None,
    "cosine": lambda optimizer, total: lr_scheduler.CosineAnnealingLR(optimizer, total),
    "one cycle": lambda optimizer, total: lr_scheduler.OneCycleLR(optimizer, 0.02, total),
    "plateau": lambda optimizer, total: lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0),
}


def rows():
    data = samples(SIZE)
    data[BAD][0][0] = math.nan
    return data


def backwards(epoch, rng=None):
    return np.roll(np.arange(SIZE)[::-1], 5 * epoch).tolist()


def shuffled(epoch):
    return order(0, epoch, SIZE)


def in_shards():
    return Shards([(data := rows())[:20], data[20:]], iter, shuffle=0)


# Each with its options, and the order that the plain loop takes.
DATASETS = {
    "list": (rows, {}, shuffled),
    "cached": (lambda: CachedDataset(rows()), {}, shuffled),
    "pool": (lambda: SamplePool(rows()), {}, shuffled),
    "own order": (rows, {"order": backwards}, backwards),
    "shards": (in_shards, {"max_steps": STEPS}, lambda epoch: range(SIZE)),
}
FEATURES = [POLICIES, WRAPPERS, SCHEDULERS, SCALERS, DATASETS]


def pairwise(features):
    """Few cases, among which any two choices meet. The seed is fixed."""
    cases = list(itertools.product(*features))
    random.Random(0).shuffle(cases)

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    missing = set().union(*map(pairs, cases))
    while missing:
        yield (case := max(cases, key=lambda case: len(pairs(case) & missing)))
        missing -= pairs(case)


def cases():
    """Those that have a reference are crossed by themselves too."""
    chosen = {*pairwise(FEATURES), *pairwise([["global"], *FEATURES[1:]])}
    rest = set(itertools.product(*FEATURES)) - chosen
    more = random.Random(0).sample(sorted(rest), 60)
    return [*sorted(chosen), *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in more)]


def make(policy, wrapper, scaler):
    """Batch norm and dropout depend on how a batch is cut, so a plain loop could not match them."""
    if policy == "global":
        torch.manual_seed(0)
        inner = nn.Sequential(nn.Sequential(nn.Linear(3, 8), nn.Tanh()), nn.Linear(8, 1)).double()
    else:
        inner = stateful_network()
    model = WRAPPERS[wrapper](inner)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    return model, optimizer, SCALERS[scaler](), torch.zeros_like(next(model.parameters()))


def follow(average, model):
    average.lerp_(next(model.parameters()).detach(), 0.1)


def plain_loop(scheduler, scaler, dataset):
    model, optimizer, scaler, average = make("global", "plain", scaler)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    schedule, losses = SCHEDULERS[scheduler](optimizer, STEPS), []
    for epoch in range(EPOCHS):
        for data in torch.utils.data.DataLoader(rows(), BATCH, sampler=DATASETS[dataset][2](epoch)):
            optimizer.zero_grad()
            scaler.scale(squared_error(model, data)).backward()
            scaler.unscale_(optimizer)
            if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
                scaler.step(optimizer)
            scaler.update()
            follow(average, model)
            if scheduler not in ("none", "plateau"):
                schedule.step()
        losses.append(squared_error(model, torch.utils.data.default_collate(samples(11))).item())
        if scheduler == "plateau":
            schedule.step(losses[-1])
    return [*model.state_dict().values(), average, losses]


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")  # The plain loop's.
@pytest.mark.parametrize(("policy", "wrapper", "scheduler", "scaler", "dataset"), cases())
async def test_with_a_death_a_join_a_bad_batch_and_a_resume(
    tmp_path, policy, wrapper, scheduler, scaler, dataset
):
    dice, sizes = random.Random(f"{policy} {wrapper} {scheduler} {scaler} {dataset}"), set()
    make_dataset, more, _ = DATASETS[dataset]

    async def main(last):
        model, optimizer, scaling, average = make(policy, wrapper, scaler)
        options = {"batch_size": 4, "epochs": EPOCHS, "policy": POLICIES[policy], **more}
        options |= {"scaler": scaling, "max_grad_norm": 1, "save_path": tmp_path}
        options |= {"state": {"average": average}, "on_update": lambda *_: follow(average, model)}
        options["validation"] = Validation(samples(11), squared_error)
        if scheduler != "none":
            options["scheduler"] = lambda total: SCHEDULERS[scheduler](optimizer, total)
        async with open_worker(model, optimizer, make_dataset(), **options) as worker:
            while await worker.next_plan():
                while batch := await worker.next_batch():
                    loss = squared_error(model, batch.data)
                    (scaling.scale(loss) if scaling else loss).backward()
                    await trio.sleep(1)
                    await worker.step(loss)
                    sizes.add(tuple(each.id for each in worker.comm.members))
                    if worker.steps >= last:
                        worker.request_stop()
            state = await worker.finish()
        losses = [each.metrics["loss"] for each in state.validations]
        return state, [*model.state_dict().values(), average, losses]

    def plan(sim):
        sim.crash(victim, at=dice.uniform(0.1, 7))
        sim.join(at=dice.uniform(0.1, 4))

    victim, seed = dice.randrange(3), dice.randrange(1000)
    results = await simulate(3, lambda: main(dice.choice([12, 14, 15])), plan, seed=seed)
    assert isinstance(results.pop(victim), Crashed) and len(succeeded(results)) == 3
    assert not results[0][0].complete and len(sizes) > 1
    resumed = succeeded(await simulate(2, lambda: main(math.inf), seed=seed))
    for (_, first), *others in (results, resumed):
        torch.testing.assert_close(
            [each for _, each in others], [first] * len(others), rtol=0, atol=0
        )
    state, values = resumed[0]
    assert (state.complete, state.samples, state.skipped) == (True, EPOCHS * SIZE, EPOCHS)
    assert values[-1][-1] < 5 and all(each.isfinite().all() for each in state.buffers.values())
    if policy == "global":
        torch.testing.assert_close(
            values, plain_loop(scheduler, scaler, dataset), rtol=0, atol=1e-9
        )


def test_so_it_does_between_hosts_with_a_folder_each_and_worker_processes(hosts):
    async def main(last):
        import socket

        import torch

        from nexus_elastic.training import Sync, Validation, train
        from support.torch_models import OPTIMIZERS, network, plain_loop, samples, squared_error

        def on_step(worker, outcome):
            if worker.steps == 3 and os.environ["NEXUS_TRIO_RANK"] == "1":
                os.kill(os.getpid(), signal.SIGKILL)
            if worker.steps == last:
                worker.request_stop()

        model, reference = network(), network()
        options = {"batch_size": 3, "epochs": 3, "policy": Sync(10), "num_workers": 1}
        options |= {"validation": Validation(samples(9), squared_error), "on_step": on_step}
        data = OPTIMIZERS["adam"](model), samples(47), squared_error
        state = await train(model, *data, save_path=socket.gethostname(), **options)
        if state.complete:
            plain_loop(reference, OPTIMIZERS["adam"](reference), samples(47), 10, 3)
            torch.testing.assert_close(state.params, reference.state_dict(), rtol=0, atol=1e-12)
        print(state.samples, len(state.validations))

    a, b, c = hosts.add(3)
    ranks = [finish(each) for each in hosts.start_world([a, a, b], main, 7)]
    assert [each.stdout for each in ranks] == ["67 1\n", "", "67 1\n"], ranks[0].stderr
    for rank in map(finish, hosts.start_world([c, b], main, None)):  # Only b has a checkpoint.
        assert rank.stdout == "141 3\n", rank.stderr
