"""``nexus-trio run --hosts``. The launchers of all "hosts" run here, and meet on loopback."""

import math
import os
import re
import signal
import socket
import sys
import time
from contextlib import ExitStack

import pytest
import trio

from nexus_collectives import all_reduce, barrier
from nexus_trio import Config, open_world, run_local
from nexus_trio._engine.failure.watchdog import WARN_AFTER
from nexus_trio._launcher.exits import Exit
from nexus_trio._launcher.hosts import open_hosts
from nexus_trio._launcher.layout import Layout
from nexus_trio._startup import client
from support import KEY, wait_until
from support.processes import finish, is_running


@pytest.fixture
def start_host(processes, free_address):
    def start_host(host, n, function, *args, hosts=2, options=(), scheme="", env=None):
        where = [f"--hosts={hosts}", f"--host-rank={host}", f"--rendezvous={scheme}{free_address}"]
        return processes.start_job(n, function, *args, options=[*where, *options], env=env)

    return start_host


@pytest.fixture
def run_hosts(start_host):
    def run_hosts(*args, hosts=2, **keywords):
        started = [start_host(host, *args, hosts=hosts, **keywords) for host in range(hosts)]
        return list(map(finish, started))

    return run_hosts


async def add_up():
    async with open_world() as comm:
        print("sum", await all_reduce(comm, comm.rank), "of", comm.size)


def test_each_host_runs_its_share_of_one_world(run_hosts):
    for host, result in enumerate(run_hosts(2, add_up)):
        assert (result.returncode, result.stderr) == (0, "")
        assert sorted(result.stdout.splitlines()) == [
            f"[{rank}] sum 6 of 4" for rank in (2 * host, 2 * host + 1)
        ]


def test_every_host_exits_with_the_code_of_the_first_cause(run_hosts):
    async def main():
        try:
            async with open_world() as comm:
                if comm.rank == 2:
                    raise ValueError("no data")
                await barrier(comm)
        except ValueError:
            await trio.sleep(0.3)  # The others exit first.
            print("last words", file=sys.stderr)
            sys.exit(7)

    results = run_hosts(1, main, hosts=3, options=["--grace=30"])
    for result in results:
        assert result.returncode == 7
        assert re.search("the job failed, first on rank 2 .*exited with code 7", result.stderr)
    assert results[2].stderr.endswith("[2] last words\n")


@pytest.mark.parametrize(("dead", "code"), [(0, 5), (1, 5), (1, 0)])
def test_a_rank_that_ends_before_start_up_fails_the_job_on_every_host(run_hosts, dead, code):
    async def main(dead, code):
        if Config().rank == dead:
            sys.exit(code)
        async with open_world():
            pass

    results = run_hosts(1, main, dead, code, options=["--grace=30"])
    assert [result.returncode for result in results] == [code or 1] * 2
    assert f"rank {dead} exited with code {code} before the world" in results[1 - dead].stderr


def test_min_counts_the_ranks_of_all_hosts(run_hosts):
    async def main():
        async with open_world(on_failure="manual") as comm:
            if comm.rank == 0:
                os._exit(3)

    for result in run_hosts(1, main, options=["--min=1"]):
        assert result.returncode == 0
        assert "exited with code 3. 1 go on." in result.stderr


@pytest.mark.parametrize(
    ("victim", "number"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGTERM)]
)
def test_the_end_of_one_launcher_ends_the_job_on_the_other_hosts(start_host, victim, number):
    def main():
        print(os.getpid())
        time.sleep(100)

    hosts = [start_host(host, 1, main, options=["--grace=0.5"]) for host in range(2)]
    pids = [int(host.stdout.readline().split()[1]) for host in hosts]
    hosts[victim].send_signal(number)
    survivor = finish(hosts[1 - victim])
    assert survivor.returncode != 0
    assert f"the job failed, first on rank {victim} " in survivor.stderr
    assert ("lost with the launcher" in survivor.stderr) == (number == signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, pids)), 5)


def test_hosts_that_disagree_on_the_number_of_ranks_all_say_so_and_start_none(start_host):
    def main():
        print("started")

    for result in map(finish, [start_host(0, 2, main), start_host(1, 3, main)]):
        assert (result.returncode, result.stdout) == (1, "")
        assert all(text in result.stderr for text in ("hosts disagree", "-n 2", "-n 3"))


