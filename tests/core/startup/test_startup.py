"""The rendezvous, the key, and strangers at the door."""

import socket
import stat
from contextlib import suppress

import psutil
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from nexus_collectives import all_reduce
from nexus_trio import (
    AuthError,
    CollectiveTimeout,
    Config,
    ConfigError,
    NexusError,
    open_world,
    run_local,
)
from nexus_trio._startup.endpoints import listen_on_loopback
from nexus_trio._startup.rendezvous import open_rendezvous
from nexus_trio.lowlevel import split_address
from support import KEY


async def join(**settings):
    async with open_world(Config(**{"key": KEY, "size": 2} | settings)) as comm:
        return comm.rank, await all_reduce(comm, 1)


async def join_in_turn(*arrivals, **shared):
    """Start each rank once the last is waiting. Return the results, or the errors."""
    outcomes = [None] * len(arrivals)

    async def arrive(index):
        try:
            outcomes[index] = await join(**shared | arrivals[index])
        except NexusError as error:
            outcomes[index] = error

    async with trio.open_nursery() as nursery:
        for index in range(len(arrivals)):
            nursery.start_soon(arrive, index)
            await wait_all_tasks_blocked()
    return outcomes


def listening():
    sockets = psutil.Process().net_connections("tcp")
    return [tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN]


async def test_ranks_start_in_any_order(free_address):
    ranks = [{"rank": 2}, {"rank": 0}, {"rank": 1}]
    assert await join_in_turn(*ranks, rendezvous=free_address, size=3) == [(2, 3), (0, 3), (1, 3)]


async def test_without_a_rank_one_is_given_in_order_of_arrival(free_address):
    ranks = [{"rank": 0}, {}, {"size": None}, {"rank": 2}]
    outcomes = await join_in_turn(*ranks, rendezvous=free_address, size=4)
    assert [rank for rank, _ in outcomes] == [0, 1, 3, 2]


async def test_the_first_address_that_answers_is_used(free_address):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        both = f"127.0.0.1:{deaf.getsockname()[1]},{free_address}"
        ranks = [{"rank": 0, "rendezvous": free_address}, {"rank": 1, "rendezvous": both}]
        assert await join_in_turn(*ranks) == [(0, 2), (1, 2)]


async def test_listen_and_advertise(free_address):
    port = split_address(free_address)[1]
    ranks = [
        {"rank": 0, "listen": f"127.0.0.2:{port}", "advertise": "127.0.0.2"},
        {"rank": 1, "listen": "127.0.0.3"},
    ]
    assert await join_in_turn(*ranks, rendezvous=free_address, transports="tcp") == [(0, 2), (1, 2)]


async def test_on_loopback_everything_listens_on_loopback():
    async def main(comm):
        return {host for host, _ in listening()}

    assert await run_local(2, main) == [{"127.0.0.1"}] * 2


async def test_a_start_up_timeout_names_the_missing_ranks_on_all(free_address):
    ranks = [{"rank": 0, "timeout": 1}, {"rank": 2}]
    for error in await join_in_turn(*ranks, rendezvous=free_address, size=4):
        assert (type(error), error.missing) == (CollectiveTimeout, (1, 3))


@pytest.mark.parametrize("rank", [1, None])
async def test_only_rank_0_founds_a_world(free_address, rank, autojump_clock, caplog):
    with pytest.raises(CollectiveTimeout, match=f"{free_address} cannot be reached"):
        await join(rendezvous=free_address, rank=rank, timeout=40)
    assert "has waited 30 s to start" in caplog.text


async def test_a_busy_port_fails_by_address():
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        address = f"127.0.0.1:{squatter.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"cannot listen on {address} .*in use"):
            await join(rendezvous=address, rank=0)


async def test_incomplete_settings_are_named(free_address):
    with pytest.raises(ConfigError, match="NEXUS_TRIO_RENDEZVOUS"):
        await join(rank=0)
    with pytest.raises(ConfigError, match="NEXUS_TRIO_SIZE"):
        await join(rank=0, size=None, rendezvous=free_address)


