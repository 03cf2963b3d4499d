"""Keeps track of remote calls, at both ends.

    caller                              callee
      CALL, with the name        ->
      the arguments              ->             a message in the context REQUESTS
                                 <-     the result      a message in the context REPLIES
                                 <-     ENDED, with an error if there is no result
      CANCEL                     ->             only if the caller goes without a result

A call's id is the tag of both messages, so they move by credit like any other. There is exactly one
ENDED for each CALL. It and CANCEL are each side's last word, after which the other side discards
whatever message is left. Nothing here waits or does I/O.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable

import attrs
import trio

from .. import frames
from ..causes import clip
from ..contexts import REPLIES, REQUESTS
from ..frames import Kind
from ..peer import Handler, Peer
from .inbox import Inbox

Key = tuple[Peer, int]


@attrs.define(eq=False)
class Outgoing:
    """A call at its caller. It is also the line in which to wait until it has `ended`."""

    peer: Peer
    id: int
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)  # Cancelled when `error` is set.
    error: str | None = None
    ended: bool = False
    abandoned: bool = False


class Tasks:
    def __init__(self, inbox: Inbox, notify: Callable[[Hashable], None]) -> None:
        self.names: Collection[str] | None = None  # Of the handlers, while `serve` is open.
        self.refusing = False  # Since `serve` ended.
        self.waiting: OrderedDict[Key, str] = OrderedDict()
        self.running: dict[Key, trio.CancelScope] = {}
        self._inbox = inbox
        self._notify = notify
        self._outgoing: dict[Key, Outgoing] = {}
        self._ids = itertools.count()

    def handlers(self) -> dict[int, Handler]:
        return {
            Kind.CALL: self.on_call,
            Kind.CANCEL: self.on_cancel,
            Kind.ENDED: self.on_ended,
        }

    # The caller's end

    def call(self, peer: Peer, name: str) -> Outgoing:
        call = Outgoing(peer, next(self._ids))
        if not peer.failed:
            self._outgoing[peer, call.id] = call
            peer.driver.post(frames.head(Kind.CALL, number=call.id) + name.encode())
        return call

    def awaits(self, peer: Peer) -> bool:
        return any(each is peer for each, _ in self._outgoing)

    def abandon(self, call: Outgoing) -> None:
        call.abandoned = True
        call.peer.driver.post(frames.head(Kind.CANCEL, number=call.id))
        if call.ended:
            self._discard(REPLIES, call.peer, call.id)

    def on_ended(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        call = self._outgoing.pop((peer, frames.HEAD.unpack_from(head)[3]))
        call.ended = True
        self._notify(call)
        if payload:
            call.error = str(payload, "utf-8")
            call.scope.cancel()
        if call.abandoned:
            self._discard(REPLIES, peer, call.id)

    # The callee's end

    def open(self, names: Collection[str]) -> None:
        self.names, self.refusing = names, False
        early, self.waiting = self.waiting, OrderedDict()
        for key, name in early.items():
            self._admit(key, name)

    def close(self) -> None:
        self.names, self.refusing = None, True
        for key in list(self.waiting):
            self.end(key, "stopped serving before the call began")

    def on_call(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        self._admit((peer, frames.HEAD.unpack_from(head)[3]), head[frames.HEAD.size :].decode())

    def on_cancel(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        self._cancel((peer, frames.HEAD.unpack_from(head)[3]))

    def end(self, key: Key, error: str | None = None) -> None:
        """`error` continues a sentence that begins with this rank's name."""
        self.waiting.pop(key, None)
        self.running.pop(key, None)
        payload = memoryview(clip(error or "").encode())
        key[0].driver.post(frames.head(Kind.ENDED, number=key[1]), payload)

    def _admit(self, key: Key, name: str) -> None:
        if self.refusing:
            self.end(key, "no longer serves calls: its serve block has ended")
        elif self.names is not None and name not in self.names:
            self.end(key, f"has no handler {name!r}. It has: {', '.join(sorted(self.names))}")
        else:
            self.waiting[key] = name

    def _cancel(self, key: Key) -> None:
        if key in self.running:
            self.running[key].cancel()
        elif key in self.waiting:
            self.end(key)
        self._discard(REQUESTS, *key)

    # Both

    def peer_failed(self, peer: Peer) -> None:
        for key in [*self.waiting, *self.running, *self._outgoing]:
            if key[0] is peer:
                self._cancel(key)
                self._outgoing.pop(key, None)

    def _discard(self, context: int, peer: Peer, call_id: int) -> None:
        for message in self._inbox.firsts((context, call_id), (peer,)):
            self._inbox.remove(message)
