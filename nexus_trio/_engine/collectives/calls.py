"""Pairs collective calls across ranks, and spreads the failure of one.

Calls pair by their number on a context and a tag, which `tags` keeps. Frames for a call that this
rank has not begun are kept for it; frames for one that has ended are dropped. So a failed call
leaves nothing behind that the next could trip over.

Every CHUNK carries its call's signature, and a rank that is about to sleep on a peer with which it
has exchanged nothing sends a PROBE with it. Ranks whose calls differ therefore always find out,
even when each is waiting for the other to send first.

Every rank on which a call fails tells all the others why, even if it was told itself. The news of a
failure then cannot be overtaken by what a rank does next, such as leaving.

Nothing here waits or does I/O.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence

from ..._arrays.gpu.array import GpuArray
from .. import contexts, frames
from ..causes import Cause, clip, decode_cause, encode_cause
from ..frames import Kind
from ..peer import Handler, Peer
from .state import CallState, Tag
from .tags import Tags

# A rank sends at most WINDOW bytes of a call that its peer has not read. The peer answers each
# WINDOW_STEP that it reads, so that a small call needs no answer at all.
WINDOW_STEP = 4 * 2**20
WINDOW = 2 * WINDOW_STEP


class Calls:
    __slots__ = ("__dict__", "tag_salt")  # For persistent requests to read.

    def __init__(
        self, me: Peer, doing: Callable[[], str], notify: Callable[[Hashable], None]
    ) -> None:
        self.tags = Tags()
        self.tag_salt = 0  # Collectives pair up only with those that have the same.
        self._me = me
        self._doing = doing
        self._notify = notify
        self._open: dict[CallState, Sequence[Peer]] = {}  # Each with the other members.
        self._epoch = 0

    # This rank's calls

    def open(self, key: tuple[int, int], others: Sequence[Peer], is_counted: bool) -> CallState:
        """A persistent request has counted its call already, so that is the tag's latest."""
        tag = self.tags.get(key)
        if tag is None or tag.count == tag.base:
            tag = self.tags.take_up(key, others)
        number = tag.count - is_counted
        state = tag.states.get(number)
        if state is None:
            state = tag.states[number] = CallState(tag, number)
        tag.count = number + 1
        tag.queue[state] = None
        self._open[state] = others
        return state

    def sign(self, state: CallState, signature: bytes) -> None:
        state.signature = signature
        for peer, theirs in state.claims.items():
            self._compare(state, peer, theirs)

    def close(self, state: CallState, cause: Cause | None) -> None:
        tag = state.tag
        del tag.states[state.number], tag.queue[state]
        others = self._open.pop(state)
        if cause is not None:
            for peer in others:
                peer.driver.post(state.head(Kind.ABORT), encode_cause(cause))
        if tag.queue:
            self._notify(next(iter(tag.queue)))

    def fail(self, state: CallState, cause: Cause) -> None:
        if state.cause is None:
            state.cause = cause
            state.queued.clear()
            self._notify(state)

    def fail_all(self, cause: Cause) -> None:
        for state in self._open:
            self.fail(state, cause)

    def fail_context(self, context: int, cause: Cause) -> None:
        for tag in self.tags.in_use(context):
            for state in tag.queue:
                self.fail(state, cause)

    def peer_went(self, peer: Peer) -> None:
        """Deal with the open calls that include a peer which has just left or failed."""
        assert peer.cause is not None
        for state, others in self._open.items():
            if peer not in others:
                continue
            if peer.failed:
                self.fail(state, peer.cause)
            elif state.signature is not None:  # Or else it finds out when it begins.
                # It may have finished this call, or never have entered it. Only it knows.
                peer.driver.post(state.head(Kind.PROBE) + state.signature)
        if peer.failed:
            self.tags.peer_failed(peer)

    def retire(self, epoch: int) -> None:
        """Forget the calls of earlier epochs. Those that have yet to close have failed."""
        self._epoch = epoch
        self.tags.retire(epoch)

    # Frames

    def handlers(self) -> dict[int, Handler]:
        return {
            Kind.CHUNK: self.on_chunk,
            Kind.PROBE: self.on_chunk,
            Kind.REVOKED: self.on_revoked,
            Kind.WINDOW: self.on_window,
            Kind.ABORT: self.on_abort,
            Kind.INQUIRE: self.on_inquire,
            Kind.REPORT: self.on_report,
            Kind.RENUMBER: self.on_renumber,
        }

    def on_chunk(self, peer: Peer, head: bytes, payload: memoryview | GpuArray) -> None:
        """Handles probes too."""
        if (state := self._state(peer, head)) is None:
            return
        self._compare(state, peer, head[frames.HEAD.size :])
        if state.cause is None and head[0] == Kind.CHUNK and not state.revoked_by:
            chunk = payload if isinstance(payload, GpuArray) else bytes(payload)
            state.on_gpu |= chunk is payload
            state.queued.setdefault(peer, deque()).append(chunk)
            self._notify(state)

    def on_revoked(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if (state := self._state(peer, head)) is not None:
            state.revoked_by = peer
            state.queued.clear()

    def on_window(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if (state := self._state(peer, head)) is not None:
            state.granted[peer] = state.granted.get(peer, 0) + WINDOW_STEP
            self._notify(state)

    def on_abort(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if (state := self._state(peer, head)) is not None:
            self.fail(state, decode_cause(payload))

    def on_inquire(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        tag, number = self._locate(peer, head)
        answer = bytes([tag is not None and number < tag.count]) + self._doing().encode()
        peer.driver.post(frames.head(Kind.REPORT, *frames.HEAD.unpack_from(head)[1:]) + answer)

    def on_report(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        tag, number = self._locate(self._me, head)  # The peer has repeated this rank's own count.
        if tag is not None and (state := tag.states.get(number)) in self._open:
            entered, doing = head[frames.HEAD.size], head[frames.HEAD.size + 1 :]
            state.reports[peer] = (bool(entered), doing.decode())
            self._notify(state)

    def on_renumber(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if not contexts.is_before(context := frames.HEAD.unpack_from(head)[1], self._epoch):
            self.tags.on_renumber(peer, context, payload)

    def _locate(self, peer: Peer, head: bytes) -> tuple[Tag | None, int]:
        """The tag of a peer's frame, if anything is known of that, and the number of its call."""
        _, context, tag_number, count = frames.HEAD.unpack_from(head)
        tag = self.tags.get((context, tag_number))
        return tag, count if tag is None else count + tag.base + tag.leads.get(peer, 0)

    def _state(self, peer: Peer, head: bytes) -> CallState | None:
        """The state of the call that a frame belongs to, unless that call is over."""
        tag, number = self._locate(peer, head)
        if tag is not None and number < tag.count:
            return tag.states.get(number)
        _, context, tag_number, _ = frames.HEAD.unpack_from(head)
        if contexts.is_before(context, self._epoch):
            return None
        tag = self.tags.find_or_add((context, tag_number))
        state = tag.states.get(number) or CallState(tag, number)
        if self._me.cause is None:
            return tag.states.setdefault(number, state)
        if head[0] != Kind.ABORT:
            peer.driver.post(state.head(Kind.ABORT), encode_cause(self._me.cause))
        return None

    def _compare(self, state: CallState, peer: Peer, theirs: bytes) -> None:
        if state.signature is None:
            state.claims[peer] = theirs
        elif theirs != state.signature:
            calls = sorted([(self._me, state.signature), (peer, theirs)], key=_by_member)
            lines = [f"  {who.name} called {call.decode(errors='replace')}" for who, call in calls]
            text = "\n".join(
                [
                    "the ranks made different calls.",
                    *lines,
                    "Every rank must make the same collective calls, in the same order.",
                ]
            )
            self.fail(state, Cause("mismatch", (), clip(text)))


def _by_member(entry: tuple[Peer, bytes]) -> int:
    return entry[0].member.id
