"""The state that all ranks share, and how a round changes it. There is no I/O here.

Training goes in rounds. Each rank works through its share of the samples, and then all exchange
reports, and gradients or parameters, in one step of the elastic world. Such a step is all or
nothing for the survivors, so they hold the same reports. From them each works out the same next
`Progress`, with everyone's next share. Nobody is in charge.

That is why a sample counts exactly once. It leaves the ledger only in the step that averages the
work on it, and the shares of one round are cut from the ledger without overlap. A joiner has no
share until it has reported, and a rank that has not reported keeps none.
"""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from ._data import shares
from ._data.ledger import UNKNOWN, Ledger, Spans, below, count, join, remove, take
from ._pacing import Pace, quotas, shorten
from ._policy import Async, Local, Policy, Sync, has_global_batch
from ._skips import Skips


class Wishes(msgspec.Struct, frozen=True, array_like=True):
    """What a rank's program, or its clock, has asked of the group."""

    sync: bool = False  # It acknowledges a request to average.
    stop: bool = False
    for_good: bool = False
    save: bool = False


class RoundReport(msgspec.Struct, frozen=True, array_like=True):
    """What one rank has done since its last work that was applied."""

    member: int
    batch_size: int
    done: Spans = ()
    kept: Spans = ()  # What it works on while the average is in flight.
    steps: int = 0
    weight: float = 0.0
    loss: float = 0.0  # The sum of its batches', each times its weight.
    wishes: Wishes = Wishes()

    # Its model and its optimizer
    gradients: tuple[int, ...] = ()  # The parameters for which it has one.
    scale: float = 0.0  # What they have yet to be multiplied by, to be its weighted sum.
    came_twice: bool = False  # A gradient has changed after it may have been sent.
    buffers: tuple[tuple[int, int], ...] = ()  # Those that have changed, each with its `Move`.
    extra: bytes = b""  # The digest of the model's extra state.
    rates: tuple[float, ...] = ()
    norms: tuple[float, ...] = ()  # Of its local updates.
    skips: Skips = Skips()

    # Its dataset
    order: bytes = b""  # The digest of the epoch's, if that is the program's own.
    end: int | None = None  # Its share has run past the end of a stream of so many samples.
    size: int = UNKNOWN  # Of an epoch, as far as it has seen, which may be by reading ahead.
    unreadable: Spans = ()  # A batch that it has failed to load.

    # Its checkpoints
    folder: str | None = None
    save_every: int | None = None

    # Seconds
    working: float = 0.0  # That the steps took, with their loading.
    averaging: float = 0.0  # For which the last average kept it from working.
    times: tuple[float, float, float] = (0, 0, 0)  # As in `RankTimes`.
    batches: tuple[tuple[float, float], ...] = ()  # For the timeline: when each began and ended.
    arrived: float = 0.0  # Likewise: when it came to the average.
    logs: tuple[tuple[int, dict[str, float]], ...] = ()  # The program's scalars, by step.


class Seat(msgspec.Struct, frozen=True, array_like=True):
    """One rank's part in a round."""

    member: int
    batch_size: int
    seconds: float | None  # Its recent time for a batch.
    quota: int  # Under a local policy, the steps after which it averages.
    share: Spans