def test_a_host_with_another_count_of_hosts_or_key_is_refused_and_can_try_again(start_host):
    first = start_host(0, 1, add_up)
    for mistake, text in [
        ({"hosts": 3}, "--hosts 3 does not fit.*size 2"),
        ({"env": {"NEXUS_TRIO_KEY": KEY}}, "different cluster key"),
    ]:
        result = finish(start_host(1, 1, add_up, **mistake))
        assert result.returncode == 1
        assert re.search(text, result.stderr), result.stderr
    assert [finish(host).returncode for host in (start_host(1, 1, add_up), first)] == [0, 0]


@pytest.mark.parametrize(
    ("host", "text"),
    [(0, "is waiting for launcher 1"), (1, "The one with --host-rank 0 must listen there")],
)
def test_a_host_that_never_comes_is_named(start_host, host, text):
    result = finish(start_host(host, 1, add_up, env={"NEXUS_TRIO_TIMEOUT": "0.5"}))
    assert result.returncode == 1
    assert text in result.stderr


async def test_launchers_warn_of_nothing_while_a_long_job_runs(free_address, mock_clock, caplog):
    async def launcher(host):
        async def note(exit):
            heard.append((host, exit.rank))

        config = Config(size=2, rank=host, rendezvous=free_address)
        async with (
            open_hosts(
                config, KEY, Layout((1,) * config.size, config.rank), "", on_loopback=False
            ) as hosts,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(hosts.follow, note, None)
            mock_clock.autojump_threshold = 0.001
            await trio.sleep(2 * WARN_AFTER)
            mock_clock.autojump_threshold = math.inf
            await hosts.report(Exit(host, f"rank {host}", "exited with code 0", 0, "finished"))

    mock_clock.rate, heard = 1, []
    async with trio.open_nursery() as nursery:
        for host in range(2):
            nursery.start_soon(launcher, host)
    assert (sorted(heard), caplog.messages) == ([(0, 1), (1, 0)], [])


def test_a_signal_ends_a_launcher_that_waits_for_the_others(start_host, free_address):
    def is_waiting():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(free_address.split(":")[1]))) == 0

    host = start_host(0, 1, add_up, options=["--grace=1000"])
    wait_until(is_waiting, 60)
    host.send_signal(signal.SIGINT)
    assert finish(host).returncode == 128 + signal.SIGINT


@pytest.fixture
def free_ports():
    """The first of three in a row, held as `free_address` holds one."""
    for first in range(27000, 28000, 3):
        with ExitStack() as holders:
            try:
                for port in range(first, first + 3):
                    holder = holders.enter_context(socket.socket())
                    holder.bind(("", port))
                    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            except OSError:
                continue
            yield first
            return


def test_the_ranks_of_a_host_listen_on_consecutive_fixed_ports(start_host, free_ports):
    async def main():
        async with open_world(Config(transports="tcp")):
            print(Config().listen)

    hosts = [
        start_host(host, 2, main, env={"NEXUS_TRIO_LISTEN": f"127.0.0.{2 + host}:{free_ports}"})
        for host in range(2)
    ]
    for host, result in enumerate(map(finish, hosts)):
        assert sorted(result.stdout.splitlines()) == [
            f"[{2 * host + i}] 127.0.0.{2 + host}:{free_ports + i}" for i in range(2)
        ], result.stderr


@pytest.mark.parametrize(
    ("options", "env", "text"),
    [
        (["--hosts=2", "--host-rank=0"], {}, "--hosts needs"),
        (["--host-rank=0"], {}, "needs --hosts"),
        (["--hosts=2", "--host-rank=2", "--rendezvous=127.0.0.1:1"], {}, "hosts count from 0"),
        (["--hosts=2", "--host-rank=1", "--rendezvous=first"], {}, "expected host:port"),
        ([], {"NEXUS_TRIO_LISTEN": "127.0.0.1:65535"}, "port 65536 does not exist"),
        (
            ["--hosts=2", "--host-rank=1", "--rendezvous=127.0.0.1:1"],
            {"XDG_CONFIG_HOME": "/dev/null"},
            "Set NEXUS_TRIO_KEY",
        ),
    ],
)
def test_bad_options_for_hosts_start_nothing(processes, options, env, text):
    result = processes.command("run", "-n2", *options, "-m", "this", env=env)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert text in result.stderr
    assert "Traceback" not in result.stderr


async def test_rank_0_finds_its_launchers_rendezvous_though_its_own_loop_is_slow(monkeypatch):
    connect_to = client.connect_to

    def connect_slowly(address, config):
        if config.rank == 0:
            time.sleep(client.GRACE + 0.1)  # As the imports for QUIC do on a busy machine.
        return connect_to(address, config)

    monkeypatch.setattr(client, "connect_to", connect_slowly)
    assert await run_local(2, all_reduce, 1) == [2, 2]
