"""Which elastic world is running, as far as its home address can tell.

The *home* is where a world's founders met, and so where a restarted one will call or listen. It has
two sources. A member that came by the home keeps that connection. And a few members keep a beacon
to it (see `beacon`), which they dial again if the home is restarted. So a home that has just opened
or has just lost its last member cannot yet tell that no world is running, and waits for beacons.
It waits longer while its `trail` leads to a member that lives and is silent.

If that wait was too short, two worlds come to report here. The younger is then told to end.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from .._awake import sleep_awake
from .._channel import CHANNEL_ERRORS, Channel
from .._ungrouped import ungrouped
from .messages import Heard, Origin, RankInfo, Refusal, Running
from .trail import Trail

BEACON_WAIT = 0.5  # Several times as long as a beacon takes to call again.
_HANDSHAKE_WAIT = 2.0  # A beacon's handshake is slow while its process runs Python code.

_SUPERSEDED = Refusal(
    "superseded",
    "an older world of this job is still running, whose members did not answer when this one "
    "formed. This one ends, so that there are not two. Start the process again to join the older.",
)


class Directory:
    def __init__(self, *, beacons: bool, trail: Trail | None = None) -> None:
        self.is_current = not beacons  # Whether any world that runs has had time to report.
        self.unidentified = 0  # Callers that have connected, and have yet to say who they are.
        self.changed = trio.Event()
        self._beacons = beacons
        self._trail = trail
        self._following = trio.CancelScope()  # The trail that an earlier process has left.
        self._reports: dict[Channel, Running] = {}
        self._ended: set[Origin] = set()
        self._superseded: set[Origin] = set()
        self._new_superseded = trio.Event()
        self._lost_touch = trio.Event()

    def members(self, *, with_beacons: bool = True) -> list[RankInfo]:
        """Of the world that is running, if one is. Some may have gone."""
        reports = [each for each in self._reports.values() if with_beacons or each.epoch is None]
        if not reports:
            return []
        origin = min(reports, key=_precedence).origin
        reports = [each for each in reports if each.origin == origin]
        latest = max(reports, key=lambda each: -1 if each.epoch is None else each.epoch)
        infos = [each.infos[0] for each in reports if each.epoch is None] + latest.infos
        return list({info.id: info for info in infos}.values())

    def add(self, channel: Channel, report: Running) -> None:
        if report.origin in self._ended:
            return
        self._reports[channel] = report
        self._following.cancel()
        self._leave_trail()
        if self._beacons:
            first = min(self._reports.values(), key=_precedence).origin
            origins = {each.origin for each in self._reports.values()}
            if younger := {each for each in origins if each.born > first.born}:
                self._superseded |= younger
                self._new_superseded.set()
                self._new_superseded = trio.Event()
        self.notify()

    def remove(self, channel: Channel) -> None:
        if self._reports.pop(channel, None) is not None:
            if self._beacons and not self._reports:
                self.is_current = False
                self._lost_touch.set()
            self.notify()

    def note_end(self, origin: Origin) -> None:
        """A world has ended well. A process that it had voted out may not know, and report on."""
        if origin not in self._ended:
            self._ended.add(origin)
            self._reports = {c: each for c, each in self._reports.items() if each.origin != origin}
            if self._trail is not None and any(c.origin == origin for c in self._trail.found):
                self._following.cancel()
            if self.is_current or self._following.cancel_called:
                self._leave_trail()
            self.notify()

    def _leave_trail(self) -> None:
        if self._trail is not None:
            self._trail.write(self.members())

    def has_ended(self, origin: Origin | None) -> bool:
        return origin in self._ended

    def notify(self) -> None:
        self.changed.set()
        self.changed = trio.Event()

    async def wait_for_beacons(self) -> None:
        """Keep `is_current` up to date, until cancelled."""
        if self._trail is not None and self._trail.found:
            with self._following:
                await self._trail.follow()
        while self._beacons:
            self._lost_touch = trio.Event()
            await sleep_awake(BEACON_WAIT, steps=5)
            for _ in range(20):
                if self.unidentified > 0:
                    await trio.sleep(_HANDSHAKE_WAIT / 20)
            if not self._lost_touch.is_set():
                self.is_current = True
                self._leave_trail()
                self.notify()
                await self._lost_touch.wait()
            self.unidentified = 0

    async def wait_for_run(self, run: int) -> list[RankInfo]:
        """Return the members once it is clear who they are, and no run before `run` is going on."""

        def is_clear() -> bool:
            members = self.members()
            return members[0].run >= run if members else self.is_current

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.wait_for_beacons)
            while not is_clear():
                await self.changed.wait()
            nursery.cancel_scope.cancel()
        return self.members()

    async def follow_beacon(self, channel: Channel, report: Running) -> None:
        await channel.send(Heard())
        try:
            async with self.watching(channel, report.origin):
                while True:
                    self.add(channel, report)
                    report = await channel.receive(Running)
        finally:
            self.remove(channel)

    @asynccontextmanager
    async def watching(self, channel: Channel, origin: Origin | None) -> AsyncIterator[None]:
        """In this block, the member at `channel` is told if its world must make way for another."""

        async def watch() -> None:
            while origin not in self._superseded:
                await self._new_superseded.wait()
            with suppress(*CHANNEL_ERRORS):
                await channel.send(_SUPERSEDED)

        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch)
                yield
                nursery.cancel_scope.cancel()


async def ignore_beacon(channel: Channel, report: Running) -> None:
    """At a listener that is not the home. If it hung up, the beacon would keep calling."""
    await channel.stream.receive_some()


def _precedence(report: Running) -> tuple[int, float]:
    """The latest run, and of two worlds that claim it, the older."""
    return -report.infos[0].run, report.origin.born
