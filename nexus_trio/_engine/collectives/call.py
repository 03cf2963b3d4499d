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
from ..._compiled import native
from ..._errors import NexusError, summarize
from ..._schedule.program import program_for
from ..._schedule.steps import Schedule
from ..._topology import Network
from ..._transport import MAX_PAYLOAD
from ..causes import Cause, clip
from ..frames import HEAD, Kind
from ..gpu.channel import bring
from ..peer import Peer
from ..record import clock
from ..waiting import CROWD
from .calls import WINDOW, WINDOW_STEP
from .protocols import CallGroup
from .tags import KEPT_TAGS
from .timeouts import time_out

TRIES = 400  # How often a call polls in vain before it sleeps.
_BYTES_PER_CHECKPOINT = 32 * 2**20  # Some milliseconds of work.
_BYTES_BEFORE_CLOCK = 2**18  # Strided or converted bytes take far longer, so the clock counts too.
_CHUNK_COST = 256  # What a chunk takes of the window, on top of its bytes.
_MAX_SIGNATURE = 1024
_CHUNK = int(Kind.CHUNK)
_BYTE = np.dtype(np.uint8)


def new_windows(size: int) -> memoryview:
    """Two counts of bytes for each rank, which both runners keep: `Window` in executor.h."""
    return memoryview(bytearray(16 * size)).cast("q")


