"""The processes of a job: how they are set up, and how none of them outlives the launcher."""

import os
import signal
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


class ProcessGroup:
    """A process group that is killed when the block ends, or when this process does.

    Its leader is a shell that reads a pipe from here. The end of that comes even if the launcher is
    killed, and the shell then kills the group: the ranks, and whatever they have started.
    """

    _SCRIPT = """
        trap '' INT TERM HUP QUIT
        while read -r line; do ranks=$line; done
        kill -s KILL $ranks 0
    """

    def __enter__(self) -> "ProcessGroup":
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", self._SCRIPT],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self.id = self._leader.pid
        return self

    def __exit__(self, *error: object) -> None:
        with self._leader:
            self.kill()

    def set_ranks(self, pids: Iterable[int]) -> None:
        """Name the living ranks, since one may move itself to another group."""
        assert self._leader.stdin is not None
        with suppress(BrokenPipeError):
            self._leader.stdin.write(f"{' '.join(map(str, pids))}\n".encode())

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.id, signal.SIGKILL)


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
