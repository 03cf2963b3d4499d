"""Past a limit the refusal is clear, and the job goes on. No peer's text can steer a terminal."""

import logging
import traceback
import unicodedata
from contextlib import asynccontextmanager
from functools import partial

import msgspec
import numpy as np
import pytest
import trio
from trio.testing import memory_stream_pair, wait_all_tasks_blocked

from nexus_collectives import all_reduce, barrier, broadcast_value
from nexus_trio import Config, NexusError, RemoteError, Traits, call, open_world, run_local, serve
from nexus_trio._arrays import values
from nexus_trio._channel import MAX_CONTROL_MESSAGE, Channel
from nexus_trio._engine.messages import exchange
from nexus_trio._errors import ProtocolError
from nexus_trio._security.auth import Credentials
from nexus_trio._site import SITE, Site
from nexus_trio._startup import accepting
from nexus_trio._startup.accepting import (
    HANDSHAKE_TIME,
    MAX_HANDSHAKES,
    MAX_WARNINGS,
    serve_authenticated,
)
from nexus_trio._startup.messages import Chosen
from nexus_trio.lowlevel import decode_value, printable, split_address
from support import KEY, until

CREDENTIALS = Credentials(KEY, encrypt=False)
ESCAPES = "\x1b]0;title\x07\x9b2J\r\u202e"


async def join(address, rank, **settings):
    config = Config(rendezvous=address, size=2, rank=rank, key=KEY, **settings)
    async with open_world(config) as comm:
        assert await all_reduce(comm, 1) == 2


# Control messages


async def test_a_control_message_may_fill_the_limit_and_no_more():
    sender, receiver = map(Channel, memory_stream_pair())
    overhead = len(msgspec.msgpack.encode(Chosen("x" * 2**20))) - 2**20
    await sender.send(largest := Chosen("x" * (MAX_CONTROL_MESSAGE - overhead)))
    assert await receiver.receive(Chosen) == largest
    await sender.send(Chosen(largest.transport + "x"))
    with pytest.raises(ProtocolError, match="4194305 bytes is over the limit of 4194304"):
        await receiver.receive(Chosen)


async def test_a_control_message_over_the_limit_is_refused_by_its_length(free_address, caplog):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(join, free_address, 0)
        await wait_all_tasks_blocked()
        async with await trio.open_tcp_stream(*split_address(free_address)) as stream:
            await CREDENTIALS.authenticate(stream, Traits(), dialed=True)
            await stream.send_all(b"\xff" * 4)
            assert await stream.receive_some() == b""
        await join(free_address, 1)
    assert "refused a connection from 127.0.0.1: a control message of 4294967295" in caplog.text


# Nesting


WRAPPERS = {
    "list": lambda value: [value],
    "tuple": lambda value: (value,),
    "dict": lambda value: {"key": value},
    "dict with a tuple for a key": lambda value: {(): 0, 1: value} if value else {1: value},
}


def nested(wrap, levels):
    value = 0
    for _ in range(levels):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
async def test_100_levels_pass_everywhere_and_the_sender_refuses_many_more(wrap):
    value = nested(wrap, 100)

    async def main(comm):
        async with serve(comm, {"echo": lambda value: value}):
            other = 1 - comm.rank
            with pytest.raises(ValueError, match="at most 100 deep"):
                await comm.send(nested(wrap, 102), other)
            assert await comm.sendrecv(value, other, other) == value
            assert await call(comm, other, "echo", value) == value
            assert await broadcast_value(comm, value) == value

    await run_local(2, main)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
async def test_the_receiver_refuses_what_nests_too_deep_and_takes_the_next(wrap, monkeypatch):
    def lax_pack(value):
        with monkeypatch.context() as patch:
            patch.setattr(values, "MAX_NESTING", 200)
            return values.pack(value)

    monkeypatch.setattr(exchange, "pack", lax_pack)

    async def main(comm):
        if comm.rank == 0:
            await comm.send(nested(wrap, 102), 1)
            await comm.send("the next", 1)
        else:
            with pytest.raises(NexusError, match=r"recv from rank 0 .* at most 100 deep"):
                await comm.recv(0)
            assert await comm.recv(0) == "the next"

    await run_local(2, main)


def test_a_million_levels_do_not_exhaust_the_stack():
    encoded = np.frombuffer(b"\x91" * 1_000_000 + b"\0" + bytes(8), np.uint8)
    with pytest.raises(NexusError, match="at most 100 deep"):
        decode_value(encoded)


# Handshakes


@pytest.fixture(autouse=True)
def _plenty_of_descriptors(monkeypatch):
    """So that the limit on handshakes does not depend on this host's `ulimit -n`."""
    monkeypatch.setattr(accepting, "count_free", lambda: 65_000)


class Door(trio.abc.Listener):
    """A listener on memory streams, so that a test can hold many and keep the time."""

    def __init__(self):
        self._knocks, self._arrivals = trio.open_memory_channel(float("inf"))

    def knock(self):
        near, far = memory_stream_pair()
        self._knocks.send_nowait(far)
        return near

    async def accept(self):
        return await self._arrivals.receive()

    async def aclose(self):
        pass


