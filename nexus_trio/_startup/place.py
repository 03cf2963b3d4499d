"""What start-up hands to a rank, and what it goes on doing for the member of an elastic world."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import attrs
import trio

from .._channel import CHANNEL_ERRORS, Channel
from .._config.settings import Config
from .._engine.connection import Connection
from .._security.auth import Credentials
from .beacon import Beacon, keeps_beacon
from .client import GRACE
from .mesh import Mesh
from .messages import Blame, Origin, Over, RankInfo, Refusal, Running
from .runs import RunEntry


@attrs.define(eq=False)
class Place:
    """A rank's place in a world that has formed. A joiner's is outside: `me` is not in `infos`."""

    me: RankInfo
    infos: list[RankInfo]
    connections: list[Connection]  # To its neighbours.
    mesh: Mesh | None = None
    _rendezvous: Channel | None = None
    # The latest epoch and its members, in one value since the monitor's thread reads it.
    roster: tuple[int, list[RankInfo]] = attrs.field(init=False)
    # The rest is for elastic worlds.
    address: str = ""  # Where a joiner can ask this rank.
    on_refusal: Callable[[Refusal], None] = lambda _: None  # The world must end for an older one.
    on_over: Callable[[Origin], None] = lambda _: None  # For a home that is no rendezvous.
    _run: RunEntry | None = None
    _beacon: Beacon | None = None
    _hung_up: trio.Event = attrs.Factory(trio.Event)

    def __attrs_post_init__(self) -> None:
        self.roster = -1, self.infos
        if self.mesh is not None:
            self.mesh.members = self.members

    def members(self) -> list[RankInfo]:
        """With all the addresses that are known here."""
        return list(map(self.mesh.locate, self.roster[1])) if self.mesh else self.infos

    async def tell(self, message: Blame | RankInfo | Over) -> None:
        """Tell the rendezvous, if it is still there."""
        if isinstance(message, Over) and self.me.origin is not None:
            self.on_over(self.me.origin)
        if self._rendezvous is not None:
            with trio.move_on_after(GRACE), suppress(*CHANNEL_ERRORS):
                await self._rendezvous.send(message)
                if isinstance(message, Over):
                    # It hangs up, and will then take this process for a founder if it calls again.
                    await self._hung_up.wait()

    def note_epoch(self, number: int, infos: list[RankInfo]) -> None:
        """Call this with the members of each epoch of an elastic world."""
        assert self._run is not None
        assert self.me.origin is not None
        self.roster = number, infos
        self._run.note_epoch(self.me, number, infos)
        if self._beacon is None:
            return
        if keeps_beacon(self.me, infos):
            self._beacon.show(Running(self.me.origin, number, self.members()))
        else:
            self._beacon.show(None)

    @asynccontextmanager
    async def taking_part(
        self, run: RunEntry, config: Config, credentials: Credentials
    ) -> AsyncIterator[None]:
        """Stay in touch with the home of an elastic world, until the block ends."""
        self._run = run
        run.begin()
        async with trio.open_nursery() as nursery:
            if self._rendezvous is not None:
                nursery.start_soon(self._listen, self._rendezvous)
            if self.me.origin is not None and self.me.origin.beacons and self.me.homes:
                self._beacon = Beacon(self.me.homes, config, credentials, self._note_refusal)
                nursery.start_soon(self._beacon.run)
            yield
            nursery.cancel_scope.cancel()

    async def _listen(self, rendezvous: Channel) -> None:
        with suppress(*CHANNEL_ERRORS):
            while True:
                self._note_refusal(await rendezvous.receive(Refusal))
        self._hung_up.set()

    def _note_refusal(self, refusal: Refusal) -> None:
        self.on_refusal(refusal)
