"""Each rank's share of the cores, with folders in place of the kernel's cgroup files."""

import os

import pytest

from nexus_trio._launcher import threads


def v1(cgroup, quota):
    return {f"cpu/{cgroup}/cpu.cfs_quota_us": quota, f"cpu/{cgroup}/cpu.cfs_period_us": 100_000}


def v2(cgroup, quota):
    return {f"./{cgroup}/cpu.max": f"{quota} 100000"}


@pytest.mark.parametrize(
    ("line", "quota", "unlimited"),
    [("4:cpu,cpuacct:", v1, -1), ("0::", v2, "max")],
    ids=["v1", "v2"],
)
@pytest.mark.parametrize(
    ("own", "cores_by_cgroup", "share"),
    [
        pytest.param("/", {"": None}, 32, id="no quota"),
        pytest.param("/", {"": 8}, 4, id="container"),
        pytest.param("/", {"": 7.5}, 4, id="rounded up"),
        pytest.param("/", {"": 0.5}, 1, id="at least one"),
        pytest.param("/", {"": 100}, 32, id="more than the cores"),
        pytest.param("/a/b", {"a": 16, "a/b": 8, "a/other": 2}, 4, id="own cgroup"),
        pytest.param("/a/b/c", {"a": 8, "a/b": None, "a/b/c": 16}, 4, id="ancestor"),
        pytest.param("/docker/1", {"": 8}, 4, id="the host's path"),
        pytest.param("/docker/1/a", {"": 16, "a": 8}, 4, id="nested below the host's path"),
    ],
)
def test_ranks_share_the_smallest_quota_that_binds_them(
    tmp_path, monkeypatch, line, quota, unlimited, own, cores_by_cgroup, share
):
    for cgroup, cores in cores_by_cgroup.items():
        for name, text in quota(cgroup, int(cores * 100_000) if cores else unlimited).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
    (tmp_path / "own").write_text(f"5:cpuset:/a/other\n{line}{own}\n")
    monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert threads.thread_pool_sizes(2)["OMP_NUM_THREADS"] == str(share)
