"""A call that is made again is one C function, and must still keep every promise."""

import os
import signal
import sys
import time

import numpy as np
import pytest
import trio

from nexus_collectives import all_reduce, barrier, broadcast, start
from nexus_trio import CollectiveAborted, CollectiveMismatch, open_world, run_local
from nexus_trio._engine import waiting
from support.transports import SHM_AND_TCP, config_for

each_native_transport = pytest.mark.parametrize("transport", SHM_AND_TCP)


@pytest.fixture(autouse=True)
def _needs_the_module(c_module):
    c_module("nexus_trio._native")


async def warm_up(comm, x):
    for _ in range(3):
        await all_reduce(comm, x)
    assert any(comm.persistent_requests.values())


@each_native_transport
def test_repeated_calls_are_right_are_counted_and_seldom_leave_c(processes, transport):
    async def main(transport):
        from nexus_trio._engine.collectives.calls import Calls
        from nexus_trio._engine.messages.exchange import Exchange

        opened = []

        def count(kind, name):
            real = getattr(kind, name)
            setattr(kind, name, lambda *args: opened.append(name) or real(*args))

        count(Calls, "open")
        count(Exchange, "run")
        async with open_world(config_for(transport)) as comm:
            x, out, other = np.zeros(3), np.zeros(3), 1 - comm.rank
            for turn in range(3000):
                x[:] = turn + comm.rank
                assert await all_reduce(comm, x, "max", out=out) is out and x[2] == turn + comm.rank
                assert await all_reduce(comm, x) is x and (x[2], out[2]) == (2 * turn + 1, turn + 1)
                x[:] = turn + comm.rank
                assert (await broadcast(comm, x, 1))[2] == turn + 1
                await barrier(comm)
                await comm.send(x + comm.rank, other)
                await comm.recv_into(out, other)
                assert out[2] == turn + 1 + other
            async with comm.open_call(0) as call:
                assert call.number == 4 * 3000
            stats = comm.stats()[other]
            assert min(stats.bytes_sent, stats.bytes_received) > 3000 * 24 * 3
            # How many leave C depends on the machine's load. Without requests, every one would.
            assert opened.count("open") < 4 * 3000 - 10 and opened.count("run") < 2 * 3000 - 10

    processes.check(2, main, transport)


@each_native_transport
async def test_a_repeated_call_still_refuses_what_a_first_would(transport):
    async def main(comm):
        x, memory = np.ones(4), np.ones(6)
        await warm_up(comm, x)
        (read_only := np.ones(4)).flags.writeable = False
        for array, options, error in [
            (read_only, {}, ValueError),
            (x, {"out": read_only}, ValueError),
            (x, {"out": np.ones(5)}, ValueError),
            (x, {"out": np.ones(4, "i8")}, TypeError),
            (memory[:4], {"out": memory[2:]}, ValueError),
            (x, {"tag": 0.0}, TypeError),
            (np.ma.masked_array(x), {}, TypeError),
        ]:
            with pytest.raises(error):
                await all_reduce(comm, array, **options)
            await barrier(comm)
        assert (await all_reduce(comm, np.arange(8.0)[::2])).tolist() == [0, 4, 8, 12]
        assert (await all_reduce(comm, read_only, out=x)).tolist() == [2] * 4
        comm.close()
        with pytest.raises(trio.ClosedResourceError):
            await all_reduce(comm, x)

    await run_local(2, main, config=config_for(transport))


@each_native_transport
async def test_a_repeated_call_fails_alone_by_a_mismatch_or_a_cancellation(transport):
    async def main(comm):
        x, y = np.zeros(4, "f4"), np.zeros(4, "i4")
        await warm_up(comm, x)
        await warm_up(comm, y)
        with pytest.raises(CollectiveMismatch):
            await all_reduce(comm, y if comm.rank else x)
        await warm_up(comm, x)
        if comm.rank:
            with pytest.raises(CollectiveAborted):
                await all_reduce(comm, x)
        else:
            with trio.CancelScope() as scope:
                scope.cancel()
                await all_reduce(comm, x)
            assert scope.cancelled_caught
        assert (await all_reduce(comm, np.ones(4, "f4")) == 2).all()

    await run_local(2, main, config=config_for(transport))


async def test_a_repeated_call_takes_its_turn_behind_those_that_were_started():
    async def main(comm):
        arrays = np.arange(4.0)[:, None] * np.ones(4)
        await warm_up(comm, np.zeros(4))
        async with trio.open_nursery() as nursery:
            for each in arrays[:3]:
                start(nursery, all_reduce, comm, each)
            if comm.rank:
                await all_reduce(comm, arrays[3])
            else:
                start(nursery, all_reduce, comm, arrays[3])
        assert arrays[:, 0].tolist() == [0, 2, 4, 6]

    await run_local(2, main)


async def test_requests_stay_few_and_right_while_tags_are_forgotten():
    async def main(comm):
        for turn in range(600):
            for tag in (1, turn + 2, turn + 2, turn + 2):
                assert (await broadcast(comm, np.full(2, turn + comm.rank), tag=tag))[0] == turn
        assert 0 < len(comm.persistent_requests) <= 256

    await run_local(2, main)


