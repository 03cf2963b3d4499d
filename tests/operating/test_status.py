"""`status` and `stacks` on real jobs."""

# ruff: noqa: F821 (The ranks' functions see the prelude of processes.py.)

import json
import os
import signal
import socket
import threading

import numpy as np
import psutil
import pytest

from nexus_collectives import all_reduce, barrier
from nexus_trio import Config, ConfigError, open_world
from nexus_trio._monitor.door import local_tokens
from nexus_trio._operator.observer import Observer
from nexus_trio._operator.verdict import judge
from support import wait_until
from support.hosts import PORT
from support.launchers import TORCHRUN
from support.operating import hang, train_on, trains_on, verdict_is
from support.processes import finish
from support.torch_ranks import ENV


def column(status, name):
    return [rank[name] for rank in status["ranks"]]


def check_names_the_sleeper(operator, *arguments, on=None):
    def all_wait(status):
        return verdict_is("waiting", 2)(status) and column(status, "waiting_for").count([2]) == 3

    status = operator.status_when(all_wait, *arguments, on=on)
    assert column(status, "waiting_for") == [[2], [2], [], [2]]
    assert status["ranks"][2]["where"].split(" (")[0].endswith("load_batch")
    assert all("all_reduce" in status["ranks"][rank]["call"] for rank in (0, 1, 3))
    verdict = operator.say("status", *arguments, on=on).splitlines()[-1]
    assert f"Rank 2 (host {status['ranks'][2]['host']}, pid {status['ranks'][2]['pid']})" in verdict
    stacks = operator.say("stacks", *arguments, on=on).strip().split("\n\n")
    (odd,) = (each for each in stacks if "load_batch" in each)
    assert odd.startswith("rank 2: thread MainThread")
    assert any(each.startswith("ranks 0, 1, 3:") and "all_reduce" in each for each in stacks)
    return status


@pytest.mark.parametrize("elastic", [False, True])
@pytest.mark.parametrize("topology", ["full_mesh", "k_regular:2"])
def test_a_rank_that_is_asleep_is_named_with_its_function(processes, operator, elastic, topology):
    job = processes.start_job(4, hang, elastic, env={"NEXUS_TRIO_TOPOLOGY": topology})
    status = check_names_the_sleeper(operator)
    counts = [[each["count"] for each in calls[:2]] for calls in column(status, "last_calls")]
    assert counts == [[501, 1], [501, 1], [500, 1], [501, 1]]
    assert ", 500 to 501 times" in operator.say("status")
    assert "shm" in status["ranks"][0]["transports"] and status["is_elastic"] == elastic
    assert "_run.py" in operator.say("stacks") and "Watchdog.run" in operator.say("stacks", "--all")
    job.terminate()
    assert "refused" not in finish(job).stderr


@pytest.mark.parametrize("transports", ["tcp", "quic"])
def test_it_is_named_from_any_host_and_so_are_a_stopped_and_a_lost_one(hosts, operator, transports):
    a, b, c, outside = hosts.add(4)
    settings = {"key": operator.key, "transports": transports, "unreachable_timeout": 600}
    ranks = hosts.start_world([a, a, b, c], hang, **settings)
    status = check_names_the_sleeper(operator, on=c)
    assert column(status, "host") == ["host0", "host0", "host1", "host2"]
    check_names_the_sleeper(operator, status["address"], on=outside)
    assert "no job on this host" in operator.refusal("status", on=outside)

    for rank in ranks[1:3]:
        rank.send_signal(signal.SIGSTOP)
    hosts.cut(c)
    expected = ["waiting", "stopped", "silent", "unreachable"]
    operator.status_when(lambda x: column(x, "state") == expected, status["address"], on=outside)
    stacks = operator.say("stacks", status["address"], on=outside)
    assert f"rank 1 (host host0, pid {ranks[1].pid}) is stopped" in stacks
    assert f"rank 2 (host host1, pid {ranks[2].pid}) does not answer" in stacks


def test_the_launchers_rendezvous_leads_to_monitors_on_the_ports_that_a_firewall_opens(
    processes, hosts, operator
):
    *places, outside = hosts.add(3)
    address, script = f"{places[0].address}:{PORT}", processes.script(hang)
    for number, host in enumerate(places):
        host.nft(
            "table inet f { chain i { type filter hook input priority 0; policy drop;"
            "iif lo accept; ct state established accept;"
            "tcp dport { 29400-29403, 29500-29501 } accept; }; }"
        )
        options = ["-n2", "--hosts=2", f"--host-rank={number}", f"--rendezvous={address}"]
        settings = {"key": operator.key, "listen": "0.0.0.0:29401", "monitor": 29500}
        host.python("-m", "nexus_trio", "run", *options, script, **settings)
    check_names_the_sleeper(operator, address, on=outside)


