import os
import signal
import threading

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from nexus_collectives import barrier
from nexus_trio import (
    Config,
    PeerFailed,
    RemoteError,
    call,
    open_remote_nursery,
    open_world,
    run_local,
    serve,
)
from nexus_trio.testing import open_simulation
from support import MiB, until


async def client_and_server(client, handlers, **options):
    """Rank 0 runs `client`, and rank 1 serves until it is done. Nothing may be left over."""

    async def main(comm):
        async with serve(comm, handlers, **options):
            if comm.rank == 0:
                await client(comm)
            await barrier(comm)
        await barrier(comm)
        assert not comm.engine.inbox.messages()

    await run_local(2, main)


async def echo(*args):
    return args


@pytest.mark.parametrize("topology", ["full_mesh", "k_regular:2"])
async def test_every_rank_calls_every_rank(topology):
    async def main(comm):
        handlers = {
            "sync": lambda x: (comm.rank, x * x, threading.current_thread().name != "MainThread"),
            "lambda": lambda x: echo(x),
        }
        async with serve(comm, handlers):
            async with open_remote_nursery(comm) as nursery:
                tasks = [nursery.start_soon(member, "sync", 3) for member in comm.members]
            assert [task.result for task in tasks] == [(rank, 9, True) for rank in range(4)]
            assert await call(comm, 2, "lambda", None) == (None,)
            await barrier(comm)

    await run_local(4, main, config=Config(topology=topology))


async def test_large_arrays_go_both_ways_and_messages_are_kept_apart():
    async def client(comm):
        await comm.send("mine", 0, tag=0)
        x = np.arange(3 * MiB)
        (got,) = await call(comm, 1, "echo", x)
        assert np.array_equal(got, x)
        assert await call(comm, 0, "echo") == ()
        assert await comm.recv(0, tag=0) == "mine"

    await client_and_server(client, {"echo": echo})


async def test_errors_reach_the_caller_and_the_server_goes_on():
    def divide(x):
        return 1 / x

    async def client(comm):
        for name, argument, text in [
            ("divide", 0, r"(?s)in divide.*ZeroDivisionError"),
            ("object", 0, "plain data"),
            ("typo", bytes(17 * MiB), "no handler 'typo'. It has: divide, object"),
        ]:
            with pytest.raises(RemoteError, match=text) as caught:
                await call(comm, 1, name, argument)
            assert caught.value.rank == 1
        for error, arguments in [(TypeError, (1, "divide", print)), (ValueError, (2, "divide"))]:
            with pytest.raises(error):
                await call(comm, *arguments)
        assert await call(comm, 1, "divide", 2) == 0.5

    await client_and_server(client, {"divide": divide, "object": lambda x: object()})


async def test_a_call_waits_for_serve_and_is_refused_after_it():
    async def main(comm):
        if comm.rank == 1:
            await wait_all_tasks_blocked()
            async with serve(comm, {"echo": echo}):
                pass  # The call that has arrived is finished first.
        else:
            assert await call(comm, 1, "echo", 1) == (1,)
            with pytest.raises(RemoteError, match="serve block has ended"):
                await call(comm, 1, "echo", 2)
        await barrier(comm)

    await run_local(2, main)


@pytest.mark.parametrize(
    ("clean_up", "abandon", "waited"), [(0.25, False, 0.25), (5, False, 1), (0.25, True, 0)]
)
async def test_cancelling_waits_for_the_handler_for_a_second_at_most(
    autojump_clock, clean_up, abandon, waited
):
    ended = []

    async def slow_to_end():
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(clean_up)
            ended.append(True)

    async def client(comm):
        with trio.move_on_after(1) as scope:
            await call(comm, 1, "slow", abandon_on_cancel=abandon)
        assert trio.current_time() - scope.deadline == pytest.approx(waited)

    await client_and_server(client, {"slow": slow_to_end})
    assert ended == [True]


