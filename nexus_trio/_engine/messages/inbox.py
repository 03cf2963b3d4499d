"""The receiving half of point-to-point messages: matching, and the return of credit.

Readers always drain their links, so that nothing is ever stuck behind an unread message. What keeps
memory bounded is credit. Each peer starts with `max_unread` bytes of it, a MESSAGE spends some, and
receiving the message gives it back. A sender without enough credit makes an OFFER, and keeps the
body until a receive ACCEPTs it or enough credit has returned.

Messages queue by context, tag and sender, in the order in which they began. A receive looks only
at the first of a queue, and removes it only in the step in which it returns. So a cancelled receive
leaves the queue as it was. Each message also stands in its sender's queue for *any tag*, whose key
has None in the tag's place.

A communicator that is closed may be made again, so a rank tells the other members each time that it
closes one. A message is discarded if its communicator is closed here, and its sender had closed it
less often. Once all have closed it equally often no such message can come, and nothing is kept.

Nothing here waits or does I/O.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Sequence
from typing import Any, Protocol

import attrs

from ..._arrays.gpu.array import GpuArray
from ..._errors import ProtocolError
from .. import contexts, frames
from ..frames import Kind
from ..leads import Leads
from ..peer import Handler, Peer
from ..waiting import Waiting
from .buffer import MessageBuffer

MAX_MESSAGE = 2**40

Key = tuple[int, int | None]  # A context, and a tag or None for any.


def cost(data_size: int, envelope_size: int) -> int:
    """The credit that a message takes.

    An array costs its own size, so that `max_unread` bytes of arrays fit. A tiny message costs
    more than its size, since keeping it does.
    """
    return max(data_size, envelope_size, 256)


class Holder(Protocol):
    """The receive that has claimed a message."""

    is_held_up: Callable[[], bool]

    def abandon(self) -> None: ...


@attrs.define(eq=False)
class Message:
    peer: Peer
    key: tuple[int, int]  # Context and tag.
    id: int
    lead: int  # How much more often than this rank its sender had closed the communicator.
    fit: bytes
    cost: int
    buffer: MessageBuffer
    arrival: int
    offered: bool = False  # Its body is not on the way yet.
    charged: bool = False
    complete: bool = False
    holder: Holder | None = None
    removed: bool = False


class Inbox:
    __slots__ = ("__dict__", "queues")  # For persistent requests to read.

    def __init__(self, max_unread: int, open_contexts: Container[int], waiting: Waiting) -> None:
        self._open_contexts = open_contexts
        self._waiting = waiting
        self._max_unread = max_unread
        self.most_owed = max_unread // 16  # With this much read, the credit goes back.
        self.queues: dict[tuple[int, int], dict[Peer, deque[Message]]] = {}
        self._any_tag: dict[int, dict[Peer, OrderedDict[Message, None]]] = {}  # By context.
        self._closings: dict[int, Leads] = {}  # By context, where not all have closed it alike.
        self._incomplete: dict[tuple[Peer, int], Message] = {}  # By sender and id.
        self._arrivals = itertools.count()
        self._epoch = 0

    def changed(self, message: Message) -> None:
        """Tell the receives that may now be ready. `Receive.line` says where each waits."""
        waiting = self._waiting
        if waiting.asleep:
            waiting.notify(message)
            for source in (message.peer, None):
                waiting.notify((message.key, source, False))
                waiting.notify((message.key, source, True))
                waiting.notify(((message.key[0], None), source, False))  # Never a `sendrecv`.

    # Frames

    def handlers(self) -> dict[int, Handler]:
        return {
            Kind.MESSAGE: self.on_begin,
            Kind.OFFER: self.on_begin,
            Kind.CHARGE: self.on_charge,
            Kind.BODY: self.on_body,
            Kind.WITHDRAW: self.on_withdraw,
            Kind.CLOSED: self.on_closed,
        }

    def on_begin(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        kind, context, tag, message_id = frames.HEAD.unpack_from(head)
        *sizes, fit = frames.OUTLINE.unpack_from(head, frames.HEAD.size)
        if sum(sizes) > MAX_MESSAGE:
            raise ProtocolError(f"a message of {sum(sizes)} bytes is over the limit")
        key = (context, tag)
        lead = self._closings[context].get(peer, 0) if context in self._closings else 0
        message = Message(
            peer,
            key,
            message_id,
            lead,
            fit,
            cost(*sizes),
            MessageBuffer(*sizes),
            next(self._arrivals),
        )
        self._incomplete[peer, message_id] = message
        self.queues.setdefault(key, {}).setdefault(peer, deque()).append(message)
        self._any_tag.setdefault(context, {}).setdefault(peer, OrderedDict())[message] = None
        if kind == Kind.OFFER:
            message.offered = True
            peer.account.offers += 1
            self._repay(peer, 0)
        else:
            self._charge(message)
            if len(payload) == message.buffer.size:
                self._extend(message, payload)
        is_closed = lead < 0 and context not in self._open_contexts
        if is_closed or contexts.is_before(context, self._epoch):
            self.remove(message)
        self.changed(message)

    def on_charge(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        message = self._find_incomplete(peer, head)
        self._end_offer(message)
        self._charge(message)
        if message.removed:
            self._repay(peer, message.cost)

    def on_body(self, peer: Peer, head: bytes, payload: memoryview | GpuArray) -> None:
        message = self._find_incomplete(peer, head)
        if message.offered or message.buffer.received + len(payload) > message.buffer.size:
            raise ProtocolError("a message's body came uninvited, or is longer than announced")
        self._extend(message, payload)

    def on_withdraw(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        self._drop(self._find_incomplete(peer, head))

    def _find_incomplete(self, peer: Peer, head: bytes) -> Message:
        message = self._incomplete.get((peer, frames.HEAD.unpack_from(head)[3]))
        if message is None:
            raise ProtocolError("a frame belongs to no message")
        return message

    def _extend(self, message: Message, piece: memoryview | GpuArray) -> None:
        buffer = message.buffer
        if message.removed:
            buffer.received += len(piece)
        else:
            buffer.write(piece)
        if buffer.received == buffer.size:
            message.complete = True
            del self._incomplete[message.peer, message.id]
            self.changed(message)

    def _drop(self, message: Message) -> None:
        """Forget a message that will never be complete."""
        del self._incomplete[message.peer, message.id]
        self._end_offer(message)
        self.remove(message)

    # Credit

    def _charge(self, message: Message) -> None:
        account = message.peer.account
        message.charged = True
        account.unread += message.cost
        if account.unread > self._max_unread:
            raise ProtocolError("a message was sent without credit")

    def _repay(self, peer: Peer, amount: int) -> None:
        """Credit goes back in batches, unless the peer is known to be short of it."""
        account = peer.account
        account.owed += amount
        if account.owed and (account.offers or account.owed >= self.most_owed):
            peer.driver.post(frames.head(Kind.CREDIT, number=account.owed))
            account.unread -= account.owed
            account.owed = 0

    def _end_offer(self, message: Message) -> None:
        if message.offered:
            message.offered = False
            message.peer.account.offers -= 1

    def has_offer(self, peer: Peer) -> bool:
        """Whether `peer` is waiting for this rank to receive."""
        return peer.account.offers > 0

    # Receives

    def firsts(self, key: Key, sources: Sequence[Peer]) -> list[Message]:
        """The first message from each of `sources` that has sent any, oldest first."""
        context, tag = key
        queues = self._any_tag.get(context) if tag is None else self.queues.get((context, tag))
        if queues is None:
            return []
        if len(sources) == 1:
            queue = queues.get(sources[0])
            return [next(iter(queue))] if queue else []
        firsts = [next(iter(queue)) for queue in queues.values()]
        return sorted(firsts, key=lambda first: first.arrival)

    def accept(self, message: Message) -> None:
        if message.offered:
            self._end_offer(message)
            message.peer.driver.post(frames.head(Kind.ACCEPT, number=message.id))

    def remove(self, message: Message) -> None:
        """Take a message off its queue. If more of it comes, that is thrown away."""
        if message.removed:
            return
        message.removed = True
        peer, queues = message.peer, self.queues[message.key]
        queues[peer].remove(message)
        del self._any_tag[message.key[0]][peer][message]
        _prune(self.queues, message.key, peer)
        _prune(self._any_tag, message.key[0], peer)
        self.accept(message)
        if message.charged:
            self._repay(peer, message.cost)
        self.changed(message)

    def discard(self, key: Key, peer: Peer) -> None:
        """Remove all that `peer` has begun to send."""
        while firsts := self.firsts(key, (peer,)):
            self.remove(firsts[0])

    # Endings

    def messages(self) -> list[Message]:
        return [each for queues in self.queues.values() for q in queues.values() for each in q]

    def peer_failed(self, peer: Peer) -> None:
        for message in [each for each in self._incomplete.values() if each.peer is peer]:
            self._drop(message)
        for context, leads in list(self._closings.items()):
            leads.pop(peer, None)
            self._forget_if_even(context)

    def close_context(self, context: int, others: Sequence[Peer]) -> None:
        """Discard what was and will be sent on a context, except by a peer that has reopened it."""
        for peer in others:
            peer.driver.post(frames.head(Kind.CLOSED, context))
        self._closings.setdefault(context, Leads()).we_count(others, 1)
        self._forget_if_even(context)
        for message in list(itertools.chain(*self._any_tag.get(context, {}).values())):
            message.lead -= 1
            if message.lead < 0:
                self.remove(message)

    def on_closed(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        context = frames.HEAD.unpack_from(head)[1]
        if not contexts.is_before(context, self._epoch):
            self._closings.setdefault(context, Leads()).peer_counts(peer, 1)
            self._forget_if_even(context)

    def _forget_if_even(self, context: int) -> None:
        if not self._closings[context]:
            del self._closings[context]
            if not self._closings:
                self._closings.clear()  # Only this gives the room of a dict's old entries back.

    def retire(self, epoch: int) -> None:
        """Discard what was and will be sent in earlier epochs."""
        self._epoch = epoch
        for context in [each for each in self._closings if contexts.is_before(each, epoch)]:
            del self._closings[context]
        for message in self.messages():
            if contexts.is_before(message.key[0], epoch):
                self.remove(message)


def _prune(table: dict[Any, Any], key: object, peer: Peer) -> None:
    """Keep nothing for a queue that has become empty."""
    if not table[key][peer]:
        del table[key][peer]
        if not table[key]:
            del table[key]