@pytest.mark.parametrize(
    ("stranger", "error", "text"),
    [
        ({"rank": 1, "key": "another key, just as long"}, AuthError, "different cluster key"),
        ({"rank": 1, "size": 3}, ConfigError, "has size 2"),
        ({"rank": 5, "size": None}, ConfigError, "has size 2"),
        ({"rank": 1, "topology": "hypercube"}, ConfigError, "NEXUS_TRIO_TOPOLOGY"),
        ({"rank": 0}, ConfigError, "already at this rendezvous"),
    ],
)
async def test_a_rank_that_does_not_belong_is_refused_and_the_job_goes_on(
    free_address, stranger, error, text
):
    first, refused, last = await join_in_turn(
        {"rank": 0}, stranger, {"rank": 1}, rendezvous=free_address
    )
    assert (first, last, type(refused)) == ((0, 2), (1, 2), error)
    assert text in str(refused)


@pytest.mark.parametrize(
    "junk", [b"", b"GET / HTTP/1.1\r\n\r\n", b"nexus-trio\1\0" + b"\xff" * 999]
)
async def test_junk_and_silence_on_every_port_harm_nothing(free_address, junk):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: join(rendezvous=free_address, rank=0, transports="tcp"))
        await wait_all_tasks_blocked()
        streams = [await trio.open_tcp_stream(*address) for address in listening()]
        assert len(streams) == 2
        for stream in streams:
            await stream.send_all(junk)
        assert await join(rendezvous=free_address, rank=1, transports="tcp") == (1, 2)
    for stream in streams:
        async with stream:
            with suppress(trio.BrokenResourceError):
                assert KEY.encode() not in b"".join([data async for data in stream])


async def test_the_key_file_is_made_private_and_must_stay_so(free_address, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    ranks = [{"rank": 0}, {"rank": 1}]
    assert await join_in_turn(*ranks, rendezvous=free_address, key=None) == [(0, 2), (1, 2)]
    (path,) = (tmp_path / "nexus-trio").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o644)
    with pytest.raises(ConfigError, match="chmod 600"):
        await join(rendezvous=free_address, rank=0, key=None)


async def test_processes_without_a_rank_never_fill_a_world_by_themselves():
    async with listen_on_loopback() as bound, open_rendezvous(bound, 2, KEY) as rendezvous:
        first, extra, founder = await join_in_turn(
            {}, {}, {"rank": 0}, rendezvous=rendezvous.address
        )
    assert (founder, first, type(extra)) == ((0, 2), (1, 2), ConfigError)


async def test_a_busy_port_to_listen_on_is_not_skipped(free_address):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        address = f"127.0.0.1:{squatter.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"cannot listen on {address}"):
            await join(rendezvous=free_address, rank=0, listen=address)


@pytest.mark.parametrize("scheme", ["", "quic://"])
async def test_a_second_world_forms_at_the_address_of_one_that_is_open(free_address, scheme):
    sums = []

    async def main(rank):
        config = Config(rendezvous=scheme + free_address, size=2, rank=rank, key=KEY)
        async with open_world(config) as first, open_world(config) as second:
            sums.append((await all_reduce(first, 1), await all_reduce(second, 2)))

    async with trio.open_nursery() as nursery:
        for rank in range(2):
            nursery.start_soon(main, rank)
    assert sums == [(2, 4)] * 2


async def test_rank_0_gives_up_without_waiting_for_its_own_seat(free_address, autojump_clock):
    autojump_clock.autojump_threshold = 0.05
    with pytest.raises(CollectiveTimeout, match="waiting for rank 1"):
        await join(rendezvous=free_address, rank=0, timeout=1)
    assert trio.current_time() == 1


async def test_a_rendezvous_that_is_about_to_close_seats_nobody():
    async with listen_on_loopback() as bound, open_rendezvous(bound, 2, KEY, once=True):
        ranks = [{"rank": 0}, {"rank": 1}]
        assert await join_in_turn(*ranks, rendezvous=bound.address) == [(0, 2), (1, 2)]
        with pytest.raises(CollectiveTimeout, match="cannot be reached"):
            await join(rendezvous=bound.address, rank=1, timeout=0.2)
