"""Keeps an elastic world known at its home address, so that a restarted founder joins it.

A few members each keep a connection to the home, on which they say who the members are. If it is
lost they call again ten times a second, and so reach a new rendezvous before it lets a world form
(see `directory`). A member's event loop may be blocked in a long computation just then, so the
beacon runs in a thread with a loop of its own. It falls silent when that has lasted for
`stall_timeout`, since the others have then voted the member out, and their world may have ended.
"""

import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from math import inf

import trio

from .._addresses import LOOPBACK, join_address, split_address, split_scheme
from .._channel import Channel
from .._config.settings import Config
from .._security.auth import Credentials
from .._site import is_simulated
from .advertised import hosts_of, is_loopback
from .dialing import first_to_open
from .endpoints import EVERYWHERE, connect_to, ways_to
from .messages import Heard, RankInfo, Refusal, Running

_PAUSE = 0.1
_CONNECT_TIME = 0.4  # The kernel would wait ever longer between its tries at a silent host.
_KEEPERS = 3
_PULSE = 0.5

logger = logging.getLogger("nexus_trio")


def keeps_beacon(me: RankInfo, members: list[RankInfo]) -> bool:
    """The most senior members do, and the most senior on each of a few hosts."""
    by_machine: dict[str, int] = {}
    for info in members:
        by_machine.setdefault(info.machine, info.id)
    return me.id in [info.id for info in members[:_KEEPERS]] + [*by_machine.values()][:_KEEPERS]


def homes_for(joiner: RankInfo, members: list[RankInfo], *, came_by_home: bool) -> list[str]:
    """The addresses by which a joiner reaches the home. Its `RankInfo` has the given ones."""
    if came_by_home:
        return joiner.homes
    hosts = hosts_of(members)
    for member in members:
        homes, ports = [], set()
        for home in member.homes:
            scheme, rest = split_scheme(home)
            host, port = split_address(rest)
            ports.add(port)
            is_local = host in (EVERYWHERE, "localhost") or is_loopback(host)
            if is_local and member.machine != joiner.machine:
                host = hosts.get(member.machine, LOOPBACK)
                if host == LOOPBACK:
                    continue
            homes.append((f"{scheme}://" if scheme else "") + join_address(host, port))
        # The home of a world that was founded alone is a member's address, perhaps by another name.
        homes += [each for each in joiner.homes if split_address(split_scheme(each)[1])[1] in ports]
        if homes:
            return list(dict.fromkeys(homes))
    return []


class Beacon:
    """`on_refusal` is called in the member's own loop, if the home knows an older world."""

    def __init__(
        self,
        homes: list[str],
        config: Config,
        credentials: Credentials,
        on_refusal: Callable[[Refusal], None],
    ) -> None:
        self._homes = homes
        self._config = config
        self._credentials = credentials
        self._on_refusal = on_refusal
        self._owner = trio.lowlevel.current_trio_token()
        self._wanted = trio.Event()
        # The member's loop writes `_report` and then reads `_token`, and the beacon's loop does
        # the reverse, so no change is missed. Only the beacon's loop touches `_changed`.
        self._report: Running | None = None
        self._token: trio.lowlevel.TrioToken | None = None
        self._changed = trio.Event()
        self._is_closed = False
        self._last_pulse = time.monotonic()  # Of the member's loop.

    def show(self, report: Running | None) -> None:
        """Say this from now on. With None, hang up."""
        self._report = report
        if report is not None:
            self._wanted.set()
        if is_simulated():
            self._wake()
        elif self._token is not None:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._wake)

    async def run(self) -> None:
        """Until cancelled. The thread starts only if there is something to show."""
        await self._wanted.wait()
        if is_simulated():
            await self._serve()
            return
        finished = trio.Event()

        def work() -> None:
            try:
                trio.run(self._serve)
            except Exception:
                logger.warning("a restarted rank 0 may not find this world", exc_info=True)
            finally:
                with suppress(trio.RunFinishedError):
                    self._owner.run_sync_soon(finished.set)

        thread = threading.Thread(target=work, name="nexus-trio beacon", daemon=True)
        thread.start()
        try:
            while not finished.is_set():
                self._last_pulse = time.monotonic()
                await trio.sleep(_PULSE)
        finally:
            self._is_closed = True
            self.show(None)
            with trio.move_on_after(1, shield=True):
                await finished.wait()
                thread.join()

    # In the beacon's loop

    def _wake(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    def _has_news(self) -> bool:
        silence = 0 if is_simulated() else time.monotonic() - self._last_pulse
        return self._report is not None and silence < self._config.stall_timeout + _PULSE

    async def _wait_for_change(self) -> None:
        with trio.move_on_after(inf if is_simulated() else _PULSE):
            await self._changed.wait()

    async def _serve(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        while not self._is_closed:
            if not self._has_news():
                await self._wait_for_change()
                continue
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._stay_in_touch)
                while self._has_news():
                    await self._wait_for_change()
                nursery.cancel_scope.cancel()

    async def _stay_in_touch(self) -> None:
        """Call every address until one answers as the home, and start over when that is lost."""
        while True:
            scopes = [trio.CancelScope() for _ in self._homes]
            async with trio.open_nursery() as nursery:
                for home, scope in zip(self._homes, scopes, strict=True):
                    rivals = [each for each in scopes if each is not scope]
                    nursery.start_soon(self._keep_calling, home, scope, rivals)
            await trio.sleep(_PAUSE)

    async def _keep_calling(
        self, home: str, scope: trio.CancelScope, rivals: list[trio.CancelScope]
    ) -> None:
        answered = False
        with scope:
            while True:
                with suppress(Exception):  # Whatever a transport raises must not end the member.
                    async with first_to_open(await ways_to(home), self._call) as channel:
                        said = await self._say(channel, None)
                        await channel.receive(Heard)  # Any other member's listener stays silent.
                        answered = True
                        for rival in rivals:
                            rival.cancel()
                        await self._converse(channel, said)
                if answered:
                    return
                await trio.sleep(_PAUSE)

    @asynccontextmanager
    async def _call(self, address: str) -> AsyncIterator[Channel]:
        is_tcp = split_scheme(address)[0] is None
        with trio.fail_after(_CONNECT_TIME if is_tcp else 5 * _CONNECT_TIME) as connecting:
            async with connect_to(address, self._config) as (stream, traits):
                connecting.deadline = inf
                yield await self._credentials.authenticate(stream, traits, dialed=True)

    async def _converse(self, channel: Channel, said: Running | None) -> None:
        async def listen() -> None:
            refusal: Refusal = await channel.receive(Refusal)
            if is_simulated():
                self._on_refusal(refusal)
            else:
                self._owner.run_sync_soon(self._on_refusal, refusal)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            while True:
                changed = self._changed
                said = await self._say(channel, said)
                await changed.wait()

    async def _say(self, channel: Channel, said: Running | None) -> Running | None:
        if (report := self._report) is not None and report is not said:
            await channel.send(report)
        return report
