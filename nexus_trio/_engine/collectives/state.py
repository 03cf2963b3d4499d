"""What a rank keeps about each tag, and about each call on it."""

from collections import OrderedDict, deque
from typing import Any

import attrs

from .. import frames
from ..causes import Cause
from ..leads import Leads
from ..peer import Peer


@attrs.define(eq=False)
class Tag:
    """The calls on one context and tag. Within this rank their numbers never start again."""

    key: tuple[int, int]
    count: int = 0  # The number of this rank's next call.
    base: int = 0  # The number that is 0 in this rank's frames.
    leads: Leads = attrs.Factory(Leads)  # What to add to `base`, for a peer's frames.
    is_from_start: bool = True  # Whether `base` is sure to be the communicator's first call on it.
    states: dict[int, "CallState"] = attrs.Factory(dict)  # By number.
    # The calls that this rank has opened and not ended. They run in turn.
    queue: OrderedDict["CallState", None] = attrs.Factory(OrderedDict)
    # The one of them that was not queued. A second might have got its number in another order.
    unqueued_call: "CallState | None" = None


class CallState:
    """What is known here of one call, from the first frame or from its start until its end.

    It is also the line in which the call's task waits for news of the call.
    """

    __slots__ = (
        "cause",
        "claims",
        "granted",
        "number",
        "on_gpu",
        "queued",
        "reports",
        "revoked_by",
        "signature",
        "tag",
    )

    def __init__(self, tag: Tag, number: int) -> None:
        self.tag = tag
        self.number = number
        self.signature: bytes | None = None
        self.cause: Cause | None = None
        self.claims: dict[Peer, bytes] = {}  # Signatures that came before ours was known.
        # Chunks that came before they were wanted, and all that came in GPU memory.
        self.queued: dict[Peer, deque[Any]] = {}
        self.on_gpu = False  # Whether any has.
        self.granted: dict[Peer, int] = {}  # Steps of the window that the call has yet to count.
        self.revoked_by: Peer | None = None  # A chunk from it was spoilt, so none is taken now.
        self.reports: dict[Peer, tuple[bool, str]] = {}  # Has it entered, and what is it doing?

    def head(self, kind: int) -> bytes:
        """For this rank's frames about the call."""
        context, tag = self.tag.key
        return frames.HEAD.pack(kind, context, tag, self.number - self.tag.base)

    def unqueue(self, peer: Peer) -> Any:
        chunk = self.queued[peer].popleft()
        if not self.queued[peer]:
            del self.queued[peer]
        return chunk
