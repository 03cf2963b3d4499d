"""Pairs collective calls across ranks, and spreads the failure of one.

Calls pair by their number on a *lane*, which is a context and a tag. Frames for a call that this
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
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from .._gpu.array import GpuArray
from . import contexts, frames
from .causes import Cause, clip, decode_cause, encode_cause
from .frames import Kind
from .peer import Peer

# A rank sends at most WINDOW bytes of a call that its peer has not read. The peer answers each
# WINDOW_STEP that it reads, so that a small call needs no answer at all.
WINDOW_STEP = 4 * 2**20
WINDOW = 2 * WINDOW_STEP

Key = tuple[int, int, int]  # Context, tag and number.


class CallState:
    """What is known here of one call, from the first frame or from its start until its end."""

    __slots__ = ("cause", "claims", "granted", "key", "on_gpu", "queued", "reports", "signature")

    def __init__(self, key: Key) -> None:
        self.key = key
        self.signature: bytes | None = None
        self.cause: Cause | None = None
        self.claims: dict[Peer, bytes] = {}  # Signatures that came before ours was known.
        # Chunks that came before they were wanted, and all that came in GPU memory.
        self.queued: dict[Peer, deque[Any]] = {}
        self.on_gpu = False  # Whether any has.
        self.granted: dict[Peer, int] = {}  # How far each peer has moved the window.
        self.reports: dict[Peer, tuple[bool, str]] = {}  # Has it entered, and what is it doing?

    def unqueue(self, peer: Peer) -> Any:
        chunk = self.queued[peer].popleft()
        if not self.queued[peer]:
            del self.queued[peer]
        return chunk


@attrs.define
class Lane:
    count: int = 0
    queue: list[CallState] = attrs.Factory(list)  # The calls that have not ended. They run in turn.
    # The one of them that was not queued. A second might have got its number in another order.
    racer: CallState | None = None


class Calls:
    def __init__(self, me: Peer, doing: Callable[[], str], changed: Callable[[], None]) -> None:
        self.lanes: dict[tuple[int, int], Lane] = {}
        self._me = me
        self._doing = doing
        self._changed = changed
        self._states: dict[Key, CallState] = {}
        self._open: dict[Key, Sequence[Peer]] = {}
        self._epoch = 0

    # This rank's calls

    def open(self, lane: Lane, context: int, tag: int, peers: Sequence[Peer]) -> CallState:
        key = (context, tag, lane.count)
        lane.count += 1
        state = self._states.get(key)
        if state is None:
            state = self._states[key] = CallState(key)
        self._open[key] = peers
        return state

    def sign(self, state: CallState, signature: bytes) -> None:
        state.signature = signature
        for peer, theirs in state.claims.items():
            self._compare(state, peer, theirs)

    def close(self, state: CallState, cause: Cause | None) -> None:
        del self._states[state.key]
        peers = self._open.pop(state.key)
        if cause is not None:
            for peer in peers:
                if peer is not self._me:
                    _abort(peer, state.key, cause)

    def fail(self, state: CallState, cause: Cause) -> None:
        if state.cause is None:
            state.cause = cause
            state.queued.clear()
            self._changed()

    def fail_all(self, cause: Cause, context: int | None = None) -> None:
        for key in self._open:
            if context in (None, key[0]):
                self.fail(self._states[key], cause)

    def peer_went(self, peer: Peer) -> None:
        """Deal with the open calls that include a peer which has just left or failed."""
        assert peer.cause is not None
        for key, peers in self._open.items():
            state = self._states[key]
            if peer not in peers:
                continue
            if peer.failed:
                self.fail(state, peer.cause)
            elif state.signature is not None:  # Or else it finds out when it begins.
                # It may have finished this call, or never have entered it. Only it knows.
                peer.post(frames.head(Kind.PROBE, *key) + state.signature)

    def retire(self, epoch: int) -> None:
        """Forget the calls of earlier epochs, apart from those that have yet to close."""
        self._epoch = epoch
        for lane in [each for each in self.lanes if contexts.is_before(each[0], epoch)]:
            del self.lanes[lane]
        for key in [each for each in self._states if contexts.is_before(each[0], epoch)]:
            if key not in self._open:
                del self._states[key]

    # Frames

    def on_chunk(self, peer: Peer, head: bytes, payload: memoryview | GpuArray) -> None:
        """Handles probes too."""
        if (state := self._state(peer, head)) is None:
            return
        self._compare(state, peer, head[frames.HEAD.size :])
        if state.cause is None and head[0] == Kind.CHUNK:
            chunk = payload if isinstance(payload, GpuArray) else bytes(payload)
            state.on_gpu |= chunk is payload
            state.queued.setdefault(peer, deque()).append(chunk)

    def on_window(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if (state := self._state(peer, head)) is not None:
            state.granted[peer] = state.granted.get(peer, 0) + WINDOW_STEP

    def on_abort(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if (state := self._state(peer, head)) is not None:
            self.fail(state, decode_cause(payload))

    def on_inquire(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        key = frames.HEAD.unpack_from(head)[1:]
        answer = bytes([self._has_entered(key)]) + self._doing().encode()
        peer.post(frames.head(Kind.REPORT, *key) + answer)

    def on_report(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        if (state := self._state(peer, head)) is not None:
            entered, doing = head[frames.HEAD.size], head[frames.HEAD.size + 1 :]
            state.reports[peer] = (bool(entered), doing.decode())

    def _has_entered(self, key: Key) -> bool:
        lane = self.lanes.get(key[:2])
        return lane is not None and key[2] < lane.count

    def _state(self, peer: Peer, head: bytes) -> CallState | None:
        """The state of the call that a frame belongs to, unless that call is over."""
        key: Key = frames.HEAD.unpack_from(head)[1:]
        if key in self._open:
            return self._states[key]
        if self._has_entered(key) or contexts.is_before(key[0], self._epoch):
            return None
        if self._me.cause is not None:
            if head[0] != Kind.ABORT:
                _abort(peer, key, self._me.cause)
            return None
        return self._states.get(key) or self._states.setdefault(key, CallState(key))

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


def _abort(peer: Peer, key: Key, cause: Cause) -> None:
    peer.post(frames.head(Kind.ABORT, *key), encode_cause(cause))