@each_native_transport
def test_repeated_messages_keep_their_order_and_their_credit(processes, transport):
    async def main(transport):
        async with open_world(config_for(transport, max_unread=2**16)) as comm:
            x = np.zeros(1, "i8")
            for turn in range(5000):
                if comm.rank:
                    await comm.send(np.array([turn]), 0)
                    if turn % 97 == 0:
                        await comm.send(np.array([-turn]), 0, tag=1)
                        await comm.send(np.zeros(1, "f8"), 0)
                    continue
                await comm.recv_into(x, 1)
                assert x[0] == turn and comm.peers[1].account.unread <= 2**16
                if turn % 97 == 0:
                    try:
                        await comm.recv_into(x, 1)
                        sys.exit("a float has been taken for an int")
                    except ValueError:
                        assert (await comm.recv(1)).dtype == "f8"
                    await comm.recv_into(x, 1, tag=1)
                    assert x[0] == -turn

    processes.check(2, main, transport)


def test_a_tight_loop_yields_once_in_each_turn_and_is_cancelled_in_it(processes):
    """It compares the order of events, so a loaded machine cannot make it fail."""

    async def main(turn):
        import itertools

        class NoteYields(trio.abc.Instrument):
            def after_task_step(self, task):
                if task is me:
                    yields.append((len(stamps), trio.current_time()))

        async def other_task():
            while True:
                await trio.lowlevel.checkpoint()
                others_turns.append(None)

        me, yields, stamps, others_turns = trio.lowlevel.current_task(), [], [], []
        trio.lowlevel.add_instrument(NoteYields())
        async with open_world() as comm:
            x, other = np.zeros(2), 1 - comm.rank

            async def exchange():
                await comm.send(x, other)
                await comm.recv_into(x, other)

            for call in (lambda: all_reduce(comm, x), lambda: barrier(comm), exchange):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(other_task)
                    del yields[:], stamps[:], others_turns[:]
                    for _ in range(5000):
                        stamps.append(time.monotonic())
                        await call()
                    nursery.cancel_scope.cancel()
                # The calls between two yields all began within one turn.
                for (first, _), (stop, _) in itertools.pairwise(yields):
                    assert stop - first < 3 or stamps[stop - 2] - stamps[first] <= turn
                assert len(yields) > 2 and len(others_turns) >= len(yields) - 3

            alone = comm.subgroup([comm.rank])
            with trio.move_on_after(0.05) as scope:
                while True:
                    before_last_call = len(yields)
                    await all_reduce(alone, x)
            assert sum(when > scope.deadline for _, when in yields[:before_last_call]) <= 2

    processes.check(2, main, waiting._TURN)


async def test_in_the_simulator_every_call_yields(sim):
    async def main():
        async with open_world() as comm:
            for _ in range(5):
                with trio.testing.assert_checkpoints():
                    await all_reduce(comm, np.ones(2))
                with trio.testing.assert_checkpoints():
                    await comm.send(np.ones(2), 0)
                await comm.recv(0)

    assert await sim.run(1, main) == [None]


def test_ctrl_c_in_a_tight_loop_never_pairs_the_wrong_calls(processes):
    async def main(number):
        import threading

        async with open_world() as comm:
            x, interrupts, turn = np.zeros(2), 0, 0
            for attempt in range(30):
                timer = threading.Timer(0.002 + attempt / 1e4, os.kill, (os.getpid(), number))
                try:
                    if comm.rank:
                        timer.start()
                    for turn in range(10**7):
                        x[:] = turn
                        await all_reduce(comm, x, tag=attempt)
                        assert x[0] == 2 * turn
                except KeyboardInterrupt:
                    interrupts += 1
                    with trio.CancelScope() as scope:  # In case it came between two calls.
                        scope.cancel()
                        await all_reduce(comm, x, tag=attempt)
                except CollectiveAborted:
                    pass
            assert interrupts == 30 * comm.rank

    processes.check(2, main, int(signal.SIGINT))


def test_ctrl_c_that_comes_inside_a_call_is_raised_by_the_next(processes):
    async def main():
        @trio.lowlevel.enable_ki_protection
        def press():
            signal.raise_signal(signal.SIGINT)

        async with open_world() as comm:
            for _ in range(5):
                await barrier(comm)
            press()
            try:
                await barrier(comm)
            except KeyboardInterrupt:
                print("raised")

    assert processes.check(1, main).stdout.count("raised") == 1


@pytest.mark.parametrize("calls_before", [0, 50], ids=["a first call", "a repeated call"])
def test_an_exception_from_a_signals_handler_fails_one_call_alone(processes, calls_before):
    """The root lends its array, and is signalled while the executor waits for the other rank."""

    async def main(calls_before):
        import contextlib

        from nexus_trio import shared_zeros

        def ring(number, frame):
            has_called_c = frame.f_code.co_name in ("broadcast", "execute")
            if has_called_c and comm.stats()[1].bytes_sent > sent:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise TimeoutError

        async with open_world() as comm:
            x, raised = shared_zeros(comm, 100_000), 0
            signal.signal(signal.SIGALRM, ring)
            for turn in range(10):
                for _ in range(calls_before):
                    await broadcast(comm, x, tag=turn)
                await barrier(comm, tag=-1)
                x[...], sent = 1, comm.stats()[1 - comm.rank].bytes_sent
                if comm.rank == 0:
                    await comm.engine.waiting.checkpoint()
                    signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
                    try:
                        with trio.move_on_after(0.01):
                            await broadcast(comm, x, tag=turn)
                    except TimeoutError:
                        raised += 1
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    x[...] = 666
                    os.mkdir(f"overwritten {turn}")
                else:
                    while not os.path.exists(f"overwritten {turn}"):
                        time.sleep(0.001)
                    with contextlib.suppress(CollectiveAborted):
                        assert (await broadcast(comm, x, tag=turn) == 1).all()
                assert await all_reduce(comm, turn, tag=turn) == 2 * turn
            assert raised or comm.rank

    processes.check(2, main, calls_before)
