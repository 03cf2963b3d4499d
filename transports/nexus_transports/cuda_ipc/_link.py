"""A `DeviceLink`, and the order in which its two ends let go of each other's memory.

Freeing memory that another process has open is undefined. So each end first closes the peer's
slots, then ends its half of the link's socket, and frees its own slots once the peer's half has
ended too. A peer that is killed does all of that by dying. Whatever cannot be freed in that order
is left to the end of the process.
"""

import socket
from contextlib import suppress

import trio

from nexus_trio.lowlevel import close_on_fork

from ._slots import OwnSlots, PeerSlots, Slots

_NAP = 0.002


class IpcLink:
    def __init__(self, stream: trio.SocketStream) -> None:
        # The core may close its stream before the link, which would say too much to the peer.
        self._socket = trio.socket.socket(fileno=stream.socket.detach())
        close_on_fork(self._socket)
        self._own: OwnSlots | None = None
        self._theirs: PeerSlots | None = None
        self._in_thread = trio.Lock()
        self._closing = False

    async def export(self, device: int) -> bytes:
        async with self._in_thread:
            self._check_open()
            self._own = await trio.to_thread.run_sync(OwnSlots, device)
            return self._own.handles

    async def attach(self, handles: bytes, device: int) -> None:
        async with self._in_thread:
            self._check_open()
            self._theirs = await trio.to_thread.run_sync(PeerSlots, handles, device)

    def _check_open(self) -> None:
        if self._closing:
            raise ConnectionError("the link has closed")

    def read(self, slot: int, address: int, size: int, stream: int) -> None:
        assert self._own is not None
        self._own.read(slot, address, size, stream)

    def writable(self) -> bool:
        return not self._closing and self._theirs is not None and self._theirs.writable()

    def write(self, address: int, size: int, stream: int) -> int:
        assert self._theirs is not None
        return self._theirs.write(address, size, stream)

    def release(self, slot: int) -> None:
        if self._theirs is None:
            raise ValueError(f"slot {slot} is not in use")
        self._theirs.release(slot)

    async def aclose(self) -> None:
        self._closing = True
        try:
            async with self._in_thread:
                await _close(self._theirs)
        except BaseException:
            if self._theirs is not None:
                self._socket.detach()  # It stays open for as long as the peer's slots do.
            self._socket.close()
            raise
        with self._socket:
            if self._own is not None:
                with suppress(ConnectionError):
                    self._socket.shutdown(socket.SHUT_WR)
                    await self._socket.recv(1)
                await _close(self._own)


async def _close(slots: Slots | None) -> None:
    if slots is not None:
        while not slots.is_idle():  # noqa: ASYNC110 (A GPU can only be polled.)
            await trio.sleep(_NAP)
        await trio.to_thread.run_sync(slots.close)
