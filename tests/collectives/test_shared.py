"""`shared_zeros`: arrays that peers on `shm` read where they lie."""

import gc
import mmap
import os
import signal

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import nexus_collectives as nc
from nexus_collectives import all_reduce
from nexus_trio import CollectiveAborted, open_world, run_local, shared_zeros
from nexus_trio._engine.collectives.call import CollectiveCall
from nexus_trio._engine.collectives.calls import WINDOW_STEP
from nexus_trio._internal import NOTHING, Recv, Region, Schedule, Send, is_shared, run_schedule
from support import MiB, until
from support.transports import config_for


@pytest.fixture
def rings(c_module):
    return c_module("nexus_transports.shm._rings")


def pages_in_use(comm):
    """Of this rank's pool, in bytes."""
    return os.fstat(comm.others[0].driver._link._pool.descriptor).st_blocks * 512


async def test_it_is_an_ordinary_array_on_every_transport(config, transport, c_module):
    async def main(comm):
        x = shared_zeros(comm, (3, 100_000), "f4")
        assert type(x) is np.ndarray and (x.shape, x.dtype, x.any()) == ((3, 100_000), "f4", False)
        assert x.flags.writeable and x.flags.c_contiguous
        assert is_shared(x) == is_shared(np.from_dlpack(x[1, 5:])) == (transport == "shm")
        x += comm.rank
        assert (await all_reduce(comm, x) == 3).all()
        assert shared_zeros(comm, ()).shape == () and shared_zeros(comm, 0).dtype == float

    c_module("nexus_transports.shm._rings")
    await run_local(3, main, config=config)


async def test_wrong_arguments_are_refused_as_by_numpy():
    async def main(comm):
        for arguments, error in [
            ((comm, -1), ValueError),
            ((comm, 1.5), TypeError),
            ((comm, 3, object), TypeError),
            ((comm, 3, "no dtype"), TypeError),
            (((3, 4), 3), TypeError),
            ((comm, 2**59, "u1"), MemoryError),
        ]:
            with pytest.raises(error):
                shared_zeros(*arguments)

    await run_local(2, main)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_collectives_on_it_are_right_and_copy_nothing_to_the_pool(processes, rings, size):
    async def main():
        import nexus_collectives as nc

        async with open_world() as comm:
            pool, ranks = comm.others[0].driver._link._pool, np.arange(comm.size)
            x, ramp = shared_zeros(comm, 3_000_000, "f4"), np.arange(3_000_000) % 1001
            x[...] = 1
            before = os.fstat(pool.descriptor).st_blocks
            for turn in range(5):
                x[...] = ramp + comm.rank + turn
                await all_reduce(comm, x)
                assert (x == (ramp + turn) * comm.size + ranks.sum()).all()
                x[...] = ramp + comm.rank
                await nc.broadcast(comm, x, turn % comm.size)
                assert (x == ramp + turn % comm.size).all()
            # The interpreter copies the chunk of a step that it takes, to one of a link's slots.
            assert (os.fstat(pool.descriptor).st_blocks - before) * 512 <= comm.size * 2 * MiB
            mixed = x if comm.rank else x.copy()
            mixed[...] = ramp
            assert (await all_reduce(comm, mixed) == ramp * comm.size).all()

    processes.check(size, main)


@pytest.mark.parametrize("reader_is", ["in its call", "late"])
async def test_what_a_cancelled_rank_writes_next_never_reaches_a_result(
    rings, monkeypatch, reader_is
):
    """The root has lent its array and is cancelled, and its peer reads the loan only after that."""
    revoked, revoke = [], CollectiveCall._revoke_loans
    monkeypatch.setattr(
        CollectiveCall, "_revoke_loans", lambda call: revoked.append(call.rank) or revoke(call)
    )
    overwritten, drivers = trio.Event(), {}

    async def main(comm):
        x = shared_zeros(comm, 100_000, "f4")
        driver = drivers[comm.rank] = comm.others[0].driver
        await nc.barrier(comm)
        if comm.rank == 0:
            await until(lambda: 1 in drivers and drivers[1]._lent)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(nc.broadcast, comm, x)
                await until(lambda: driver.backlog)
                nursery.cancel_scope.cancel()
            x[...] = 666
            overwritten.set()
        else:
            driver._lent = True  # Nothing reads the link.
            await overwritten.wait()
            driver._lent = False
            if reader_is == "late":
                driver.step()  # As the reader would, it puts the chunk aside.
            driver.resume_reader()
            with pytest.raises(CollectiveAborted, match="it was cancelled"):
                await nc.broadcast(comm, x)
        x[...] = 1
        assert (await all_reduce(comm, x) == 2).all()

    await run_local(2, main)
    assert revoked[0] == 0


