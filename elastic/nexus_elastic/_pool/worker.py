"""Runs the tasks that submitters bring."""

import inspect
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import trio

from nexus_trio import Member
from nexus_trio._internal import Closing, Conversation, Mishap, TaskCounter, run_blocking

from .messages import (
    CLOSING,
    KNOCK_ALONE,
    LARGE_BATCH,
    NUMBERS,
    READY,
    Row,
    call_with_row,
    seal_mishap,
    seal_result,
)
from .slots import CLAIM, Claim, Slots

Handler = Callable[..., Any]

SLICE = 0.025  # Seconds, after which the tasks of a batch that have not begun are given back.
_HOLD = 1.0  # Seconds for which a slot is kept for a submitter that does not answer.
_FAREWELL = 5.0  # Seconds for which a drain waits for a client to hang up.
_NOT_A_HANDLERS = (trio.Cancelled, KeyboardInterrupt, GeneratorExit)


class Worker:
    """`answer_watch` and `answer_visit` are its ends of those calls. See `messages`.

    Attributes:
        running: When each batch that is running began, by the real clock.
        knocking_clients: How many wait for room.
        done: How many tasks it has finished.
    """

    def __init__(self, handlers: Mapping[str, Handler], capacity: int) -> None:
        self.slots = Slots(capacity)
        self.running: dict[Claim, float] = {}
        self.knocking_clients = 0
        self.done = 0
        self.is_closing = False
        self._handlers = dict(handlers)
        self._threads = trio.CapacityLimiter(math.inf)  # The slots are the limit.
        self._members: frozenset[int] = frozenset()
        self._news = trio.lowlevel.ParkingLot()
        self._holds = TaskCounter()  # A drain waits for watches, and batches with their reports.
        self._calls: set[trio.CancelScope] = set()
        self._has_ended = False

    def note_members(self, members: Iterable[Member]) -> None:
        self._members = frozenset(each.id for each in members)
        self._news.unpark_all()

    def close(self) -> None:
        """To all submitters but that of its own process, which may have tasks left."""
        self.is_closing = True
        self._news.unpark_all()

    async def wait_idle(self) -> None:
        await self._holds.wait_for_none()

    def end(self) -> None:
        """Cancel all calls, before a handler can take the pool's end for a failure of its own."""
        self._has_ended = True
        for scope in self._calls:
            scope.cancel()

    @contextmanager
    def _call(self) -> Iterator[None]:
        if self._has_ended:
            raise Closing
        with trio.CancelScope() as scope:
            self._calls.add(scope)
            try:
                yield
                return
            finally:
                self._calls.remove(scope)
        raise Closing

    async def answer_watch(self, submitter: Conversation) -> None:
        names, capacity = list(self._handlers), self.slots.capacity
        if self.is_closing and not submitter.is_local:
            await submitter.send([names, 0])
            return
        with self._call(), nullcontext() if submitter.is_local else self._holds:
            await submitter.send([names, capacity])
            told: frozenset[int] | None = None
            while submitter.is_local or not self.is_closing:
                if submitter.is_client and told != self._members:
                    gone, told = (told or self._members) - self._members, self._members
                    await submitter.send(sorted(gone))
                else:
                    await self._news.park()
            with trio.move_on_after(_FAREWELL if submitter.is_client else math.inf):
                await submitter.send(CLOSING)
                await trio.sleep_forever()  # Until it hangs up.

    async def answer_visit(self, submitter: Conversation) -> None:
        CLAIM.set(claim := Claim(self.slots))
        try:
            with self._call():
                request = await submitter.receive()
                while isinstance(request, str):
                    request = await self._answer_knock(submitter, claim, request)
                if (self.is_closing and submitter.is_client) or not claim.try_take():
                    return
                with self._holds:
                    self.running[claim] = time.monotonic()
                    name, rows = request
                    batch = _Batch(self._handlers[name], rows)
                    await self._run(batch, submitter)
                    self._finish(claim)  # First, so that the submitter's next batch finds room.
                    await self._report(batch, submitter)
        finally:
            self._finish(claim)

    async def _answer_knock(self, submitter: Conversation, claim: Claim, knock: str) -> Any:
        """Return the submitter's next request."""
        claim.give_up()
        claim.count = self.slots.capacity if knock == KNOCK_ALONE else 1
        self.knocking_clients += submitter.is_client
        try:
            await claim.take()
        finally:
            self.knocking_clients -= submitter.is_client
        await submitter.send(READY)
        with trio.move_on_after(_HOLD):
            return await submitter.receive()
        claim.give_up()
        return await submitter.receive()

    def _finish(self, claim: Claim) -> None:
        self.running.pop(claim, None)
        claim.end()

    async def _run(self, batch: "_Batch", submitter: Conversation) -> None:
        if len(batch.rows) == 1:
            await batch.run(self._threads)
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(batch.run, self._threads)
            try:
                with trio.move_on_after(SLICE):
                    await batch.ended.wait()
                    return
                await self._report(batch, submitter)
            except BaseException:
                batch.rows.clear()  # Nothing else would stop a thread.
                raise

    async def _report(self, batch: "_Batch", submitter: Conversation) -> None:
        outcomes, given_back = batch.take_report()
        self.done += len(outcomes)
        await submitter.send([outcomes, given_back, trio.current_time() - batch.began])


