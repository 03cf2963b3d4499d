"""Callers without the key keep no rank out, however far away it is."""

from contextlib import suppress

import pytest
import trio
from trio.testing import memory_stream_pair

from nexus_trio import Traits
from nexus_trio._security.auth import Credentials
from nexus_trio._startup.accepting import MAX_HANDSHAKES, serve_authenticated
from support import KEY


class Listener(trio.abc.Listener):
    def __init__(self):
        self._calls, self._backlog = trio.open_memory_channel(1000)

    def dial(self):
        near, far = memory_stream_pair()
        self._calls.send_nowait(far)
        return near

    async def accept(self):
        return await self._backlog.receive()

    async def aclose(self):
        pass


@pytest.mark.parametrize("round_trip", [0.001, 0.5])
async def test_a_rank_gets_in_at_once_past_silent_callers_that_call_again(
    autojump_clock, round_trip
):
    listener, credentials = Listener(), Credentials(KEY, encrypt=False)

    async def stay_silent():
        while True:
            with suppress(trio.BrokenResourceError):
                await listener.dial().receive_some()

    async def wait_for_the_first_answer():
        stream.receive_stream.receive_some_hook = None
        await trio.sleep(round_trip)

    async def hold(channel):
        await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(serve_authenticated, listener, Traits(), credentials, hold)
        for _ in range(MAX_HANDSHAKES + 6):
            nursery.start_soon(stay_silent)
        await trio.sleep(1.2)
        stream = listener.dial()
        stream.receive_stream.receive_some_hook = wait_for_the_first_answer
        await credentials.authenticate(stream, Traits(), dialed=True)
        nursery.cancel_scope.cancel()
