"""Moves pieces of GPU arrays to one peer over a `DeviceLink`, beside the frames on its link.

A rank that is about to receive into GPU memory sets some slots aside and announces them (SLOTS).
From then on the peer copies a piece into a free slot, waits for that copy, and sends the frame
without its payload (PLACED). The receiver queues a copy out of the slot and gives it back (FREED).

- The receiver owns the memory, and hears of a piece only once it is there. So what a rank sent
  before it died is still good, and no stream ever waits for another process.
- Slots are emptied as their frames come, wanted or not. As on a link, nothing is stuck behind an
  unread message, and credit and windows bound what is kept.
- Any piece may go through pinned memory in an ordinary frame instead. It does until slots have
  been announced, and so a rank that never receives on a GPU never touches one.
"""

import logging
from typing import Any, Protocol

import numpy as np
import trio

from ..._arrays.gpu.array import GpuArray
from ..._arrays.gpu.stream import Stream, until
from ..._errors import ProtocolError, summarize
from ..._transport import MAX_PAYLOAD, DeviceLink
from .. import frames
from ..frames import HEAD, Kind
from ..links.driver import LinkDriver

PATIENCE = 5.0  # How long a piece waits for a slot. The ordinary path then keeps the deadlines.

logger = logging.getLogger("nexus_trio")


class GpuPeer(Protocol):
    """What this folder needs of a `Peer`."""

    name: str
    parting: trio.Event
    driver: LinkDriver
    gpu_channel: "GpuChannel | None"


class GpuChannel:
    def __init__(self, peer: GpuPeer, link: DeviceLink) -> None:
        self.bytes_sent = 0
        self.bytes_received = 0
        self._peer = peer
        self.link = link
        self._setting_up = trio.Lock()

        self._announced = False
        self._home: Stream | None = None  # Where pieces are put as they come.

        self._handles: bytes | None = None  # The peer's, until they are opened.
        self._device: int | None = None  # The GPU on which they have been.
        self._congested = False

    # Receiving

    async def invite(self, stream: Stream) -> None:
        """Say that arrays on `stream` are about to be filled from this peer."""
        if not self._announced:
            async with self._setting_up:
                if not self._announced:
                    await self._announce(stream)
        if self._home is not None and self._home.device == stream.device:
            self._home = stream

    async def _announce(self, stream: Stream) -> None:
        try:
            handles = await self.link.export(stream.device)
        except OSError as error:
            self._warn("from", error)
        else:
            self._home = stream
            self._peer.driver.post(frames.head(Kind.SLOTS), memoryview(handles))
        self._announced = True

    def unload(self, head: bytes) -> tuple[bytes, GpuArray]:
        """The head and the payload of the frame for which a PLACED stands."""
        _, slot, _, size = HEAD.unpack_from(head)
        if self._home is None or not 0 < size <= MAX_PAYLOAD or len(head) < 2 * HEAD.size:
            raise ProtocolError("a piece in GPU memory came uninvited, or is malformed")
        try:
            piece = GpuArray._empty(self._home, size, np.uint8)
            self.link.read(slot, piece._address, size, self._home.handle)
        except (MemoryError, OSError, RuntimeError) as error:
            # This breaks the link, which is otherwise put down to the peer. A cause would be
            # reported in this error's place.
            raise OSError(
                f"the receiver's GPU {self._home.device} could not take a piece, through no fault "
                f"of the sender: {summarize(error)}"
            ) from None
        self._peer.driver.post(frames.head(Kind.FREED, number=slot))
        self.bytes_received += size
        self._peer.driver.port.bytes_received += size
        return head[HEAD.size :], piece

    # Sending

    def on_slots(self, payload: memoryview) -> None:
        self._handles = bytes(payload)

    def on_freed(self, head: bytes) -> None:
        self.link.release(HEAD.unpack_from(head)[3])
        self._congested = False

    async def send(self, head: bytes, piece: GpuArray, patience: float = PATIENCE) -> bool:
        """Send a frame whose payload is `piece`, or return False. If cancelled, it is not sent."""
        peer, link, stream = self._peer, self.link, piece._stream
        if self._handles is not None:
            await self._open(stream.device)
        if self._device != stream.device or not piece.size:
            return False
        if not await self._wait_for_slot(0 if self._congested else patience):
            self._congested = True  # The peer is busy, so the next piece need not wait as well.
            return False
        slot = link.write(piece._address, piece.nbytes, stream.handle)
        try:
            await stream.finish()
        except BaseException:
            link.release(slot)
            raise
        peer.driver.post(frames.head(Kind.PLACED, slot, number=piece.nbytes) + head)
        self.bytes_sent += piece.nbytes
        peer.driver.port.bytes_sent += piece.nbytes
        return True

    async def _open(self, device: int) -> None:
        async with self._setting_up:
            if self._handles is not None:
                try:
                    await self.link.attach(self._handles, device)
                    self._device = device
                except OSError as error:
                    self._warn("to", error)
                self._handles = None

    async def _wait_for_slot(self, seconds: float) -> bool:
        peer, link = self._peer, self.link

        def is_over() -> bool:
            peer.driver.resume_reader()
            return peer.parting.is_set() or link.writable()

        if not is_over():
            with trio.move_on_after(seconds):
                await until(is_over)
        return not peer.parting.is_set() and link.writable()

    def _warn(self, way: str, error: OSError) -> None:
        logger.warning(
            "GPU arrays %s %s will pass through host memory: %s",
            way,
            self._peer.name,
            summarize(error),
        )


async def bring(piece: GpuArray, stream: Stream | None) -> Any:
    """A piece as it came, if work on `stream` can read it, and otherwise a copy on the host."""
    if stream is not None and stream.shares_arrays_with(piece._stream):
        return piece
    return await piece.download()
