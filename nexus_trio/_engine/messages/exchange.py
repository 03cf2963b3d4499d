"""Runs one point-to-point call, which is a send, a receive or both, in the caller's task."""

import itertools
import logging
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import numpy as np
import trio

from ..._arrays.gpu.array import GpuArray
from ..._arrays.gpu.stream import IN_USE, abandon_work, finish_work
from ..._arrays.values import ON_GPU, Packed, in_host_memory, pack, pack_buffer
from ..._errors import NexusError, ProtocolError
from ..activity import Description, name_call
from ..gpu.channel import PATIENCE
from ..gpu.receive import receive_with_gpu
from ..peer import Peer
from .inbox import Message
from .outbound import Send
from .protocols import MessageGroup
from .receive import Probe, Receive

# Another task of this process may be the one that the peer waits for, so polling is kept brief.
TRIES = 50
_POLLS_PER_CHECKPOINT = 8

# How long a send on credit waits for a full link before it copies the rest and returns.
_PATIENCE = 0.05

# How long two ranks wait to send to each other before that is called a deadlock.
_DEADLOCK_WARNING = 2.0

logger = logging.getLogger("nexus_trio")


class Exchange:
    """Without a `dest`, the tag may be None for any."""

    _is_quiet = False  # Whether a long wait is no cause for a warning.

    def __init__(
        self, group: MessageGroup, tag: int | None, dest: Peer | None, sources: Sequence[Peer] = ()
    ) -> None:
        self._group = group
        self._engine = group.engine
        self._tag = tag
        self._description: Description = (tag, dest, sources)
        self._dest = dest
        self._sources = sources
        self._peers = sources if dest is None or dest in sources else (dest, *sources)
        self._send: Send | None = None
        self._receive: Receive | None = None
        self._sent = dest is None
        self._received = not sources
        self._earlier_reports = len(group.reported)
        self._polls = 0
        self._deadlocked_since: float | None = None
        self._deadlock_logged = False
        self._deadlock_expired = False

    @trio.lowlevel.enable_ki_protection
    async def run(self, value: Any = None, buffer: Any = None) -> tuple[Message | None, Any]:
        """Send `value`, and return the message that was received, and its value."""
        group, engine, dest = self._group, self._engine, self._dest
        group.check_open()
        outgoing = None if dest is None else pack(value)
        target = None if buffer is None else pack_buffer(buffer)
        on_gpu = target if target is not None and target.fit == ON_GPU else None
        if outgoing is not None and target is not None and _overlap(outgoing, target):
            target = None  # The message must wait outside the buffer until the send is over.
        await engine.waiting.checkpoint()
        if on_gpu is not None and self._sources:
            await self._invite(self._sources[0])

        context, tag = group.context, self._tag
        engine.activity.note(self._description)
        self._check()
        had_backlog = dest is not None and dest.driver.backlog
        try:
            if self._sources:
                self._receive = Receive(engine.inbox, (context, tag), self._sources, target)
            if dest is not None and outgoing is not None and tag is not None:
                send = self._send = Send(engine.outbound, dest, (context, tag), outgoing)
                if self._receive is not None:
                    self._receive.is_held_up = lambda: send.offered
            while not self._advance():
                self._check()
                await self._wait()
            if dest is not None and dest.driver.backlog and not had_backlog:
                await self.linger(dest)
                group.check_open()
            if self._receive is None:
                return None, None
            if on_gpu is not None or self._receive.message.fit == ON_GPU:
                return await self._take_with_gpu(self._receive, buffer, on_gpu)
            return self._take(self._receive, buffer)
        except BaseException:
            if self._send is not None:
                self._send.abandon()
            if self._receive is not None:
                self._receive.abandon()
            if IN_USE.get():
                await abandon_work()
            raise
        finally:
            if IN_USE.get():  # What has been sent has been read, so there is nothing to wait for.
                IN_USE.set(())

    @trio.lowlevel.enable_ki_protection
    async def probe(self, *, wait: bool) -> Message | None:
        """The oldest message that has begun to arrive. It fails as a receive would."""
        group, engine = self._group, self._engine
        group.check_open()
        await trio.lowlevel.checkpoint()  # In full, or a loop of probes could starve the readers.
        probe = self._receive = Probe(engine.inbox, (group.context, self._tag), self._sources, None)
        engine.waiting.poll(probe.ready, self._peers, 0)
        self._check()
        while not probe.ready():
            if not wait:
                return None
            await engine.waiting.sleep(
                self._ready, self._peers, self._describe, lines=self._lines(), watching=True
            )
            self._check()
        return probe.message

    def _advance(self) -> bool:
        if self._receive is not None:
            self._received = self._receive.advance()
        if self._send is not None:
            self._sent = self._send.advance()
        return self._sent and self._received

    def _take(self, receive: Receive, buffer: Any) -> tuple[Message, Any]:
        try:
            value = receive.read(buffer)
        except (ValueError, ProtocolError) as error:
            self._refuse(receive, error)
        return receive.remove(), value

    def _refuse(self, receive: Receive, error: Exception) -> NoReturn:
        failure = f"{self._operation()} failed: {error}"
        if isinstance(error, ValueError):
            raise ValueError(f"{failure}. The message stays to be received.") from None
        receive.remove()  # No receive could take it, so it would block the rest.
        raise NexusError(f"{failure}. The message is dropped.") from error

    # GPU arrays

    async def _invite(self, peer: Peer) -> None:
        """Have a peer send straight to the GPU of the array that this task took last."""
        if peer.gpu_channel is not None and (streams := IN_USE.get()):
            await peer.gpu_channel.invite(streams[-1])

    async def _take_with_gpu(
        self, receive: Receive, buffer: Any, on_gpu: Packed | None
    ) -> tuple[Message, Any]:
        views = buffer
        if on_gpu is not None:  # These have the streams that were current when the call began.
            views = on_gpu.arrays if isinstance(buffer, list | tuple) else on_gpu.arrays[0]
        try:
            value = await receive_with_gpu(receive.message.buffer, views)
        except (ValueError, ProtocolError) as error:
            self._refuse(receive, error)
        await self._invite(receive.message.peer)  # More is likely to come.
        await finish_work()
        self._group.check_open()
        return receive.remove(), value if buffer is None else buffer

    async def _move(self, send: Send, piece: GpuArray) -> None:
        channel = send.peer.gpu_channel
        patience = _PATIENCE if send.on_credit else PATIENCE
        if channel is not None and await channel.send(send.head, piece, patience):
            send.move(None)
        else:
            send.move(await in_host_memory(piece))
        if send.spilling:
            send.spill()

    # Waiting

    def _ready(self) -> bool:
        return (
            (not self._sent and self._send is not None and self._send.ready())
            or (not self._received and self._receive is not None and self._receive.ready())
            or self._group.closed
            or self._lost_peer() is not None
            or self._unreported() is not None
        )

    async def _wait(self) -> None:
        waiting, send = self._engine.waiting, self._send
        if send is not None and (piece := send.on_gpu) is not None:
            await self._move(send, piece)
            return
        crowded = self._peers[0].driver.sleepers > 2
        if waiting.poll(self._ready, self._peers, 0 if crowded else TRIES):
            self._polls += 1
            if self._polls % _POLLS_PER_CHECKPOINT == 0:
                await waiting.checkpoint()
            return
        lines, describe = self._lines(), None if self._is_quiet else self._describe

        def ready() -> bool:  # It must also wake in order to move to another line.
            return self._ready() or self._lines() != lines

        if send is not None and send.on_credit and not send.done:
            with trio.move_on_after(_PATIENCE) as patience:
                await waiting.sleep(ready, self._peers, describe, lines=lines)
            if patience.cancelled_caught and not send.peer.failed:
                send.spill()
        else:
            await waiting.sleep(ready, self._peers, describe, self._overdue, lines)

    def _lines(self) -> list[Hashable]:
        lines: list[Hashable] = [self._group]  # To hear if that is closed.
        if self._send is not None and not self._sent:
            lines.append(self._send.line)
        if self._receive is not None:
            lines.append(self._receive.line)
        return lines

    async def linger(self, dest: Peer) -> None:
        """Give the last frame a moment to leave the process, since the caller may now compute.

        The message is past withdrawing, so this must not raise `trio.Cancelled`.
        """
        with trio.move_on_after(_PATIENCE, shield=True):
            await self._engine.waiting.sleep(dest.driver.is_flushed, (dest,), self._describe)

    # Failing

    def _check(self) -> None:
        self._group.check_open()
        if (peer := self._unreported()) is not None:
            self._group.reported.setdefault(peer, set()).add(self._tag)
        if peer is not None or (peer := self._lost_peer()) is not None:
            assert peer.cause is not None
            raise self._group.error(peer.cause, self._name())
        if self._deadlock_expired:
            raise NexusError(f"{self._operation()} failed: {self._deadlock()}")

    def _unreported(self) -> Peer | None:
        """For a receive from any rank: one that has failed, of which the program must be told.

        One receive tells it. If several tags were being waited on, then one on each does. The
        rank's last messages on the tag come first.
        """
        if len(self._sources) < 2 or not self._engine.peers.anyone_gone:
            return None
        key, reported = (self._group.context, self._tag), self._group.reported
        old_news = set(itertools.islice(reported, self._earlier_reports))
        for peer in self._sources:
            is_news = (
                peer.failed and peer not in old_news and self._tag not in reported.get(peer, ())
            )
            if is_news and not self._engine.inbox.firsts(key, (peer,)):
                return peer
        return None

    def _lost_peer(self) -> Peer | None:
        """A peer without which this cannot finish. What it sent before it went is still good."""
        dest, send = self._dest, self._send
        unwanted = send is not None and send.offered and self._is_out(send.peer)
        if dest is not None and not self._sent and (dest.failed or unwanted):
            return dest
        if self._received or self._receive is None:
            return None
        others = [peer for peer in self._sources if peer is not self._engine.me]
        if others and all(map(self._is_out, others)) and self._receive.starved():
            return next((peer for peer in others if peer.failed), others[0])
        return None

    def _is_out(self, peer: Peer) -> bool:
        return peer.cause is not None

    def _overdue(self, age: float) -> bool:
        if self._receive is not None and self._receive.widen():
            return True
        send = self._send
        receiving = not (self._receive is None or self._received or self._receive.starved())
        if receiving or not (send and send.offered and self._engine.inbox.has_offer(send.peer)):
            self._deadlocked_since = None
            return False
        if self._deadlocked_since is None:
            self._deadlocked_since = age
        age -= self._deadlocked_since
        self._deadlock_expired = age >= self._group.timeout
        if age >= _DEADLOCK_WARNING and not self._deadlock_logged:
            self._deadlock_logged = True
            logger.warning("%s is stuck: %s", self._operation(), self._deadlock())
        return self._deadlock_expired

    def _deadlock(self) -> str:
        assert self._send is not None
        return (
            f"a likely deadlock. It waits for a receive on {self._send.peer.name}, which waits in "
            f"a send for a receive here: the messages ({self._send.size} bytes from this side) do "
            "not fit max_unread. Use sendrecv, or receive in another task."
        )

    def _name(self) -> str:
        return name_call(self._description)

    def _operation(self) -> str:
        return f"{self._name()} on {self._engine.me.name}"

    def _describe(self) -> str:
        if self._send is not None and self._send.offered:
            return (
                f"{self._name()}: {self._send.size} bytes do not fit max_unread, and no receive is "
                "posted. If that rank is itself sending, this is a deadlock: use sendrecv"
            )
        return self._name()


def _overlap(outgoing: Packed, target: Packed) -> bool:
    """Whether they may share memory. Between long lists, a copy costs less than finding out."""
    if len(outgoing.arrays) * len(target.arrays) > 10_000:
        return True
    return any(np.may_share_memory(a, b) for a in outgoing.arrays for b in target.arrays)
