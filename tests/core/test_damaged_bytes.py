"""Every parser of ours meets truncated and corrupted bytes with a clean error, in bounded time and
memory. Lanes and the fabric have such tests of their own, under transports/."""

import itertools
import random
import tracemalloc
from contextlib import contextmanager, suppress

import msgspec
import numpy as np
import pytest
import trio
from trio.testing import MockClock, memory_stream_pair

from nexus_collectives import all_gather, all_gather_values, all_reduce, broadcast
from nexus_collectives._layout import Layout
from nexus_trio import (
    AuthError,
    CollectiveMismatch,
    Config,
    NexusError,
    RemoteError,
    Traits,
    call,
    open_world,
    serve,
)
from nexus_trio._channel import CHANNEL_ERRORS, Channel
from nexus_trio._engine.causes import Cause
from nexus_trio._engine.connection import CloseNotice
from nexus_trio._engine.links.driver import LinkDriver
from nexus_trio._engine.links.streams import LoopLink
from nexus_trio._errors import ProtocolError
from nexus_trio._security.auth import Credentials
from nexus_trio._security.records import EncryptedLink
from nexus_trio._startup import messages
from nexus_trio.lowlevel import MAX_HEAD, MAX_PAYLOAD, Framer, decode_value, encode_value
from nexus_trio.testing import open_simulation
from support import KEY, MiB
from support.damage import damage, variants
from support.lazy import torch
from support.tcp_relay import splice

FRAMES = [(b"", b""), (b"head", b"payload"), (b"h" * 70, b""), (b"last", b"p" * 100)]


@contextmanager
def memory_below(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def stream_of(data):
    """A stream that gives `data`, and ends."""
    incoming = trio.testing.MemoryReceiveStream()
    incoming.put_data(data)
    incoming.put_eof()
    return trio.StapledStream(trio.testing.MemorySendStream(), incoming)


def drain(link, frames):
    while (frame := link.peek()) is not None:
        assert len(frame[0]) <= MAX_HEAD and len(frame[1]) <= MAX_PAYLOAD
        frames.append((frame[0], bytes(frame[1])))
        assert len(frames) < 1000
        link.release()


# Each parser by itself


def test_framing():
    sound = b"".join(Framer.prefix(head, payload) + payload for head, payload in FRAMES)
    refused = 0
    with memory_below(2 * MiB):
        for data in variants(sound):
            framer, frames = Framer(), []
            try:
                for start in range(0, len(data), 61):
                    piece = data[start : start + 61]
                    framer.space()[: len(piece)] = piece
                    framer.fill(len(piece))
                    drain(framer, frames)
            except ProtocolError:
                refused += 1
            if sound.startswith(data):
                assert frames == FRAMES[: len(frames)] != FRAMES
    assert refused > 100


def test_values():
    value = {
        "arrays": [np.arange(3.0), np.zeros((2, 0), ">i2"), np.float32(1)],
        (1, 2): (None, True, -1.5, "text", b"bytes", 2j, 2**70, {"nested": [[{}]]}),
    }
    torch.zeros(1)  # Damage can make a tensor, and the import is not what is measured.
    refused = 0
    with memory_below(4 * MiB):
        for data in variants(encode_value(value).tobytes(), 5000):
            try:
                decode_value(np.frombuffer(bytearray(data), np.uint8))
            except NexusError:
                refused += 1
    assert refused > 1000


def test_the_layouts_of_collectives():
    sound = Layout.of(array := np.zeros((2, 3)), array).encode().tobytes()
    refused = 0
    with memory_below(4 * MiB):
        for start in variants(sound[:40]):
            try:
                layout = Layout.decode(np.frombuffer((start + sound[40:] * 2)[: len(sound)], "B"))
            except NexusError:
                refused += 1
            else:
                assert layout.dtype.kind in "biufc" and min(layout.shape, default=0) >= 0
    assert refused > 100


INFO = messages.RankInfo(
    0, 1, "host", 7, "machine", 9, 1.0, "ring", False, b"t", {"tcp": ["a:1"]}, 0
)
CONTROL_MESSAGES = [
    messages.Roster(0, [INFO]),
    messages.Hello(INFO, True),
    messages.Refusal("exited", "text", [1]),
    messages.Answer("welcome"),
    CloseNotice(Cause("raised", (1,), "text")),
]


@pytest.mark.parametrize("message", CONTROL_MESSAGES, ids=lambda each: type(each).__name__)
async def test_control_messages(message):
    await Channel(recorder := stream_of(b"")).send(message)
    sound, refused = bytes(recorder.send_stream.get_data_nowait()), 0
    with memory_below(4 * MiB):
        for data in variants(sound, 500):
            try:
                await Channel(stream_of(data)).receive(type(message))
            except (EOFError, ProtocolError) as error:
                assert "\x1b" not in str(error)
                refused += 1
    assert refused > len(sound) + 100


@pytest.mark.parametrize("direction", ["onward", "back"])
async def test_the_handshake_with_its_tls(direction, autojump_clock):
    credentials, dice = Credentials(KEY), random.Random(0)

    async def run(stream, dialed):
        with trio.move_on_after(1), suppress(AuthError, *CHANNEL_ERRORS):
            channel = await credentials.authenticate(stream, Traits(), dialed=dialed)
            await channel.stream.send_all(b"sound")
            received.append(await channel.stream.receive_some())
        await stream.aclose()

    def change(data):
        return damage(data, dice) if next(count) == attempt % 5 else data

    failures = 0
    for attempt in range(60):  # noqa: B007
        (near, front), (back, far) = memory_stream_pair(), memory_stream_pair()
        received, count = [], itertools.count()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run, near, True)
            nursery.start_soon(run, far, False)
            await splice(front, back, **{direction: change})
        assert set(received) <= {b"sound", b""}
        failures += received != [b"sound"] * 2
    assert failures > 40


