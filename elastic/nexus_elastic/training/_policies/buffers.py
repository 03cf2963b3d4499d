"""Keeps the ranks alike in what a forward pass changes, and takes back what a bad batch has done.

| What | After an average |
|---|---|
| A float buffer | The mean over the ranks that have worked |
| A buffer that moves one way, as `trends.py` finds | The extreme over all ranks |
| Any other integer buffer, and the model's extra state | That of the rank that has worked most |
| Under `Sync`, a renormed parameter | Each element as the ranks that have changed it have it |

Only what has changed travels. So a constant table costs no traffic, and keeps its bits. No array
that is kept here is ever written to, so they are shared freely.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nexus_collectives import all_reduce_many, broadcast_value
from nexus_trio import Communicator
from nexus_trio.lowlevel import Array

from .._digest import digest
from .._models.protocols import Model, is_float
from .._progress import RoundReport
from .flat import Flat, add_up, is_finite
from .trends import Extreme, Trend, further

logger = logging.getLogger("nexus_trio")


class BufferAverager:
    def __init__(self, model: Model, renormed: Sequence[str]) -> None:
        self._model = model
        self._renormed = renormed
        self._names = [*model.buffers, *renormed]
        self._trends = {name: Trend(name, model.read(name)) for name in model.buffers}
        self._latest: dict[str, Array] = {}  # As the model was last seen to have them.
        self._digests: dict[str, bytes] = {}
        self._extra: dict[str, Any] = {}
        self._moves: dict[str, int] = defaultdict(int)  # Since the last report that was applied.
        self._has_work = self._has_work_since_seal = self._has_warned = False
        self.committed: dict[str, Array] = {}
        self.committed_extra: dict[str, Any] = {}
        self.look()

        self._sealed, self._sealed_extra = self.committed, self.committed_extra
        self._merged: dict[str, Array] = {}
        self._extremes: dict[str, Array] = {}
        self._merged_extra: dict[str, Any] | None = None
        self._reported: dict[str, int] = {}

    # On this rank

    def look(self) -> None:
        """Take in what the program has set. With no work since the last average, that is the
        group's value."""
        self._refresh()
        if not self._has_work:
            self.committed, self.committed_extra = self._latest, self._extra

    def look_unless_working(self) -> None:
        if not self._has_work:
            self.look()

    def _refresh(self) -> None:
        latest = dict(self._latest)
        for name in self._names:
            if (hashed := digest(now := self._model.read(name))) != self._digests.get(name):
                if (shape := latest.get(name, now).shape) != now.shape:
                    raise RuntimeError(
                        f"the buffer {name!r} has changed its shape from {shape} to {now.shape}, "
                        "and cannot be averaged. Run one batch through the model first."
                    )
                latest[name], self._digests[name] = now.copy(), hashed
        self._latest, self._extra = latest, self._model.read_extra()

    def begin_batch(self) -> None:
        self.look()
        self._has_work = self._has_work_since_seal = True

    def end_batch(self, *, is_good: bool) -> None:
        before, extra = self._latest, self._extra
        self._refresh()
        spoilt = [name for name, now in self._latest.items() if _is_spoilt(before[name], now)]
        if spoilt and is_good and not self._has_warned:
            self._has_warned = True
            logger.warning("a batch has made %s infinite or NaN, which is taken back", spoilt[0])
        if spoilt or not is_good:
            self._put(before, extra)
            return
        for name, trend in self._trends.items():
            if moves := trend.observe(before[name], self._latest[name]):
                self._moves[name] |= moves

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Take back what the block does to them."""
        self.look()
        before, extra, had_work = self._latest, self._extra, self._has_work
        self._has_work = True
        try:
            yield
        finally:
            self._refresh()
            self._put(before, extra)
            self._has_work = had_work

    def _put(self, values: dict[str, Array], extra: dict[str, Any] | None) -> None:
        if extra and digest(extra) != digest(self._extra):
            self._model.write_extra(extra)
            self._extra = extra
        for name, value in values.items():
            if value is not self._latest[name]:
                self._model.write(name, value)
                self._digests[name] = digest(value)
        self._latest = self._latest | values

    def discard(self) -> None:
        """Drop all work since the last average."""
        self.look()
        self._put(self.committed, self.committed_extra)
        self._moves.clear()
        self._has_work = False

    # In an average

    def seal(self) -> tuple[tuple[tuple[int, int], ...], bytes]:
        """Set this rank's values aside. Return `RoundReport.buffers` and `RoundReport.extra`."""
        self.look_unless_working()
        self._sealed, self._sealed_extra = self._latest, self._extra
        self._has_work_since_seal = False
        changes = tuple(
            (number, int(self._moves.get(name, 0)))
            for number, name in enumerate(self._names)
            if self._latest[name] is not self.committed[name] or name in self._moves
        )
        return changes, digest(self._extra) if self._extra else b""

    async def reduce(self, comm: Communicator, reports: Sequence[RoundReport]) -> None:
        reported: dict[str, int] = defaultdict(int)
        for number, moves in sorted(change for each in reports for change in each.buffers):
            reported[self._names[number]] |= moves
        self._reported, own = reported, self._sealed
        self._extremes = await self._reduce_extremes(comm)
        merged = {
            n: x for n, x in self._extremes.items() if self._trends[n].is_extreme(reported[n])
        }
        rest = [name for name in reported if name not in merged and name in self._trends]
        merged |= await _mean(comm, reports, {n: own[n] for n in rest if is_float(own[n])})
        for name in self._renormed:
            if name in reported:
                merged[name] = await _mean_of_changes(comm, own[name], self.committed[name])

        integers = {name: own[name] for name in rest if name not in merged}
        self._merged_extra = None
        if integers or len({each.extra for each in reports}) > 1:
            leader = max(range(comm.size), key=lambda rank: reports[rank].steps)
            offer = integers, self._sealed_extra
            integers, self._merged_extra = await broadcast_value(comm, offer, leader)
        self._merged = merged | integers

    async def _reduce_extremes(self, comm: Communicator) -> dict[str, Array]:
        groups: dict[Extreme, dict[str, Array]] = {"min": {}, "max": {}}
        for name, moves in self._reported.items():
            if (trend := self._trends.get(name)) and (direction := trend.direction(moves)):
                groups[direction][name] = further(direction, self._sealed[name], trend.record)
        for direction, arrays in groups.items():
            if arrays and comm.size > 1:
                await all_reduce_many(comm, list(arrays.values()), direction)
        return groups["min"] | groups["max"]

    def apply(self) -> None:
        """To call it again changes nothing."""
        values = dict(self._merged)
        for name, moves in self._reported.items():
            if (trend := self._trends.get(name)) is not None:
                trend.learn(moves, self.committed[name], self._extremes.get(name))
                if self._has_work_since_seal and (direction := trend.direction(0)):
                    # Or a record that was set while the average was in flight would be lost.
                    values[name] = further(direction, values[name], self._latest[name])
        self.committed = self.committed | self._merged
        self.committed_extra = self._merged_extra or self._sealed_extra
        self._put(values, self._merged_extra)
        self._merged, self._reported = {}, {}
        self._has_work = self._has_work_since_seal
        if not self._has_work:
            self._moves.clear()

    # State

    def state_dict(self) -> dict[str, Any]:
        return {name: trend.state() for name, trend in self._trends.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The model has been loaded."""
        for name, each in state.items():
            self._trends[name].load(each)
        self.look()

    def mend(self, values: dict[str, Array], extra: dict[str, Any] | None) -> None:
        values = {name: each for name, each in values.items() if name in self.committed}
        self._put(values, extra)
        self.committed, self.committed_extra = (
            self.committed | values,
            extra or self.committed_extra,
        )


def _is_spoilt(before: Array, after: Array) -> bool:
    if after is before or not is_float(after) or is_finite(after):
        return False
    was_so = (after == before) | (np.isnan(after) & np.isnan(before))
    return bool((~np.isfinite(after) & ~was_so).any())


async def _mean(
    comm: Communicator, reports: Sequence[RoundReport], own: dict[str, Array]
) -> dict[str, Array]:
    if not own:
        return {}
    total = Flat(own)
    if reports[comm.rank].steps:
        total.fill(own)
    await add_up(comm, total.array)
    total.array /= sum(1 for each in reports if each.steps)
    return {name: mean.astype(own[name].dtype) for name, mean in total.parts.items()}


async def _mean_of_changes(comm: Communicator, own: Array, committed: Array) -> Array:
    changed = own != committed
    total = Flat({"values": own, "ranks": own})
    await add_up(comm, total.fill({"values": np.where(changed, own, 0), "ranks": changed}).array)
    values, ranks = total.parts.values()
    return np.where(ranks, values / np.maximum(ranks, 1), committed).astype(own.dtype)
