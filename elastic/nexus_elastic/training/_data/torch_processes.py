"""The worker processes of PyTorch's `DataLoader`, driven by jobs that are not known beforehand.

A `DataLoader` takes one item from its sampler for each that it gives, and keeps one under way in
each worker. Here the sampler is the queue of jobs. When that is empty it gives an empty job, so
that the pipeline moves on.
"""

import pickle
from collections import deque
from collections.abc import Iterator
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from .loader import Loader
from .processes import FORK, Job, run_job, tie_to_parent


class TorchProcesses:
    def __init__(self, loader: Loader, count: int) -> None:
        self._queue: deque[_Ticket] = deque()
        self._under_way: deque[_Ticket | None] = deque()
        self._is_closed = False
        self._results: Iterator[bytes] | None = None
        self._data_loader = torch.utils.data.DataLoader(
            _Jobs(loader),
            batch_size=None,
            sampler=self._jobs(),
            num_workers=count,
            prefetch_factor=1,
            worker_init_fn=partial(_begin, loader),
            multiprocessing_context=FORK,
            generator=torch.Generator(),  # Or it would draw from the global one.
        )

    def submit(self, job: Job) -> "_Ticket":
        self._queue.append(ticket := _Ticket(self, job))
        return ticket

    def _jobs(self) -> Iterator[Job | None]:
        while not self._is_closed:
            ticket = self._queue.popleft() if self._queue else None
            if ticket is None or not ticket.is_cancelled:
                self._under_way.append(ticket)
                yield None if ticket is None else ticket.job

    def wait_for(self, ticket: "_Ticket") -> Any:
        # Not in the main thread, where PyTorch would have SIGCHLD raise inside the event loop.
        if self._results is None:
            self._results = iter(self._data_loader)
        while not ticket.is_cancelled:
            result = next(self._results)
            if self._under_way.popleft() is ticket:
                return pickle.loads(result)
        return None

    def close(self) -> None:
        self._is_closed = True
        results, self._results = self._results, None
        try:
            deque(() if results is None else results, 0)  # At its end it stops its workers.
        except (RuntimeError, OSError, EOFError):
            return  # One has died, and the others end as the iterator is freed.


def _begin(loader: Loader, number: int) -> None:
    tie_to_parent()
    # The program's code expects its own dataset there, and not `_Jobs`.
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", loader.source.dataset)
    if loader.worker_init_fn is not None:
        loader.worker_init_fn(number)


class _Ticket:
    def __init__(self, processes: TorchProcesses, job: Job) -> None:
        self.job = job
        self.is_cancelled = False
        self._processes = processes

    def result(self) -> Any:
        return self._processes.wait_for(self)

    def cancel(self) -> None:
        self.is_cancelled = True


class _Jobs:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getitem__(self, job: Job | None) -> bytes:
        """The queue would drop what it cannot pickle, and the parent would wait for ever."""
        return bytes(ForkingPickler.dumps(job and run_job(self._loader, job)))