def test_it_is_named_under_torchrun_with_the_backend(processes, operator):
    def main():
        import torch
        import torch.distributed as dist

        def load_batch():
            time.sleep(600)

        dist.init_process_group("nexus")
        group = dist.new_group([3, 2, 1, 0])
        for count in range(9):
            if (dist.get_rank(), count) == (2, 8):
                load_batch()
            dist.all_reduce(torch.ones(2), group=group)

    torchrun = [*TORCHRUN[1:-1], "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
    processes.start(*torchrun, processes.script(main), env=ENV)
    check_names_the_sleeper(operator)


def test_stopped_ranks_are_named_and_answer_again_afterwards(processes, operator):
    async def main():
        async with open_world() as comm:
            while not await all_reduce(comm, os.path.exists("end"), "or"):
                await trio.sleep(0.01)

    job = processes.start_job(3, main)
    pids = column(operator.status_when(lambda x: x["ranks"][0]["last_calls"]), "pid")
    os.kill(pids[1], signal.SIGSTOP)
    status = operator.status_when(lambda x: "waited for it" in x["verdict"]["text"])
    assert verdict_is("silent", 1)(status) and "is stopped" in status["verdict"]["text"]
    assert column(status, "waiting_for") == [[1], [], [1]]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: all(psutil.Process(pid).status() == "stopped" for pid in pids), 60)
    refusal = operator.refusal("status")
    assert all(f"pid {pid} on this host is stopped" in refusal for pid in pids)
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    watch = operator.start("status", "--watch", "--json", "--timeout=30")
    assert column(json.loads(watch.stdout.readline()), "pid") == pids
    assert column(json.loads(watch.stdout.readline()), "pid") == pids
    (processes.folder / "end").touch()
    assert (job.wait(), watch.wait()) == (0, 0) and watch.stderr.read() == "The job has ended.\n"


def test_a_rank_that_holds_the_gil_is_named_and_one_that_spins_in_python_answers(
    processes, operator
):
    async def main():
        import ctypes

        def spin():
            while True:
                pass

        async with open_world() as comm:
            await barrier(comm)
            if comm.rank:
                spin() if comm.rank == 1 else ctypes.PyDLL(None).sleep(600)
            await barrier(comm)

    processes.start_job(3, main)
    status = operator.status_when(lambda x: column(x, "state") == ["waiting", "blocked", "silent"])
    assert "spin" in status["ranks"][1]["where"] and "holds the GIL" in status["verdict"]["text"]
    assert status["ranks"][0]["waiting_for"] == status["verdict"]["ranks"] == [1, 2]


def test_a_slow_rank_is_named(processes, operator):
    async def main():
        async with open_world() as comm:
            while True:
                time.sleep(0.14 if comm.rank == 1 else 0.02)
                await barrier(comm)

    processes.start_job(3, main)
    assert "Rank 1 " in operator.status_when(verdict_is("slow", 1))["verdict"]["text"]


def test_training_shows_its_progress_and_each_ranks_speed(processes, operator):
    processes.start_job(3, train_on, {})
    (processes.folder / "slow").write_text(
        str(operator.status_when(trains_on(3))["ranks"][2]["pid"])
    )
    status = operator.status_when(verdict_is("slow", 2))
    training, paces = status["training"], column(status, "pace")
    assert (training["total_steps"], training["samples"]) == (8 * 10**6, 12 * training["step"])
    assert training["loss"] >= 0 and training["seconds_left"] > 0
    assert paces[2]["speed"] < paces[0]["speed"] and paces[2]["waiting"] < paces[0]["waiting"]
    assert "of 8,000,000, epoch " in (text := operator.say("status")) and "samples/s" in text


def test_a_deadlock_is_spelt_out_on_a_tag_that_has_been_renumbered(processes, operator):
    async def main():
        async with open_world() as comm:
            for tag in range(1, 300):
                await barrier(comm, tag=tag % 100)
            if comm.rank == 2:
                await comm.recv(0, tag=7)
            await barrier(comm, tag=5)

    processes.start_job(3, main)
    status = operator.status_when(verdict_is("deadlock", 0, 2))
    assert column(status, "waiting_for") == [[2], [2], [0]]
    assert "rank 2 waits for rank 0 in recv from rank 0" in status["verdict"]["text"]


def test_a_deadlock_is_found_beside_an_unrelated_wait(processes, operator):
    async def main():
        async with open_world() as comm:
            await (comm.recv([1, 0, 3][comm.rank]) if comm.rank < 3 else trio.sleep_forever())

    processes.start_job(4, main)
    operator.status_when(verdict_is("deadlock", 0, 1))


def test_tasks_that_only_listen_are_no_deadlock_and_hide_no_culprit(processes, operator):
    async def main():
        async with open_world() as comm, trio.open_nursery() as nursery:
            nursery.start_soon(comm.recv, (comm.rank + 1) % 3)
            while not os.path.exists("go"):
                await trio.sleep(0.01)
            while comm.rank != 2 or not os.path.exists("hang"):
                await trio.sleep(0.01)
                await barrier(comm)
            await trio.sleep_forever()

    processes.start_job(3, main)
    status = operator.status_when(lambda x: all((each or 0) > 1 for each in column(x, "seconds")))
    assert verdict_is("waiting")(status) and "while another task" in status["verdict"]["text"]
    (processes.folder / "go").touch()
    operator.status_when(verdict_is("well"))
    (processes.folder / "hang").touch()
    assert "in barrier" in operator.status_when(verdict_is("waiting", 2))["verdict"]["text"]


