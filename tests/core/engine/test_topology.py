import itertools
import os
import signal

import numpy as np
import pytest
import trio

from nexus_collectives import all_reduce, barrier
from nexus_trio import Config, Evicted, PeerFailed, RemoteError, open_world, run_local
from nexus_trio._topology import build_graph
from support import MiB, until
from support.transports import SHM_AND_TCP, config_for


def is_connected(graph):
    reached = {0}
    for _ in graph:
        reached |= {other for rank in reached for other in graph[rank]}
    return len(reached) == len(graph)


def test_graphs_are_symmetric_connected_and_of_the_right_degree():
    for size, degree in itertools.product(range(3, 40), [None, *range(2, 12)]):
        graph = build_graph(f"k_regular:{degree}" if degree else "hypercube", size)
        if graph is None:
            assert degree >= size - 1
            continue
        assert is_connected(graph)
        assert all(rank in graph[other] for rank in range(size) for other in graph[rank])
        assert not any(rank in graph[rank] for rank in range(size))
        if degree:  # With an odd size and an odd degree, no regular graph exists.
            assert list(map(len, graph)) == [degree] * (size - 1) + [degree - size * degree % 2]


async def test_relayed_messages_keep_their_order_and_their_credit():
    sent = []

    async def main(comm):
        if comm.rank == 0:
            assert [peer.transport for peer in comm.stats().values()] == [
                "shm", "relay", "relay", "relay", "shm"
            ]  # fmt: skip
            for index in range(12):
                await comm.send(np.full(MiB, index, np.uint8), 3)
                sent.append(index)
        elif comm.rank == 3:
            await until(lambda: len(sent) >= 6)
            await trio.testing.wait_all_tasks_blocked(0.02)
            assert len(sent) == 6
            for index in range(12):
                assert (await comm.recv(0) == index).all()

    await run_local(6, main, config=Config(topology="k_regular:2", max_unread=6 * MiB))


@pytest.mark.parametrize("transport", SHM_AND_TCP)
def test_traffic_finds_another_way_when_its_relay_is_killed(processes, transport):
    async def main(transport):
        config = config_for(transport, topology="k_regular:2")
        async with open_world(config, on_failure="manual") as comm:
            lengths = [3, 100_000, 0, 700_000] * 15
            if comm.rank == 0:
                for index, length in enumerate(lengths):
                    await comm.send(np.arange(length) + index, 2)
            elif comm.rank == 1:
                await until(lambda: comm.stats()[2].bytes_sent > 10 * MiB)
                os.kill(os.getpid(), signal.SIGKILL)
            elif comm.rank == 2:
                for index, length in enumerate(lengths):
                    assert np.array_equal(await comm.recv(0), np.arange(length) + index)
                assert comm.stats()[3].bytes_received > 10 * MiB
            assert await all_reduce(comm.subgroup([0, 2, 3, 4]), 1) == 4

    processes.check(5, main, transport, options=["--min", "4"])


async def test_an_exception_reaches_the_far_side():
    seen = {}

    async def main(comm):
        await barrier(comm)
        if comm.rank == 2:
            raise KeyError("far away")
        with pytest.raises(RemoteError, match="far away") as caught:
            await comm.recv(2)
        seen[comm.rank] = caught.value.rank

    with pytest.raises(KeyError):
        await run_local(8, main, config=Config(topology="k_regular:2"), on_failure="manual")
    assert seen == {rank: 2 for rank in range(8) if rank != 2}


def test_a_death_cancels_every_block_and_all_name_it(processes):
    async def main():
        try:
            async with open_world(config_for("shm", topology="k_regular:2")) as comm:
                await barrier(comm)
                if comm.rank == 2:
                    os._exit(1)
                await trio.sleep_forever()
        except PeerFailed as error:
            print(error.ranks, error.kind)

    assert processes.check(6, main, options=["--min", "5"]).stdout.count("(2,) exited") == 5


async def test_a_rank_to_which_no_path_is_left_is_unreachable():
    kinds = []

    async def main(comm):
        await barrier(comm)
        if comm.rank % 2:
            raise KeyError
        with pytest.raises(PeerFailed, match="no path is left") as caught:
            await comm.recv(2 - comm.rank)
        kinds.append(caught.value.kind)

    with pytest.raises(KeyError):
        await run_local(4, main, config=Config(topology="k_regular:2"), on_failure="manual")
    assert kinds == ["unreachable"] * 2


@pytest.mark.gigabytes
@pytest.mark.timeout(600)
def test_64_processes_hold_four_links_each_and_all_reduce(processes):
    async def main():
        import psutil

        async with open_world(config_for("tcp", topology="k_regular:4")) as comm:
            assert sum(peer.transport == "tcp" for peer in comm.stats().values()) == 4
            sockets = psutil.Process().net_connections("tcp")
            # A link and a lifeline for each neighbour, and one to the launcher.
            assert sum(each.status == "ESTABLISHED" for each in sockets) == 2 * 4 + 1
            for length in (1, 600_000):
                x = await all_reduce(comm, np.arange(length) + comm.rank)
                assert np.array_equal(x, 64 * np.arange(length) + 2016)

    processes.check(64, main)


async def test_shielded_clean_up_finds_a_way_while_the_world_aborts():
    got = []

    async def main(comm):
        await barrier(comm)
        if comm.rank == 1:
            await trio.testing.wait_all_tasks_blocked()
            raise KeyError
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                got.append(await all_reduce(comm.subgroup([0, 2, 3, 4]), 1))
                if comm.rank in (0, 2):
                    got.append(await comm.sendrecv(4, 2 - comm.rank, 2 - comm.rank))
                await barrier(comm.subgroup([0, 2, 3, 4]))

    with pytest.raises(KeyError):
        await run_local(5, main, config=Config(topology="k_regular:2"))
    assert got == [4] * 6


def test_a_rank_that_one_neighbour_gives_up_accuses_no_one(processes):
    async def main():
        import pytest

        impatient = os.environ["NEXUS_TRIO_RANK"] == "0"
        config = config_for("shm", topology="k_regular:2", stall_timeout=2 if impatient else 300)
        async with open_world(config, on_failure="manual") as comm:
            await barrier(comm)
            if comm.rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(Evicted if comm.rank == 1 else PeerFailed):
                await comm.recv(3 if comm.rank == 1 else 1)
            if impatient:
                os.kill(comm.members[1].pid, signal.SIGCONT)
            if comm.rank != 1:
                assert await all_reduce(comm.subgroup([0, 2, 3]), 1) == 3

    processes.check(4, main)
