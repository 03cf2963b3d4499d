import json
import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from nexus_collectives._bench.loop import COLLECTIVES, time_collective
from support import ROOT
from support.processes import finish


def test_bench_prints_a_table(processes):
    result = processes.command("bench", "-n3", "--transports=tcp", "--sizes=8,1k", "--seconds=.01")
    title, heading, *rows = result.stdout.splitlines()
    assert title == "all_reduce of float32 on 3 ranks over tcp"
    assert "bus bandwidth" in heading
    assert [row.split()[:2] for row in rows] == [["8", "B"], ["1", "KiB"]]


def test_bench_prints_json(processes):
    result = processes.command(
        "bench", "--json", "--dtype=bfloat16", "--sizes=1MiB", "--seconds=.01"
    )
    row = json.loads(result.stdout)
    assert row["bus_bandwidth"] == pytest.approx(row["bytes"] / row["seconds"])


@pytest.mark.parametrize("sizes", ["0", "lots", "3"])
def test_bench_refuses_bad_sizes(processes, sizes):
    result = processes.command("bench", "--sizes", sizes)
    assert result.returncode == 2
    assert "--sizes" in result.stderr


def test_bench_runs_every_collective(processes):
    options = [f"--collective={name}" for name in COLLECTIVES]
    result = processes.command("bench", "-n3", *options, "--sizes=8,1m", "--seconds=.01")
    assert result.stdout.count("correct") == 2 * (len(COLLECTIVES) - 1)  # A barrier has no result.


def test_bench_runs_on_shared_arrays(processes):
    result = processes.command("bench", "--shared", "--sizes=8,1m", "--seconds=.01")
    assert result.stdout.startswith("all_reduce of shared float32 on 2 ranks over shm")
    assert result.stdout.count("correct") == 2


@pytest.mark.parametrize("collective", [name for name in COLLECTIVES if name != "barrier"])
@pytest.mark.parametrize("right_batches", [0, 1], ids=["at once", "after the first check"])
async def test_bench_notices_a_wrong_result(collective, right_batches):
    def prepare(collective, x, out):
        errors = iter([0] * right_batches)

        async def off_by_one(calls):
            for _ in calls:
                out[...] = x
            if out.dtype == np.float32:  # Not the times, which ranks share as float64.
                out.flat[-1] += next(errors, 1)

        return off_by_one

    with pytest.raises(AssertionError, match="wrong"):
        await time_collective(prepare, collective, 0, 1, 2**20, np.dtype("f"), 0.01)


async def test_a_stall_in_the_first_batch_does_not_leave_the_batches_short(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("nexus_collectives._bench.loop.time", clock)
    stalls = iter([0, 0.5])  # The check comes first.

    def prepare(collective, x, out):
        async def repeat(calls):
            if collective == "broadcast":  # A microsecond for each call, and 20 for the batch.
                clock.now += next(stalls, 0) + (20 + len(calls)) * 1e-6

        return repeat

    latency = await time_collective(prepare, "broadcast", 0, 1, 8, np.dtype("f"), 0.1)
    assert latency == pytest.approx(1e-6, rel=0.01)


def test_the_comparison_prints_the_chosen_tables_and_nothing_else(processes):
    options = ["--library=nexus-trio shm", "--ranks=2", "--sizes=8,1k", "--rounds=1"]
    script = ROOT / "benchmarks" / "compare.py"
    result = finish(processes.start(script, *options, "--seconds=.01"))
    assert result.returncode == 0, result.stderr
    assert [line.split(" | ")[0] for line in result.stdout.splitlines() if "---" not in line] == [
        *["| all_reduce, float32, 2 ranks, µs", "| nexus-trio shm", ""],
        *["| Small calls, 2 ranks, µs", "| nexus-trio shm", ""],
        *["| All-reduce of 1 MiB, µs", "| bare", "| in a step", "| in a step ÷ bare", ""],
    ]


def test_a_ratio_to_mpi_is_to_the_faster_one_in_each_column(capsys):
    print_table = runpy.run_path(ROOT / "benchmarks" / "tables.py")["print_table"]
    rows = {"nexus-trio shm": [1, 1], "Open MPI shm": [2, 5], "Intel MPI shm": [3, 4]}
    print_table("Times", ["small", "large"], rows)
    assert "| nexus-trio shm ÷ MPI | 0.50 | 0.25 |" in capsys.readouterr().out