@pytest.mark.parametrize("size", [1, 3 * MiB])
async def test_a_call_cancelled_at_any_step_leaves_nothing_behind(size):
    async def client(comm):
        for steps in range(60):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(call, comm, 1, "echo", bytes(size))
                for _ in range(steps):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
        assert await call(comm, 1, "echo", 1) == (1,)

    await client_and_server(client, {"echo": echo})


async def test_only_so_many_calls_run_at_once_and_a_queued_one_can_be_cancelled():
    begun, release = [], trio.Event()

    async def hold(index):
        begun.append(index)
        await release.wait()

    async def client(comm):
        async with open_remote_nursery(comm) as nursery:
            tasks = [nursery.start_soon(1, "hold", index) for index in range(5)]
            await wait_all_tasks_blocked()
            with trio.move_on_after(0.01):
                await call(comm, 1, "hold", "cancelled")
            assert len(begun) == 2
            with pytest.raises(RuntimeError, match="no result"):
                _ = tasks[0].result
            release.set()

    await client_and_server(client, {"hold": hold}, max_concurrent=2)
    assert sorted(begun) == [0, 1, 2, 3, 4]


async def test_a_failed_task_cancels_its_siblings_and_raises_as_itself():
    async def client(comm):
        with pytest.raises(RemoteError, match="ValueError"):
            async with open_remote_nursery(comm) as nursery:
                nursery.start_soon(1, "forever")
                nursery.start_soon(1, "int", "x")

    await client_and_server(client, {"forever": trio.sleep_forever, "int": int})


async def test_an_exception_in_the_serve_block_comes_out_as_itself_and_ends_its_calls():
    async def main(comm):
        if comm.rank == 0:
            with pytest.raises(RemoteError, match="cancelled the call"):
                await call(comm, 1, "forever")
        else:
            with pytest.raises(KeyError):
                async with serve(comm, {"forever": trio.sleep_forever}):
                    await wait_all_tasks_blocked()
                    raise KeyError
        await barrier(comm)

    await run_local(2, main)


def test_a_death_cancels_the_tasks_that_it_started_and_fails_the_calls_to_it(processes):
    async def main():
        import pytest

        events = []

        async def kill_caller():
            try:
                os.kill(comm.members[0].pid, signal.SIGKILL)
                await trio.sleep_forever()
            finally:
                events.append("cancelled")

        async with open_world(on_failure="manual") as comm:
            if comm.rank == 0:
                await call(comm, 1, "kill")
            async with serve(comm, {"kill": kill_caller}):
                with pytest.raises(PeerFailed, match="call of 'unserved' at rank 0"):
                    await call(comm, 0, "unserved")
                await until(lambda: events)

    processes.check(2, main, options=["--min", "1"])


async def test_an_error_leaves_serve_as_itself_while_a_scope_outside_is_cancelled():
    async def main(comm):
        with pytest.raises(KeyError), trio.CancelScope() as scope:
            async with serve(comm, {}):
                scope.cancel()
                raise KeyError

    await run_local(1, main)


async def test_of_calls_that_are_refused_at_once_one_raises_as_itself():
    async def main(comm):
        with pytest.raises((TypeError, ValueError), match="target must be"):
            async with open_remote_nursery(comm) as nursery:
                nursery.start_soon(7, "square", 1)
                nursery.start_soon("one", "square", 1)

    await run_local(1, main)


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_long_wait_at_the_end_of_serve_names_the_call(autojump_clock, caplog, cancelled):
    async def stubborn():
        with trio.CancelScope(shield=True):
            await trio.sleep(40)

    async def main():
        async with open_world() as comm:
            with trio.move_on_after(2 if cancelled else 100):
                async with serve(comm, {"stubborn": stubborn}):
                    with trio.move_on_after(1):
                        if comm.rank == 0:
                            await call(comm, 1, "stubborn", abandon_on_cancel=True)
                        await trio.sleep_forever()

    async with open_simulation() as sim:
        assert await sim.run(2, main) == [None, None]
    assert (
        "30 s in the end of its serve block, for the call of 'stubborn' from rank 0" in caplog.text
    )
