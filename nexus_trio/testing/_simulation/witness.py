"""The launcher's part in proving exits, as `nexus_trio._witness` describes it."""

import math

import trio

from ..._witness import Enter, Exited, Notice, VotedOut
from .network import LATENCY, Kernel
from .timeline import Timeline


class Witnesses:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._open: dict[_Witness, None] = {}
        self._exits: list[Exited] = []

    def call(self, kernel: Kernel) -> "_Witness":
        self._open[witness := _Witness(self, kernel)] = None
        for exit in self._exits:
            witness.news.send_nowait(exit)
        return witness

    def see_end(self, kernel: Kernel) -> None:
        for witness in [each for each in self._open if each.kernel is kernel]:
            self.see_close(witness)

    def see_close(self, witness: "_Witness") -> None:
        if witness in self._open:
            del self._open[witness]
            if not witness.kernel.silent:  # Or its launcher has lost power with it.
                exit = Exited(witness.token, frozenset(witness.given_up))
                self._timeline.call_at(self._timeline.now + 2 * LATENCY, lambda: self._spread(exit))

    def _spread(self, exit: Exited) -> None:
        self._exits.append(exit)
        for witness in self._open:
            witness.news.send_nowait(exit)


class _Witness:
    def __init__(self, witnesses: Witnesses, kernel: Kernel) -> None:
        self.kernel = kernel
        self.token = b""
        self.given_up: set[int] = set()
        self.news, self._heard = trio.open_memory_channel[Exited](math.inf)
        self._witnesses = witnesses

    def tell(self, message: Enter | Notice | VotedOut) -> None:
        """A member that is voted out is left to run, so that the test sees how it ends."""
        if isinstance(message, Enter):
            self.token = message.token
        elif isinstance(message, Notice):
            self.given_up.add(message.member)

    async def hear(self) -> Exited:
        return await self._heard.receive()

    def close(self) -> None:
        self._witnesses.see_close(self)
