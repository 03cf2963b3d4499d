"""``nexus-trio run --min`` and ``--respawn``.

Where a script says `join_world(…, elastic=True)`, it speaks to the rendezvous as an elastic world's
member does, and files stand in for the rest of that world.
"""

import json
import os
import signal
import socket
import sys
import time

import pytest

from nexus_collectives import all_reduce
from nexus_trio import Config, open_world
from nexus_trio._launcher.exits import Exit, ExitLog, Standing
from nexus_trio.lowlevel import split_address
from support import until
from support.processes import finish


@pytest.fixture(params=["one host", "two hosts"])
def run_two(request, processes, free_address):
    """Run two ranks, and return the result of the launcher of rank 1."""

    def run_two(function, *args, options):
        if request.param == "one host":
            return processes.job(2, function, *args, options=options)
        where = [*options, "--hosts=2", f"--rendezvous={free_address}"]
        hosts = [
            processes.start_job(1, function, *args, options=[*where, f"--host-rank={host}"])
            for host in range(2)
        ]
        first, second = map(finish, hosts)
        assert first.returncode == second.returncode, first.stderr + second.stderr
        return second

    return run_two


def test_a_replacement_has_the_same_settings_and_no_rank(processes):
    async def main():
        import json

        config = Config()
        print(json.dumps([config.rank, config.rendezvous, config.key, config.job, config.listen]))
        if config.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if "NEXUS_TRIO_RANK" not in os.environ:
            open("replaced", "w").close()
        await until(lambda: os.path.exists("replaced"))

    above = {"NEXUS_TRIO_RANK": "0", "JOB_COMPLETION_INDEX": "0"}  # Neither may show through.
    env = above | {"NEXUS_TRIO_JOB": "mine", "NEXUS_TRIO_LISTEN": "127.0.0.1:7000"}
    result = processes.check(2, main, options=["--respawn"], env=env)
    dead, new = (json.loads(line[4:]) for line in sorted(result.stdout.splitlines())[1:])
    assert (dead[0], dead[3:]) == (1, ["mine", "127.0.0.1:7001"])
    assert new == [None, *dead[1:]]
    assert "was killed by SIGKILL. Starting a replacement." in result.stderr


@pytest.mark.parametrize(("options", "code"), [([], 5), (["--min=1"], 0)])
def test_when_the_restarts_are_used_up_min_decides(run_two, options, code):
    async def main(rank_0_ends):
        if (rank := Config().rank) != 0:
            print("started")
            with open("starts", "a") as starts:
                starts.write(".")
            sys.exit(5 if rank else 6)
        await until(lambda: os.path.exists("starts") and os.path.getsize("starts") == 3)
        time.sleep(0 if rank_0_ends else 100)

    limits = ["--respawn", "--max-restarts=2", "--grace=0.2", *options]
    result = run_two(main, code == 0, options=limits)
    assert (result.returncode, result.stdout) == (code, "[1] started\n" * 3), result.stderr


def test_a_replacement_takes_the_place_of_a_rank_that_died_before_start_up(run_two):
    async def main():
        if Config().rank == 1:
            sys.exit(3)
        async with open_world() as comm:
            print("rank", comm.rank, "sum", await all_reduce(comm, 1))

    result = run_two(main, options=["--respawn"])
    assert (result.returncode, "[1] rank 1 sum 2" in result.stdout) == (0, True), result.stderr


def test_the_founders_death_before_start_up_fails_the_job_and_is_its_cause(processes):
    async def main():
        if Config().rank == 0:
            sys.exit(3)
        async with open_world():
            pass

    assert processes.job(2, main, options=["--respawn", "--max-restarts=2"]).returncode == 3