class CollectiveCall:
    """`execute` is the C executor's way into it, and the rest is the interpreter's."""

    __slots__ = (
        "_borrowed_from",
        "_has_polled",
        "_is_unsettled",
        "_leads",
        "_moved",
        "_overdue",
        "_queued",
        "_salt",
        "_windows",
        "began",
        "group",
        "head",
        "rank",
        "size",
        "state",
    )

    def __init__(
        self, group: CallGroup, tag: int, *, queued: bool, is_counted: bool = False
    ) -> None:
        self.rank = group.rank
        self.size = group.size
        self.group = group
        self.began = clock()
        self._salt = group.engine.calls.tag_salt  # 0, except after an elastic step has failed.
        self.state = group.engine.calls.open(
            (group.context, tag ^ self._salt), group.others, is_counted
        )
        self._leads = self.state.tag.leads  # The peers that count calls otherwise: see `tags`.
        self._queued = queued
        self.head = b""
        self._borrowed_from: list[Peer] = []  # The links whose first frame the caller is reading.
        self._windows = new_windows(group.size)
        self._has_polled = False  # The executor has, in vain, for what the next step needs.
        self._is_unsettled = False  # The executor may have left a backlog, and loans in it.
        self._moved = 0  # Bytes since the last checkpoint.
        self._overdue = False

    @property
    def network(self) -> Network:
        return self.group.network

    @property
    def tag(self) -> int:
        return self.state.tag.key[1] ^ self._salt

    @property
    def number(self) -> int:
        tag = self.state.tag
        if not tag.is_from_start:
            raise NexusError(
                f"the count of calls on tag {self.tag} is not known, since this communicator has "
                f"used more than {KEPT_TAGS} tags. Use tag 0, or pass a number of your own."
            )
        return self.state.number - tag.base

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> "CollectiveCall":
        state = self.state
        tag = state.tag
        try:
            if not self._queued:
                if tag.unqueued_call is not None:
                    raise trio.BusyResourceError(
                        f"another collective is running on this communicator with tag "
                        f"{self.tag}: give concurrent calls different tags, or use start"
                    )
                tag.unqueued_call = state
            if len(tag.queue) > 1 and not self._is_first():
                await self.group.engine.waiting.sleep(self._is_first, (), None, lines=(state,))
        except BaseException as error:
            self._close(error)
            raise
        return self

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self._borrowed_from:
                self._give_back()
            if error is None and self.state.revoked_by:
                await self._await_failure()
            if error is None and self.group.engine.waiting.clogged:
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

    def _is_first(self) -> bool:
        return next(iter(self.state.tag.queue)) is self.state

    def _close(self, error: BaseException | None) -> None:
        group, state = self.group, self.state
        if state.tag.unqueued_call is state:
            state.tag.unqueued_call = None
        if self._is_unsettled:
            self._revoke_loans()
        group.engine.calls.close(state, None if error is None else self._cause_for(error))
        if group.is_discarded:
            group.engine.calls.tags.release(state.tag, group.others)

    @trio.lowlevel.enable_ki_protection
    async def begin(self, signature: str) -> None:
        self._sign(signature)
        await self._checkpoint()

    async def take_over(
        self,
        signature: str,
        schedule: Schedule,
        windows: memoryview,
        has_polled: bool,
        interruption: BaseException | None,
    ) -> None:
        """In place of `begin`, if a persistent request has taken the call's first steps."""
        self._sign(signature)
        self._windows, self._has_polled = windows, has_polled
        self._settle(schedule)
        if interruption is not None:
            raise interruption
        await self._checkpoint()

    def _sign(self, signature: str) -> None:
        engine, state = self.group.engine, self.state
        encoded = signature.encode()
        if len(encoded) > _MAX_SIGNATURE:
            raise ValueError(f"a call's signature has at most {_MAX_SIGNATURE} bytes")
        self.head = state.head(_CHUNK) + encoded
        engine.activity.note(signature)
        engine.calls.sign(state, encoded)
        if engine.peers.anyone_gone:
            # A rank that left cannot have finished this call, since it never heard from this one.
            # But it may have left because another failed, so the failed are named first.
            for peer in sorted(self.group.peers, key=lambda peer: not peer.failed):
                if peer.cause is not None:
                    engine.calls.fail(state, peer.cause)

    # The executor

    @trio.lowlevel.enable_ki_protection
    async def execute(self, schedule: Schedule, arrays: tuple[Array, ...], index: int) -> int:
        """Take steps in C from `index` on. Return that of the first which is the interpreter's."""
        group, state, waiting = self.group, self.state, self.group.engine.waiting
        if self._borrowed_from:
            self._give_back()
        while index < len(schedule.steps) and self._suits_executor():
            if state.granted:
                self._count_grants()
            tries = TRIES if len(waiting.asleep) < CROWD else 0
            program, is_unsettled = program_for(schedule), True
            try:
                index, outcome, is_unsettled = native.execute(
                    program, arrays, index, group.ports, self.head, self._windows, tries
                )
            finally:  # A signal's handler may raise as soon as that returns.
                if is_unsettled:
                    self._settle(schedule)
            self._has_polled = outcome == native.BLOCKED
            if outcome != native.PAUSED and not waiting.is_long_overdue():
                break
            await self._checkpoint()
        if self._is_unsettled and index == len(schedule.steps):
            await self._flush()
            self._revoke_loans()  # A peer that has been given up may still have one.
        return index

    def _suits_executor(self) -> bool:
        """It knows only the links, so nothing may be queued here on either side of them."""
        state, engine = self.state, self.group.engine
        if not engine.peers.any_is_native or self._has_polled:
            return False
        if state.cause or state.queued or state.revoked_by or self._leads:
            return False
        clogged = engine.waiting.clogged
        return not (clogged and any(driver.holds_up_executor for driver in clogged))

    def _settle(self, schedule: Schedule) -> None:
        """The executor has used the links without their drivers, which may now have work."""
        for rank in schedule.peers:
            if (driver := self.group.peers[rank].driver).port.is_unsettled:
                self._is_unsettled = True
                driver.settle()

    def _revoke_loans(self) -> None:
        """The arrays of the schedule may change from here on."""
        self._is_unsettled = False
        for peer in self.group.others:
            peer.driver.revoke(self.head)

    # The interpreter

    @trio.lowlevel.enable_ki_protection
    async def send(self, chunk: Array, *dests: int) -> None:
        payload = chunk if isinstance(chunk, GpuArray) else chunk.view(_BYTE).data
        size = payload.nbytes
        if size > MAX_PAYLOAD or chunk.ndim != 1:
            raise ValueError(f"a chunk is a flat array of at most {MAX_PAYLOAD} bytes")
        if self._borrowed_from:
            self._give_back()
        if self.state.revoked_by:
            await self._await_failure()
        self._moved += size
        if self._moved > _BYTES_BEFORE_CLOCK and self._is_due():
            await self._checkpoint()
        for dest in dests:
            peer = self.group.peers[dest]
            self._windows[2 * dest] += size + _CHUNK_COST
            if self._windows[2 * dest] > WINDOW and not self._in_window(dest):
                await self._wait(peer, partial(self._in_window, dest))
            if isinstance(chunk, GpuArray):
                if peer.gpu_channel is not None and await peer.gpu_channel.send(self.head, chunk):
                    continue
                payload = await in_host_memory(payload)
            while not peer.driver.try_send(self.head, payload):
                await self._wait(peer, peer.driver.flush, peer.driver.room_line, reading=False)
        self._has_polled = False

    def _in_window(self, rank: int) -> bool:
        self._count_grants()
        return self._windows[2 * rank] <= WINDOW

    def _count_grants(self) -> None:
        while self.state.granted:
            peer, amount = self.state.granted.popitem()
            if peer in self.group.ranks:
                self._windows[2 * self.group.ranks[peer]] -= amount

    @trio.lowlevel.enable_ki_protection
    async def recv(self, source: int, like: Array) -> Array:
        peer = self.group.peers[source]
        if self._borrowed_from:
            self._give_back()
        if self._moved > _BYTES_BEFORE_CLOCK and self._is_due():
            await self._checkpoint()
        while not self._has_chunk(peer):  # It may go with its link before this task wakes.
            await self._wait_for_chunk(peer)
        if self.state.on_gpu or isinstance(like, GpuArray):
            return (await self._take_with_gpu([peer], [like]))[0]
        return self._take(peer, like)

    @trio.lowlevel.enable_ki_protection
    async def recv_each(self, sources: Sequence[int], likes: Sequence[Array]) -> list[Array]:
        peers = [self.group.peers[source] for source in sources]
        self._give_back()
        if self._moved > _BYTES_BEFORE_CLOCK and self._is_due():
            await self._checkpoint()
        # Nothing is borrowed until all is here: that holds up a link, so it must not sleep.
        # During a wait, a chunk that was found earlier may go with its link. So look again.
        while (late := next(filterfalse(self._has_chunk, peers), None)) is not None:
            await self._wait_for_chunk(late)
        if self.state.on_gpu or GpuArray in map(type, likes):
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
            if (queue := self.state.queued.get(peer)) and isinstance(queue[0], GpuArray):
                queue[0] = await bring(queue[0], stream)
        chunks: list[Any] = list(map(self._take, peers, likes))
        for index, stream in enumerate(streams):
            if stream is not None and not isinstance(chunks[index], GpuArray):
                chunks[index] = GpuArray._upload(stream, chunks[index])
        return chunks

    def _has_chunk(self, peer: Peer) -> bool:
        return peer in self.state.queued or (
            self._borrows_from(peer) and peer.driver.has_next(self.head)
        )

    def _borrows_from(self, peer: Peer) -> bool:
        # A peer that counts calls otherwise has other heads, and its chunks come by the queue.
        return peer not in self._leads and not self.state.revoked_by

    def _take(self, peer: Peer, like: Array) -> Array:
        if self.state.cause is not None:  # Chunks have been dropped, so the next is not the one.
            self._raise(self.state.cause)
        # The slowest rank never has to poll. Its readers must rest too, or they slow it further.
        peer.driver.port.polled = peer.driver.port.pollable
        self._has_polled = False
        payload: Any
        if peer in self.state.queued:
            payload = self.state.unqueue(peer)
        else:
            payload = peer.driver.borrow()
            self._borrowed_from.append(peer)
        size = len(payload)
        if size != like.nbytes:
            raise ValueError(f"{peer.name} sent a chunk of {size} bytes, not {like.nbytes}")
        self._moved += size
        read = 2 * self.group.ranks[peer] + 1
        self._windows[read] += size + _CHUNK_COST
        if self._windows[read] >= WINDOW_STEP:
            self._windows[read] -= WINDOW_STEP
            peer.driver.post(self.state.head(Kind.WINDOW))
        if isinstance(payload, GpuArray):
            return cast(Array, payload.view(like.dtype))
        return np.frombuffer(payload, like.dtype)

    async def _wait_for_chunk(self, peer: Peer) -> None:
        if self._borrows_from(peer):
            peer.driver.wanted[self.head] = self.state
        try:
            await self._wait(peer, partial(self._has_chunk, peer))
        except BaseException:
            peer.driver.resume_reader()  # It may have stopped at the chunk.
            raise
        finally:
            peer.driver.wanted.pop(self.head, None)

    def _give_back(self) -> None:
        for peer in self._borrowed_from:
            peer.driver.give_back()
        self._borrowed_from.clear()

    # Waiting

    def _is_due(self) -> bool:
        return self._moved > _BYTES_PER_CHECKPOINT or self.group.engine.waiting.is_long_overdue()

    async def _checkpoint(self) -> None:
        self._moved = 0
        await self.group.engine.waiting.checkpoint()
        if self.state.cause is not None:
            self._raise(self.state.cause)

    async def _flush(self) -> None:
        """The others must not have to wait for this rank's next visit to the event loop."""
        for rank, peer in enumerate(self.group.peers):
            # A window that is even says nothing of a loan: that is granted before it is back.
            if (self._windows[2 * rank] or self._is_unsettled) and peer.driver.backlog:
                line = peer.driver.flushed_line if peer.driver.flushes_in_order else None
                await self._wait(peer, partial(self._has_left, peer), line, reading=False)

    def _has_left(self, peer: Peer) -> bool:
        return not (peer.driver.backlog and peer.driver.holds(self.head))

    async def _await_failure(self) -> None:
        """A rank that has revoked a chunk has failed the call, and its reason is on the way."""
        while peer := self.state.revoked_by:
            await self._wait(peer, lambda: False)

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
        state, waiting = self.state, self.group.engine.waiting
        tries = 0 if self._has_polled or peer.driver.sleepers >= CROWD else TRIES
        if state.cause is None and not waiting.poll(ready, (peer,), tries, reading=reading):
            sent = 2 * self.group.ranks[peer]
            if not (self._windows[sent] or self._windows[sent + 1]):  # Nothing has passed yet.
                peer.driver.post(state.head(Kind.PROBE) + self.head[HEAD.size :])
            self._overdue = False
            await waiting.sleep(
                lambda: state.cause or ready(),
                (peer,),
                lambda: f"{self.name()}, for {peer.name}",
                self._is_overdue,
                (state,) if line is None else (state, line),
                watching=not reading and line is None,
                call=self,
            )
            self._moved = 0
            if self._overdue and state.cause is None and not ready():
                await time_out(self.group, state, peer, self.name)
        if state.cause is not None:
            self._raise(state.cause)

    def _is_overdue(self, age: float) -> bool:
        self._overdue = age >= self.group.timeout
        return self._overdue

    # Failing

    def name(self) -> str:
        tag = self.state.tag
        signature = (self.state.signature or b"a collective").decode()
        call = f"call {self.number}" if tag.is_from_start else "a call"
        return f"{signature} ({call} with tag {self.tag})"

    def _raise(self, cause: Cause) -> NoReturn:
        self.group.check_open()
        raise self.group.error(cause, self.name())

    def _cause_for(self, error: BaseException) -> Cause:
        """What to tell the others about a call that ends in `error`."""
        engine = self.group.engine
        if (cause := self.state.cause or engine.lifecycle.fatal_cause) is not None:
            return cause
        how = "it was cancelled" if isinstance(error, trio.Cancelled) else summarize(error)
        text = f"{engine.me.name} gave up the call: {how}"
        return Cause("aborted", (engine.me.member.id,), clip(text))
