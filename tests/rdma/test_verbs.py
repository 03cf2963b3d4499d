"""The fabric on libibverbs and a device. `make test-rdma` runs these.

A new interpreter takes the guest ten seconds, so the ranks are forked from this process.
"""

import gc
import json
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
import trio

from nexus_collectives import all_reduce, barrier
from nexus_elastic import open_elastic_world
from nexus_trio import Config, NexusError, open_world
from nexus_trio._cli.doctor.probe import _examine
from nexus_trio._engine.worlds.group import as_group
from nexus_trio.testing import TransportTests
from support import KEY, MiB, every_collective
from support.transports import scan_for_plugins_once

pytestmark = pytest.mark.rdma

on_the_cable = pytest.mark.skipif(
    "SOFT_ROCE_CABLE" not in os.environ, reason="it needs the guest's cable"
)

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True, scope="module")
def _start_ranks_quickly():
    scan_for_plugins_once()
    gc.freeze()


def run_ranks(size, main, *, apart=False, **settings):
    """Return each rank's result, or its exit code. Ranks that are `apart` have an end of the cable
    each. Their lifelines are on loopback."""

    def run(rank, results):
        if apart:
            os.environ["NEXUS_TRIO_FABRIC_DEVICE"] = f"rxe{rank}"
        place = {"rendezvous": address, "size": size, "rank": rank, "key": KEY, "monitor": False}
        results.send(trio.run(main, Config(**{"transports": "fabric"} | place | settings)))

    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        pipes = [FORK.Pipe(duplex=False) for _ in range(size)]
        ranks = [FORK.Process(target=run, args=[n, pipe[1]]) for n, pipe in enumerate(pipes)]
        try:
            for each in ranks:
                each.start()
            for each in ranks:
                each.join()
        finally:
            for each in ranks:
                each.kill()
                each.join()
    return [each.exitcode or pipe[0].recv() for each, pipe in zip(ranks, pipes, strict=True)]


