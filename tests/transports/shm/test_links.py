"""What the links of shm promise beyond `TransportTests`."""

import gc
import itertools
import os
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from nexus_transports.shm import ShmTransport, _memory
from nexus_trio import Config, open_world, run_local
from nexus_trio.lowlevel import MAX_PAYLOAD
from support import until


@asynccontextmanager
async def open_streams(near, far):
    async with (
        far.listen("127.0.0.1") as (address, listener),
        near.connect(address) as dialed,
        await listener.accept() as accepted,
    ):
        yield dialed, accepted


@asynccontextmanager
async def open_links(near, far):
    """Give both ends, and a function that closes the near one."""
    links = {}
    async with (
        open_streams(near, far) as streams,
        AsyncExitStack() as one,
        AsyncExitStack() as other,
    ):

        async def upgrade(stack, transport, dialed):
            opening = transport.open_link(streams[not dialed], dialed=dialed)
            links[dialed] = await stack.enter_async_context(opening)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(upgrade, one, near, True)
            nursery.start_soon(upgrade, other, far, False)
        yield links[True], links[False], one.aclose


async def receive(link):
    while (frame := link.peek()) is None:
        await link.wait_readable()
    head, payload = frame[0], bytes(frame[1])
    link.release()
    return head, payload


async def test_a_shared_slot_lasts_until_its_slowest_reader_has_read_it():
    hub = ShmTransport(Config())
    async with (
        open_links(hub, ShmTransport(Config())) as (to_quick, quick, _),
        open_links(hub, ShmTransport(Config())) as (to_slow, slow, close_to_slow),
    ):
        shared = memoryview(b"s" * MAX_PAYLOAD)
        assert to_quick.send(b"h", shared)
        assert to_slow.send(b"h", shared)
        assert await receive(quick) == (b"h", shared)
        await close_to_slow()
        for index in range(1000):  # More than the pool has slots.
            assert to_quick.send(b"h", memoryview(bytes([index % 100]) * 20_000))
            assert (await receive(quick))[1][-1] == index % 100
        assert await receive(slow) == (b"h", shared)


async def test_a_shuttle_is_written_again_only_by_who_has_released_it():
    one, other = (memoryview(bytes([value]) * MAX_PAYLOAD) for value in (1, 2))
    async with open_links(ShmTransport(Config()), ShmTransport(Config())) as (near, far, _):
        for _ in range(3):
            assert near.send(b"h", one)
            lent = far.peek()[1]
            for link in (near, far, far, far):
                assert link.send(b"h", other)
            assert lent == one
            far.release()
            for link in (far, near, near, near):
                assert await receive(link) == (b"h", other)


async def test_a_reader_and_a_writer_that_sleep_on_one_bell_both_wake():
    frame = b"h", memoryview(bytes(MAX_PAYLOAD))

    async def write_one_more(link):
        while not link.send(*frame):
            await link.wait_writable()

    async with open_links(ShmTransport(Config()), ShmTransport(Config())) as (near, far, _):
        for sleepers in itertools.permutations([receive, write_one_more]):
            while near.send(*frame):
                pass
            async with trio.open_nursery() as nursery:
                for sleeper in sleepers:
                    nursery.start_soon(sleeper, near)
                    await wait_all_tasks_blocked()
                assert far.send(b"h", memoryview(b"data"))
                await until(lambda: len(nursery.child_tasks) == 1)
                for _ in range(3):  # The first to be read may be shuttles, which free no slot.
                    await receive(far)


async def test_a_shm_link_keeps_one_descriptor_and_leaves_nothing_mapped():
    me, hub, spoke = psutil.Process(), ShmTransport(Config()), ShmTransport(Config())

    def count():
        gc.collect()
        return me.num_fds(), Path("/proc/self/maps").read_text().count("memfd:nexus-trio")

    async with open_links(hub, spoke):  # It makes the pools, which all links share.
        descriptors, mappings = count()
        async with open_links(hub, spoke):
            assert count() == (descriptors + 3, mappings + 4)  # With the listener, for both ends.
        assert count() == (descriptors, mappings)


@pytest.mark.parametrize("lacking", ["Python", "libc too"])
async def test_shm_needs_no_memfd_create(monkeypatch, lacking):
    async def main(comm):
        assert await comm.sendrecv(bytes(MAX_PAYLOAD), 1 - comm.rank, 1 - comm.rank)
        return comm.stats()[1 - comm.rank].transport

    monkeypatch.delattr(os, "memfd_create", raising=False)
    if lacking == "libc too":
        libc = SimpleNamespace(mmap=_memory._libc.mmap, syscall=_memory._libc.syscall)
        monkeypatch.setattr(_memory, "_libc", libc)
    assert await run_local(2, main) == ["shm", "shm"]


@pytest.mark.parametrize("without_c", [[0], [1], [0, 1, 2]])
def test_ranks_without_the_rings_use_a_plain_stream_and_say_so_once(processes, c_module, without_c):
    def main(without_c):
        from nexus_transports.shm import _transport
        from support.every_collective import check

        async def run():
            async with open_world() as comm:
                assert {peer.transport for peer in comm.stats().values()} == {"shm"}
                await check(comm)

        _transport._HAS_RINGS = int(os.environ["NEXUS_TRIO_RANK"]) not in without_c
        trio.run(run)

    c_module("nexus_transports.shm._rings")
    assert processes.check(3, main, without_c).stderr.count("without a C comp") == len(without_c)
