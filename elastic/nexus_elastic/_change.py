"""Changes of membership, as programs see them."""

from collections.abc import Collection, Sequence

import attrs
import trio

from nexus_trio import Member, NexusError


@attrs.frozen(kw_only=True)
class Change:
    """How the membership has gone from `old_size` to `new_size`: who has `joined`, `left` on
    request, or `failed`. A joiner has no `old_rank`, and a leaver no `new_rank`."""

    old_size: int
    new_size: int
    old_rank: int | None
    new_rank: int | None
    joined: tuple[Member, ...]
    left: tuple[Member, ...]
    failed: tuple[Member, ...]


def compare(
    me: Member, old: Sequence[Member], new: Sequence[Member], leavers: Collection[int]
) -> Change:
    before, after = set(old), set(new)
    gone = [member for member in old if member not in after]
    return Change(
        old_size=len(old),
        new_size=len(new),
        old_rank=old.index(me) if me in before else None,
        new_rank=new.index(me) if me in after else None,
        joined=tuple(member for member in new if member not in before),
        left=tuple(member for member in gone if member.id in leavers),
        failed=tuple(member for member in gone if member.id not in leavers),
    )


def merge(first: Change | None, then: Change) -> Change:
    if first is None:
        return then
    return attrs.evolve(
        then,
        old_size=first.old_size,
        old_rank=first.old_rank,
        joined=first.joined + then.joined,
        left=first.left + then.left,
        failed=first.failed + then.failed,
    )


class Feed:
    """A place in the list of changes. Only readers hold on to its past, so it takes no memory."""

    def __init__(self) -> None:
        self.filled = trio.Event()
        self.entry: tuple[Change, Feed] | NexusError | None = None

    def publish(self, change: Change) -> "Feed":
        """Return the next place."""
        self.entry = (change, rest := Feed())
        self.filled.set()
        return rest

    def end(self, error: NexusError | None) -> None:
        if not self.filled.is_set():
            self.entry = error
            self.filled.set()


class Reader:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def __aiter__(self) -> "Reader":
        return self

    async def __anext__(self) -> Change:
        await self._feed.filled.wait()
        if not isinstance(entry := self._feed.entry, tuple):
            raise entry or StopAsyncIteration
        change, self._feed = entry
        return change
