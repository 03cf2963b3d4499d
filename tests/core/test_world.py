"""A job is one nursery that spans processes."""

import gc
import os
import socket
import sys
import threading

import psutil
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from nexus_collectives import all_reduce, barrier
from nexus_trio import Config, Member, NexusError, PeerFailed, RemoteError, open_world, run_local
from nexus_trio.testing import open_simulation
from support import KEY
from support.transports import config_for


async def run_blocks(address, *blocks, on_failure="abort", transport="shm"):
    """Run each function in a block of its own. Return what left each block."""
    outcomes = [None] * len(blocks)

    async def run(rank):
        config = config_for(transport, rendezvous=address, rank=rank, size=len(blocks), key=KEY)
        try:
            async with open_world(config, on_failure=on_failure) as comm:
                await blocks[rank](comm)
        except (Exception, SystemExit) as error:
            outcomes[rank] = error

    async with trio.open_nursery() as nursery:
        for rank in range(len(blocks)):
            nursery.start_soon(run, rank)
    return outcomes


async def idle(comm):
    await trio.sleep_forever()


async def done(comm):
    pass


async def failing(comm):
    await wait_all_tasks_blocked()
    raise KeyError("the first cause")


async def test_with_nothing_set_a_world_has_one_rank():
    async with open_world() as comm:
        assert (comm.rank, comm.size, comm.local_rank, comm.stats()) == (0, 1, 0, {})
        assert comm.members == (Member(0, socket.gethostname(), os.getpid()),)
    with pytest.raises(trio.ClosedResourceError, match="has ended"):
        await comm.send(1, 0)


async def test_stats_count_the_traffic_with_each_peer():
    async def main(comm):
        await comm.sendrecv(bytes(1000), *[(2, None), (None, None), (None, 0)][comm.rank])
        return {
            rank: (s.transport, s.bytes_sent, s.bytes_received) for rank, s in comm.stats().items()
        }

    first, _, last = await run_local(3, main)
    assert first == {1: ("shm", 0, 0), 2: ("shm", 1000, 0)}
    assert last == {0: ("shm", 0, 1000), 1: ("shm", 0, 0)}


async def test_leaving_waits_for_the_other_ranks(free_address):
    events = []

    async def run(rank):
        async with open_world(Config(rendezvous=free_address, rank=rank, size=2)):
            if rank:
                await wait_all_tasks_blocked(0.05)
                events.append("last done")
        events.append("out")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run, 0)
        nursery.start_soon(run, 1)
    assert events == ["last done", "out", "out"]


async def test_an_exception_comes_out_as_itself_and_reaches_every_other_block(
    free_address, transport
):
    blocks = (idle, failing, done, lambda comm: barrier(comm.subgroup([0, 3])), lambda c: c.recv(0))
    outcomes = await run_blocks(free_address, *blocks, transport=transport)
    assert type(outcomes.pop(1)) is KeyError
    for error in outcomes:
        assert (type(error), error.rank) == (RemoteError, 1)
        assert 'in failing\n    raise KeyError("the first cause")' in str(error)


async def test_the_users_own_group_is_left_as_it_is(free_address):
    group = ExceptionGroup("mine", [ValueError()])

    async def raising(comm):
        raise group

    assert (await run_blocks(free_address, raising, idle))[0] is group


async def test_a_huge_or_unencodable_traceback_still_arrives(free_address):
    async def raising(comm):
        raise ValueError("\udcff" + "x" * 10**7 + "the end")

    _, error = await run_blocks(free_address, raising, idle)
    assert str(error).endswith("the end")


async def test_a_cancelled_block_tells_the_others_and_may_communicate_as_it_cleans_up(free_address):
    scope, got = trio.CancelScope(), []

    async def cancelled():
        with scope:
            async with open_world(Config(rendezvous=free_address, rank=0, size=2)) as comm:
                scope.cancel()
                try:
                    await trio.sleep_forever()
                finally:
                    with trio.CancelScope(shield=True):
                        got.append(await all_reduce(comm, 1))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(cancelled)
        with pytest.raises(RemoteError, match="Cancelled"):
            async with open_world(Config(rendezvous=free_address, rank=1, size=2)) as comm:
                await all_reduce(comm, 1)
    assert (got, scope.cancelled_caught) == ([2], True)


