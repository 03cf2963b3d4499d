"""How transports are found and chosen, and what happens when one misbehaves."""

import subprocess
import sys
from contextlib import asynccontextmanager

import numpy as np
import pytest
import trio

from nexus_collectives import all_reduce, barrier
from nexus_trio import Config, ConfigError, PeerFailed, TransportUnavailable, open_world, run_local
from nexus_trio._engine import frames
from nexus_trio.lowlevel import Framer
from support import KEY
from support.transports import UnixTransport


async def transport_used(comm):
    assert (await all_reduce(comm, np.ones(10_000)) == comm.size).all()
    return comm.stats()[1 - comm.rank].transport


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(package, entry):
        info = tmp_path / f"{package}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[nexus_trio.transports]\n{entry}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_importing_the_core_imports_no_plugin_and_nothing_heavy():
    code = "import sys, nexus_trio; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"nexus_transports", "nexus_collectives", "torch", "ml_dtypes", "click"} & {*modules}


async def test_a_plugin_is_found_through_its_entry_point(install):
    install("unix", "unix = support.transports:UnixTransport")
    assert await run_local(2, transport_used, config=Config(transports="unix,tcp")) == ["unix"] * 2


async def test_a_broken_plugin_is_skipped_unless_it_was_named(install):
    install("broken", "cuda_ipc = no_such_module:Transport")
    assert await run_local(2, transport_used) == ["shm"] * 2
    with pytest.raises(TransportUnavailable, match=r"'cuda_ipc'.*no_such_module"):
        await run_local(2, transport_used, config=Config(transports="cuda_ipc,tcp"))


async def test_a_name_that_is_claimed_twice_is_not_silently_replaced(install):
    install("rival", "shm = support.transports:UnixTransport")
    with pytest.raises(TransportUnavailable, match="claim that name"):
        await run_local(2, transport_used, config=Config(transports="shm"))


class TooNew(UnixTransport):
    api_version = 2


class NoHardware(UnixTransport):
    def __init__(self, config):
        raise TransportUnavailable("no card is fitted")


class Deaf(UnixTransport):
    def listen(self, host):
        raise OSError("it cannot listen")


class Unreachable(UnixTransport):
    def connect(self, address):
        raise OSError("no route")


class Hanging(UnixTransport):
    @asynccontextmanager
    async def connect(self, address):
        await trio.sleep_forever()
        yield


class HalfOpen(UnixTransport):
    @asynccontextmanager
    async def open_link(self, stream, *, dialed):
        if not dialed:
            raise MemoryError
        await stream.receive_some()
        raise OSError("the peer gave up")
        yield


@pytest.mark.parametrize(
    ("plugin", "text"),
    [
        (TooNew, "api_version is 2"),
        (NoHardware, "no card is fitted"),
        (Deaf, "it cannot listen"),
        (Unreachable, r"no transport connects rank \d .* to rank \d .*no route"),
    ],
)
async def test_a_transport_that_cannot_work_is_an_error_with_its_reason(plugin, text):
    with pytest.raises(TransportUnavailable, match=text):
        await run_local(3, barrier, config=Config(transports=[plugin]))


@pytest.mark.parametrize("plugin", [Unreachable, Hanging, HalfOpen])
async def test_a_pair_uses_the_first_transport_that_works(plugin):
    config = Config(transports=[plugin, "tcp", "shm"], unreachable_timeout=1)
    assert await run_local(2, transport_used, config=config) == ["tcp"] * 2


async def test_each_pair_chooses_for_itself(free_address):
    used = {}

    async def run(rank, transports):
        config = Config(rendezvous=free_address, size=3, rank=rank, key=KEY, transports=transports)
        async with open_world(config) as comm:
            assert (await all_reduce(comm, np.ones(10**6)) == 3).all()
            used[rank] = [peer.transport for peer in comm.stats().values()]

    async with trio.open_nursery() as nursery:
        for rank, transports in enumerate(["shm,tcp", "tcp", "shm,tcp"]):
            nursery.start_soon(run, rank, transports)
    assert used == {0: ["tcp", "shm"], 1: ["tcp", "tcp"], 2: ["shm", "tcp"]}


def frame(head, payload=b""):
    return Framer.prefix(head, memoryview(payload)) + payload


def beginning(kind, size):
    return frame(frames.head(kind) + frames.OUTLINE.pack(size, 0, bytes(16)))


@pytest.mark.parametrize(
    ("garbage", "text"),
    [
        (b"\xff" * 64, "over the limit"),
        (frame(b"short"), "no known kind"),
        (frame(frames.head(frames.Kind.BODY), b"x"), "belongs to no message"),
        (beginning(frames.Kind.MESSAGE, 2**30), "without credit"),
        (beginning(frames.Kind.OFFER, 2**60), "over the limit"),
        (frame(frames.head(frames.Kind.ABORT), b"\xc1"), "DecodeError"),
    ],
)
async def test_a_peer_that_sends_garbage_has_failed(garbage, text):
    dialed = []

    class Tapped(UnixTransport):
        @asynccontextmanager
        async def connect(self, address):
            async with super().connect(address) as stream:
                dialed.append(stream)
                yield stream

    async def main(comm):
        if comm.rank == 1:
            await dialed[1].socket.send(garbage)  # The first is the lifeline.
        await comm.recv(1 - comm.rank, tag=9)

    with pytest.raises(PeerFailed, match=f"rank 1 .* is unreachable.*{text}"):
        await run_local(2, main, config=Config(transports=[Tapped]))


async def test_two_classes_with_one_name_are_refused():
    twin = type("UnixTransport", (UnixTransport,), {})
    with pytest.raises(ConfigError, match="two of the transports are called 'UnixTransport'"):
        await run_local(2, barrier, config=Config(transports=[UnixTransport, twin]))


async def test_a_plugins_clean_up_runs_to_its_end_and_its_errors_harm_nothing():
    cleaned = []

    class Untidy(UnixTransport):
        @asynccontextmanager
        async def wrap(self, opening, name):
            async with opening as opened:
                yield opened
            await trio.sleep(0.01)
            cleaned.append(name)
            raise OSError("it could not clean up")

        def listen(self, host):
            return self.wrap(super().listen(host), "listen")

        def connect(self, address):
            return self.wrap(super().connect(address), "connect")

    config = Config(transports=[Untidy])
    assert await run_local(2, transport_used, config=config) == ["Untidy"] * 2
    assert sorted(cleaned) == ["connect", "connect", "listen", "listen"]


async def test_a_plugin_whose_task_crashes_fails_only_that_peer():
    crash = trio.Event()

    async def crash_later():
        await crash.wait()
        raise trio.BrokenResourceError

    class Fragile(UnixTransport):
        @asynccontextmanager
        async def connect(self, address):
            async with super().connect(address) as stream, trio.open_nursery() as nursery:
                nursery.start_soon(crash_later)
                yield stream

    async def main(comm):
        await barrier(comm)
        await trio.testing.wait_all_tasks_blocked()
        crash.set()
        with pytest.raises(PeerFailed):
            await comm.recv(1 - comm.rank)

    await run_local(2, main, config=Config(transports=[Fragile]), on_failure="manual")
