"""Lets joiners finish their handshakes with a process whose event loop seldom runs.

A joiner needs some twenty round trips with each member. A member that computes between its steps
would give it one or two for each step. So at each step the member looks whether anyone is calling,
and if so it lingers until they are through.
"""

from collections.abc import Hashable

import trio

_SHORT_ABSENCE = 0.005  # A loop that runs this often serves callers quickly enough as it is.
_PASSES = 4  # Of the scheduler, for a listener to accept a caller that has been waiting.
_POLL = 0.001

# How long a caller is waited for, from the last thing that it did.
_FOR_GREETING = 0.01
_FOR_PROOF = 0.5
_FOR_NAME = 0.05
_FOR_NEXT_CALL = 1.0

_LONGEST = 3.0


class Callers:
    def __init__(self) -> None:
        # Whether a call shows only after a handshake of the transport's own, as on QUIC.
        self.need_listening = False
        self._strangers: dict[Hashable, float] = {}  # Until when each is waited for.
        self._joiners: dict[bytes, float] = {}  # Likewise, by token.
        self._last_look = trio.current_time()
        self._absence = 0.0  # The time between the last two looks.

    def accepted(self, handshake: Hashable) -> None:
        self._strangers[handshake] = trio.current_time() + _FOR_GREETING

    def greeted(self, handshake: Hashable) -> None:
        self._strangers[handshake] = trio.current_time() + _FOR_PROOF

    def forget(self, handshake: Hashable) -> None:
        self._strangers.pop(handshake, None)

    def proved(self) -> None:
        """A caller holds the key, and is about to say who it is."""
        self._strangers[None] = trio.current_time() + _FOR_NAME

    def expect(self, token: bytes) -> None:
        """This process is on its way in."""
        now = trio.current_time()
        self._joiners = {each: until for each, until in self._joiners.items() if until > now}
        self._joiners[token] = now + _FOR_NEXT_CALL
        self.forget(None)

    def arrived(self, token: bytes) -> None:
        self._joiners.pop(token, None)

    def is_due(self) -> bool:
        """Whether the loop has been away for so long that callers need `linger`."""
        before, self._last_look = self._last_look, trio.current_time()
        self._absence = self._last_look - before
        return self._absence > _SHORT_ABSENCE

    async def linger(self) -> None:
        """Callers without the key can take no more time than the program has taken itself."""
        began = trio.current_time()
        for _ in range(_PASSES):
            await trio.lowlevel.checkpoint()
        listening = began + (min(self._absence / 50, _FOR_NAME) if self.need_listening else 0)
        while True:
            strangers = min(max(self._strangers.values(), default=0), began + self._absence)
            until = max(listening, strangers, *self._joiners.values())
            if trio.current_time() >= min(until, began + _LONGEST):
                break
            await trio.sleep(_POLL)
        self._last_look = trio.current_time()