async def lose_rank_1(then):
    from nexus_trio._startup.join import join_world
    from nexus_trio._startup.messages import Over

    config = Config()
    if config.rank is None:
        open("replaced", "w").close()
        if then == "comes late":
            await until(lambda: os.path.exists("over"))
    async with join_world(config, elastic=True) as place:
        if config.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if config.rank == 0:
            await until(lambda: os.path.exists("replaced" if then == "comes late" else "asked"))
            await place.tell(Over())
            open("over", "w").close()
            if then != "comes late":  # It outlasts the joiner, as it would if it saved a model.
                joiner = open("asked").read()  # noqa: SIM115
                await until(lambda: not os.path.exists(f"/proc/{joiner}"))
            return
        print("sent on to", *(info.rank for info in place.infos))
        if then != "waits":
            await place.tell(place.me)
            await place.tell(Over())
        with open("draft", "w") as draft:
            draft.write(str(os.getpid()))
        os.rename("draft", "asked")
        await until(lambda: os.path.exists("over"))
        os._exit(0 if then == "finishes" else 9)


@pytest.mark.parametrize(
    ("then", "code", "text"),
    [
        ("finishes", 0, "[1] sent on to 0\n"),
        ("waits", 0, "exited with code 9. The job had ended before it could join."),
        ("comes late", 0, "the job's elastic world has ended"),
        ("fails as a member", 9, "the job failed, first on the replacement of rank 1"),
    ],
    ids=["finishes", "waits", "comes late", "fails as a member"],
)
def test_a_joiner_finds_the_members_and_can_fail_the_job_only_as_one(run_two, then, code, text):
    result = run_two(lose_rank_1, then, options=["--respawn", "--grace=30"])
    assert (result.returncode, text in result.stdout + result.stderr) == (code, True), result.stderr
    # A member that dies with its world over is replaced, in case another run follows.
    assert result.stderr.count("Starting a replacement") == 1 + (then == "fails as a member")


@pytest.mark.parametrize(("options", "code"), [([], 0), (["--min=1"], 0), (["--min=1"], 4)])
def test_a_rank_that_has_left_is_no_failure_and_no_survivor(processes, options, code):
    async def main(code):
        from nexus_trio._startup.join import join_world
        from nexus_trio._startup.messages import Over

        async with join_world(Config(), elastic=True) as place:
            if place.me.rank == 1:
                os._exit(0)
            await until(lambda: not os.path.exists(f"/proc/{place.infos[1].pid}"))
            if code == 0:
                await place.tell(Over())
            os._exit(code)

    assert processes.job(2, main, code, options=options).returncode == code


def test_nothing_is_replaced_after_a_signal(processes):
    def main():
        print("started")
        time.sleep(100)

    job = processes.start_job(1, main, options=["--respawn"])
    job.stdout.readline()
    job.terminate()
    result = finish(job)
    assert (result.returncode, result.stdout) == (128 + signal.SIGTERM, "")
    assert "replacement" not in result.stderr


@pytest.mark.parametrize("by", ["option", "variable", "another job's variable"])
def test_one_host_can_be_given_the_address_at_which_joiners_call(processes, free_address, by):
    async def main():
        async with open_world():
            print(Config().rendezvous)

    given = {
        "option": {"options": [f"--rendezvous={free_address}"]},
        "variable": {"env": {"NEXUS_TRIO_RENDEZVOUS": free_address}},
        "another job's variable": {
            "env": {"NEXUS_TRIO_RENDEZVOUS": free_address, "NEXUS_TRIO_RANK": "1"}
        },
    }
    with socket.socket() as other_job:
        if by == "another job's variable":
            other_job.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            other_job.bind(split_address(free_address))
            other_job.listen()
        result = processes.check(2, main, **given[by])
    assert result.stdout.count(free_address) == (0 if by == "another job's variable" else 2)


@pytest.mark.parametrize("stage", ["lost", "unknown"])
def test_nothing_is_replaced_where_there_is_nobody_to_join(stage):
    assert ExitLog(4, 1, 9).judge(1, Standing(stage), outsider=False, ending=False) == "failed"


def test_a_death_that_was_made_good_is_not_the_cause_of_a_later_failure():
    exit_log = ExitLog(3, 3, 0)
    exit_log.record(Exit(0, "long ago", "", -9, "replaced"), 0)
    exit_log.record(Exit(1, "the culprit", "", 1, "replaced"), 0)
    assert not exit_log.has_failed
    exit_log.record(Exit(2, "the witness", "", 1, "failed"), 0)
    assert (exit_log.has_failed, exit_log.first_cause({}).name) == (True, "the witness")
    assert exit_log.first_cause({2: 1, 1: 1}).name == "the culprit"
