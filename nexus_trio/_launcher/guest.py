"""`nexus-trio run --join`: a launcher whose ranks all join a job that it has no other part in."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress

import attrs
import trio

from .._communicator import Communicator
from .._config.settings import Config
from .._errors import ConfigError
from .._monitor.messages import Job
from .._monitor.monitor import name_arguments
from .._operator.answers import NoJob
from .._operator.observer import Observer
from .._world import open_world
from .exits import Standing
from .hosts import Hosts
from .layout import Layout

_MOST_DOORS = 8


@attrs.frozen
class Invitation:
    """`config` has the ways into the job, and those of its settings that a joiner must share."""

    config: Config
    members: int
    has_launcher: bool  # At the first of those ways.
    observer: Observer
    job: Job

    def cautions(self, ranks: int, arguments: Sequence[str]) -> Iterator[str]:
        """What the user may not expect, who adds so many ranks with these arguments."""
        if (own := name_arguments(arguments)) != self.job.arguments:
            yield (
                f"the job's arguments are [{self.job.arguments}], and those of these ranks "
                f"[{own}]. They may differ only in what is each rank's own, such as a path."
            )
        if (most := self.job.max_size) is not None and self.members + ranks > most:
            yield f"the job has {self.members} ranks and takes {most}, so some here wait"


async def find_job(address: str, config: Config) -> Invitation:
    observer = Observer(address, config)
    answers = await observer.survey()
    senior, ways = answers.senior, dict[str, bool]()
    if not senior.job.is_elastic:
        raise ConfigError("that job cannot be joined, since its world is not elastic")
    if not senior.world:
        raise ConfigError(f"that job is still starting: {senior.starting}")

    async def try_way(way: str) -> None:
        """The address by which the members know their rendezvous may mean nothing here."""
        with suppress(NoJob):
            located = await observer.caller.locate(way)
            if any(each.origin == senior.me.origin for each in located.infos):
                ways[way] = located.is_launcher

    doors = [door for each in answers.reports.values() for door in each.doors][:_MOST_DOORS]
    async with trio.open_nursery() as nursery:
        for home in senior.job.addresses:
            nursery.start_soon(try_way, home)
    # A member's door is served by its event loop, which may be busy, so those are taken on trust.
    rendezvous = ",".join(dict.fromkeys([*sorted(ways, key=lambda way: not ways[way]), *doors]))
    config = attrs.evolve(
        config,
        rendezvous=rendezvous,
        job=senior.job.name,
        size=senior.me.size or 1,
        topology=senior.me.topology,
    )
    return Invitation(config, len(answers.members), any(ways.values()), observer, senior.job)


class Guest(Hosts):
    """If the job has launchers, it keeps a line to the first, for the proofs of exits."""

    def __init__(self, comm: Communicator, layout: Layout, invitation: Invitation) -> None:
        super().__init__(comm, layout, invitation.config, None, is_guest=True)
        self._invitation = invitation

    async def standing(self, host: str, pid: int) -> Standing:
        try:
            await self._invitation.observer.survey()
        except NoJob as error:
            if error.has_ended:
                return Standing("lost", entered=True)
        return Standing("running", entered=True)

    async def _call_host_0(self) -> None:
        if self._invitation.has_launcher:
            await super()._call_host_0()


@asynccontextmanager
async def open_guest(invitation: Invitation, layout: Layout) -> AsyncIterator[Guest]:
    alone = attrs.evolve(invitation.config, size=1, rank=0, monitor=False)
    async with open_world(alone, on_failure="manual") as comm:
        yield Guest(comm, layout, invitation)
