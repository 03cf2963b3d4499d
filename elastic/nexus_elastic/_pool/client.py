"""`open_pool_client`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import trio

from nexus_trio import Client, Config, NexusError, PeerFailed, open_client
from nexus_trio._internal import reach
from nexus_trio.lowlevel import ungrouped

from .executor import Executor, check_retries
from .submitter import Submitter

_PAUSE = 0.1  # Seconds between two questions after the members.


@asynccontextmanager
async def open_pool_client(
    address: str | None = None, config: Config | None = None, *, retries: int = 2
) -> AsyncIterator[Executor]:
    """Submit to a running pool, from a process that has its key and is no member.

    It takes `address` and raises as `nexus_trio.open_client` does, and `retries` is as in
    `open_pool`. It follows the members as they change. With none, tasks raise `PeerFailed`.
    """
    retries = check_retries(retries)
    async with open_client(address, config) as client:
        doubts, doubted = trio.open_memory_channel[None](1)

        def on_doubt() -> None:
            if not doubts.statistics().current_buffer_used:
                doubts.send_nowait(None)

        with ungrouped(deeply=False):
            async with trio.open_nursery() as nursery:
                config, me = client._engine.config, client._engine.me.member
                submitter = Submitter(
                    nursery, config, me, retries, partial(reach, client), on_doubt
                )
                submitter.meet(client.members)
                nursery.start_soon(_follow_members, client, submitter, doubted)
                executor = Executor(submitter)
                try:
                    yield executor
                finally:
                    executor._end("open_pool_client")
                    nursery.cancel_scope.cancel()


async def _follow_members(
    client: Client, submitter: Submitter, doubted: trio.MemoryReceiveChannel[None]
) -> None:
    async for _ in doubted:
        try:
            await client.refresh()
        except NexusError as error:
            if not submitter.seats:
                submitter.fail_all(partial(PeerFailed, f"the pool is gone: {error}", kind="left"))
        else:
            submitter.meet(client.members)
        await trio.sleep(_PAUSE)
