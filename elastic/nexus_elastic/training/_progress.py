"""The state that all ranks share, and how a round changes it. There is no I/O here.

Training goes in rounds. Each rank works through its share of the samples, and then all exchange
reports, and gradients or parameters, in one step of the elastic world. Such a step is all or
nothing for the survivors, so they hold the same reports. From them each works out the same next
`Progress`, with everyone's next share. Nobody is in charge.

That is why a sample counts exactly once. It leaves the ledger only in the step that averages the
work on it, and the shares of one round are cut from the ledger without overlap. A joiner has no
share until it has reported, and a rank that has not reported keeps none.
"""

import math
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from ._data.ledger import Ledger, Spans, count, join, remove, take
from ._pacing import Pace, quotas, shorten
from ._policy import Async, Local, Policy, Sync


class RoundReport(msgspec.Struct, frozen=True, array_like=True):
    """What one rank has done since its last work that was applied."""

    member: int
    batch_size: int
    done: Spans = ()
    kept: Spans = ()  # What it works on while the average is in flight.
    steps: int = 0
    weight: float = 0.0
    loss: float = 0.0  # The sum of its batches', each times its weight.
    working: float = 0.0  # Seconds that the steps took.
    averaging: float = 0.0  # Seconds that the last average kept it from working.
    asked: bool = False  # It acknowledges a request to average.
    stop: bool = False
    gradients: tuple[int, ...] = ()  # The parameters for which it has one.
    buffers: tuple[int, ...] = ()  # Those that have changed.
    batches: tuple[tuple[float, float], ...] = ()  # For the timeline: when each began and ended.
    arrived: float = 0.0  # Likewise: when it came to the average.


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
    round: int = 0
    seats: tuple[Seat, ...] = ()
    stopping: bool = False  # A rank has asked to stop.
    stopped: bool = False  # And no work is in flight.

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.ledger.size / self.unit)

    @property
    def steps(self) -> int:
        """The position in the schedule."""
        return self.ledger.epoch * self.steps_per_epoch + self.ledger.offset // self.unit

    def seat(self, member: int) -> Seat | None:
        return next((each for each in self.seats if each.member == member), None)

    def applies(self, policy: Policy, reports: Sequence[RoundReport]) -> bool:
        """Whether the reported work is committed. If not, its ranks hold on to it, and go on."""
        samples = sum(count(each.done) for each in reports)
        if isinstance(policy, Sync) and policy.global_batch:
            return samples == min(policy.global_batch, count(self.ledger.remaining))
        return samples > 0

    def advance(
        self, policy: Policy, reports: Sequence[RoundReport], divergence: float = 0.0
    ) -> "Progress":
        """The next round. `reports` are by rank."""
        ledger, pace = self.ledger, self.pace
        if self.applies(policy, reports):
            ledger = ledger.commit(each.done for each in reports)
            held = [each.kept for each in reports]
            if isinstance(policy, Local):
                pace = pace.adjust(
                    working=max(each.working for each in reports),
                    # The others' times include their wait for the last to come.
                    averaging=min(each.averaging for each in reports if each.steps),
                    divergence=divergence,
                    full=ledger.epoch == self.ledger.epoch and not any(r.asked for r in reports),
                )
        else:
            held = [each.done + each.kept for each in reports]
        stopping = self.stopping or any(each.stop for each in reports)
        return replace(
            self,
            ledger=ledger,
            pace=pace,
            round=self.round + 1,
            seats=() if stopping else self._deal(policy, ledger, pace, reports, held),
            stopping=stopping,
            stopped=stopping and not any(each.kept for each in reports),
        )

    def foresee(self, policy: Sync) -> "Progress":
        """The next round, if all goes well."""
        reports = [RoundReport(each.member, each.batch_size, each.share) for each in self.seats]
        return self.advance(policy, reports)

    def _deal(
        self,
        policy: Policy,
        ledger: Ledger,
        pace: Pace,
        reports: Sequence[RoundReport],
        held: Sequence[Spans],
    ) -> tuple[Seat, ...]:
        known = {each.member: each.seconds for each in self.seats}
        seconds = [_recent(known.get(each.member), each) for each in reports]
        sizes = [each.batch_size for each in reports]
        batches = quotas(pace.anchor, seconds) if isinstance(policy, Local) else [1] * len(reports)
        left = count(ledger.remaining)
        if isinstance(policy, Sync) and policy.global_batch:
            window = take(ledger.remaining, policy.global_batch)[0]
            pool = remove(window, join(held))
            amounts = list(_split(count(pool), sizes))
        else:
            pool = remove(ledger.remaining, join(held))
            ahead = 2 if isinstance(policy, Async) else 1  # A second quota, for the time in flight.
            wanted = shorten([ahead * each for each in batches], sizes, left)
            amounts = [n * size - count(h) for n, size, h in zip(wanted, sizes, held, strict=True)]
        seats = []
        for report, recent, quota, amount in zip(reports, seconds, batches, amounts, strict=True):
            share, pool = take(pool, amount)
            seats.append(Seat(report.member, report.batch_size, recent, quota, share))
        return tuple(seats)


def _recent(before: float | None, report: RoundReport) -> float | None:
    if not report.steps:
        return before
    latest = report.working / report.steps
    return latest if before is None else (before + latest) / 2


def _split(samples: int, sizes: Sequence[int]) -> Iterator[int]:
    """In proportion to `sizes`."""
    whole = sum(sizes)
    for size in sizes:
        part = -(-samples * size // whole)
        yield part
        samples, whole = samples - part, whole - size