async def test_exiting_with_zero_is_leaving(free_address):
    async def exiting(comm):
        sys.exit(0)

    assert list(map(repr, await run_blocks(free_address, exiting, done))) == [
        "SystemExit(0)",
        "None",
    ]


async def test_under_manual_only_the_calls_that_need_the_rank_raise(free_address, transport):
    async def quitter(comm):
        await comm.send("last words", 0)
        raise KeyError

    async def survivor(comm):
        for call in (barrier, lambda comm: comm.recv(2, tag=1), lambda comm: comm.send(0, 2)):
            with pytest.raises(RemoteError, match="KeyError"):
                await call(comm)
        if comm.rank == 0:
            assert await comm.recv(2) == "last words"
        assert await all_reduce(comm.subgroup([0, 1]), 1) == 2

    outcomes = await run_blocks(
        free_address, survivor, survivor, quitter, on_failure="manual", transport=transport
    )
    assert list(map(repr, outcomes)) == ["None", "None", "KeyError()"]


@pytest.mark.parametrize("on_failure", ["abort", "manual"])
async def test_run_local_raises_the_first_cause(on_failure):
    async def main(comm):
        await (failing if comm.rank == 2 else barrier)(comm)

    with pytest.raises(KeyError, match="the first cause"):
        await run_local(3, main, on_failure=on_failure)


async def test_bad_arguments():
    for error, call in [
        (ValueError, lambda: run_local(0, done)),
        (TypeError, lambda: run_local(2.0, done)),
        (TypeError, lambda: run_local(2, None)),
        (TypeError, lambda: run_local(2, done, config={})),
        (ValueError, lambda: run_local(2, done, on_failure="recover")),
    ]:
        with pytest.raises(error):
            await call()


@pytest.mark.parametrize("steps", [*range(1, 120, 7), None])
async def test_nothing_outlives_a_world_wherever_it_is_cancelled(config, steps):
    def resources():
        gc.collect()
        tasks = trio.lowlevel.current_statistics().tasks_living
        new_threads = set(threading.enumerate()) - threads  # Trio's idle ones end when they like.
        return tasks, psutil.Process().num_fds(), new_threads

    async def cancel_later(scope):
        for _ in range(steps):
            await trio.lowlevel.checkpoint()
        scope.cancel()

    threads = set(threading.enumerate())
    before = resources()
    async with trio.open_nursery() as nursery:
        if steps:
            nursery.start_soon(cancel_later, nursery.cancel_scope)
        await run_local(3, all_reduce, 1.0, config=config)
    assert resources() == before


async def test_run_local_raises_what_is_not_an_exception_as_itself_too():
    async def main(comm):
        sys.exit(3)

    with pytest.raises(SystemExit):
        await run_local(3, main)


async def test_a_send_that_outlives_its_block_is_withdrawn(free_address):
    async def send_too_much(comm):
        with pytest.raises(trio.ClosedResourceError):
            await comm.send(bytes(2**25), 1)

    async def leaver(comm):
        outside.start_soon(send_too_much, comm)
        await wait_all_tasks_blocked()

    async def stayer(comm):
        with pytest.raises(PeerFailed, match="has left"):
            await comm.recv(0, tag=1)
        await wait_all_tasks_blocked()
        with pytest.raises(PeerFailed, match="has left"):
            await comm.recv(0)

    async with trio.open_nursery() as outside:
        assert await run_blocks(free_address, leaver, stayer) == [None, None]


async def test_a_rank_that_failed_is_named_before_one_that_then_left(free_address):
    async def late(comm):
        for rank in (0, 2):
            with pytest.raises(NexusError):
                await comm.recv(rank)
        await barrier(comm)

    _, error, _ = await run_blocks(free_address, done, late, failing, on_failure="manual")
    assert (type(error), error.rank) == (RemoteError, 2)


@pytest.mark.parametrize(("silent", "advice"), [(False, "its own output"), (True, "the network")])
async def test_a_death_names_both_ranks_the_call_and_what_to_do(autojump_clock, silent, advice):
    async def main():
        async with open_world(on_failure="manual") as comm:
            await comm.recv(1, tag=7)

    async with open_simulation() as sim:
        sim.crash(1, at=1, silent=silent)
        error, _ = await sim.run(2, main)
    ranks = [f"rank {rank} (host sim{rank}, pid {1000 + rank})" for rank in range(2)]
    assert f"recv from {ranks[1]} with tag 7 on {ranks[0]} failed" in str(error)
    assert advice in str(error)
