"""Numbers the collective calls on each tag, and forgets the tags that are no longer in use.

Calls pair by their number on a context and tag, so a rank must count its calls on each. A program
may use a new tag for each call, and then those counts would pile up. But a rank cannot simply drop
one: the others may still be in the last call, or already in the next.

So a rank that drops a count tells the other members (RENUMBER), in order with its other frames, and
counts from 0 again. Every frame has its sender's count. A rank that has heard a RENUMBER, or sent
one, knows by how much that count differs from its own, and corrects for it. When all have dropped
equal counts there is nothing left to correct, and the tag takes no memory. No rank ever waits for
another to do this.
"""

from collections.abc import Iterable, Sequence

import attrs

from ..._transport import MAX_PAYLOAD
from .. import contexts, frames
from ..frames import TAG_COUNT, Kind
from ..peer import Peer
from .state import Tag

KEPT_TAGS = 64  # A communicator forgets no tag until it has used this many, and never tag 0.

_TAGS_PER_FRAME = MAX_PAYLOAD // TAG_COUNT.size


@attrs.define
class _InUse:
    """The tags of one communicator on which this rank has made calls since it last renumbered."""

    tags: dict[int, Tag] = attrs.Factory(dict)
    busy: int = 0  # How many of them could not be forgotten at the last try.
    has_forgotten: bool = False


class Tags:
    def __init__(self) -> None:
        self._known: dict[tuple[int, int], Tag] = {}
        self._in_use: dict[int, _InUse] = {}  # By context.
        self.get = self._known.get

    def find_or_add(self, key: tuple[int, int]) -> Tag:
        return self._known.get(key) or self._known.setdefault(key, Tag(key))

    def known(self) -> list[Tag]:
        return list(self._known.values())

    def in_use(self, context: int) -> Iterable[Tag]:
        """Among them are all that have an open call."""
        return self._in_use[context].tags.values() if context in self._in_use else ()

    def take_up(self, key: tuple[int, int], others: Sequence[Peer]) -> Tag:
        """For this rank's first call on a tag, or its first since it has renumbered that."""
        context, number = key
        in_use = self._in_use.get(context) or self._in_use.setdefault(context, _InUse())
        if len(in_use.tags) >= max(KEPT_TAGS, 2 * in_use.busy):  # Thousands may be busy at once.
            idle = [each for each in in_use.tags.values() if not each.queue and each.key[1] != 0]
            self._renumber(context, idle, others)
            in_use.has_forgotten = True
            in_use.busy = len(in_use.tags)
        tag = in_use.tags[number] = self.find_or_add(key)
        tag.is_from_start = number == 0 or not in_use.has_forgotten
        return tag

    def close_context(self, context: int, others: Sequence[Peer]) -> None:
        """A communicator has been closed. Each tag that is still busy follows by `release`."""
        if context in self._in_use:
            self._renumber(context, [tag for tag in self.in_use(context) if not tag.queue], others)
            self._forget_if_unused(context)

    def release(self, tag: Tag, others: Sequence[Peer]) -> None:
        """A call has ended whose communicator is closed."""
        if not tag.queue and tag.key[0] in self._in_use:
            self._renumber(tag.key[0], [tag], others)
            self._forget_if_unused(tag.key[0])

    def _forget_if_unused(self, context: int) -> None:
        if not self._in_use[context].tags:
            del self._in_use[context]

    def _renumber(self, context: int, tags: list[Tag], others: Sequence[Peer]) -> None:
        for start in range(0, len(tags), _TAGS_PER_FRAME):
            batch = tags[start : start + _TAGS_PER_FRAME]
            counts = b"".join(TAG_COUNT.pack(tag.key[1], tag.count - tag.base) for tag in batch)
            for peer in others:
                peer.driver.post(frames.head(Kind.RENUMBER, context), memoryview(counts))
        in_use = self._in_use[context]
        for tag in tags:
            tag.leads.we_count(others, tag.count - tag.base)
            tag.base = tag.count
            del in_use.tags[tag.key[1]]
            self._drop_if_blank(tag)

    def on_renumber(self, peer: Peer, context: int, payload: memoryview) -> None:
        for number, count in TAG_COUNT.iter_unpack(payload):
            tag = self.find_or_add((context, number))
            tag.leads.peer_counts(peer, count)
            self._drop_if_blank(tag)

    def peer_failed(self, peer: Peer) -> None:
        for tag in self.known():
            if tag.leads.pop(peer, 0):
                self._drop_if_blank(tag)

    def retire(self, epoch: int) -> None:
        """Forget the tags of earlier epochs."""
        for key in [each for each in self._known if contexts.is_before(each[0], epoch)]:
            del self._known[key]
            self._in_use.pop(key[0], None)

    def _drop_if_blank(self, tag: Tag) -> None:
        if tag.count == tag.base and not tag.leads and not tag.states:
            del self._known[tag.key]
