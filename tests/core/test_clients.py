"""A client calls a world without becoming a member."""

import os
from contextlib import asynccontextmanager

import numpy as np
import psutil
import pytest
import trio

from nexus_collectives import all_reduce
from nexus_elastic import open_elastic_world
from nexus_trio import (
    AuthError,
    Config,
    ConfigError,
    PeerFailed,
    RemoteError,
    call,
    open_client,
    open_remote_nursery,
    open_remote_stream,
    open_world,
    serve,
)
from support import KEY, MiB, until
from support.hosts import PORT, succeed
from support.simulated import simulate
from support.transports import config_for


async def serve_until_told():
    async def count(stop):
        for each in range(stop):
            yield each

    async with open_world() as comm:
        told = trio.Event()
        handlers = {"who": lambda x: (comm.rank, x), "count": count}
        async with serve(comm, handlers | {"end": lambda: trio.from_thread.run_sync(told.set)}):
            await told.wait()
        print(await all_reduce(comm, 1), comm.failed_ranks)


async def test_a_client_calls_every_rank_of_a_fixed_world(processes, free_address, transport):
    names = "tcp" if transport == "stream" else ",".join(config_for(transport).transports)
    job = processes.start_job(
        2,
        serve_until_told,
        options=["--rendezvous", free_address, "--transports", names],
        env={"NEXUS_TRIO_KEY": KEY},
    )
    async with open_client(free_address, Config(key=KEY, unreachable_timeout=60)) as client:
        x = np.arange(3 * MiB)
        async with open_remote_nursery(client) as nursery:
            tasks = [nursery.start_soon(each, "who", x) for each in client.members * 2]
        assert [(t.result[0], np.array_equal(t.result[1], x)) for t in tasks] == [
            (0, 1),
            (1, 1),
        ] * 2
        async with open_remote_stream(client, 1, "count", 50) as stream:
            assert [each async for each in stream] == list(range(50))
        with pytest.raises(RemoteError, match="TypeError") as caught:
            await call(client, 1, "who")
        assert caught.value.rank == 1
        with pytest.raises(ValueError, match="from 0 to 1"):
            await call(client, 2, "who")
        for rank in range(client.size):
            await call(client, rank, "end")
        assert sorted(succeed([job])[0].splitlines()) == ["[0] 2 ()", "[1] 2 ()"]
        with pytest.raises(PeerFailed) as caught:
            await call(client, 1, "who", 0)
        assert caught.value.ranks == (1,)
    with pytest.raises(trio.ClosedResourceError):
        await call(client, 0, "who", 0)


@asynccontextmanager
async def world_of_one(address, handlers):
    async with open_world(Config(listen=address, key=KEY)) as comm, serve(comm, handlers):
        yield comm


async def test_clients_that_come_and_go_leave_nothing_behind(free_address):
    async def visit():
        async with open_client(free_address, Config(key=KEY)) as client:
            assert await call(client, 0, "abs", -1) == 1
        await until(lambda: not comm.engine.peers.outsiders)

    async with world_of_one(free_address, {"abs": abs}) as comm:
        await visit()
        before = psutil.Process().num_fds()
        for _ in range(10):
            await visit()
        await until(lambda: psutil.Process().num_fds() <= before)
        assert not (comm.engine.peers.anyone_gone or comm.engine.inbox.messages())


async def test_the_death_of_a_client_cancels_its_calls_and_nothing_else(processes, free_address):
    async def doomed(address):
        async with open_client(address) as client:
            await call(client, 0, "kill", os.getpid())

    async def kill(pid):
        try:
            os.kill(pid, 9)
            await trio.sleep_forever()
        finally:
            cancelled.set()

    cancelled = trio.Event()
    async with world_of_one(free_address, {"kill": kill}) as comm:
        processes.start(processes.script(doomed, free_address), env={"NEXUS_TRIO_KEY": KEY})
        await cancelled.wait()
        assert await all_reduce(comm, 1) == 1


async def test_a_client_needs_an_address_an_answer_and_the_key(free_address):
    with pytest.raises(ConfigError, match="needs an address"):
        await open_client().__aenter__()
    with pytest.raises(PeerFailed, match=f"no member of the world at {free_address} answers"):
        await open_client(free_address, Config(unreachable_timeout=0.1)).__aenter__()
    async with world_of_one(free_address, {}):
        with pytest.raises(AuthError):
            await open_client(free_address, Config(key=KEY[::-1])).__aenter__()
        with pytest.raises(KeyError):  # As itself.
            async with open_client(free_address, Config(key=KEY)):
                raise KeyError


@pytest.mark.parametrize("topology", ["full_mesh", "k_regular:2"])
async def test_a_client_costs_an_elastic_world_no_epoch_and_follows_its_members(topology):
    starts, config = iter(range(9)), Config(topology=topology)

    async def client_main():
        async with open_client() as client:
            first = [await call(client, rank, "epoch") for rank in range(client.size)]
            await trio.sleep_until(5)
            with pytest.raises(PeerFailed):
                await call(client, 0, "epoch")
            await client.refresh()
            return first, [await call(client, each, "epoch") for each in client.members]

    async def main():
        if next(starts) == 4:
            return await client_main()
        async with open_elastic_world(config=config) as world:
            async with serve(world.comm, {"epoch": lambda: world.epoch}):
                while trio.current_time() < 8:
                    await trio.sleep_until(trio.current_time() // 0.5 * 0.5 + 0.5)
                    await world.boundary()
            return world.epoch

    def plan(sim):
        sim.join(at=1.1)
        sim.crash(0, at=2.1)
        sim.join(at=3.1)

    assert (await simulate(4, main, plan=plan))[1][1:] == [2, 2, 2, ([0] * 4, [2] * 4), 2]


def test_a_client_on_another_host_notices_a_cut_cable_and_links_again(hosts):
    async def ask(address):
        async with open_client(address) as client:
            print([await call(client, rank, "who", "x") for rank in range(2)], flush=True)
            input()
            try:
                await call(client, 1, "who", "x")
            except PeerFailed as error:
                print(error.kind, flush=True)
            input()
            for rank in range(2):
                await call(client, rank, "end")

    a, b, c = hosts.add(3)
    ranks = hosts.start_world([a, b], serve_until_told, listen=f"0.0.0.0:{PORT + 1}")
    client = c.start(ask, f"{b.address}:{PORT + 1}", unreachable_timeout=4)
    assert client.stdout.readline() == "[(0, 'x'), (1, 'x')]\n"
    hosts.cut(c)
    print(file=client.stdin, flush=True)
    assert client.stdout.readline() == "unreachable\n"
    hosts.repair()
    print(file=client.stdin, flush=True)
    assert succeed([*ranks, client])[:2] == ["2 ()"] * 2
