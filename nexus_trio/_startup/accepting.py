"""Serves a listener so that no stranger can keep a rank out, take its descriptors or fill its log.

A caller holds a descriptor before it has proved anything. So only a few handshakes run at once, and
later callers wait in the listener's backlog, which costs this process nothing. Among many ranks
some handshake soon succeeds and makes room. If none does for a second, the callers are taken for
strangers, and those that have sent no greeting are dropped at a rate that works off the backlog. A
rank greets as it connects, and then has a second however far away it is. If it is dropped all the
same, it calls again.
"""

import logging
from collections.abc import Awaitable, Callable
from math import inf
from typing import Any

import trio

from .._awake import sleep_awake
from .._channel import Channel
from .._errors import AuthError, ProtocolError, summarize
from .._fork import close_on_fork
from .._security.auth import Credentials
from .._site import is_simulated
from .._sockets import ends_of
from .._transport import Traits
from .._ungrouped import ungrouped
from .callers import Callers
from .descriptors import count_free, describe_shortage, is_shortage

HANDSHAKE_TIME = 30
MAX_HANDSHAKES = 64
MAX_WARNINGS = 20

_MIN_HANDSHAKES = 2
_FREE_PER_HANDSHAKE = 32  # Handshakes take one in so many of the descriptors that are free.
_DROPS_PER_SECOND = 512
_PATIENCE = 1.0  # How long a full door waits for some handshake to succeed.
_RETRY = 0.1

logger = logging.getLogger("nexus_trio")


async def serve_authenticated(
    listener: trio.abc.Listener[Any],
    traits: Traits,
    credentials: Credentials,
    handler: Callable[[Channel], Awaitable[None]],
    is_open: Callable[[], bool] = lambda: True,
    *,
    ranks: int = 0,
    on_shortage: Callable[[], None] = lambda: None,
    callers: Callers | None = None,
) -> None:
    """Call `handler` for everyone who connects and holds the key. The rest harm nothing.

    Unless it `is_open`, it hangs up before the handshake, as if nothing listened. `ranks` is how
    many may call at once, if that is known. It calls `on_shortage` whenever the process has no
    descriptor left for a caller, and keeps `callers` informed of the handshakes.
    """
    close_on_fork(listener)
    door = _Door(traits, credentials, handler, ranks, on_shortage, callers or Callers())
    await door.serve(listener, is_open)


class _Door:
    def __init__(
        self,
        traits: Traits,
        credentials: Credentials,
        handler: Callable[[Channel], Awaitable[None]],
        ranks: int,
        on_shortage: Callable[[], None],
        callers: Callers,
    ) -> None:
        self._callers = callers
        self._traits = traits
        self._credentials = credentials
        self._handler = handler
        self._on_shortage = on_shortage
        self._handshakes: dict[trio.CancelScope, float] = {}  # When each began, the oldest first.
        self._silent: dict[trio.CancelScope, float] = {}  # Those of them with no greeting yet.
        # On an overloaded host ranks are as slow as strangers, so there is room for all of them.
        self._capacity = self._most = max(MAX_HANDSHAKES, ranks)
        self._last_success = self._last_drop = -inf
        self._vacancy = trio.lowlevel.ParkingLot()
        self._warnings: set[str] = set()

    async def serve(self, listener: trio.abc.Listener[Any], is_open: Callable[[], bool]) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    stream = await listener.accept()
                except Exception as error:  # The connections that we have must go on.
                    if is_shortage(error):
                        self._report_shortage()
                    else:
                        self._warn(f"cannot accept a connection: {summarize(error)}")
                    await trio.sleep(_RETRY)
                    continue
                if not is_open():
                    await trio.aclose_forcefully(stream)
                    continue
                scope = trio.CancelScope()
                self._handshakes[scope] = self._silent[scope] = trio.current_time()
                self._callers.accepted(scope)
                nursery.start_soon(self._attend, stream, scope)
                if len(self._handshakes) == _MIN_HANDSHAKES + 1 and not is_simulated():
                    # A crowd may be gathering. To count for every caller would take too long.
                    share = count_free() // _FREE_PER_HANDSHAKE
                    self._capacity = max(_MIN_HANDSHAKES, min(share, self._most))
                while len(self._handshakes) > self._capacity:
                    await self._make_room()

    async def _make_room(self) -> None:
        """Wait for a handshake to end, or until one is due to be dropped."""
        victim, deadline = self._next_to_drop()
        with trio.move_on_at(deadline):
            await self._vacancy.park()
            return
        if self._handshakes and self._next_to_drop()[0] is victim:  # It may have greeted since.
            self._warn("too many handshakes are in progress: dropping the oldest")
            self._last_drop = trio.current_time()
            victim.cancel()
            self._handshake_ended(victim)

    def _next_to_drop(self) -> tuple[trio.CancelScope, float]:
        """A handshake, and the time at which to drop it."""
        oldest, began = next(iter(self._handshakes.items()))
        if trio.current_time() >= self._last_drop + _PATIENCE:
            return oldest, max(began, self._last_success) + _PATIENCE
        if self._silent:
            silent, since = next(iter(self._silent.items()))
            if (soon := since + self._capacity / _DROPS_PER_SECOND) < began + _PATIENCE:
                return silent, soon
        return oldest, began + _PATIENCE

    def _greeted(self, scope: trio.CancelScope) -> None:
        self._silent.pop(scope, None)
        self._callers.greeted(scope)

    def _handshake_ended(self, scope: trio.CancelScope) -> None:
        self._callers.forget(scope)
        self._silent.pop(scope, None)
        if self._handshakes.pop(scope, None) is not None:
            self._vacancy.unpark()

    @trio.lowlevel.enable_ki_protection
    async def _attend(self, stream: trio.abc.Stream, scope: trio.CancelScope) -> None:
        who = f"a connection from {ends[1]}" if (ends := ends_of(stream)) else "a connection"
        channel = None
        try:
            with ungrouped(), scope:
                async with stream:
                    async with trio.open_nursery() as timer:
                        timer.start_soon(self._limit_time, scope, who)
                        channel = await self._credentials.authenticate(
                            stream,
                            self._traits,
                            dialed=False,
                            on_greeting=lambda: self._greeted(scope),
                        )
                        self._last_success = trio.current_time()
                        self._handshake_ended(scope)
                        self._callers.proved()
                        timer.cancel_scope.cancel()
                    await self._handler(channel)
        except Exception as error:
            if is_shortage(error):
                self._report_shortage()
            elif isinstance(error, AuthError if channel is None else ProtocolError):
                self._warn(f"refused {who}: {error}")
            else:  # Junk is routine: a port scan, or a rank that tries several addresses.
                logger.debug("dropped %s", who, exc_info=True)
        finally:
            self._handshake_ended(scope)

    async def _limit_time(self, scope: trio.CancelScope, who: str) -> None:
        await sleep_awake(HANDSHAKE_TIME, steps=30)
        self._warn(f"refused {who}: no handshake within {HANDSHAKE_TIME} s")
        scope.cancel()

    def _report_shortage(self) -> None:
        self._warn(f"cannot accept a connection: {describe_shortage('this process')}")
        self._on_shortage()

    def _warn(self, text: str) -> None:
        if text in self._warnings or len(self._warnings) == MAX_WARNINGS:
            logger.debug("%s", text)
        else:
            self._warnings.add(text)
            logger.warning("%s", text)
