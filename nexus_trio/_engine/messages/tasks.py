"""Keeps track of remote calls, at both ends.

    caller                              callee
      CALL, with the name        ->
      the arguments              ->             messages in the context REQUESTS
                                 <-     the result      messages in the context REPLIES
                                 <-     ENDED, with a mishap if the callee has not finished
      CANCEL                     ->             unless the caller knows that all has been read

A plain call has one message each way, and a stream has more. The call's id is their tag, so they
move by credit like any other. There is exactly one ENDED for each CALL. It and CANCEL are each
side's last word, after which whatever message is left can be discarded. Nothing here waits or does
I/O.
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
from .mishap import Mishap, decode_mishap

Key = tuple[Peer, int]


@attrs.define(eq=False)
class Outgoing:
    """A call at its caller. It is also the line in which to wait until it has `ended`."""

    peer: Peer
    id: int
    mishap: Mishap | None = None
    ended: bool = False
    abandoned: bool = False


class Tasks:
    """It is also the line in which a server waits for calls."""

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
        if not peer.parting.is_set():
            self._outgoing[peer, call.id] = call
            peer.driver.post(frames.head(Kind.CALL, number=call.id) + name.encode())
        return call

    def awaits(self, peer: Peer) -> bool:
        return any(each is peer for each, _ in self._outgoing)

    def abandon(self, call: Outgoing) -> None:
        call.abandoned = True
        call.peer.driver.post(frames.head(Kind.CANCEL, number=call.id))
        if call.ended or call.peer.is_gone:
            self._inbox.discard((REPLIES, call.id), call.peer)

    def on_ended(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        call = self._outgoing.pop((peer, frames.HEAD.unpack_from(head)[3]))
        call.ended, call.mishap = True, decode_mishap(payload) if payload else None
        if call.abandoned:
            self._inbox.discard((REPLIES, call.id), peer)
        self._notify(call)

    # The callee's end

    def open(self, names: Collection[str]) -> None:
        self.names, self.refusing = names, False
        early, self.waiting = self.waiting, OrderedDict()
        for key, name in early.items():
            self._admit(key, name)

    def close(self) -> None:
        self.names, self.refusing = None, True
        for key in list(self.waiting):
            self.end(key, Mishap("closing", "stopped serving before the call began"))

    def on_call(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        self._admit((peer, frames.HEAD.unpack_from(head)[3]), head[frames.HEAD.size :].decode())

    def on_cancel(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        self._cancel((peer, frames.HEAD.unpack_from(head)[3]))

    def end(self, key: Key, mishap: Mishap | None = None) -> None:
        self.waiting.pop(key, None)
        self.running.pop(key, None)
        payload = memoryview(mishap.encode() if mishap else b"")
        key[0].driver.post(frames.head(Kind.ENDED, number=key[1]), payload)

    def _admit(self, key: Key, name: str) -> None:
        if self.refusing:
            self.end(key, Mishap("closing", "no longer serves calls: its serve block has ended"))
        elif self.names is not None and name not in self.names:
            self.end(key, no_handler(name, self.names))
        else:
            self.waiting[key] = name
            self._notify(self)

    def _cancel(self, key: Key) -> None:
        if key in self.running:
            self.running[key].cancel()
        elif key in self.waiting:
            self.end(key)
        self._inbox.discard((REQUESTS, key[1]), key[0])

    # Both

    def peer_failed(self, peer: Peer) -> None:
        for key in [*self.waiting, *self.running, *self._outgoing]:
            if key[0] is peer:
                self._cancel(key)
                if (call := self._outgoing.pop(key, None)) is not None and call.abandoned:
                    self._inbox.discard((REPLIES, call.id), peer)
        self._inbox.discard((REQUESTS, None), peer)


def no_handler(name: str, names: Collection[str]) -> Mishap:
    return Mishap("unknown", clip(f"has no handler {name!r}. It has: {', '.join(sorted(names))}"))
