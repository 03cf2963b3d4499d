"""What the core sees to by itself for a plugin on TCP, so that the plugin need not."""

import socket
from contextlib import asynccontextmanager

import pytest
import trio

from nexus_collectives import all_reduce
from nexus_elastic import open_elastic_world
from nexus_transports.tcp import TcpTransport
from nexus_trio import Config, ConfigError, Traits, open_world, run_local
from nexus_trio.lowlevel import join_address, split_address
from support import KEY


class Plain:
    """It reads no setting. It sets a socket option, which must survive."""

    api_version = 1
    traits = Traits(lifeline=True)

    def __init__(self, config):
        pass

    @asynccontextmanager
    async def listen(self, host):
        [listener] = await trio.open_tcp_listeners(0, host=host)
        with listener.socket as sock:
            sock.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, 7)
            yield join_address(host, sock.getsockname()[1]), listener

    @asynccontextmanager
    async def connect(self, address):
        async with await trio.open_tcp_stream(*split_address(address)) as stream:
            yield stream


def recording(plugin, streams):
    """`plugin`, with each stream that it dials or accepts put in `streams`."""

    class Recording(plugin):
        @asynccontextmanager
        async def listen(self, host):
            async with super().listen(host) as (address, listener):
                accept = listener.accept

                async def record():
                    streams.append(stream := await accept())
                    return stream

                listener.accept = record
                yield address, listener

        @asynccontextmanager
        async def connect(self, address):
            async with super().connect(address) as stream:
                streams.append(stream)
                yield stream

    return Recording


async def meet(check, config, **of_rank_0):
    async def main(rank):
        settings = {"size": 2, "rank": rank, "key": KEY} | config | (of_rank_0 if rank == 0 else {})
        async with open_world(Config(**settings)) as comm:
            check()
            assert await all_reduce(comm, 1) == 2

    async with trio.open_nursery() as nursery:
        for rank in range(2):
            nursery.start_soon(main, rank)


async def test_only_lifelines_have_a_time_limit():
    async def main(comm):
        await all_reduce(comm, 1)
        options = [
            (
                each.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT),
                each.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE),
            )
            for each in streams
        ]
        # Half a second may pass before a ping goes unanswered.
        assert options == [(3500, 1)] * 2 + [(0, 0)] * 2
        await all_reduce(comm, 1)

    streams = []
    config = Config(transports=[recording(Plain, streams)], unreachable_timeout=4)
    await run_local(2, main, config=config)


async def test_it_listens_on_the_fixed_port_and_keeps_its_options(free_address):
    def check():
        accepted = [each for each in streams if each.socket.getsockname()[1] == port]
        assert [each.getsockopt(socket.IPPROTO_IP, socket.IP_TTL) for each in accepted] == [7, 7]

    streams, port = [], split_address(free_address)[1]
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        config = {
            "rendezvous": join_address(*holder.getsockname()),
            "transports": [recording(Plain, streams)],
        }
        await meet(check, config, listen=free_address)


async def test_it_can_carry_the_rendezvous(free_address):
    await meet(lambda: None, {"rendezvous": f"Plain://{free_address}", "transports": [Plain]})


async def test_a_fixed_port_that_is_in_use_is_a_config_error(free_address):
    config = Config(listen=free_address, key=KEY, transports=[TcpTransport, Plain])
    with pytest.raises(ConfigError, match=f"Plain cannot listen on {free_address}: .*in use"):
        async with open_elastic_world({}, config=config):
            pass
