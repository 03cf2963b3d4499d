"""Connects launchers that are not in one world: one was restarted, or their connection has closed.

The launchers' world takes nobody back. So a launcher that is out of touch with host 0 keeps a
*line* to the ranks' rendezvous there, and calls again whenever that is lost. Host 0 passes news on.

    launcher                    host 0
      Inquiry           ->
                        <-      Heard, once the job has an elastic world
      News              <->

An inquiry that names a process is answered with its `Standing`, and that is all.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import msgspec
import trio

from .._channel import CHANNEL_ERRORS, Channel
from .._config.settings import Config
from .._errors import NexusError
from .._security.auth import Credentials
from .._startup.callers import Callers
from .._startup.client import GRACE, RendezvousClient
from .._startup.messages import Heard, Inquiry
from .._ungrouped import ungrouped
from .._witness import Exited, VotedOut
from .exits import Standing

_PAUSE = 0.1


class Rejoined(msgspec.Struct, frozen=True, tag=True):
    """A restarted launcher has filled these slots again."""

    slots: list[int]


News = Exited | VotedOut | Rejoined


class Lines:
    """`config` has the ranks' rendezvous, job and key. Every line opens with `greeting`."""

    def __init__(
        self, config: Config, greeting: Rejoined | None = None, *, is_guest: bool = False
    ) -> None:
        self._is_guest = is_guest
        self._config = config
        self._greeting = greeting
        self._open: dict[Channel, trio.StrictFIFOLock] = {}

    async def send(self, news: News) -> None:
        for channel, lock in list(self._open.items()):
            with suppress(*CHANNEL_ERRORS):
                async with lock:
                    await channel.send(news)

    async def converse(self, channel: Channel, note: Callable[[News], Awaitable[None]]) -> None:
        if self._greeting is not None:
            await channel.send(self._greeting)
        self._open[channel] = trio.StrictFIFOLock()
        try:
            while True:
                await note(await channel.receive(News))
        finally:
            del self._open[channel]

    async def keep_calling(self, on_answer: Callable[[Channel], Awaitable[None]]) -> None:
        while True:
            with suppress(NexusError, *CHANNEL_ERRORS):
                async with self._call(Inquiry(is_guest=self._is_guest)) as channel:
                    await channel.receive(Heard)
                    await on_answer(channel)
            await trio.sleep(_PAUSE)

    async def standing(self, host: str, pid: int) -> Standing:
        standing = Standing()
        with trio.move_on_after(GRACE), suppress(NexusError, *CHANNEL_ERRORS):
            async with self._call(Inquiry((host, pid))) as channel:
                standing = await channel.receive(Standing)
        return standing

    @asynccontextmanager
    async def _call(self, inquiry: Inquiry) -> AsyncIterator[Channel]:
        config = self._config
        assert config.key is not None
        credentials = Credentials(config.key, config.job, config.encrypt)
        with ungrouped():
            async with trio.open_nursery() as nursery:
                client = RendezvousClient(
                    nursery, config, credentials, "a launcher", None, Callers()
                )
                channel = await client.arrive()
                await channel.send(inquiry)
                yield channel
                client.end()
