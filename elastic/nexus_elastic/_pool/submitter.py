"""Places one process's tasks with workers. The package's docstring has the theory."""

import heapq
import itertools
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable

import trio

from nexus_trio import Config, Member, NexusError, PeerFailed, QuorumLost, RemoteError
from nexus_trio._internal import WARN_AFTER, Callee, CallersEnd, converse, no_handler

from .backlog import Backlog, Job, Piece
from .messages import CLOSING, KNOCK, KNOCK_ALONE, VISIT, WATCH, Row
from .visit import Seat, Visit

_BATCH_TIME = 0.01  # Seconds.
_LARGEST_BATCH = 4096
_GROWTH = 16  # From one size of batch to the next.
_HEAD_START = 0.1  # Seconds for which the first tasks wait for a worker other than their own.
_REVIEW = 0.5  # Seconds between two looks at tasks that nobody can take.

logger = logging.getLogger("nexus_trio")


class Submitter:
    """Its tasks run in `nursery`. It calls `on_doubt` when the members may have changed."""

    def __init__(
        self,
        nursery: trio.Nursery,
        config: Config,
        me: Member,
        retries: int,
        reach: Callable[[Member], Awaitable[Callee]],
        on_doubt: Callable[[], None] = lambda: None,
    ) -> None:
        self.backlog = Backlog()
        self.jobs: dict[Job, None] = {}
        self.seats: dict[Member, Seat] = {}
        self.retried = 0
        self.expects_no_joiners = False
        self._nursery, self._config, self._me, self._retries = nursery, config, me, retries
        self._reach, self._on_doubt = reach, on_doubt
        self._members: list[Member] = []
        self._has_begun = False  # A process that submits nothing watches nobody.
        self._slots: Counter[str] = Counter()  # By handler, in all open seats.
        self._known: set[str] = set()  # The handlers that any worker has had.
        self._batch_sizes: dict[str, int] = {}
        self._visit_numbers = itertools.count(1)
        self._visits_of: dict[Job, dict[Visit, None]] = {}
        self._stranded: dict[Hashable, float] = {}  # Since when no seat takes a name or a piece.
        self._reports = 0
        self._changed = trio.lowlevel.ParkingLot()  # The seats or the jobs have.

    # Jobs

    def open_job(self, name: str) -> Job:
        self.jobs[job := Job(name)] = None
        if not self._has_begun:
            self._has_begun = True
            self._nursery.start_soon(self._oversee)
            self.meet(self._members)
        if len(self.jobs) == 1:
            self._changed.unpark_all()
        if not self.seats:
            self._on_doubt()
        return job

    def add(self, job: Job, rows: list[Row]) -> None:
        self.backlog.add(Piece(job, len(job.results), rows))
        job.results += [None] * len(rows)
        job.unfinished += len(rows)
        self._dispatch()
        if job.name not in self._slots:
            self._review()

    def close_job(self, job: Job, error: BaseException | None = None) -> None:
        """Cancel whatever is left of it."""
        if job.is_over:
            return
        job.is_over, job.error = True, error
        job.changed.unpark_all()
        for piece in list(job.queued):
            self.backlog.remove(piece)
        if not self.backlog.fresh_size(job.name):
            self._stranded.pop(job.name, None)
        for visit in self._visits_of.pop(job, ()):
            visit.cancel_if_unwanted()
        del self.jobs[job]
        self._changed.unpark_all()

    def fail_all(self, make_error: Callable[[], BaseException]) -> None:
        for job in list(self.jobs):
            self.close_job(job, make_error())

    async def wait_idle(self) -> None:
        while self.jobs:
            await self._changed.park()

    def batch_size(self, name: str) -> int:
        return self._batch_sizes.get(name, 1)

    def limit_batch_size(self, name: str, size: int) -> None:
        self._batch_sizes[name] = max(1, min(size, self.batch_size(name)))

    def window(self, name: str) -> int:
        """How many tasks of a `map` may be unfinished: a batch in each slot, and one behind it."""
        return 2 * max(self._slots[name], 1) * self.batch_size(name)

    # Workers

    def meet(self, members: Iterable[Member]) -> None:
        self._members = list(members)
        for member in self._members if self._has_begun else ():
            if member not in self.seats:
                seat = self.seats[member] = Seat(is_local=member == self._me)
                self._nursery.start_soon(self._watch, member, seat)

    async def _watch(self, member: Member, seat: Seat) -> None:
        try:
            with seat.watch:
                if seat.is_local:
                    await self._wait_for_other_seats()
                seat.callee = await self._reach(member)
                async with converse(seat.callee, WATCH, f"watch of {seat.callee.name}") as worker:
                    await self._follow(seat, worker)
        except (NexusError, trio.ClosedResourceError, trio.EndOfChannel) as error:
            if isinstance(error, RemoteError) and error.kind == "unknown":
                text = f"{seat.callee.name} is not in a pool: its handlers are for `call`"
                self.fail_all(lambda: RemoteError(text, kind="unknown"))
        del self.seats[member]
        self._set_open(seat, False)
        self._on_doubt()

    async def _wait_for_other_seats(self) -> None:
        with trio.move_on_after(_HEAD_START):
            while not all(each.is_introduced or each.is_local for each in self.seats.values()):
                await self._changed.park()

    async def _follow(self, seat: Seat, worker: CallersEnd) -> None:
        names, seat.capacity = await worker.receive()
        seat.names, seat.is_introduced = frozenset(names), True
        self._known |= seat.names
        self._set_open(seat, seat.capacity > 0)
        while (news := await worker.receive()) != CLOSING:
            self._give_up_members(news)
            self._on_doubt()
        seat.is_closing = True
        if self._me in self._members:
            await self._finish_jobs_at(seat)
        self._set_open(seat, False)
        while seat.visits:
            await seat.visit_ended.park()

    async def _finish_jobs_at(self, seat: Seat) -> None:
        """Keep a worker that drains, for the calls that have been made and that no other serves."""

        def has_other(name: str) -> bool:
            return any(x.is_open and not x.is_closing and name in x.names for x in seats)

        seats = self.seats.values()
        for job in [each for each in self.jobs if each.name in seat.names]:
            while seat.is_open and not (job.is_over or has_other(job.name)):
                await self._changed.park()

    def _give_up_members(self, ids: list[int]) -> None:
        """One that has gone while it was still watched has been voted out, and may be silent."""
        for member, seat in self.seats.items():
            if member.id in ids:
                seat.watch.cancel()
                if seat.is_introduced:
                    seat.callee.give_up()

    def _set_open(self, seat: Seat, is_open: bool) -> None:
        if is_open != seat.is_open:
            change = Counter(dict.fromkeys(seat.names, seat.capacity))
            self._slots = self._slots + change if is_open else self._slots - change
        seat.is_open = is_open
        if seat.knock is not None and not is_open:
            seat.knock.scope.cancel()
        self._changed.unpark_all()
        for job in self.jobs if is_open else ():
            job.changed.unpark_all()  # The window of a `map` has grown.
        self._dispatch()
        self._review()

    # Placing tasks

    def _dispatch(self) -> None:
        """Visit each worker that could take a task: the least busy first, and this one last."""
        if not self.backlog.size:
            return

        def rank(seat: Seat) -> tuple[float, bool, int, int, Seat]:
            return seat.busy / seat.capacity, seat.is_local, seat.last_visit, next(ties), seat

        ties = itertools.count()
        seats = [rank(each) for each in self.seats.values() if each.is_open and not each.knock]
        heapq.heapify(seats)
        while seats and self.backlog.size:
            seat = heapq.heappop(seats)[-1]
            has_room = seat.busy < seat.capacity and not seat.is_full
            if self._retry_for(seat) is not None:
                self._start_visit(seat, [])
            elif (name := self.backlog.oldest_name(seat.names)) is not None:
                self._start_visit(seat, self._take_fresh(name) if has_room else [])
                if has_room:
                    heapq.heappush(seats, rank(seat))

    def _take_fresh(self, name: str) -> list[Piece]:
        """A fair share, so that the last tasks spread over all slots, unless that is too little."""
        size, share = self.batch_size(name), -(-self.backlog.fresh_size(name) // self._slots[name])
        return self.backlog.take_fresh(name, min(size, max(share, size // 2)))

    def _retry_for(self, seat: Seat) -> Piece | None:
        return next((piece for piece in self.backlog.again if self._may_retry(piece, seat)), None)

    def _may_retry(self, piece: Piece, seat: Seat) -> bool:
        name = piece.job.name
        if not (seat.is_open and name in seat.names):
            return False
        is_only_one = self._slots[name] == seat.capacity
        if piece.deaths > 1:
            return not (seat.is_local or is_only_one)
        return not seat.is_local or is_only_one

    def _start_visit(self, seat: Seat, batch: list[Piece]) -> None:
        """Without a batch it knocks."""
        seat.visits[visit := Visit(seat, [])] = None
        seat.last_visit = next(self._visit_numbers)
        if batch:
            self._load(visit, batch)
        else:
            seat.knock = visit
        self._nursery.start_soon(self._visit, visit)

    def _load(self, visit: Visit, batch: list[Piece]) -> None:
        visit.batch = batch
        for piece in batch:
            self._visits_of.setdefault(piece.job, {})[visit] = None

    async def _visit(self, visit: Visit) -> None:
        seat, jobs = visit.seat, list[Job]()
        try:
            with visit.scope:
                async with converse(seat.callee, VISIT, f"tasks at {seat.callee.name}") as worker:
                    if seat.knock is visit:
                        await self._knock(visit, worker)
                    jobs += [piece.job for piece in visit.batch]
                    if visit.batch:
                        await self._run_batch(visit, worker)
        except trio.EndOfChannel:
            seat.is_full = True
        except (NexusError, trio.ClosedResourceError) as error:
            self._lose(visit, error)
        for job in [*jobs, *(piece.job for piece in visit.batch)]:
            self._visits_of.get(job, {}).pop(visit, None)
        self._put_back(visit.batch)
        if seat.knock is visit:
            seat.knock = None
        del seat.visits[visit]
        seat.visit_ended.unpark_all()
        self._dispatch()

    async def _knock(self, visit: Visit, worker: CallersEnd) -> None:
        """Choose its batch only when there is room."""
        seat = visit.seat
        await worker.send(KNOCK)
        await worker.receive()
        seat.knock, seat.is_full = None, False
        if (piece := self._retry_for(seat)) is not None:
            is_last = piece.deaths == self._retries
            count = 1 if is_last else self.batch_size(piece.job.name)
            self._load(visit, [self.backlog.take(piece, count)])
            self._dispatch()
            if is_last:
                await worker.send(KNOCK_ALONE)
                await worker.receive()
        elif seat.is_open and (name := self.backlog.oldest_name(seat.names)) is not None:
            self._load(visit, self._take_fresh(name))
            self._dispatch()

    async def _run_batch(self, visit: Visit, worker: CallersEnd) -> None:
        name, done = visit.batch[0].job.name, 0
        await visit.send_batch(worker)
        while visit.batch:
            outcomes, given_back, seconds = await worker.receive()
            self._reports += 1
            done += len(outcomes)
            fitting = done * _BATCH_TIME / seconds if seconds else _LARGEST_BATCH
            size = min(fitting, self.batch_size(name) * _GROWTH, _LARGEST_BATCH)
            self._batch_sizes[name] = max(1, int(min(size, done) if given_back else size))
            self._put_back(visit.settle(outcomes, given_back, self.close_job))
            visit.cancel_if_unwanted()
            if visit.batch:
                self._dispatch()

    def _put_back(self, pieces: list[Piece]) -> None:
        for piece in reversed(pieces):
            self.backlog.add(piece, first=True)

    def _lose(self, visit: Visit, error: Exception) -> None:
        """The worker has died or is ending, or else this process can call nobody any more."""
        has_worker_failed = isinstance(error, PeerFailed) or (
            isinstance(error, RemoteError) and error.kind == "closing"
        )
        for piece in visit.batch:
            if not has_worker_failed:
                self.close_job(piece.job, error)
            elif visit.may_have_run:
                piece.deaths, piece.death = piece.deaths + 1, str(error).partition(" failed: ")[2]
                if piece.deaths > self._retries:
                    self._give_up(piece, "is not run again")
                else:
                    self.retried += len(piece.rows)
        self._set_open(visit.seat, False)

    def _give_up(self, piece: Piece, verdict: str) -> None:
        text = (
            f"the pool's task {piece.job.name!r} has lost {piece.deaths} worker(s), and {verdict}. "
            f"It may be what kills them. The last time, {piece.death}"
        )
        self.close_job(piece.job, PeerFailed(text))

    # Tasks that go nowhere

    def _review(self) -> None:
        """Fail the tasks that no worker can take, unless one may still come."""
        seats, again, now = self.seats.values(), self.backlog.again, trio.current_time()
        if not all(seat.is_introduced for seat in seats):
            return
        suspects = [x for x in again if x.deaths > 1]
        suspects = [x for x in suspects if not any(self._may_retry(x, seat) for seat in seats)]
        names = {*self.backlog.fresh, *(piece.job.name for piece in again)} - self._slots.keys()
        since = self._stranded = {x: self._stranded.get(x, now) for x in [*suspects, *names]}

        def has_waited(what: Hashable, seconds: float) -> bool:
            return self.expects_no_joiners or now - since.get(what, now) >= seconds

        for piece in suspects:
            if has_waited(piece, self._config.unreachable_timeout):
                self._give_up(piece, "the pool has no member left to spare")
        for name in names:
            is_unknown = bool(self._known) and name not in self._known
            if is_unknown or has_waited(name, self._config.timeout):
                for job in [each for each in self.jobs if each.name == name and each.queued]:
                    self.close_job(job, self._no_worker(name, is_unknown=is_unknown))

    def _no_worker(self, name: str, *, is_unknown: bool) -> NexusError:
        operation = f"the pool's task {name!r}"
        if is_unknown:
            return no_handler(name, self._known).as_error(operation, "the pool", None)
        if self.expects_no_joiners:
            text = f"{operation} failed: this member is closing, and no other serves it"
            return RemoteError(text, kind="closing")
        return QuorumLost(
            f"{operation} failed: no member has served it for {self._config.timeout:g} s"
        )

    async def _oversee(self) -> None:
        while True:
            while not self.jobs:
                await self._changed.park()
            reports, waited, warned = self._reports, 0.0, 0.0
            while self.jobs and self._reports == reports:
                await trio.sleep(_REVIEW)
                waited += _REVIEW
                self._review()
                if waited >= max(WARN_AFTER, 2 * warned) and self._reports == reports and self.jobs:
                    warned = waited
                    who = f"pid {self._me.pid} on host {self._me.host}"
                    logger.warning("%s has waited %d s for %s", who, waited, self._describe())

    def _describe(self) -> str:
        visits = (visit for seat in self.seats.values() for visit in seat.visits if visit.batch)
        running = [f"{x.batch[0].job.name!r} on {x.seat.callee.name}" for x in visits]
        text = ", ".join(running[:3]) + (f" and {len(running) - 3} more" if running[3:] else "")
        return f"its pool, with {self.backlog.size} task(s) queued and {text or 'none'} running"
