"""Faulty transports that work for as long as both ends send, and both keep up with reading."""

from contextlib import asynccontextmanager

import trio

from nexus_transports.shm import ShmTransport
from nexus_trio._engine.frames import Kind


class _Link:
    polled = False

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class _WaitsItsTurn(_Link):
    """It sends nothing until data has come, as on a stream that the peer has yet to announce."""

    def __init__(self, inner):
        super().__init__(inner)
        self.heard = trio.Event()

    def release(self):
        if self.inner.peek()[0][0] != Kind.HEARTBEAT:  # That would be on another stream.
            self.heard.set()
        self.inner.release()

    def send(self, head, payload):
        return self.heard.is_set() and self.inner.send(head, payload)

    def writable(self):
        return self.heard.is_set() and self.inner.writable()

    async def wait_writable(self):
        await self.heard.wait()
        await self.inner.wait_writable()


class _Starves(_Link):
    """Once it has been full for a while it is never woken, as when no window update is sent."""

    async def wait_writable(self):
        with trio.move_on_after(0.05):
            return await self.inner.wait_writable()
        if self.inner.writable():
            return None
        return await trio.sleep_forever()


class _FaultyAtOneEnd(ShmTransport):
    @asynccontextmanager
    async def open_link(self, stream, *, dialed):
        async with super().open_link(stream, dialed=dialed) as link:
            yield self.fault(link) if dialed == self.at_the_dialer else link


class DialerWaitsItsTurn(_FaultyAtOneEnd):
    fault, at_the_dialer = _WaitsItsTurn, True


class AcceptorWaitsItsTurn(_FaultyAtOneEnd):
    fault, at_the_dialer = _WaitsItsTurn, False


class LateAcceptorStarves(_FaultyAtOneEnd):
    fault, at_the_dialer = _Starves, True


class LateDialerStarves(_FaultyAtOneEnd):
    fault, at_the_dialer = _Starves, False
