"""Keeps a process of an elastic world linked to its neighbours, and applies for a joiner.

A joiner links to those who would be its neighbours before it asks to join. So one that cannot reach
the members never becomes one, and nobody waits for a handshake at its admission.
"""

import msgspec
import trio

from .._channel import Channel
from .._engine import frames
from .._engine.causes import Cause, clip
from .._engine.frames import Kind
from .._engine.worlds.elastic import ElasticEngine
from .._errors import PeerFailed, TransportUnavailable
from .._topology import build_graph
from .descriptors import is_shortage
from .mesh import Declined
from .messages import RankInfo
from .place import Place
from .rendezvous import refer

# Either end may be the one that can reach the other, so both dial. The lower id waits this long.
_PRECEDENCE = 0.25
_LONGEST_PAUSE = 0.5


class Linker:
    def __init__(self, engine: ElasticEngine, place: Place) -> None:
        assert place.mesh is not None
        self.roster = {info.id: info for info in place.infos}
        self._former: dict[int, RankInfo] = {}  # Of those that have left, and still serve this one.
        self._engine = engine
        self._place = place
        self._mesh = place.mesh
        self._mesh.unwanted = engine.departed
        self._mesh.on_arrival = self._refer
        self._applying = place.me not in place.infos
        self._applied: set[int] = set()
        self._dialing: set[int] = set()
        self._troubles: dict[int, str] = {}  # Why the last call to each has failed.
        self._shortage: Exception | None = None  # Of descriptors, at a joiner or whom it calls.
        self._changed = trio.Event()

    def note_roster(self, infos: list[RankInfo]) -> None:
        known = self._former | self.roster
        self._former = {id_: info for id_, info in known.items() if id_ in self._engine.peers.by_id}
        self.roster = {info.id: info for info in infos}
        for info in infos:
            self._mesh.callers.arrived(info.token)

    def review(self) -> None:
        self._changed.set()

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._attach)
            while True:
                self._changed = trio.Event()
                if self._applying and self._engine.is_member:
                    self._applying = False
                    nursery.start_soon(self._place.tell, self._place.me)
                for id_ in self._missing():
                    if id_ not in self._dialing:
                        self._dialing.add(id_)
                        nursery.start_soon(self._dial, self.roster.get(id_) or self._former[id_])
                if self._applying:
                    self._ask_if_linked()
                    self._engine.waiting.notify_all()
                await self._changed.wait()

    async def _attach(self) -> None:
        async for connection in self._mesh.connections:
            self._engine.attach(connection)
            if (info := self.roster.get(connection.profile.member.id)) is not None:
                self._mesh.callers.arrived(info.token)

    async def _refer(self, channel: Channel, info: RankInfo) -> None:
        if living := [each for each in self.roster.values() if each.id not in self._mesh.unwanted]:
            await refer(channel, info, list(map(self._mesh.locate, living)))

    def _missing(self) -> list[int]:
        engine = self._engine
        if engine.is_member or not self._applying:
            return [peer.member.id for peer in engine.unlinked()]
        living = self._candidates()
        graph = build_graph(engine.config.topology, len(living) + 1)
        near = living if graph is None else [living[rank] for rank in sorted(graph[-1])]
        return [id_ for id_ in near if id_ not in engine.peers.by_id]

    async def _dial(self, info: RankInfo) -> None:
        engine, pause, waited = self._engine, 0.005, 0.0
        if not self._applying and engine.me.member.id < info.id:
            await trio.sleep(_PRECEDENCE)
        while info.id in self._missing():
            began = trio.current_time()
            try:
                await self._mesh.dial(info)
            except (TransportUnavailable, Declined) as error:
                if not (isinstance(error, Declined) and error.crossed):
                    # One failure is never enough: it may be our own loop that was blocked.
                    limit = engine.config.unreachable_timeout
                    hopeless = isinstance(error, Declined) or waited >= limit
                    waited += pause + trio.current_time() - began
                    self._note_trouble(info.id, error, hopeless)
            await trio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        self._dialing.remove(info.id)

    def _note_trouble(self, id_: int, error: Exception, hopeless: bool) -> None:
        engine = self._engine
        if self._applying:
            self._troubles[id_] = str(error)
            if is_shortage(error):
                self._shortage = error
            self.review()
        elif hopeless and (peer := engine.peers.by_id.get(id_)) in engine.unlinked() and peer:
            if isinstance(error, Declined):
                cause = Cause("unreachable", (engine.me.member.id,), "it was said to have failed")
            else:
                cause = Cause("unreachable", (id_,), clip(f"{peer.name} is unreachable: {error}"))
            engine.lose(peer, cause)

    # A joiner

    async def apply(self) -> None:
        """Return once this process is a member. A world that is full may keep it waiting."""
        engine = self._engine

        def is_over() -> bool:
            return engine.is_member or self._shortage is not None or not self._candidates()

        if self._applying:
            with trio.move_on_after(engine.config.timeout) as linking:
                await engine.wait(lambda: is_over() or self._applied, self._describe)
            if linking.cancelled_caught:
                raise TransportUnavailable(f"{engine.me.name} gave up {self._describe()}")
            await engine.wait(is_over, self._describe)
        if self._applying and not engine.is_member:
            if self._shortage is not None:
                raise self._shortage
            why = f" ({'; '.join(self._troubles.values())})" if self._troubles else ""
            raise PeerFailed(
                f"{engine.me.name} cannot join: the world has ended, or none of its members can "
                f"be reached{why}"
            )

    def _candidates(self) -> list[int]:
        """With a link, the roster is up to date. Without, those that do not answer may be gone."""
        gone = () if self._engine.peers.neighbours and self._engine.epoch >= 0 else self._troubles
        return [id_ for id_ in self.roster if id_ not in self._engine.departed and id_ not in gone]

    def _ask_if_linked(self) -> None:
        if self._engine.epoch >= 0 and not self._missing():
            info = memoryview(msgspec.msgpack.encode(self._place.me))
            for peer in self._engine.peers.neighbours:
                if peer.member.id not in self._applied:
                    self._applied.add(peer.member.id)
                    peer.driver.post(frames.head(Kind.APPLY), info)

    def _describe(self) -> str:
        if missing := self._missing():
            troubles = (self._troubles.get(id_, "a member does not answer") for id_ in missing)
            return f"linking to the world that it joins: {'; '.join(dict.fromkeys(troubles))}"
        return "its admission, which comes at a step or boundary of a world that has room"
