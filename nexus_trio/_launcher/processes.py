"""The processes of a job: how none of them outlives the launcher."""

import os
import signal
import subprocess
from collections.abc import Iterable
from contextlib import suppress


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


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
