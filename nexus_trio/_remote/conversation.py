"""The two ends of one remote call. Plain calls, streams and pools are conversations on these."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import attrs
import trio

from .._engine.causes import Cause
from .._engine.contexts import REPLIES, REQUESTS
from .._engine.messages.remote import CallEnded, RemoteExchange
from .._engine.messages.tasks import Outgoing
from .._engine.peer import Peer
from .._engine.worlds.group import Group
from .._errors import NexusError, PeerFailed, RemoteError
from .._member import Member

_GRACE = 1.0  # Seconds for which a caller that gives up waits for the callee to end.


@attrs.frozen
class Callee:
    """Whom to call. `group` is where the caller has found it, and `rank` is what errors say."""

    group: Group
    peer: Peer
    rank: int | None

    @property
    def member(self) -> Member:
        return self.peer.member

    @property
    def name(self) -> str:
        return self.peer.name

    def give_up(self) -> None:
        """For a client that has heard from the other members that this one is out."""
        cause = Cause("unreachable", (self.member.id,), f"{self.name} is no member any more")
        self.group.engine.drop(self.peer, cause)


class Conversation:
    """The callee's end. Unless it `is_quiet`, a long wait is logged and shown by its `name`."""

    _contexts = (REPLIES, REQUESTS)  # In which it sends, and in which it receives.
    _call: Outgoing | None = None

    def __init__(self, group: Group, peer: Peer, id_: int, name: str, *, is_quiet: bool) -> None:
        self.peer = peer
        self.name = name
        self._group = group
        self._id = id_
        self._is_quiet = is_quiet

    @property
    def is_local(self) -> bool:
        """Whether both ends are in this rank."""
        return self.peer is self._group.engine.me

    @property
    def is_client(self) -> bool:
        """Whether the caller is no member."""
        return self.peer.is_outsider

    async def send(self, value: Any) -> None:
        await self._exchange(sends=True).run(value)

    async def receive(self) -> Any:
        return (await self._exchange(sends=False).run())[1]

    def _exchange(self, *, sends: bool) -> RemoteExchange:
        return RemoteExchange(
            self._group.twin(self._contexts[not sends]),
            self._id,
            self.peer,
            sends=sends,
            name=self.name,
            call=self._call,
            is_quiet=self._is_quiet,
        )


class CallersEnd(Conversation):
    """Once the callee has ended the call, `send` does nothing. `receive` gives what is left, and
    then raises `RemoteError`, or `trio.EndOfChannel` if the callee has simply finished."""

    _contexts = (REQUESTS, REPLIES)
    _call: Outgoing

    def __init__(self, callee: Callee, handler: str, name: str, *, is_quiet: bool) -> None:
        self._call = callee.group.engine.tasks.call(callee.peer, handler)
        self._rank = callee.rank
        super().__init__(callee.group, callee.peer, self._call.id, name, is_quiet=is_quiet)

    async def send(self, value: Any) -> None:
        try:
            await super().send(value)
        except CallEnded:
            pass
        except NexusError as error:
            self._name_callee(error)
            raise

    async def receive(self) -> Any:
        try:
            return await super().receive()
        except CallEnded:
            pass
        except NexusError as error:
            self._name_callee(error)
            raise
        if self._call.mishap is None:
            raise trio.EndOfChannel
        operation = f"{self.name} on {self._group.engine.me.name}"
        raise self._call.mishap.as_error(operation, self.peer.name, self._rank)

    def _name_callee(self, error: NexusError) -> None:
        """It need not be in the group: it may have joined since, or the caller is a client."""
        if isinstance(error, PeerFailed) and not error.members:
            error.members = (self.peer.member,)
            error.ranks = () if self._rank is None else (self._rank,)
        elif isinstance(error, RemoteError):  # The exception has left its block, and no handler.
            error.kind, error.rank = "closing", self._rank if error.rank is None else error.rank

    async def hang_up(self, *, wait: bool) -> None:
        """Cancel the callee, if it is still running. This is never cancelled itself."""
        call, engine = self._call, self._group.engine
        engine.tasks.abandon(call)
        if wait and not call.ended:
            with trio.move_on_after(_GRACE, shield=True):
                await engine.waiting.sleep(
                    lambda: call.ended or call.peer.is_gone, (call.peer,), None, lines=(call,)
                )


@asynccontextmanager
async def converse(callee: Callee, handler: str, name: str) -> AsyncIterator[CallersEnd]:
    """A quiet conversation, whose end does not wait for the callee."""
    conversation = CallersEnd(callee, handler, name, is_quiet=True)
    try:
        yield conversation
    finally:
        await conversation.hang_up(wait=False)
