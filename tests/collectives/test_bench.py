import json

import numpy as np
import pytest

from nexus_collectives._bench.loop import time_all_reduce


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


async def test_bench_notices_a_wrong_sum():
    def prepare(x):
        async def off_by_one():
            x[-1] += 1

        return off_by_one

    with pytest.raises(AssertionError, match="wrong"):
        await time_all_reduce(prepare, 0, 1, 8 * 2**20, np.dtype("f"), 0.01)
