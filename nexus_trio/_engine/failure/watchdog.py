"""The one task that keeps time: heartbeats, stalled peers, long waits and timeouts.

Only time in which this rank was listening counts. If its own loop was blocked, the peers' frames
are still in the links, so on waking it holds its own silence against no one.
"""

import logging

import trio

from .. import frames
from ..causes import Cause
from ..frames import Kind
from ..peer import Handler, Peer
from ..record import clock
from .protocols import Membership

WARN_AFTER = 30.0

logger = logging.getLogger("nexus_trio")


class Watchdog:
    def __init__(self, engine: Membership) -> None:
        self._engine = engine
        self._beat_interval = 5.0
        self.keep_up_with(engine.config.stall_timeout)

    def handlers(self) -> dict[int, Handler]:
        return {
            Kind.HEARTBEAT: self._on_heartbeat,
        }

    def keep_up_with(self, stall_timeout: float) -> None:
        self._beat_interval = min(self._beat_interval, stall_timeout / 5)
        self._tick = max(0.005, min(0.5, self._engine.config.timeout / 10, self._beat_interval))

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        last_tick = next_beat = trio.current_time()
        while True:
            await trio.sleep(self._tick)
            now = trio.current_time()
            if now >= next_beat:
                next_beat = now + self._beat_interval - self._tick / 2
                self._beat()
            self._check_peers(self._listened(now - last_tick))
            self._check_waits(now)
            self._engine.tick()
            self._engine.activity.ticked_at = clock()
            last_tick = now

    def _listened(self, elapsed: float) -> float:
        return min(elapsed, 2 * self._tick)

    def _beat(self) -> None:
        head = frames.head(Kind.HEARTBEAT) + self._engine.activity.describe().encode()
        for peer in [*self._engine.peers.neighbours, *self._engine.peers.outsiders]:
            if not peer.driver.backlog:
                peer.driver.post(head)

    def _on_heartbeat(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        peer.liveness.doing = head[frames.HEAD.size :].decode()

    def _check_peers(self, elapsed: float) -> None:
        engine = self._engine
        for peer in [*engine.watched(), *engine.peers.outsiders]:
            if not (peer.is_outsider or engine.needs(peer)):
                continue
            before = peer.liveness.silence
            silence = peer.liveness.silence = 0.0 if peer.driver.port.heard else before + elapsed
            peer.driver.port.heard = False
            if silence >= engine.config.stall_timeout:
                text = (
                    f"{peer.name} has stalled: {engine.me.name} heard nothing from it for "
                    f"{silence:.3g} s. If it computes for that long without an await, raise "
                    "NEXUS_TRIO_STALL_TIMEOUT."
                )
                give_up = engine.drop if peer.is_outsider else engine.lose
                give_up(peer, Cause("stalled", (peer.member.id,), text))
            elif before < WARN_AFTER <= silence:
                logger.warning(
                    "%s has heard nothing from %s for %d s: it is computing, or stopped",
                    engine.me.name,
                    peer.name,
                    silence,
                )

    def _check_waits(self, now: float) -> None:
        for wait in self._engine.waiting.asleep:
            wait.age += self._listened(now - wait.since)
            wait.since = now
            if wait.overdue is not None and wait.overdue(wait.age):
                wait.over.set()
            elif wait.describe is not None and wait.age >= max(WARN_AFTER, 2 * wait.warned_at):
                wait.warned_at = wait.age
                logger.warning(
                    "%s has waited %d s in %s", self._engine.me.name, wait.age, wait.describe()
                )