@asynccontextmanager
async def open_door(ranks=0):
    async def echo(channel):
        await channel.send(await channel.receive(Chosen))

    door = Door()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(
            partial(serve_authenticated, ranks=ranks), door, Traits(), CREDENTIALS, echo
        )
        yield door
        nursery.cancel_scope.cancel()


async def enter(stream, *, before=0, after=0):
    await trio.sleep(before)
    channel = await CREDENTIALS.authenticate(stream, Traits(), dialed=True)
    await trio.sleep(after)
    await channel.send(Chosen("hello"))
    assert await channel.receive(Chosen) == Chosen("hello")


async def test_a_handshake_has_30_s_and_what_follows_has_no_limit(autojump_clock, caplog):
    async with open_door() as door:
        await enter(door.knock(), before=HANDSHAKE_TIME - 1, after=100)
        start, dribbler = trio.current_time(), door.knock()
        for byte in b"nexus":
            await dribbler.send_all(bytes([byte]))
            await trio.sleep(5)
        assert await dribbler.receive_some() == b""
        assert trio.current_time() - start == 30
    assert caplog.messages == ["refused a connection: no handshake within 30 s"]


async def test_strangers_who_fill_the_door_give_way_to_a_rank(autojump_clock, caplog):
    async with open_door() as door:
        strangers = [door.knock() for _ in range(MAX_HANDSHAKES + 1000)]
        await enter(door.knock())
        assert 1 <= trio.current_time() <= 3  # A second of patience, and then 512 drops in each.
        with trio.move_on_after(1):
            for index, stream in enumerate(strangers):  # noqa: B007
                await stream.receive_some()
        assert index == 1001  # So many were dropped.
    assert caplog.messages == ["too many handshakes are in progress: dropping the oldest"]


async def test_more_ranks_than_the_limit_may_call_at_once(autojump_clock, caplog):
    async with open_door() as door, trio.open_nursery() as nursery:
        for index in range(MAX_HANDSHAKES + 100):  # The first to call are the last to speak.
            stream, delay = door.knock(), max(MAX_HANDSHAKES - index, 0) / 100
            nursery.start_soon(lambda s, d: enter(s, before=d), stream, delay)
    assert not caplog.messages


async def test_no_rank_is_dropped_however_slow_they_all_are(autojump_clock, caplog):
    async with open_door(ranks := 2 * MAX_HANDSHAKES) as door, trio.open_nursery() as nursery:
        for _ in range(ranks):
            nursery.start_soon(partial(enter, before=10), door.knock())
    assert not caplog.messages


async def test_strangers_cannot_fill_the_log(caplog):
    async with open_door() as door:
        for version in range(1000, 1100):
            await door.knock().send_all(b"nexus-trio" + version.to_bytes(2, "little") + b"more")
        await enter(door.knock())
    assert len(caplog.messages) == MAX_WARNINGS


# A peer's text


def is_harmless(text):
    return not set(text) & set(ESCAPES) - set("]0;title2J")


def test_printable_spells_out_every_control_character_and_nothing_that_can_be_read():
    everything = "".join(map(chr, range(0x3000))) + "\udc9b"
    for each in set(printable(everything)) - {"\t", "\n"}:
        assert unicodedata.category(each) not in ("Cc", "Cs", "Zl", "Zp")
        assert unicodedata.bidirectional(each) not in ("LRE", "RLE", "LRO", "RLO", "LRI", "RLI")
    assert printable("naïve 例\t\n\x1b[0m") == "naïve 例\t\n\\x1b[0m"


def test_no_log_line_has_an_escape_nor_has_its_traceback(caplog):
    logging.getLogger("nexus_trio").warning("%s", ESCAPES, exc_info=ValueError(ESCAPES))
    assert is_harmless(caplog.text)
    assert caplog.text.count(printable(ESCAPES)) == 2


@pytest.mark.parametrize("how", ["raises", "handler", "signature", "abort", "topology"])
async def test_no_error_has_a_peers_escapes_nor_has_its_cause(free_address, how, caplog):
    class Named(Site):
        host = ESCAPES

    def fail():
        raise ValueError(ESCAPES)

    async def misbehave(comm):
        if how == "raises":
            fail()
        async with serve(comm, {"fail": fail}), comm.open_call(0) as collective:
            if how == "abort":
                fail()
            await collective.begin("barrier()" if how == "handler" else ESCAPES)
            await collective.recv(0, np.empty(99))

    async def run_peer():
        SITE.set(Named())
        config = Config(rendezvous=free_address, size=2, rank=1, key=KEY)
        if how == "topology":
            object.__setattr__(config, "topology", ESCAPES)
        with pytest.raises((ValueError, NexusError)):
            async with open_world(config) as comm:
                await misbehave(comm)

    config = Config(rendezvous=free_address, size=2, rank=0, key=KEY)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_peer)
        if how == "topology":
            nursery.start_soon(join, free_address, 0)
            await until(lambda: caplog.text)
            await join(free_address, 1)
            shown = caplog.text
        else:
            with pytest.raises(
                RemoteError if how in ("raises", "handler") else NexusError
            ) as caught:
                async with open_world(config) as comm:
                    await (call(comm, 1, "fail") if how == "handler" else barrier(comm))
            shown = "".join(traceback.format_exception(caught.value))
    assert is_harmless(shown)
    assert shown.count(printable(ESCAPES)) >= 2  # The host's name, and the text.
