import json

import numpy as np
import pytest

from nexus_collectives._bench.loop import COLLECTIVES, time_collective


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
    assert result.stdout.count("correct") == 2 * len(COLLECTIVES)


@pytest.mark.parametrize("collective", COLLECTIVES)
async def test_bench_notices_a_wrong_result(collective):
    def prepare(collective, x, out):
        async def off_by_one():
            out[...] = x
            out.flat[-1] += 1

        return off_by_one

    with pytest.raises(AssertionError, match="wrong"):
        await time_collective(prepare, collective, 0, 1, 2**20, np.dtype("f"), 0.01)
