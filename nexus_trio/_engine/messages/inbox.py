"""The receiving half of point-to-point messages: matching, and the return of credit.

Readers always drain their links, so that nothing is ever stuck behind an unread message. What keeps
memory bounded is credit. Each peer starts with `max_unread` bytes of it, a MESSAGE spends some, and
receiving the message gives it back. A sender without enough credit makes an OFFER, and keeps the
body until a receive ACCEPTs it or enough credit has returned.

Messages queue by context, tag and sender, in the order in which they began. A receive looks only
at the first of a queue, and removes it only in the step in which it returns. So a cancelled receive
leaves the queue as it was.

A communicator that is closed may be made again, so a rank tells the other members each time that it
closes one. A message is discarded if its communicator is closed here, and its sender had closed it
less often. Once all have closed it equally often no such message can come, and nothing is kept.

Nothing here waits or does I/O.
"""

import itertools
from collections import deque
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import attrs

from ..._arrays.gpu.array import GpuArray
from ..._arrays.values import ON_GPU, Packed, copy_into
from ..._errors import ProtocolError
from .. import contexts, frames
from ..frames import Kind
from ..leads import Leads
from ..peer import Handler, Peer
from ..waiting import Waiting
from .buffer import MessageBuffer

MAX_MESSAGE = 2**40


def cost(data_size: int, envelope_size: int) -> int:
    """The credit that a message takes.

    An array costs its own size, so that `max_unread` bytes of arrays fit. A tiny message costs
    more than its size, since keeping it does.
    """
    return max(data_size, envelope_size, 256)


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
    holder: "Receive | None" = None  # The receive that has claimed it.
    removed: bool = False


class Inbox:
    __slots__ = ("__dict__", "queues")  # For persistent requests to read.

    def __init__(self, max_unread: int, open_contexts: Container[int], waiting: Waiting) -> None:
        self._open_contexts = open_contexts
        self._waiting = waiting
        self._max_unread = max_unread
        self.most_owed = max_unread // 16  # With this much read, the credit goes back.
        self.queues: dict[tuple[int, int], dict[Peer, deque[Message]]] = {}
        self._keys: dict[int, dict[tuple[int, int], None]] = {}  # Those of `queues`, by context.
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
        if key not in self.queues:
            self.queues[key] = {}
            self._keys.setdefault(context, {})[key] = None
        self.queues[key].setdefault(peer, deque()).append(message)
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

    def firsts(self, key: tuple[int, int], sources: Sequence[Peer]) -> list[Message]:
        """The first message from each of `sources` that has sent any, oldest first."""
        queues = self.queues.get(key)
        if queues is None:
            return []
        if len(sources) == 1:
            queue = queues.get(sources[0])
            return [queue[0]] if queue else []
        return sorted((queue[0] for queue in queues.values()), key=lambda first: first.arrival)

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
        if not queues[peer]:
            del queues[peer]
            if not queues:
                context = message.key[0]
                del self.queues[message.key], self._keys[context][message.key]
                if not self._keys[context]:
                    del self._keys[context]
        self.accept(message)
        if message.charged:
            self._repay(peer, message.cost)
        self.changed(message)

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
        for key in list(self._keys.get(context, ())):
            for message in [each for queue in self.queues[key].values() for each in queue]:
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


class Receive:
    """One receive, from one peer or from any. `advance` it whenever it is `ready`.

    The receive of a `sendrecv` cannot return while its send waits for the peer, and the messages
    behind the one that it has claimed would wait with it. With several at once on both ranks, that
    is a deadlock. So while a receive `is_held_up`, one that is not may take its message over.
    """

    def __init__(
        self, inbox: Inbox, key: tuple[int, int], sources: Sequence[Peer], target: Packed | None
    ) -> None:
        self._inbox = inbox
        self._key = key
        self._sources = sources
        self._target = target
        self._message: Message | None = None
        self._width = 1  # How many of the oldest messages to accept. Each takes memory.
        self._progress = -1
        self.is_held_up: Callable[[], bool] = lambda: False

    def ready(self) -> bool:
        if self._message is not None:
            return self._message.complete or self._message.removed
        free = self._unclaimed()
        if self._target is not None:
            return bool(free)
        return any(m.offered for m in free[: self._width]) or any(m.complete for m in free)

    @property
    def line(self) -> Hashable:
        """Where to wait until it is `ready`."""
        source = self._sources[0] if len(self._sources) == 1 else None
        return self._message or (self._key, source, self.is_held_up())

    def widen(self) -> bool:
        """Let one more sender in, if the others have sent nothing since this was last called.

        Return whether that has made it `ready`.
        """
        free = self._unclaimed()
        before, self._progress = self._progress, sum(each.buffer.received for each in free)
        if before != self._progress or len(free) <= self._width:
            return False
        self._width += 1
        return self.ready()

    def starved(self) -> bool:
        """Whether nothing that this could take has even begun to arrive."""
        return not self._inbox.firsts(self._key, self._sources)

    def advance(self) -> bool:
        """Return whether a message is there to `read`."""
        if self._message is None or self._message.removed:
            self._message = None
            self._choose()
        return self._message is not None and self._message.complete

    def _unclaimed(self) -> list[Message]:
        return [
            each
            for each in self._inbox.firsts(self._key, self._sources)
            if each.holder is None or (each.holder.is_held_up() and not self.is_held_up())
        ]

    def _choose(self) -> None:
        if not (free := self._unclaimed()):
            return
        # Without a buffer to fill there is no reason to wait for one slow sender among many.
        chosen = free[0] if self._target else next((m for m in free if m.complete), None)
        if chosen is not None:
            if chosen.holder is not None:
                chosen.holder.abandon()
            self._message, chosen.holder = chosen, self
            if self._target is not None and self._target.fit == chosen.fit != ON_GPU:
                chosen.buffer.divert(self._target)
        for message in free[: self._width]:
            if message.offered and message.buffer.target is None:
                message.buffer.allocate()  # If memory is short, the caller should hear of it.
            self._inbox.accept(message)
        if chosen is not None:
            self._inbox.changed(chosen)  # The next may be among another's oldest now.

    @property
    def message(self) -> Message:
        """The one that `advance` has found."""
        assert self._message is not None
        return self._message

    def read(self, buffer: Any) -> Any:
        """The value of a message in host memory, which is `buffer` if there is one."""
        collected = self.message.buffer
        if buffer is None:
            return collected.value()
        if collected.target is None:
            copy_into(buffer, collected.value())
        return buffer

    def remove(self) -> Peer:
        """The message has been read. Return its sender."""
        message = self.message
        message.holder = None  # Or the two would keep each other, and its data, until a collection.
        self._inbox.remove(message)
        return message.peer

    def abandon(self) -> None:
        """Leave the message to the next receive, and the caller's buffer alone."""
        message, self._message = self._message, None
        if message is not None and not message.removed:
            message.holder = None
            if message.buffer.target is not None:
                message.buffer.reclaim()
            self._inbox.changed(message)
