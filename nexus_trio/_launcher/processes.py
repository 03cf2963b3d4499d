"""The processes of a job: how they are set up, and how none of them outlives the launcher."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


@contextmanager
def open_process_group() -> Iterator[int]:
    """A process group that is killed when the block ends, or when this process does.

    Its leader is a shell that waits for the end of a pipe from here, which comes even if the
    launcher is killed, and then kills the group: the ranks, and whatever they have started.
    """
    script = "trap '' INT TERM HUP QUIT; read -r line; kill -s KILL 0"
    null = subprocess.DEVNULL
    with subprocess.Popen(
        ["/bin/sh", "-c", script], stdin=subprocess.PIPE, stdout=null, stderr=null, process_group=0
    ) as leader:
        try:
            yield leader.pid
        finally:
            kill_group(leader.pid)


def kill_group(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def thread_pool_sizes(ranks: int) -> dict[str, str]:
    """Variables that give each rank its share of the cores, unless the user has chosen."""
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, _usable_cores() // ranks))
    return {name: os.environ.get(name) or threads for name in _THREAD_POOLS}


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # A container's quota, which is "max" if it has none.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores or 1, -(-quota // period))
    return cores or 1


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
