"""Finds the other ranks of a host over a Unix socket. Nothing here touches a GPU."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from nexus_trio import Config, Traits, TransportUnavailable
from nexus_trio._internal import UnixSockets
from nexus_trio.lowlevel import DeviceLink

from . import _driver as driver
from ._link import IpcLink


class CudaIpcTransport(UnixSockets):
    """Moves GPU memory between the ranks of one host, beside another transport's link."""

    api_version = 1
    traits = Traits(same_host=True, device=True)

    def __init__(self, config: Config) -> None:
        if reason := driver.why_unavailable() if sys.platform == "linux" else "it needs Linux":
            raise TransportUnavailable(reason)

    @asynccontextmanager
    async def open_link(
        self, stream: trio.SocketStream, *, dialed: bool
    ) -> AsyncIterator[DeviceLink]:
        """As `Transport` describes it."""
        link = IpcLink(stream)
        try:
            yield link
        finally:
            await link.aclose()
