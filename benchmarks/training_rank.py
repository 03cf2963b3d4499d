"""One rank of a job that training.py starts. Rank 0 prints its figures as JSON."""

import json
import os
import signal
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import trio

from nexus_collectives import all_reduce, barrier
from nexus_elastic import training

sys.path.append(str(Path(__file__).parent.parent / "examples"))

SECONDS = (0.01, 0.03, 0.03)  # For a batch, by rank. They are slept, so that two cores will do.
BATCH, EPOCHS = 32, 30
ROUNDS, STEPS = 25, 10


async def train_digits(policy: str, seed: int, metrics: str, fatal_step: int | None) -> None:
    from digits import Digits, Momentum, Network

    rank, digits, model = int(os.environ["NEXUS_TRIO_RANK"]), Digits(), Network(seed)
    model.params["tally"] = model.params["tally"][:0]  # It would count in the divergence.

    def loss(model: Network, batch: tuple) -> float:
        deadline = time.perf_counter() + SECONDS[rank]
        value = model.loss(batch)
        model.grads["tally"] = model.params["tally"]
        time.sleep(max(0, deadline - time.perf_counter()))
        return value

    def on_step(worker: training.Worker, _: object) -> None:
        if rank == 2 and fatal_step is not None and worker.steps >= fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    await training.train(
        *(model, Momentum(model), digits, loss),
        batch_size=BATCH,
        epochs=EPOCHS,
        seed=seed,
        policy=getattr(training, policy)(),
        metrics_path=metrics,
        progress=False,
        on_step=on_step,
    )
    if rank == 0:
        print(json.dumps(digits.accuracy(model)))


def make() -> tuple[Any, Any]:
    """10 million parameters."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [each for _ in range(10) for each in (nn.Linear(1000, 1000), nn.ReLU())]
    model = nn.Sequential(*layers[:-1])
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


async def save_often(folder: str) -> None:
    """Each batch sleeps, so that a write has a core to itself, as it has beside a GPU."""
    import torch

    (model, _), metrics, gaps = make(), Path(folder, "metrics"), []
    optimizer = torch.optim.Adam(model.parameters())
    options = {"batch_size": 1, "save_path": folder, "save_every": STEPS, "metrics_path": metrics}
    async with training.open_worker(
        model, optimizer, torch.randn(10**4, 1000), max_steps=ROUNDS * STEPS + 1, **options
    ) as worker:
        await worker.next_plan()
        while True:
            await barrier(worker.comm)
            began = time.perf_counter()
            if not (batch := await worker.next_batch()):
                break
            if worker.steps and worker.steps % STEPS == 0:
                gaps.append(await all_reduce(worker.comm, time.perf_counter() - began, "max"))
            (loss := model(batch.data).square().mean()).backward()
            await trio.sleep(0.05)
            await worker.step(loss)
        await worker.finish()
    if worker.comm.rank == 0:
        events = map(json.loads, (await trio.Path(metrics).read_text()).splitlines())
        writes = [each["writing"] for each in events if each["event"] == "checkpoint"]
        print(json.dumps([statistics.median(gaps), statistics.median(writes)]))


async def race_ddp() -> None:
    from torch import nn

    size = int(os.environ["WORLD_SIZE"])
    (ours, optimizer), peers, dataset = make(), open_peers(), noise(size * ROUNDS * STEPS)
    times: list[list[float]] = [[], [], []]
    async with training.open_worker(ours, optimizer, dataset, batch_size=BATCH) as worker:
        await worker.next_plan()
        for _ in range(ROUNDS):
            batches = []
            await barrier(worker.comm)
            began = time.perf_counter()
            for _ in range(STEPS):
                batches.append(batch := (await worker.next_batch()).data)
                (loss := nn.functional.mse_loss(ours(batch[0]), batch[1])).backward()
                await worker.step(loss)
            times[0].append(await all_reduce(worker.comm, time.perf_counter() - began, "max"))

            for (ddp, own), samples in zip(peers, times[1:], strict=True):
                began = time.perf_counter()
                for x, y in batches:  # It has its batches for nothing.
                    nn.functional.mse_loss(ddp(x), y).backward()
                    own.step()
                    own.zero_grad()
                samples.append(await all_reduce(worker.comm, time.perf_counter() - began, "max"))
    conclude(ours, peers, times)


def race_ddp_in_loop() -> None:
    """Each round is an epoch, and all three run the same loop over the same kind of loader."""
    import torch.distributed as dist
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler

    from nexus_elastic.pytorch import open_run

    def time_epoch(model: Any, optimizer: Any, loader: Any) -> float:
        dist.barrier()
        began = time.perf_counter()
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        return time.perf_counter() - began

    (ours, optimizer), peers = make(), open_peers()
    dataset = noise(dist.get_world_size() * STEPS)
    shared = DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset, shuffle=False))
    rounds = []
    with open_run() as run:
        prepared = run.prepare(ours, optimizer, shared)
        for _ in run.epochs(ROUNDS):
            own = [time_epoch(*prepared), *(time_epoch(*each, shared) for each in peers)]
            rounds.append(list(map(max, zip(*run.gather(own), strict=True))))
    conclude(ours, peers, list(zip(*rounds, strict=True)))


def noise(batches: int) -> Any:
    import torch

    rows = torch.randn(BATCH * batches, 1000)
    return torch.utils.data.TensorDataset(rows, rows.roll(1, 1))


def open_peers() -> list[tuple[Any, Any]]:
    """DistributedDataParallel on Gloo, with its defaults and with bucket views."""
    import torch

    torch.distributed.init_process_group("gloo")
    return [
        (torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=is_view), own)
        for is_view, (model, own) in [(False, make()), (True, make())]
    ]


def conclude(ours: Any, peers: list[tuple[Any, Any]], times: Any) -> None:
    import torch

    for ddp, _ in peers:
        torch.testing.assert_close(ours.state_dict(), ddp.module.state_dict())
    if torch.distributed.get_rank() == 0:
        print(json.dumps([[seconds / STEPS for seconds in each] for each in times]))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    if name == "open_run":
        race_ddp_in_loop()
    else:
        trio.run({"digits": train_digits, "Sync": race_ddp, "saving": save_often}[name], *arguments)
