"""Every collective equals plain numpy, wherever it runs."""

import functools

import msgspec
import numpy as np
import pytest
import trio

import nexus_collectives as nc
from nexus_trio import Config, run_local
from nexus_trio._startup import join
from nexus_trio._topology import build_graph
from nexus_trio.lowlevel import Network
from support.every_collective import check, check_everything
from support.marks import exhaustive

from .memory_communicator import run_in_memory


async def test_on_each_transport(config):
    await run_local(3, check, config=config)


@pytest.mark.parametrize("size", [1, 2, 5, exhaustive(8)])
async def test_on_each_number_of_ranks(size):
    await run_local(size, check)


@pytest.mark.parametrize("size", [5, exhaustive(8)])  # Up to 3 ranks, a ring is a full mesh.
@pytest.mark.parametrize("topology", ["k_regular:2", "k_regular:3", "hypercube"])
async def test_on_each_topology(size, topology):
    await run_local(size, check, config=Config(topology=topology))


@pytest.mark.parametrize("size", [1, 2, 3, exhaustive(8)])
@pytest.mark.parametrize("topology", ["full_mesh", "k_regular:2"])
async def test_on_a_subgroup(size, topology):
    ranks = [rank for rank in reversed(range(size + 2)) if rank not in (0, (size + 2) // 2)]

    async def main(comm):
        if comm.rank in ranks:
            await check(comm.subgroup(ranks))

    await run_local(size + 2, main, config=Config(topology=topology))


async def test_on_ranks_that_believe_they_are_on_two_hosts(monkeypatch):
    def info(config, *rest, real=join.rank_info):
        return msgspec.structs.replace(real(config, *rest), machine=str(config.rank % 2))

    monkeypatch.setattr(join, "rank_info", info)

    async def main(comm):
        assert comm.local_rank == comm.rank // 2
        assert {r: s.transport for r, s in comm.stats().items()} == {
            r: "shm" if r % 2 == comm.rank % 2 else "tcp" for r in range(5) if r != comm.rank
        }
        await check(comm)

    await run_local(5, main)


NETWORKS = {
    **{f"{size} ranks": Network((0,) * size) for size in (1, 2, 3, 5, 8, 11)},
    "three hosts": Network((0, 1, 0, 2, 1, 0)),
    "hypercube": Network((0,) * 6, build_graph("hypercube", 6)),
    "ring": Network((0,) * 5, build_graph("k_regular:2", 5)),
}


@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
async def test_on_memory_channels(network, autojump_clock):
    with trio.fail_after(1):  # The clock moves only if every rank is stuck.
        await run_in_memory(network, check)


async def test_arrays_long_enough_for_chains_and_rings(autojump_clock):
    with trio.fail_after(1):
        await run_in_memory(Network((0,) * 3), functools.partial(check_everything, length=110_000))


@pytest.mark.parametrize("length", [1, 600_000])
@pytest.mark.parametrize("topology", ["k_regular:2", "k_regular:4", "hypercube"])
async def test_collectives_keep_to_direct_links(topology, length):
    async def main(comm):
        await nc.all_reduce(comm, np.ones(length))
        await nc.broadcast(comm, np.ones(length), root=3)
        await nc.reduce(comm, np.ones(length), root=5)
        await nc.barrier(comm)

    graph = build_graph(topology, 11)
    traffic = await run_in_memory(Network((0,) * 11, graph), main)
    assert all(dest in graph[source] for source, dest in traffic)


@pytest.mark.parametrize(
    ("collective", "copies"), [(nc.broadcast, 1), (nc.all_reduce, 2), (nc.all_gather, 8)]
)
async def test_data_crosses_between_two_hosts_no_more_than_it_must(collective, copies):
    hosts, nbytes = (0, 1) * 4, 2_000_000
    traffic = await run_in_memory(
        Network(hosts), lambda comm: collective(comm, np.ones(nbytes // 8))
    )
    crossing = sum(count for (a, b), count in traffic.items() if hosts[a] != hosts[b])
    assert crossing == pytest.approx(copies * nbytes, rel=0.01)
