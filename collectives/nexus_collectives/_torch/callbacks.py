"""The threads in which futures' callbacks run.

A callback may make another call and wait for its future, as PowerSGD's hook does. So it can run
neither in the loop's thread nor in one that other futures need.

The interpreter must not end while such a thread is inside PyTorch: that aborts the process. It is
inside PyTorch also when it drops the last reference to a future, a `Work` or a tensor, since their
destructors release the GIL. So a thread counts as busy until it has let go of its job.
"""

import threading
from collections.abc import Callable

import trio

_PATIENCE = 5.0  # For each job to end, once the world has.


class Callbacks:
    def __init__(self) -> None:
        self._busy: set[threading.Event] = set()

    def start(self, job: Callable[[], object]) -> None:
        self._busy.add(ended := threading.Event())
        jobs = [job]  # trio keeps `run` until after `end`, so `run` must not keep the job.

        def run() -> None:
            jobs.pop()()

        def end(outcome: object) -> None:
            self._busy.discard(ended)
            ended.set()

        try:
            trio.lowlevel.start_thread_soon(run, end, "nexus-trio")
        except RuntimeError:  # Python 3.12 starts no thread at exit.
            run()
            end(None)

    def wait(self) -> None:
        for ended in self._busy.copy():
            ended.wait(_PATIENCE)
