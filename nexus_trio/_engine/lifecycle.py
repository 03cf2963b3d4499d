"""How far one rank's engine has come from open to closed, and why."""

import trio

from .._errors import NexusError
from .causes import Cause
from .connection import CloseNotice
from .peer import Peer


class Lifecycle:
    """If it `aborts`, the first failure of a member is its `fatal_cause`, and cancels `scope`."""

    __slots__ = ("__dict__", "closed")  # For persistent requests to read.

    def __init__(self, me: Peer, *, aborts: bool) -> None:
        self.aborts = aborts
        self.scope = trio.CancelScope()  # Of the program's block.
        self.fatal_cause: Cause | None = None
        self.close_notice: CloseNotice | None = (
            None  # What the peers are told. Set once it is closing.
        )
        self.withdrawal: NexusError | None = None  # Why it has closed before its block has ended.
        self.closed = False  # To the program's calls.
        self.forked = False
        self._me = me

    def abort(self, cause: Cause) -> None:
        if self.fatal_cause is None:
            self.fatal_cause = cause
            self.scope.cancel()

    def check_open(self) -> None:
        if self.forked:
            raise NexusError(
                f"this process is a fork of {self._me.name}, and cannot use its parent's world: "
                "communicate in the parent"
            )
        if self.withdrawal is not None:
            raise self.withdrawal.with_traceback(None)
        if self.closed:
            raise trio.ClosedResourceError("the open_world block of this communicator has ended")