class _Batch:
    """Its tasks run one after another, perhaps in a thread. That takes each row from the left,
    while `take_report` takes the rest from the right, so every row goes to just one of them."""

    def __init__(self, handler: Handler, rows: list[Row]) -> None:
        self.rows = deque(rows)
        self.began = trio.current_time()
        self.ended = trio.Event()
        self._handler = handler
        self._outcomes: list[Any] = []
        self._nbytes = 0

    async def run(self, threads: trio.CapacityLimiter) -> None:
        if inspect.iscoroutinefunction(self._handler):
            await self._run_async()
        else:
            await run_blocking(self._run_sync, threads)
        self.ended.set()

    async def _run_async(self) -> None:
        """The handler may never yield, so this looks at the clock itself."""
        rows, handler, deadline = self.rows, self._handler, self.began + SLICE
        now = trio.lowlevel.current_clock().current_time
        while rows and self._nbytes < LARGE_BATCH:
            try:
                result = await call_with_row(handler, rows.popleft())
                self._outcomes.append(result if type(result) in NUMBERS else self._seal(result))
            except BaseException as error:
                self._fail(error)
            if now() > deadline:
                return

    def _run_sync(self) -> None:
        next_row, handler, outcomes = self.rows.popleft, self._handler, self._outcomes
        while self._nbytes < LARGE_BATCH:
            try:
                row = next_row()
            except IndexError:
                return
            try:
                result = call_with_row(handler, row)
                if type(result) not in NUMBERS:
                    if inspect.iscoroutine(result):  # From a lambda, or a callable object.
                        result = trio.from_thread.run(_finish, result)
                    result = self._seal(result)
                outcomes.append(result)
            except BaseException as error:
                self._fail(error)

    def _seal(self, result: Any) -> Row:
        self._nbytes += len(sealed := seal_result(result))
        return sealed

    def _fail(self, error: BaseException) -> None:
        """Also for `SystemExit` and asyncio's `CancelledError`, which would end the member."""
        if BaseExceptionGroup("", [error]).subgroup(_NOT_A_HANDLERS):
            raise error
        self._outcomes.append(sealed := seal_mishap(Mishap.of(error)))
        self._nbytes += len(sealed[0])

    def take_report(self) -> tuple[list[Any], int]:
        """The outcomes since the last report, and the number of rows that will now never run."""
        given_back = 0
        with suppress(IndexError):
            while True:
                self.rows.pop()
                given_back += 1
        outcomes = self._outcomes[:]
        del self._outcomes[: len(outcomes)]
        return outcomes, given_back


async def _finish(coroutine: Awaitable[Any]) -> Any:
    return await coroutine
