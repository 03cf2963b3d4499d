"""Times the training policies, and draws the plot for the docs.

Unequal ranks: three train on the digits, and take 10, 30 and 30 ms for a batch. The policies take
turns, and each round has another seed. Equal ranks: `open_run`, or `Sync`, and
DistributedDataParallel on Gloo take turns in one job, on a network of 10 million parameters, and
must end with the same weights. Then that network is trained with Adam, and saved every ten steps.

Run it with nothing else running.
"""

import itertools
import json
import operator
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
from training_rank import BATCH, SECONDS

RANK = str(Path(__file__).with_name("training_rank.py"))
POLICIES = ("Sync", "Cadence", "Async")
FATAL_STEP = 100


def job(ranks: int, *arguments: Any) -> Any:
    launcher = [sys.executable, "-m", "nexus_trio", "run", "--no-prefix", f"-n{ranks}", "--min=2"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return json.loads(subprocess.check_output([*launcher, RANK, json.dumps(arguments)], env=env))


def train_digits(policy: str, seed: int, fatal_step: int | None = None) -> tuple[float, list[Any]]:
    """The accuracy, and the metrics with their times counted from the start."""
    with tempfile.NamedTemporaryFile("r") as file:
        accuracy = job(len(SECONDS), "digits", policy, seed, file.name, fatal_step)
        start, *entries = map(json.loads, file)
    return accuracy, [each | {"time": each["time"] - start["time"]} for each in entries]


def compare_policies(rounds: int) -> None:
    runs: dict[str, list[tuple[float, float]]] = {policy: [] for policy in POLICIES}
    for seed in range(rounds):
        for policy in POLICIES:
            accuracy, entries = train_digits(policy, seed)
            runs[policy].append((entries[-1]["samples"] / entries[-1]["time"], accuracy))
    medians = {name: [*map(statistics.median, zip(*runs[name], strict=True))] for name in runs}
    summed = sum(BATCH / seconds for seconds in SECONDS)
    print("| Ranks at 1 : 3 : 3 | Samples/s | ÷ their summed speed | ÷ Sync | Accuracy |")
    print("|---|---:|---:|---:|---:|")
    for policy, (speed, accuracy) in medians.items():
        ratios = f"{speed / summed:.2f} | {speed / medians['Sync'][0]:.2f}"
        print(f"| `{policy}` | {speed:,.0f} | {ratios} | {accuracy:.1%} |")


def compare_with_ddp() -> None:
    print("\n| Milliseconds for a step | Ours | DDP | Ratio | DDP with bucket views | Ratio |")
    print("|---|---:|---:|---:|---:|---:|")
    for way, ranks in itertools.product(("open_run", "Sync"), (2, 4)):
        ours, *peers = job(ranks, way)
        cells = [f"{statistics.median(ours) * 1e3:.0f}"]
        for theirs in peers:  # The machine's speed drifts, so each round gives a ratio of its own.
            ratio = statistics.median(map(operator.truediv, ours, theirs))
            cells += [f"{statistics.median(theirs) * 1e3:.0f}", f"{ratio:.3f}"]
        print(f"| `{way}`, {ranks} ranks | {' | '.join(cells)} |", flush=True)


def time_checkpoints() -> None:
    with tempfile.TemporaryDirectory() as folder:
        held_up, writing = job(2, "saving", folder)
    print(
        f"\nA checkpoint holds training up for {held_up * 1e3:.0f} ms, and takes "
        f"{writing * 1e3:.0f} ms to write: a ratio of {held_up / writing:.2f}."
    )


def draw(path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.5), layout="constrained")
    axes = figure.subplots()
    for policy in POLICIES:
        entries = train_digits(policy, 0, FATAL_STEP)[1]
        epochs: dict[int, list[Any]] = {}
        for entry in entries:
            if entry["event"] == "average":
                epochs.setdefault(entry["epoch"], []).append(entry)
        times = [rounds[-1]["time"] for rounds in epochs.values()]
        losses = [
            statistics.fmean([each["loss"] for each in rounds], [sum(e["shares"]) for e in rounds])
            for rounds in epochs.values()
        ]
        (line,) = axes.plot(times, losses, label=policy)
        (failure,) = (each["time"] for each in entries if each["event"] == "change")
        axes.axvline(failure, color=line.get_color(), linestyle=":")
    axes.plot([], [], color="grey", linestyle=":", label="a slow rank is lost")
    axes.set(xlabel="seconds", ylabel="the epoch's training loss", yscale="log", xlim=0)
    axes.legend()
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--plot", metavar="FILE.png", help="Only draw loss against time, with a rank killed.")
def main(rounds: int, plot: str | None) -> None:
    if plot:
        draw(plot)
    else:
        compare_policies(rounds)
        compare_with_ddp()
        time_checkpoints()


if __name__ == "__main__":
    main()