def test_an_encrypted_link():
    secrets = b"o" * 32, b"b" * 32
    sender, records = EncryptedLink(wire := LoopLink(), *secrets), []
    for head, payload in FRAMES:
        assert sender.send(head, memoryview(payload))
    drain(wire, records)
    sound = b"".join(Framer.prefix(sizes, record) + record for sizes, record in records)
    refused = 0
    with memory_below(8 * MiB):
        for data in variants(sound):
            framer, frames = Framer(), []
            framer.polled = False
            framer.space()[: len(data)] = data
            try:
                framer.fill(len(data))
                drain(EncryptedLink(framer, *secrets[::-1]), frames)
            except (EOFError, ProtocolError):
                refused += 1
            assert frames == FRAMES[: len(frames)]
    assert refused > 800  # The others are cut short, or damaged only in their padding.


# Whole jobs, in which one thing that a rank sends is damaged


async def job():
    config = Config(topology="k_regular:2", max_unread=1024, timeout=5)
    # A message with a changed tag is one that never comes.
    with trio.move_on_after(20):
        async with open_world(config) as comm, serve(comm, {"length": len}):
            other = (comm.rank + 2) % 4  # It is behind a relay.
            right, left = (comm.rank + 1) % 4, (comm.rank - 1) % 4
            await comm.sendrecv({"small": np.arange(2)}, right, left)
            await comm.sendrecv([np.zeros(200)], other, other)
            await all_reduce(comm, np.ones(3))
            await all_gather(comm, np.ones(comm.rank))
            await all_gather_values(comm, {"rank": comm.rank})
            with suppress(RemoteError):
                await call(comm, right, "length", 7)
            with suppress(CollectiveMismatch):
                await broadcast(comm, np.ones(comm.rank))
            if comm.rank == 3:
                raise NexusError("the end")


async def outcomes_of_job(seed):
    async with open_simulation(seed=seed) as simulation:
        return await simulation.run(4, job)


def damage_one_in_each_run(install, seeds=range(30)):
    """`install` is given a function that it must apply to each thing of a kind that is sent."""
    count = 0

    def change(data):
        nonlocal count
        count += 1
        return damage(data, dice) if count == victim else data

    install(change)
    victim = None
    sound = trio.run(outcomes_of_job, 0, clock=MockClock())
    assert all("the end" in str(each) for each in sound)
    total, harmed = count, 0
    for seed in seeds:
        dice, count = random.Random(seed), 0
        victim = dice.randrange(total) + 1
        outcomes = trio.run(outcomes_of_job, seed, clock=MockClock())
        for each in outcomes:
            # A size that is within the limits may be more than there is memory for.
            clean = isinstance(each, NexusError | MemoryError | None) or "sent a chunk" in str(each)
            assert clean and "\x1b" not in str(each), (seed, each)
        harmed += not all("the end" in str(each) for each in outcomes)
    assert harmed > len(seeds) / 5


def test_the_messages_of_start_up_and_of_lifelines(monkeypatch):
    def install(change):
        async def send(channel, message):
            encoded = change(msgspec.msgpack.encode(message))
            await channel.stream.send_all(len(encoded).to_bytes(4, "little") + encoded)

        monkeypatch.setattr(Channel, "send", send)

    damage_one_in_each_run(install)


@pytest.mark.parametrize("part", ["head", "payload"])
def test_the_frames_of_the_engine(monkeypatch, part):
    def install(change):
        def try_send(driver, head, payload, real=LinkDriver.try_send):
            if part == "head":
                head = change(head)[:MAX_HEAD]
            elif payload:
                payload = memoryview(change(bytes(payload)))
            return real(driver, head, payload)

        monkeypatch.setattr(LinkDriver, "try_send", try_send)

    damage_one_in_each_run(install)
