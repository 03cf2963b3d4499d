"""One message of a remote call, which goes by rules of its own."""

from collections.abc import Hashable

from ..peer import Peer
from .exchange import Exchange
from .protocols import MessageGroup
from .tasks import Outgoing


class CallEnded(Exception):
    """The callee has ended the call, and all that it has sent has been received."""


class RemoteExchange(Exchange):
    """It sends to `peer` or receives from it. At the caller's end it is given the `call`."""

    def __init__(
        self,
        group: MessageGroup,
        call_id: int,
        peer: Peer,
        *,
        sends: bool,
        name: str,
        call: Outgoing | None,
        is_quiet: bool,
    ) -> None:
        super().__init__(group, call_id, peer if sends else None, () if sends else (peer,))
        self._description = name
        self._call = call
        self._is_quiet = is_quiet

    def _has_ended(self) -> bool:
        if self._call is None or not self._call.ended:
            return False
        key = (self._group.context, self._tag)
        return not (self._sources and self._engine.inbox.firsts(key, self._sources))

    def _ready(self) -> bool:
        return super()._ready() or self._has_ended()

    def _lines(self) -> list[Hashable]:
        return super()._lines() if self._call is None else [*super()._lines(), self._call]

    def _check(self) -> None:
        self._group.check_open()
        if self._has_ended():
            raise CallEnded
        super()._check()

    def _is_out(self, peer: Peer) -> bool:
        """A remote call is no part of a step, and so outlasts one that the peer has given up."""
        return peer.is_gone

    def _overdue(self, age: float) -> bool:
        """A send only waits its turn, which is no deadlock."""
        return False

    def _describe(self) -> str:
        return self._name()