def summing(nbytes, calls):
    """Returns whether every sum was right."""

    async def main(config):
        base, is_right = np.arange(nbytes // 4, dtype=np.int32), True
        async with open_world(config) as comm:
            for call in range(calls):
                total = await all_reduce(comm, base * (comm.rank + call))
                is_right &= np.array_equal(total, base * (1 + 2 * call))
            return is_right

    return main


def cable_counts(what):
    """At each end."""
    shown = subprocess.check_output(["ip", "-json", "-statistics", "link", "show", "type", "veth"])
    return [each["stats64"]["tx"][what] for each in json.loads(shown)]


def lose(percent):
    for end in ("cable0", "cable1"):
        netem = ["netem", "limit", "10000", "loss", f"{percent}%"]
        subprocess.run(["tc", "qdisc", "replace", "dev", end, "root", *netem], check=True)


@contextmanager
def mended_cable():
    try:
        yield
    finally:
        for end in ("cable0", "cable1"):
            subprocess.run(["tc", "qdisc", "delete", "dev", end, "root"], check=False)


class TestConformance(TransportTests):
    time_limit = 120.0

    @pytest.fixture
    def transport(self):
        return "fabric"


def test_every_collective_with_no_setting_but_the_transport():
    async def main(config):
        async with open_world(config) as comm:
            await every_collective.check(comm)
            peers = as_group(comm).peers
            return {peers[rank].driver.transport for rank in range(3) if rank != comm.rank}

    assert run_ranks(3, main) == [{"fabric"}] * 3


def test_an_elastic_job_outlives_a_killed_rank():
    async def main(config):
        async def step(comm, number):
            if number == 3 and config.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return np.unique(await all_reduce(comm, np.full(50_000, 10**config.rank))).tolist()

        async with open_elastic_world(config=config) as world:
            return [await world.step(step, number) for number in range(6)]

    sums = [[111]] * 3 + [[101]] * 3
    assert run_ranks(3, main) == [sums, -signal.SIGKILL, sums]


def test_a_forked_child_that_collects_its_garbage_does_not_harm_its_parents_link():
    async def main(config):
        async with open_world(config) as comm:
            for _ in range(3):
                if (child := os.fork()) == 0:
                    gc.collect()
                    os._exit(0)
                total = await all_reduce(comm, np.full(20_000, 1))
                assert os.waitpid(child, 0)[1] == 0 and (total == 2).all()
            return "sound"

    assert run_ranks(2, main) == ["sound"] * 2


def test_a_rank_that_waits_sleeps():
    async def main(config):
        async with open_world(config) as comm:
            await barrier(comm)
            began = resource.getrusage(resource.RUSAGE_SELF).ru_utime
            time.sleep(4 * comm.rank)
            await barrier(comm)
            return resource.getrusage(resource.RUSAGE_SELF).ru_utime - began

    assert run_ranks(2, main)[0] < 2


def test_doctor_names_the_port_or_a_low_limit_on_locked_memory():
    def unprivileged():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
        if os.getuid() == 0:
            os.setuid(65534)
        finding = trio.run(_examine, "fabric", 200)
        sys.exit(
            0 if "64 KiB" in finding.reason and "ulimit -l" in finding.reason else str(finding)
        )

    finding = trio.run(_examine, "fabric", 200)
    assert finding.verdict == "works" and " port " in finding.reason and "GID" in finding.reason
    (child := FORK.Process(target=unprivileged)).start()
    child.join()
    assert child.exitcode == 0


@on_the_cable
@pytest.mark.parametrize("encrypt", [False, True])
def test_the_cable_carries_little_more_than_the_payload(encrypt):
    before = sum(cable_counts("bytes"))
    assert run_ranks(2, summing(MiB, 4), apart=True, encrypt=encrypt) == [True, True]
    ratio = (sum(cable_counts("bytes")) - before) / (2 * 4 * MiB)
    print(f"The cable has carried {ratio:.3f} times the payload")
    assert 1 < ratio < 1.2


@on_the_cable
def test_a_loss_of_two_percent_changes_no_result():
    with mended_cable():
        lose(2)
        assert run_ranks(2, summing(MiB // 4, 6), apart=True) == [True, True]
        queues = json.loads(subprocess.check_output(["tc", "-json", "-statistics", "qdisc"]))
    assert sum(each["drops"] for each in queues) > 0


@on_the_cable
def test_a_cut_cable_raises_on_both_ranks_though_their_lifeline_holds():
    async def main(config):
        try:
            async with open_world(config) as comm:
                await barrier(comm)
                if comm.rank == 0:
                    lose(100)
                while True:
                    await all_reduce(comm, np.ones(1000))
        except NexusError as error:
            return str(error)

    with mended_cable():
        errors = run_ranks(2, main, apart=True)
    assert all("retry counter exceeded" in each for each in errors), errors


@on_the_cable
def test_a_pair_that_the_fabric_does_not_connect_takes_the_next_transport():
    async def main(config):
        async with open_world(config) as comm:
            return as_group(comm).peers[1 - comm.rank].driver.transport

    with mended_cable():
        lose(100)
        assert run_ranks(2, main, apart=True, transports="fabric,tcp") == ["tcp"] * 2


@on_the_cable
def test_paths_choose_their_devices():
    """Each path's own address is that of one device, so its traffic stays off the cable."""

    def received(device):
        with open(f"/sys/class/infiniband/{device}/ports/1/hw_counters/rcvd_pkts") as counter:
            return int(counter.read())

    before = [received(each) for each in ("rxe0", "rxe1")]
    settings = {"paths": "cable0,cable1", "listen": "192.0.2.1"}
    assert run_ranks(2, summing(2 * MiB, 2), **settings) == [True, True]
    assert all(received(f"rxe{n}") - count > 100 for n, count in enumerate(before))
