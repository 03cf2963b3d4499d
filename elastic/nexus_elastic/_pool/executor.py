"""`submit` and `map`."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, nullcontext
from itertools import chain, islice
from typing import Any

import trio

from nexus_trio._internal import check_name, integer

from .backlog import Job
from .messages import LARGE_BATCH, Row, seal_numbers, seal_row
from .slots import CLAIM
from .submitter import Submitter


class Executor:
    """Runs tasks in a pool. It is what `open_pool_client` gives, and a part of each `Pool`.

    Arguments and results are anything that can be a message, in host memory. A task whose worker
    dies runs again, so **a task may run twice**. Cancelling a call cancels its tasks.
    """

    def __init__(self, submitter: Submitter) -> None:
        self._submitter = submitter
        self._refusal: str | None = None  # Why it takes no more calls, except from its handlers.
        self._has_ended = False

    async def submit(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Return ``handler(*args, **kwargs)``, from whichever member has room.

        Raises:
            RemoteError: If the handler raises, or no member has one of that name.
            PeerFailed: If the task has lost more workers than it has retries.
            QuorumLost: If no member has served that handler for `Config.timeout`.
            trio.ClosedResourceError: If the pool is shutting down, or this member is draining.
        """
        async with self._open_job(name) as job:
            self._submitter.add(job, [seal_row(args, kwargs)])
            await _wait(job)
        return job.results[0]

    async def map(self, name: str, /, *iterables: Iterable[Any], **kwargs: Any) -> list[Any]:
        """Return ``handler(*items, **kwargs)`` for the items of the iterables, in their order.

        The iterables must have one length. They are read only as workers get near their items. The
        first task to fail cancels the rest, and raises as in `submit`.
        """
        if not iterables:
            raise TypeError("map needs at least one iterable")
        draws, submitter = self._draw(name, iterables, kwargs), self._submitter
        async with self._open_job(name) as job:
            while True:
                await trio.lowlevel.checkpoint()
                while not job.is_over and job.unfinished >= submitter.window(name):
                    await job.changed.park()
                if job.is_over or not (rows := next(draws, None)):
                    break
                submitter.add(job, rows)
            await _wait(job)
        return job.results

    def _draw(
        self, name: str, iterables: tuple[Iterable[Any], ...], kwargs: dict[str, Any]
    ) -> Iterator[list[Row]]:
        """Up to a batch of rows at a time."""
        items, submitter = zip(*iterables, strict=True), self._submitter
        # Any other iterable may give the same object again and again, and change it in between.
        may_look_ahead = not kwargs and all(type(x) in (range, list, tuple) for x in iterables)
        for first in items:
            drawn: Iterable[Any] = chain([first], islice(items, submitter.batch_size(name) - 1))
            if may_look_ahead and (rows := seal_numbers(drawn := list(drawn))):
                yield rows
                continue
            rows, nbytes = [], 0
            for args in drawn:
                rows.append(row := seal_row(args, kwargs))
                if (nbytes := nbytes + len(row)) >= LARGE_BATCH:
                    submitter.limit_batch_size(name, len(rows))
                    yield rows
                    rows, nbytes = [], 0
            if rows:
                yield rows

    @asynccontextmanager
    async def _open_job(self, name: str) -> AsyncIterator[Job]:
        check_name(name)
        await trio.lowlevel.checkpoint_if_cancelled()
        claim = CLAIM.get()
        if self._has_ended or (self._refusal is not None and claim is None):
            raise trio.ClosedResourceError(self._refusal)
        async with nullcontext() if claim is None else claim.lent():
            job = self._submitter.open_job(name)
            try:
                yield job
            finally:
                self._submitter.close_job(job)

    def _end(self, block: str) -> None:
        """Also for the calls of any tasks that the program has let outlive the block."""
        self._has_ended, self._refusal = True, f"the {block} block has ended"
        self._submitter.fail_all(lambda: trio.ClosedResourceError(self._refusal))


async def _wait(job: Job) -> None:
    while job.unfinished and not job.is_over:
        await job.changed.park()
    if job.error is not None:
        raise job.error


def check_retries(retries: int) -> int:
    if (retries := integer(retries, "retries")) < 0:
        raise ValueError(f"retries must be 0 or more, but is {retries}")
    return retries