def test_a_worker_is_not_slow_beside_its_server(processes, operator):
    async def main():
        async with open_world() as comm:
            while True:
                time.sleep(0.05 * comm.rank)
                await (comm.send(None, 0) if comm.rank else comm.recv(1))

    processes.start_job(2, main)
    status = operator.status_when(lambda x: (x["ranks"][0]["waiting_share"] or 0) > 0.7)
    assert status["verdict"]["kind"] != "slow"


def test_a_rank_that_cannot_reach_its_rendezvous_says_so_and_answers_later_too(
    processes, operator, free_address
):
    def start(rank):
        settings = {"RENDEZVOUS": free_address, "SIZE": "4", "RANK": str(rank)}
        processes.start(script, env={f"NEXUS_TRIO_{name}": x for name, x in settings.items()})

    script = processes.script(hang)
    start(2)
    operator.status_when(lambda x: f"{free_address} cannot be reached" in x["verdict"]["text"])
    for rank in (0, 1, 3):
        start(rank)
    check_names_the_sleeper(operator)


def test_several_jobs_are_listed_and_chosen_and_another_key_gets_no_answer(
    processes, operator, free_address
):
    processes.start_job(4, hang, options=["--rendezvous", free_address])
    processes.start_job(1, train_on, {}, env={"NEXUS_TRIO_JOB": "[red]\x1b[2Jone"})
    ready = [[False], [True]]
    jobs = operator.status_when(
        lambda x: sorted([bool(j["training"])] for j in x.get("jobs", ()) if j["ranks"]) == ready
    )["jobs"]
    check_names_the_sleeper(operator, free_address)
    check_names_the_sleeper(operator, free_address.replace("127.0.0.1", "localhost"))
    (alone,) = (each["id"] for each in jobs if each["training"])
    assert "[red]\\x1b[2Jone" in operator.say("status") and alone in operator.refusal("stacks")
    assert "an elastic world of 1" in operator.say("status", alone)
    assert "no job 'other'" in operator.refusal("status", "other")

    stranger = {"NEXUS_TRIO_KEY": "not the key of this job"}
    for command in (["status"], ["stacks"], ["drain", "0"], ["save"], ["stop"]):
        result = processes.command(*command, free_address, env=stranger)
        assert result.returncode == 1 and "different cluster key" in result.stderr
    assert "another cluster key" in processes.command("stop", env=stranger).stderr


def test_a_job_that_cannot_start_says_for_whom_it_waits(processes, operator):
    async def main():
        if os.environ["RANK"] == "1":
            await trio.sleep_forever()
        async with open_world():
            pass

    processes.start_job(3, main)
    status = operator.status_when(lambda x: x["verdict"]["text"].endswith("waiting for rank 1."))
    assert status["verdict"]["kind"] == "starting"


async def test_the_record_has_the_last_calls_and_nothing_outlasts_the_world(operator, free_address):
    config = Config(rendezvous=free_address, size=1, rank=0)
    threads, descriptors = threading.active_count(), psutil.Process().num_fds()
    async with open_world(config) as comm:
        for length in [*range(1, 12), 11, 11, 3]:
            await all_reduce(comm, np.zeros(length))
        await barrier(comm)
        (rank,) = judge(await Observer(None, config, 60).survey()).ranks
    calls = [(each.call.partition(", op")[0], each.count) for each in rank.last_calls]
    lengths = [(3, 1), (11, 3), *((length, 1) for length in range(10, 6, -1))]
    assert calls[:7] == [("barrier()", 1), *((f"all_reduce(float64({n},)", c) for n, c in lengths)]
    assert local_tokens(operator.key)[0] == [] and psutil.Process().num_fds() == descriptors
    assert "nexus-trio monitor" not in [each.name for each in threading.enumerate()[threads:]]


async def test_a_rank_may_do_without_a_monitor(operator, free_address):
    async with open_world(Config(rendezvous=free_address, size=1, rank=0, monitor="off")):
        assert local_tokens(operator.key)[0] == []
    with pytest.raises(ConfigError, match="1, 0 or a port"):
        Config(monitor=70000)


def test_junk_and_silence_at_a_monitor_keep_no_operator_out(processes, operator, free_address):
    host, port = free_address.split(":")
    processes.start_job(4, hang, env={"NEXUS_TRIO_MONITOR": port})
    operator.status_when(verdict_is("waiting", 2))
    with socket.create_connection((host, port)), socket.create_connection((host, port)) as junk:
        junk.sendall(b"GET / HTTP/1.1\r\n\r\n" * 100)
        check_names_the_sleeper(operator, free_address)
