"""Each rank's share of the cores that the launcher may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def thread_pool_sizes(ranks: int) -> dict[str, str]:
    """Variables that give each rank its share of the cores, unless the user has chosen."""
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, _usable_cores() // ranks))
    return {name: os.environ.get(name) or threads for name in _THREAD_POOLS}


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_cpu_quotas()])


def _cpu_quotas() -> Iterator[int]:
    """In cores, rounded up. A quota binds the cgroup that has it, and all those inside that."""
    versions = [
        (_CGROUPS, "", ["cpu.max"]),  # v2 has one tree, whose controller has no name.
        (_CGROUPS / "cpu", "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
    ]
    for mount, controller, files in versions:
        own = _own_cgroup(mount, controller)
        for cgroup in (own, *own.parents):
            with suppress(OSError, ValueError):  # No quota is "max" in v2, and -1 in v1.
                text = " ".join((mount / cgroup / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield -(-quota // period)


def _own_cgroup(mount: Path, controller: str) -> Path:
    """The folder of this process's cgroup, relative to `mount`.

    A container may be told its path in the host's tree, while only its own part of that tree is
    mounted. So the folder is the longest end of the path that exists.
    """
    with suppress(OSError):
        for line in os.fsdecode(_OWN_CGROUPS.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                parts = Path(path).parts[1:]
                ends = (Path(*parts[start:]) for start in range(len(parts)))
                return next((end for end in ends if (mount / end).is_dir()), Path())
    return Path()