def test_survivors_get_their_own_sums_while_ranks_die(processes, rings):
    async def main():
        import threading

        from nexus_elastic import open_elastic_world

        async def add(comm):
            x[...] = ramp + turn
            await all_reduce(comm, x)
            assert (x == (ramp + turn) * comm.size).all()
            x[...] = -1

        async with open_elastic_world() as world:
            x, ramp = shared_zeros(world.comm, 500_000, "f4"), np.arange(500_000) % 1001
            if (rank := world.comm.rank) % 2:
                threading.Timer(0.05 * rank, os.kill, (os.getpid(), signal.SIGKILL)).start()
            turn = 0
            while world.comm.size > 2:
                await world.step(add)
                turn += 1
            await world.step(add)
            print("done")

    assert processes.check(4, main, options=["--min", "2"]).stdout.count("done") == 2


async def test_its_memory_goes_back_with_its_last_view_and_is_zeros_again(rings):
    async def main(comm):
        before = pages_in_use(comm)
        arrays = [shared_zeros(comm, size * MiB + 1, "u1") for size in (1, 2, 3)]
        first, view = arrays[0].ctypes.data, arrays[1][5:]
        for each in arrays:
            each[...] = 7
        del arrays, each
        assert (view == 7).all()
        assert 2 * MiB < pages_in_use(comm) - before <= 2 * MiB + 2 * mmap.PAGESIZE
        del view
        large = shared_zeros(comm, 7 * MiB, "u1")
        assert large.ctypes.data == first and not large.any()
        large[...] = 9
        return large

    survivors = await run_local(2, main, config=config_for("shm"))
    gc.collect()
    assert all((each == 9).all() for each in survivors)  # They outlive their world.


def test_a_forked_child_has_its_own_copy_as_of_the_fork(processes, rings):
    async def main():
        async with open_world() as comm:
            kept, changed, freed = (shared_zeros(comm, 100_000) for _ in range(3))
            kept[...] = changed[50_000:] = freed[...] = 1
            reader, writer = os.pipe()
            if (pid := os.fork()) == 0:
                os.read(reader, 1)
                kept += 1
                sums = [each.sum() for each in (kept, changed, freed)]
                del kept, changed
                os._exit(int(sums != [200_000, 50_000, 100_000]))
            changed[...] = 7
            del freed
            shared_zeros(comm, 100_000)[...] = 42
            os.write(writer, b"!")
            assert os.waitpid(pid, 0)[1] == 0
            assert (await all_reduce(comm, kept) == 2).all() and (changed == 7).all()

    processes.check(2, main)


def test_a_rank_whose_address_space_is_rationed_neither_lends_nor_borrows(processes, rings):
    async def main():
        import resource

        import psutil

        if os.environ["NEXUS_TRIO_RANK"] == "1" and "LD_PRELOAD" not in os.environ:
            resource.setrlimit(
                resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2
            )
        elif os.environ["NEXUS_TRIO_RANK"] == "1":  # The address sanitizer reserves terabytes.
            resource.setrlimit(resource.RLIMIT_AS, (2**46, 2**46))
        async with open_world() as comm:
            (x := shared_zeros(comm, 100_000))[...] = 1
            assert x.flags.owndata == (comm.rank == 1)
            assert (await all_reduce(comm, x, algorithm="direct") == 2).all()

    processes.check(2, main)


async def test_a_loan_whose_window_is_granted_holds_up_its_own_call_and_no_other(rings):
    """The chunks fill one step of the window exactly, which is granted before the last is back."""
    nbytes, drivers, is_borrowed, root_has_ended = WINDOW_STEP - 8 * 256, {}, trio.Event(), []
    *firsts, last = Region(0, 0, nbytes, np.dtype("u1")).chunks()
    asks_for_last, others_are_done = trio.Event(), trio.Event()

    async def lend(call, x):
        await run_schedule(call, Schedule(Send(chunk, (1,)) for chunk in firsts), x)
        await asks_for_last.wait()
        await wait_all_tasks_blocked()  # Or the peer's reader might copy it before it is wanted.
        # While it waits for the third rank, the grant comes.
        await run_schedule(call, Schedule([Send(last, (1,), True), *[Recv(NOTHING, 2)] * 2]), x)
        root_has_ended.append(True)

    async def borrow(call, x):
        for chunk in firsts:
            await call.recv(0, x[: chunk.length])
        asks_for_last.set()
        await call.recv(0, x[: last.length])
        is_borrowed.set()
        await others_are_done.wait()
        await wait_all_tasks_blocked()
        assert not root_has_ended
        assert drivers[0].backlog and not drivers[0].holds(b"another call's head")

    async def delay(call, x):
        await is_borrowed.wait()
        for _ in range(2):
            await wait_all_tasks_blocked()
            await call.send(x[:0], 0)
        others_are_done.set()

    async def main(comm):
        x, drivers[comm.rank] = shared_zeros(comm, nbytes, "u1"), comm.others[0].driver
        await nc.barrier(comm)
        async with comm.open_call(0) as call:
            await call.begin("lend()")
            await [lend, borrow, delay][comm.rank](call, x)
        await nc.barrier(comm)

    await run_local(3, main)
