"""Runs this rank's end of one collective call in the caller's task: the `Call` protocol."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import filterfalse
from types import TracebackType
from typing import Any, NoReturn, cast

import numpy as np
import trio

from ..._arrays.gpu.array import GpuArray
from ..._arrays.gpu.stream import IN_USE, abandon_work, finish_work
from ..._arrays.host import Array
from ..._arrays.values import in_host_memory
from ..._errors import NexusError, summarize
from ..._topology import Network
from ..._transport import MAX_PAYLOAD
from ..causes import Cause, clip
from ..frames import HEAD, Kind
from ..gpu.channel import bring
from ..peer import Peer
from .calls import WINDOW, WINDOW_STEP
from .protocols import CallGroup
from .tags import KEPT_TAGS

_TRIES = 400
# With so many tasks asleep on a peer, polling only keeps this rank's next call waiting.
_CROWD = 16
_BYTES_PER_CHECKPOINT = 32 * 2**20  # Some milliseconds of work.
_CHUNK_COST = 256  # What a chunk takes of the window, on top of its bytes.
_MAX_SIGNATURE = 1024
_INQUIRY_TIME = 1.0
_CHUNK = int(Kind.CHUNK)
_BYTE = np.dtype(np.uint8)


class CollectiveCall:
    __slots__ = (
        "_group",
        "_head",
        "_leads",
        "_lenders",
        "_moved",
        "_overdue",
        "_queued",
        "_read",
        "_salt",
        "_sent",
        "_state",
        "rank",
        "size",
    )

    def __init__(self, group: CallGroup, tag: int, queued: bool) -> None:
        self.rank = group.rank
        self.size = group.size
        self._group = group
        self._salt = group.engine.calls.tag_salt
        self._state = group.engine.calls.open((group.context, tag ^ self._salt), group.others)
        self._leads = self._state.tag.leads
        self._queued = queued
        self._head = b""
        self._lenders: list[Peer] = []
        self._sent: dict[Peer, int] = {}
        self._read: dict[Peer, int] = {}
        self._moved = 0  # Bytes since the last checkpoint.
        self._overdue = False

    @property
    def network(self) -> Network:
        return self._group.network

    @property
    def _tag(self) -> int:
        return self._state.tag.key[1] ^ self._salt

    @property
    def number(self) -> int:
        tag = self._state.tag
        if not tag.is_from_start:
            raise NexusError(
                f"the count of calls on tag {self._tag} is not known, since this communicator has "
                f"used more than {KEPT_TAGS} tags. Use tag 0, or pass a number of your own."
            )
        return self._state.number - tag.base

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> "CollectiveCall":
        state = self._state
        tag = state.tag
        try:
            if not self._queued:
                if tag.unqueued_call is not None:
                    raise trio.BusyResourceError(
                        f"another collective is running on this communicator with tag "
                        f"{self._tag}: give concurrent calls different tags, or use start"
                    )
                tag.unqueued_call = state
            if len(tag.queue) > 1 and not self._has_turn():
                await self._group.engine.waiting.sleep(self._has_turn, (), None, lines=(state,))
        except BaseException as error:
            self._close(error)
            raise
        return self

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._give_back()
            if error is None and self._group.engine.waiting.clogged:
                await self._flush()
            if error is None and IN_USE.get():
                await finish_work()
        except BaseException as late:
            error = late
            raise
        finally:
            self._close(error)
            if error is not None and IN_USE.get():
                await abandon_work()

    def _has_turn(self) -> bool:
        return next(iter(self._state.tag.queue)) is self._state

    def _close(self, error: BaseException | None) -> None:
        group, state = self._group, self._state
        if state.tag.unqueued_call is state:
            state.tag.unqueued_call = None
        group.engine.calls.close(state, None if error is None else self._cause_for(error))
        if group.is_discarded:
            group.engine.calls.tags.release(state.tag, group.others)

    @trio.lowlevel.enable_ki_protection
    async def begin(self, signature: str) -> None:
        engine, state = self._group.engine, self._state
        encoded = signature.encode()
        if len(encoded) > _MAX_SIGNATURE:
            raise ValueError(f"a call's signature has at most {_MAX_SIGNATURE} bytes")
        self._head = state.head(_CHUNK) + encoded
        engine.activity.last_call = signature
        engine.calls.sign(state, encoded)
        if engine.peers.anyone_gone:
            # A rank that left cannot have finished this call, since it never heard from this one.
            # But it may have left because another failed, so the failed are named first.
            for peer in sorted(self._group.peers, key=lambda peer: not peer.failed):
                if peer.cause is not None:
                    engine.calls.fail(state, peer.cause)
        await trio.lowlevel.checkpoint()
        if state.cause is not None:
            self._raise(state.cause)

    @trio.lowlevel.enable_ki_protection
    async def send(self, chunk: Array, *dests: int) -> None:
        payload = chunk if isinstance(chunk, GpuArray) else chunk.view(_BYTE).data
        size = payload.nbytes
        if size > MAX_PAYLOAD or chunk.ndim != 1:
            raise ValueError(f"a chunk is a flat array of at most {MAX_PAYLOAD} bytes")
        if self._lenders:
            self._give_back()
        self._moved += size
        if self._moved > _BYTES_PER_CHECKPOINT:
            await self._checkpoint()
        for dest in dests:
            peer = self._group.peers[dest]
            sent = self._sent[peer] = self._sent.get(peer, 0) + size + _CHUNK_COST
            if sent > WINDOW and not self._in_window(peer):
                await self._wait(peer, partial(self._in_window, peer))
            if isinstance(chunk, GpuArray):
                if peer.gpu_channel is not None and await peer.gpu_channel.send(self._head, chunk):
                    continue
                payload = await in_host_memory(payload)
            while not peer.driver.try_send(self._head, payload):
                await self._wait(peer, peer.driver.flush, peer.driver.room_line, reading=False)

    def _in_window(self, peer: Peer) -> bool:
        return self._sent[peer] <= WINDOW + self._state.granted.get(peer, 0)

    @trio.lowlevel.enable_ki_protection
    async def recv(self, source: int, like: Array) -> Array:
        peer = self._group.peers[source]
        if self._lenders:
            self._give_back()
        if self._moved > _BYTES_PER_CHECKPOINT:
            await self._checkpoint()
        while not self._has_chunk(peer):  # It may go with its link before this task wakes.
            await self._wait_for_chunk(peer)
        if self._state.on_gpu or isinstance(like, GpuArray):
            return (await self._take_with_gpu([peer], [like]))[0]
        return self._take(peer, like)

    @trio.lowlevel.enable_ki_protection
    async def recv_each(self, sources: Sequence[int], likes: Sequence[Array]) -> list[Array]:
        peers = [self._group.peers[source] for source in sources]
        self._give_back()
        if self._moved > _BYTES_PER_CHECKPOINT:
            await self._checkpoint()
        # Nothing is borrowed until all is here: a loan holds up its link, so it must not sleep.
        # During a wait, a chunk that was found earlier may go with its link. So look again.
        while (late := next(filterfalse(self._has_chunk, peers), None)) is not None:
            await self._wait_for_chunk(late)
        if self._state.on_gpu or GpuArray in map(type, likes):
            return await self._take_with_gpu(peers, likes)
        return list(map(self._take, peers, likes))

    async def _take_with_gpu(self, peers: list[Peer], likes: Sequence[Any]) -> list[Array]:
        """Chunks that have come, each in the memory of its `like`, whichever way it came."""
        streams = [like._stream if isinstance(like, GpuArray) else None for like in likes]
        for peer, stream in zip(peers, streams, strict=True):
            if stream is not None:
                await stream.finish()  # Or chunks would pile up behind a long kernel.
                if peer.gpu_channel is not None:
                    await peer.gpu_channel.invite(stream)
            while not self._has_chunk(peer):  # It has been dropped meanwhile, or its link has.
                await self._wait_for_chunk(peer)
            if (queue := self._state.queued.get(peer)) and isinstance(queue[0], GpuArray):
                queue[0] = await bring(queue[0], stream)
        chunks: list[Any] = list(map(self._take, peers, likes))
        for index, stream in enumerate(streams):
            if stream is not None and not isinstance(chunks[index], GpuArray):
                chunks[index] = GpuArray._upload(stream, chunks[index])
        return chunks

    def _has_chunk(self, peer: Peer) -> bool:
        # A peer that counts calls otherwise has other heads, and its chunks come by the queue.
        return peer in self._state.queued or (
            peer not in self._leads and peer.driver.has_next(self._head)
        )

    def _take(self, peer: Peer, like: Array) -> Array:
        if self._state.cause is not None:  # Chunks have been dropped, so the next is not the one.
            self._raise(self._state.cause)
        # The slowest rank never has to poll. Its readers must rest too, or they slow it further.
        peer.driver.polled = peer.driver.pollable
        payload: Any
        if peer in self._state.queued:
            payload = self._state.unqueue(peer)
        else:
            payload = peer.driver.borrow()
            self._lenders.append(peer)
        size = len(payload)
        if size != like.nbytes:
            raise ValueError(f"{peer.name} sent a chunk of {size} bytes, not {like.nbytes}")
        self._moved += size
        read = self._read.get(peer, 0) + size + _CHUNK_COST
        if read >= WINDOW_STEP:
            read -= WINDOW_STEP
            peer.driver.post(self._state.head(Kind.WINDOW))
        self._read[peer] = read
        if isinstance(payload, GpuArray):
            return cast(Array, payload.view(like.dtype))
        return np.frombuffer(payload, like.dtype)

    async def _wait_for_chunk(self, peer: Peer) -> None:
        if peer not in self._leads:
            peer.driver.wanted[self._head] = self._state
        try:
            await self._wait(peer, partial(self._has_chunk, peer))
        except BaseException:
            peer.driver.resume_reader()  # It may have stopped at the chunk.
            raise
        finally:
            peer.driver.wanted.pop(self._head, None)

    def _give_back(self) -> None:
        for peer in self._lenders:
            peer.driver.give_back()
        self._lenders.clear()

    # Waiting

    async def _checkpoint(self) -> None:
        self._moved = 0
        await trio.lowlevel.checkpoint()
        if self._state.cause is not None:
            self._raise(self._state.cause)

    async def _flush(self) -> None:
        """The others must not have to wait for this rank's next visit to the event loop."""
        for peer in self._sent:
            if peer.driver.backlog:
                # On lanes a later call's frames may leave first, so there the calls form no line.
                line = None if peer.driver.has_lanes else peer.driver.flushed_line
                await self._wait(peer, partial(self._has_left, peer), line, reading=False)

    def _has_left(self, peer: Peer) -> bool:
        return not (peer.driver.backlog and peer.driver.holds(self._head))

    async def _wait(
        self,
        peer: Peer,
        ready: Callable[[], object],
        line: Hashable = None,
        *,
        reading: bool = True,
    ) -> None:
        """Wait for `ready()`, which depends on the call's frames if it is `reading` them.

        Otherwise it depends on the link, for which it stands in `line` or else watches the peer,
        and polling leaves the peer's chunks in the link.
        """
        state, waiting = self._state, self._group.engine.waiting
        tries = _TRIES if peer.driver.sleepers < _CROWD else 0
        if state.cause is None and not waiting.poll(ready, (peer,), tries, reading=reading):
            if peer not in self._sent and peer not in self._read:
                peer.driver.post(state.head(Kind.PROBE) + self._head[HEAD.size :])
            self._overdue = False
            await waiting.sleep(
                lambda: state.cause or ready(),
                (peer,),
                lambda: f"{self._name()}, for {peer.name}",
                self._is_overdue,
                (state,) if line is None else (state, line),
                watching=not reading and line is None,
            )
            self._moved = 0
            if self._overdue and state.cause is None and not ready():
                await self._time_out(peer)
        if state.cause is not None:
            self._raise(state.cause)

    def _is_overdue(self, age: float) -> bool:
        self._overdue = age >= self._group.engine.config.timeout
        return self._overdue

    # Failing

    async def _time_out(self, awaited: Peer) -> None:
        """Ask every rank where it is: the one that this rank waits for may be waiting too."""
        engine, state = self._group.engine, self._state
        others = self._group.others
        for peer in others:
            peer.driver.post(state.head(Kind.INQUIRE))
        with trio.move_on_after(_INQUIRY_TIME):
            await engine.waiting.sleep(
                lambda: state.cause or len(state.reports) == len(others),
                others,
                self._name,
                lines=(state,),
            )
        missing = {}
        for peer in others:
            if peer not in state.reports:
                missing[peer] = (
                    "does not answer: it is computing, or stopped. "
                    f"At its last heartbeat it was {peer.liveness.doing}"
                    if peer.liveness.doing
                    else "does not answer: it, or a relay on the way, is computing or stopped"
                )
            elif not state.reports[peer][0]:
                missing[peer] = f"has not made the call: it is {state.reports[peer][1]}"
        lines = [f"  {peer.name} {why}" for peer, why in missing.items()]
        text = "\n".join(
            [
                f"it made no progress for {engine.config.timeout:g} s.",
                *(lines or [f"  Every rank is in the call, but {awaited.name} has sent nothing"]),
                "Every rank must make the same calls. If they are only slow, raise "
                "NEXUS_TRIO_TIMEOUT.",
            ]
        )
        ids = tuple(peer.member.id for peer in missing)
        engine.calls.fail(state, Cause("timeout", ids, clip(text)))

    def _name(self) -> str:
        tag = self._state.tag
        signature = (self._state.signature or b"a collective").decode()
        call = f"call {self.number}" if tag.is_from_start else "a call"
        return f"{signature} ({call} with tag {self._tag})"

    def _raise(self, cause: Cause) -> NoReturn:
        self._group.check_open()
        raise self._group.error(cause, self._name())

    def _cause_for(self, error: BaseException) -> Cause:
        """What to tell the others about a call that ends in `error`."""
        engine = self._group.engine
        if (cause := self._state.cause or engine.lifecycle.fatal_cause) is not None:
            return cause
        how = "it was cancelled" if isinstance(error, trio.Cancelled) else summarize(error)
        text = f"{engine.me.name} gave up the call: {how}"
        return Cause("aborted", (engine.me.member.id,), clip(text))