class Progress(msgspec.Struct, frozen=True):
    ledger: Ledger
    unit: int  # The samples that make one step of the schedule.
    pace: Pace
    drop_last: bool = False
    max_steps: int | None = None
    round: int = 0
    seats: tuple[Seat, ...] = ()
    order: bytes = b""  # As in a report, once a rank has given one for this epoch.
    left_out: tuple[int, ...] = ()  # The samples that no rank can read.
    stopping: bool = False  # A rank has asked to stop.
    stopped: bool = False  # And no work is in flight.
    for_good: bool = False

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.ledger.stop // self.unit)

    @property
    def steps(self) -> int:
        """The position in the schedule."""
        return self.ledger.epoch * self.steps_per_epoch + self.ledger.offset // self.unit

    @property
    def is_final(self) -> bool:
        return self.stopped and self.for_good

    def seat(self, member: int) -> Seat | None:
        return next((each for each in self.seats if each.member == member), None)

    def with_size(self, size: int) -> "Progress":
        """For epochs of so many samples."""
        stop = size - size % self.unit if self.drop_last and size != UNKNOWN else size
        if not size:
            raise ValueError("the dataset is empty")
        if not stop:
            raise ValueError(
                f"drop_last would drop all {size} samples, since one step takes {self.unit}"
            )
        return replace(self, ledger=self.ledger.resize(size, stop))

    def _informed_by(self, reports: Sequence[RoundReport]) -> "Progress":
        end = next((each.end for each in reports if each.end is not None), None)
        return self if end is None else self.with_size(end)

    def _window(self, policy: Policy) -> Spans:
        """The places that may be dealt."""
        window = self.ledger.due
        if self.max_steps is not None:
            steps = self.max_steps - self.ledger.epoch * self.steps_per_epoch
            window = take(window, steps * self.unit - self.ledger.offset)[0]
        if has_global_batch(policy):
            window = take(window, self.unit)[0]
        return window

    def applies(self, policy: Policy, reports: Sequence[RoundReport]) -> bool:
        """Whether the reported work is committed. If not, its ranks hold on to it, and go on."""
        now = self._informed_by(reports)
        if has_global_batch(policy):
            samples = sum(count(below(each.done, now.ledger.stop)) for each in reports)
            return 0 < samples == count(now._window(policy))
        return any(each.done for each in reports)

    def advance(
        self, policy: Policy, reports: Sequence[RoundReport], divergence: float = 0.0
    ) -> "Progress":
        """The next round. `reports` are by rank."""
        applied, pace = self.applies(policy, reports), self.pace
        ledger = self._informed_by(reports).ledger.commit(r.done for r in reports if applied)
        is_same_epoch = ledger.epoch == self.ledger.epoch
        if applied and isinstance(policy, Local):
            pace = pace.adjust(
                working=max(each.working for each in reports),
                # The others' times include their wait for the last to come.
                averaging=min(each.averaging for each in reports if each.steps),
                divergence=divergence,
                full=is_same_epoch and not any(each.wishes.sync for each in reports),
            )
        held = [
            below(each.kept if applied else each.done + each.kept, ledger.stop * is_same_epoch)
            for each in reports
        ]
        stopping = self.stopping or any(each.wishes.stop for each in reports)
        after = replace(
            self,
            ledger=ledger,
            pace=pace,
            round=self.round + 1,
            order=max(self.order, *(each.order for each in reports)) if is_same_epoch else b"",
            stopping=stopping,
            stopped=stopping and not any(each.kept for each in reports),
            for_good=self.for_good or any(each.wishes.for_good for each in reports),
        )
        return replace(after, seats=() if stopping else after._deal(policy, reports, held))

    def foresee(self, policy: Sync) -> "Progress":
        """The next round, if all goes well."""
        reports = [RoundReport(each.member, each.batch_size, each.share) for each in self.seats]
        return self.advance(policy, reports)

    def _deal(
        self, policy: Policy, reports: Sequence[RoundReport], held: Sequence[Spans]
    ) -> tuple[Seat, ...]:
        known = {each.member: each.seconds for each in self.seats}
        seconds = [_recent(known.get(each.member), each) for each in reports]
        sizes = [each.batch_size for each in reports]
        is_local = isinstance(policy, Local)
        batches = quotas(self.pace.anchor, seconds) if is_local else [1] * len(reports)
        window = self._window(policy)
        pool = remove(window, join(held))
        if has_global_batch(policy):
            amounts = (shares.split_leftover if any(held) else shares.split)(count(pool), sizes)
        else:
            ahead = 2 if isinstance(policy, Async) else 1  # A second quota, for the time in flight.
            counts = shorten([ahead * each for each in batches], sizes, count(window))
            wanted = [n * size - count(h) for n, size, h in zip(counts, sizes, held, strict=True)]
            # An undisturbed run under `Sync`, or on one rank, has the batches of a plain loop.
            is_plain = sum(sizes) == self.unit and not (is_local and len(sizes) > 1)
            amounts = shares.fill(wanted, sizes, count(pool), spare=not is_plain)
        seats = []
        for report, recent, quota, amount in zip(reports, seconds, batches, amounts, strict=True):
            share, pool = take(pool, amount)
            seats.append(Seat(report.member, report.batch_size, recent, quota, share))
        return tuple(seats)

    def next_batch(self, policy: Policy, share: int, size: int) -> int:
        """How many samples of its `share` a rank with that batch `size` takes next."""
        is_plain = len(self.seats) == 1 and size == self.unit
        if has_global_batch(policy) or (share == size + 1 and not is_plain):
            return shares.even_batch(share, size)
        return size


def _recent(before: float | None, report: RoundReport) -> float | None:
    if not report.steps:
        return before
    latest = report.working / report.steps
    return latest if before is None else (before + latest) / 2
