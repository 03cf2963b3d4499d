"""What the monitor costs: the record of calls, and a dashboard that watches training.

The record: two ranks open a world with a monitor and one without, and time an 8-byte all-reduce on
each in turn. The dashboard: one job trains throughout, while the dashboard's process is stopped and
continued in turn. While it runs, its view and its metrics are fetched once a second.

Run it with nothing else running.
"""

import bisect
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np
import trio

from nexus_collectives import all_reduce, barrier
from nexus_elastic import training
from nexus_trio import Config, open_world

COMMAND = [sys.executable, "-m", "nexus_trio"]
CALLS, BATCHES = 5_000, 9
WINDOW = 2  # Seconds, and so many of the dashboard's rounds.


# The ranks


async def time_calls(rounds: int) -> None:
    """Where a world's memory lies changes its speed. So there are many, two at a time."""
    x, times = np.zeros(2, np.float32), ([], [])
    for order in [(False, True), (True, False)] * 5 * rounds:
        batches = [], []
        first, second = (open_world(Config(monitor=is_on)) for is_on in order)
        async with first as one, second as other:
            for is_on, comm in [*zip(order, (one, other), strict=True)] * BATCHES:
                await barrier(comm)
                began = time.perf_counter()
                for _ in range(CALLS):
                    await all_reduce(comm, x)
                batches[is_on].append(await all_reduce(comm, time.perf_counter() - began, "max"))
        for samples, seconds in zip(times, batches, strict=True):
            samples.append(statistics.median(seconds) / CALLS)
    if one.rank == 0:
        print(json.dumps(times))


async def train_until_stopped() -> None:
    """Rank 0 says when it has begun, and at last when each step ended."""
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    from digits import Digits, Momentum, Network

    model, ends, is_first = Network(0), [], os.environ["RANK"] == "0"

    def on_step(worker: training.Worker, _: object) -> None:
        ends.append(time.monotonic())
        if is_first and len(ends) == 1000:  # The history has its full length by now.
            print(flush=True)

    parts = model, Momentum(model), Digits(), Network.loss
    await training.train(*parts, epochs=10**6, progress=False, on_step=on_step)
    if is_first:
        print(json.dumps(ends))


# The command


@contextmanager
def running(*arguments: str) -> Iterator[Any]:
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGCONT)
            process.terminate()


def ranks(*arguments: str) -> Any:
    return running("run", "-n2", "--no-prefix", __file__, *arguments)


def watch(dashboard: subprocess.Popen[str], url: str, is_on: bool) -> tuple[float, float]:
    """One window, from when to when."""
    began = time.monotonic()
    dashboard.send_signal(signal.SIGCONT if is_on else signal.SIGSTOP)
    for second in range(1, WINDOW + 1):
        for path in ("view", "metrics") if is_on else ():
            with urllib.request.urlopen(url.replace("/?", f"/{path}?")) as response:
                response.read()
        time.sleep(max(0, began + second - time.monotonic()))
    return began, time.monotonic()


def time_steps(rounds: int) -> list[list[float]]:
    """The mean step of each window, so that a rare delay counts too."""
    order = [True, False, False, True] * rounds
    with ranks("--rank=train") as job:
        job.stdout.readline()
        with running("dashboard") as dashboard:
            url = dashboard.stdout.readline().split()[1]
            watch(dashboard, url, True)
            windows = [watch(dashboard, url, is_on) for is_on in order]
        subprocess.run([*COMMAND, "stop"], check=True, stdout=subprocess.DEVNULL)
        ends = json.loads(job.stdout.read())
    steps = [(b - a) / (bisect.bisect(ends, b) - bisect.bisect(ends, a)) for a, b in windows]
    return [list(itertools.compress(steps, (x == is_on for x in order))) for is_on in (False, True)]


def print_row(title: str, digits: int, without: list[float], with_it: list[float]) -> None:
    """The ratio is the median of those of neighbours in time."""
    ratio = statistics.median(b / a for a, b in zip(without, with_it, strict=True))
    cells = (f"{statistics.median(each) * 1e6:,.{digits}f}" for each in (without, with_it))
    print(f"| {title} | {' | '.join(cells)} | {ratio:.3f} |", flush=True)


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1), default=20, show_default=True)
@click.option("--rank", type=click.Choice(["calls", "train"]), hidden=True)
def main(rounds: int, rank: str | None) -> None:
    if rank is not None:
        trio.run(time_calls, rounds) if rank == "calls" else trio.run(train_until_stopped)
        return
    os.environ["NEXUS_TRIO_KEY"] = os.urandom(16).hex()  # So the commands find no other job.
    print("| 2 ranks, µs | Without | With | Ratio |\n|---|---:|---:|---:|")
    with ranks("--rank=calls", f"--rounds={rounds}") as job:
        print_row("An all-reduce of 8 B, and the record", 3, *json.loads(job.stdout.read()))
    print_row("A step on the digits, and a dashboard", 0, *time_steps(rounds))


if __name__ == "__main__":
    main()
