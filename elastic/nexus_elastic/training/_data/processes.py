"""Worker processes that run a loader's jobs. They see the dataset as it was at their fork."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Protocol

from .loader import Loader

Job = tuple[Any, ...]  # The name of a method of the loader, and its arguments.

FORK = multiprocessing.get_context("fork")


class Ticket(Protocol):
    def result(self) -> Any:
        """It blocks. Results are asked for in the order of their jobs."""

    def cancel(self) -> object: ...


class Processes(Protocol):
    def submit(self, job: Job) -> Ticket: ...

    def close(self) -> None:
        """It blocks until they have ended."""


def run_job(loader: Loader, job: Job) -> Any:
    return getattr(loader, job[0])(*job[1:])


def tie_to_parent() -> None:
    """A worker ends with its parent, even one that has died before the worker began.

    It leaves signals to the parent, which saves: a terminal or a scheduler sends them to both.
    """
    threading.Thread(target=_end_with_parent, daemon=True).start()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)


class PlainProcesses:
    """For a model without PyTorch."""

    def __init__(self, loader: Loader, count: int) -> None:
        self._pool = ProcessPoolExecutor(count, FORK, _begin, (loader,))

    def submit(self, job: Job) -> Ticket:
        return self._pool.submit(_work, job)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


_loader: Loader  # In a worker.


def _begin(loader: Loader) -> None:
    global _loader
    _loader = loader
    tie_to_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # By that the pool ends them, if one has died.


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work(job: Job) -> Any:
    return run_job(_loader, job)
