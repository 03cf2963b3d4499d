"""Real processes die, freeze, compute and fork."""

import os
import signal
import sys
import time

import numpy as np
import pytest
import trio

from nexus_collectives import all_reduce, barrier
from nexus_trio import Evicted, NexusError, PeerFailed, open_world
from support import MiB
from support.marks import exhaustive
from support.transports import TRANSPORTS, config_for


def test_a_killed_rank_cancels_the_other_blocks(processes, transport):
    async def main(transport):
        try:
            async with open_world(config_for(transport)) as comm:
                if comm.rank == 0:
                    await trio.sleep_forever()
                group = comm.subgroup([1, 2, 3])
                for step in range(4):
                    if (comm.rank, step) == (2, 3):
                        os.kill(os.getpid(), signal.SIGKILL)
                    await all_reduce(group, np.ones(MiB // 4))
        except PeerFailed as error:
            print(error.kind, error.members == (comm.members[2],))

    result = processes.check(4, main, transport, options=["--min", "3"])
    assert sorted(result.stdout.splitlines()) == [f"[{rank}] exited True" for rank in (0, 1, 3)]


def test_under_manual_the_survivors_go_on(processes, transport):
    async def main(transport):
        import pytest

        async with open_world(config_for(transport), on_failure="manual") as comm:
            if comm.rank == 0:
                await comm.send("last words", 1)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(comm.send, np.ones(30 * MiB), 2)
                    while comm.stats()[2].bytes_sent < MiB:
                        await trio.lowlevel.checkpoint()
                    os._exit(3)
            with pytest.raises(PeerFailed) as caught:
                await (comm.recv(0) if comm.rank == 2 else barrier(comm))
            assert (caught.value.ranks, caught.value.kind) == ((0,), "exited")
            if comm.rank == 1:
                assert await comm.recv(0) == "last words"
            x = await all_reduce(comm.subgroup([1, 2]), np.ones(MiB))
            assert (x == 2).all()

    result = processes.check(3, main, transport, options=["--min", "2"])
    assert "exited with code 3. 2 go on" in result.stderr


def test_a_stopped_rank_has_stalled_and_accuses_no_one_when_it_wakes(processes, transport):
    async def main(transport):
        try:
            async with open_world(config_for(transport, stall_timeout=2)) as comm:
                await barrier(comm)
                if comm.rank == 1:
                    os.kill(os.getpid(), signal.SIGSTOP)
                await comm.recv(1 - comm.rank)
        except PeerFailed as error:
            print(error.kind, error.ranks)
            os.kill(comm.members[1].pid, signal.SIGCONT)
        except Evicted:
            print("evicted")

    lines = processes.check(2, main, transport).stdout.splitlines()
    assert lines == ["[0] stalled (1,)", "[1] evicted"]


def test_ranks_that_all_compute_past_stall_timeout_accuse_no_one(processes):
    async def main():
        async with open_world(config_for("shm", stall_timeout=2)) as comm:
            await barrier(comm)
            time.sleep(3)
            await trio.sleep(0.5)
            await barrier(comm)

    processes.check(2, main)


def test_a_rank_that_holds_the_gil_is_not_declared_dead(processes, transport):
    async def main(transport):
        import ctypes

        async with open_world(config_for(transport, unreachable_timeout=1)) as comm:
            x = np.arange(8 * MiB)
            if comm.rank == 0:
                await comm.send(x, 1)
                return
            async with trio.open_nursery() as nursery:
                buffer = np.zeros_like(x)
                nursery.start_soon(comm.recv_into, buffer, 0)
                while not comm.stats()[0].bytes_received:
                    await trio.lowlevel.checkpoint()
                assert comm.stats()[0].bytes_received < x.nbytes
                ctypes.PyDLL(None).sleep(4)
            assert np.array_equal(buffer, x)

    processes.check(2, main, transport)


def test_waiting_takes_under_two_percent_of_a_core(processes):
    async def main(transport):
        async with open_world(config_for(transport)) as comm:
            await all_reduce(comm, np.ones(MiB))
            start = time.process_time()
            if comm.rank == 0:
                await trio.sleep(10)
                await comm.send(None, 1)
            elif comm.rank == 1:
                await comm.recv(0)
            await barrier(comm)
            assert time.process_time() - start < 0.2

    jobs = [
        processes.start("-m", "nexus_trio", "run", "-n3", processes.script(main, transport))
        for transport in TRANSPORTS
    ]
    for job in jobs:
        assert job.communicate() == ("", "")
        assert job.returncode == 0


@pytest.mark.parametrize("ending", [exhaustive("os._exit"), exhaustive("sys.exit"), "return"])
def test_a_forked_child_cannot_use_the_world_and_its_exit_harms_nothing(
    processes, transport, ending
):
    async def main(transport, ending):
        import pytest

        async with open_world(config_for(transport)) as comm:
            if not (child := os.fork()):
                for call in (barrier, lambda comm: comm.send(1, 0), lambda comm: comm.recv(0)):
                    with pytest.raises(NexusError, match="fork"):
                        await call(comm)
                if ending == "return":
                    return
                (os._exit if ending == "os._exit" else sys.exit)(0)
            assert os.waitpid(child, 0)[1] == 0
            assert (await all_reduce(comm, np.ones(MiB)) == 2).all()
        print("done")

    assert processes.check(2, main, transport, ending).stdout.count("done") == 2


def test_a_death_is_seen_while_the_forked_child_lives(processes, transport):
    async def main(transport):
        import multiprocessing

        import pytest

        async with open_world(config_for(transport), on_failure="manual") as comm:
            if comm.rank == 0:
                loader = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
                loader.start()
                await comm.send(loader.pid, 1)
                os.kill(os.getpid(), signal.SIGKILL)
            child = await comm.recv(0)
            with pytest.raises(PeerFailed, match="has exited"):
                await comm.recv(0)
            os.kill(child, 0)  # It is still there.

    processes.check(2, main, transport, options=["--min", "1"])


def test_a_fork_from_another_thread_closes_its_sockets(processes):
    async def main():
        import warnings

        import psutil

        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.

        def fork():
            if not (child := os.fork()):
                os._exit(len(psutil.Process().net_connections("tcp")))
            return os.waitpid(child, 0)[1]

        async with open_world(config_for("tcp")) as comm:
            for _ in range(20):
                for _ in range(50):  # So that the link is polled, and its reader rests.
                    await barrier(comm)
                assert await trio.to_thread.run_sync(fork) == 0

    assert processes.check(2, main).stderr == ""
