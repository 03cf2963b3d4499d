"""What the monitor costs: the record of calls, and a dashboard that watches training.

The record: two ranks open a world with a monitor and one without, and time an 8-byte all-reduce on
each in turn.

The dashboard: once a second it asks the ranks, and its view and its metrics are fetched. A step's
time drifts by more than that costs. So the dashboard's process is stopped between its rounds, and
the steps around each round are compared with those just before and after. That gives the time that
training loses in each second.

Run it with nothing else running.
"""

import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import numpy as np
import trio

from nexus_collectives import all_reduce, barrier
from nexus_elastic import training
from nexus_trio import Config, open_world

COMMAND = [sys.executable, "-m", "nexus_trio"]
CALLS, BATCHES = 5_000, 9
WINDOW = 0.15  # Seconds. A round takes a tenth of that.


# The ranks


async def time_calls(rounds: int) -> None:
    """Where a world's memory lies changes its speed. So there are many, two at a time."""
    x, times = np.zeros(2, np.float32), ([], [])
    for order in [(False, True), (True, False)] * (rounds // 2):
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


def watch_once(dashboard: subprocess.Popen[str], viewer: HTTPConnection, query: str) -> float:
    """Let it have one round. Return when that began, or NaN if it has not come in time."""

    def fetch(path: str) -> bytes:
        viewer.request("GET", f"/{path}?{query}")
        return viewer.getresponse().read()

    dashboard.send_signal(signal.SIGSTOP)
    time.sleep(1)
    began, now = time.monotonic(), time.time()
    dashboard.send_signal(signal.SIGCONT)
    time.sleep(WINDOW / 2)
    view, _ = fetch("view"), fetch("metrics")
    time.sleep(max(0, began + WINDOW - time.monotonic()))
    return began if float(re.findall(rb'"time":([\d.]+)', view[-999:])[-1]) > now else math.nan


def time_steps(rounds: int) -> tuple[list[float], list[float]]:
    """The mean step over a second, without a round in it and with one."""
    with ranks("--rank=train") as job:
        job.stdout.readline()
        with running("dashboard") as dashboard:
            url = urlsplit(dashboard.stdout.readline().split()[1])
            viewer = HTTPConnection(url.netloc)  # It stays open, as a browser's does.
            starts = np.array([watch_once(dashboard, viewer, url.query) for _ in range(rounds)])
        subprocess.run([*COMMAND, "stop"], check=True, stdout=subprocess.DEVNULL)
        ends = json.loads(job.stdout.read())
    edges = starts[~np.isnan(starts)][:-1, None] + WINDOW * np.arange(-1, 3)
    before, during, after = np.diff(np.interp(edges, ends, range(len(ends)))).T
    usual = (before + after) / 2
    return list(WINDOW / usual), list(1 / (usual / WINDOW - (usual - during)))


def print_row(title: str, digits: int, without: list[float], with_it: list[float]) -> None:
    """The ratio is the median of those of neighbours in time."""
    ratio = statistics.median(b / a for a, b in zip(without, with_it, strict=True))
    cells = (f"{statistics.median(each) * 1e6:,.{digits}f}" for each in (without, with_it))
    print(f"| {title} | {' | '.join(cells)} | {ratio:.3f} |", flush=True)


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(4), default=120, show_default=True)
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
