"""Refuses ranks whose datasets differ, and finds out why a batch has not been loaded."""

import logging
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from nexus_collectives import all_gather_values, broadcast_value
from nexus_elastic import ElasticWorld
from nexus_trio import Communicator, ConfigError

from .._data.ledger import Spans
from .._data.loader import Key, Unreadable
from .._data.prefetch import Prefetcher
from .._data.sketch import Sketch, differences
from .._health import name_rank
from .._run import Run
from .._steps import gather

_MOST_RETRIES = 3  # Of one batch that loads whenever the group looks into it.

logger = logging.getLogger("nexus_trio")


async def compare_datasets(
    world: ElasticWorld, prefetcher: Prefetcher | None, newcomers: Collection[int]
) -> None:
    """Each newcomer's with rank 0's. A joiner that differs raises by itself, and founders all do.

    A rank that has no `prefetcher` wants no more batches, and its dataset may not be set up.
    """
    comm = world.comm
    is_needed = prefetcher is not None and (comm.rank == 0 or _id(comm) in newcomers)
    own: Sketch | None = await prefetcher.run("sketch") if prefetcher and is_needed else None

    async def compare_sketches(comm: Communicator) -> list[Any]:
        first = await broadcast_value(comm, own)
        unlike = differences(first, own) if first is not None and own is not None else set()
        return await all_gather_values(comm, unlike)

    unlike = await world.step(compare_sketches, admit=False)
    if not any(unlike):
        return
    suspects = {m.id: each for m, each in zip(world.comm.members, unlike, strict=True) if each}
    # A field that differs from one reading to the next, such as noise, proves nothing.
    noisy = differences(own, await prefetcher.run("sketch")) if prefetcher and own else set()
    excused = set().union(*await gather(world, "gather_noisy_fields", noisy))
    comm = world.comm
    are_founders = all(member.id in newcomers for member in comm.members)
    for rank, member in enumerate(comm.members):
        fields = suspects.get(member.id, set()) - excused
        if fields and (are_founders or rank == comm.rank):
            raise ConfigError(
                f"the dataset of {name_rank(comm, rank)} differs from rank 0's, in "
                f"sample{min(fields)}. Every rank needs the whole dataset, in the same order: "
                "sort any list of files, and seed any split or shuffle."
            )


def _id(comm: Communicator) -> int:
    return comm.members[comm.rank].id


class Diagnoser:
    """All ranks try a batch that one has failed to load, to tell a bad sample from a bad host."""

    def __init__(self, world: ElasticWorld, run: Run, prefetcher: Prefetcher) -> None:
        self._world = world
        self._run = run
        self._prefetcher = prefetcher
        self._retries: tuple[Key | None, int] = None, 0

    async def diagnose(self, member: int, spans: Spans) -> None:
        progress = self._run.progress
        key = Key(progress.ledger.epoch, spans, progress.left_out)
        await self._prefetcher.prepare(key.epoch)
        own: Unreadable | None = await self._prefetcher.run("diagnose", key)
        found = await gather(self._world, "gather_diagnoses", own and own.indices)
        comm = self._world.comm
        if own is None:
            if member == _id(comm) and found.count(None) == comm.size:
                self._retry(key)
        elif None in found:
            where = f"on {name_rank(comm, comm.rank)}, though other ranks have no such trouble,"
            raise own.as_error(f"{where} {own.summary}")
        else:
            self._leave_out(own, set(own.indices).intersection(*found))

    def _retry(self, key: Key) -> None:
        self._retries = key, self._retries[1] + 1 if self._retries[0] == key else 1
        if failure := self._prefetcher.last_failure:
            if self._retries[1] > _MOST_RETRIES:
                raise failure.as_error(f"a batch fails again and again: {failure.summary}")
            logger.warning("a batch has failed to load, and is tried again: %s", failure.summary)

    def _leave_out(self, failure: Unreadable, indices: set[int]) -> None:
        run = self._run
        left_out, most = indices.union(run.progress.left_out), run.options.max_unreadable
        if not indices or len(left_out) > most:
            advice = f" Mend that, or raise max_unreadable from {most}." if indices else ""
            raise failure.as_error(f"{failure.summary}.{advice}")
        run.progress = replace(run.progress, left_out=tuple(sorted(left_out)))
        if self._world.comm.rank == 0:
            logger.warning("%s. It is left out from now on.", failure.summary)
