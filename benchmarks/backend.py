"""Times all-reduce and a DistributedDataParallel step on the "nexus" backend and on Gloo.

Two ranks each hold a group of both backends, and every round times both, in alternating order.
Run it with nothing else running.
"""

import os
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import click
import numpy as np
import torch
import torch.distributed as dist
import trio
from compare import SIZES
from peer_rank import prepare_torch
from torch import nn

from nexus_collectives._bench.loop import format_size, time_collective

RANKS = 2
BACKENDS = ("nexus", "gloo")
WIDTHS = (64, 1024)  # Of networks whose steps are bound by latency, and by arithmetic and bytes.
BATCH = 64


def time_all_reduce(
    group: dist.ProcessGroup, nbytes: int, seconds: float, *, has_handler: bool = False
) -> float:
    """The timing loop needs trio, whose handler for Ctrl-C a plain script does not have."""

    async def main() -> float:
        if not has_handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        prepare, dtype = partial(prepare_torch, group), np.dtype(np.float32)
        place = group.rank(), RANKS
        return await time_collective(prepare, "all_reduce", *place, nbytes, dtype, seconds)

    return trio.run(main)


def network(width: int) -> nn.Module:
    blocks = [(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()) for _ in range(4)]
    return nn.Sequential(*[layer for block in blocks for layer in block], nn.Linear(width, 10))


def training_step(group: dist.ProcessGroup, width: int) -> Callable[[], None]:
    model = nn.parallel.DistributedDataParallel(network(width), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    x, y = torch.randn(BATCH, width), torch.randint(10, (BATCH,))

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    return step


def time_steps(group: dist.ProcessGroup, step: Callable[[], None], seconds: float) -> float:
    def time_batch(count: int) -> float:
        dist.barrier(group)
        start = time.perf_counter()
        for _ in range(count):
            step()
        slowest = torch.tensor((time.perf_counter() - start) / count)
        dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
        return slowest.item()

    return time_batch(max(3, round(seconds / time_batch(3))))


def run_rank(rank: int, folder: str, rounds: int, seconds: float) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    groups = {backend: dist.new_group(backend=backend) for backend in BACKENDS}
    timers: dict[str, dict[str, Callable[[], float]]] = defaultdict(dict)
    for backend, group in groups.items():
        for nbytes in SIZES:
            timer = partial(time_all_reduce, group, nbytes, seconds)
            timers[f"all-reduce, {format_size(nbytes)}"][backend] = timer
        timer = partial(time_all_reduce, group, 8, seconds, has_handler=True)
        timers["all-reduce, 8 B, in a script with a signal handler"][backend] = timer
        for width in WIDTHS:
            count = sum(each.numel() for each in network(width).parameters())
            timer = partial(time_steps, group, training_step(group, width), 3 * seconds)
            timers[f"DDP step, {count:,} parameters"][backend] = timer

    samples = defaultdict(list)
    for index in range(rounds):
        if rank == 0:
            click.echo(f"round {index + 1} of {rounds}", err=True)
        for title, by_backend in timers.items():
            for backend in BACKENDS[:: -1 if index % 2 else 1]:
                samples[title, backend].append(by_backend[backend]())
    if rank == 0:
        print(f"| {RANKS} ranks, float32, µs | nexus | Gloo | nexus ÷ Gloo |\n|---|---:|---:|---:|")
        for title in timers:
            ours, theirs = (statistics.median(samples[title, each]) * 1e6 for each in BACKENDS)
            print(f"| {title} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |")
    dist.destroy_process_group()


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(min=1), default=7, show_default=True)
@click.option("--seconds", default=0.5, show_default=True, help="For each size in each round.")
def main(rounds: int, seconds: float) -> None:
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder, rounds, seconds), RANKS)


if __name__ == "__main__":
    main()
