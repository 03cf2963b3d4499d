"""Unchanged scripts under real launchers."""

import json
import os
import socket

import pytest

from nexus_collectives import all_gather_values
from nexus_trio import Config, open_world
from nexus_trio._addresses import split_address
from nexus_trio._config.detect import rendezvous_for
from support import until, wait_until
from support.launchers import MPICH, OPEN_MPI, TORCHRUN, needs_mpich
from support.processes import finish

# The shell stays between the launcher and the rank, as a user's wrapper script would.
WRAPPER = ["sh", "-c", '"$@"; exit $?', "sh"]


async def report(*others):
    """Every rank waits until all ranks of all jobs are running, so that start-ups overlap."""
    import json

    name, config = os.environ["NAME"], Config()
    open(f"{name}{config.rank}.started", "w").close()
    await until(lambda: all(os.path.exists(f"{other}.started") for other in others))
    async with open_world() as comm:
        seen = await all_gather_values(comm, f"{name}{config.rank}")
    with open(f"{name}{comm.rank}.json", "w") as file:
        json.dump({"seen": seen, "job": config.job, "rendezvous": config.rendezvous}, file)


def check_world(processes, jobs, name, size):
    for result in map(finish, jobs):
        assert result.returncode == 0, result.stdout + result.stderr
    ranks = [f"{name}{rank}" for rank in range(size)]
    reports = [json.loads((processes.folder / f"{rank}.json").read_text()) for rank in ranks]
    assert reports == [reports[0] | {"seen": ranks}] * size
    return reports[0]


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param([*TORCHRUN, "--standalone", "--nproc-per-node=2"], id="torchrun"),
        pytest.param([*OPEN_MPI, "--oversubscribe", "-n", "2"], id="openmpi"),
        pytest.param([MPICH, "-n", "2"], id="mpich", marks=needs_mpich),
    ],
)
def test_two_jobs_of_a_launcher_form_a_world_each_on_loopback(processes, launcher):
    script = processes.script(report, "a0", "a1", "b0", "b1")
    a, b = (processes.start(script, under=launcher + WRAPPER, env={"NAME": x}) for x in "ab")
    one, other = check_world(processes, [a], "a", 2), check_world(processes, [b], "b", 2)
    assert one["job"] != other["job"]
    assert one["rendezvous"] == rendezvous_for(one["job"], "127.0.0.1")


def srun_task(job, rank):
    """A stand-in: the variables that srun sets."""
    numbers = {"JOB_ID": job, "STEP_ID": 0, "PROCID": rank, "LOCALID": rank}
    numbers |= {"STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 1, "STEP_NODELIST": "node"}
    return {f"SLURM_{name}": str(value) for name, value in numbers.items()}


def first_address(job):
    return split_address(rendezvous_for(f"Slurm {job}.0", "127.0.0.1").split(",")[0])


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def test_two_jobs_whose_ports_collide_do_not_meet(processes):
    other = next(job for job in range(2, 10**5) if first_address(job) == first_address(1))
    script = processes.script(report)

    def start(name, job, rank):
        return processes.start(script, env=srun_task(job, rank) | {"NAME": name})

    a0 = start("a", 1, 0)  # It waits for a rank 1, at the first address of both jobs.
    wait_until(lambda: is_listening(first_address(1)), 60)
    check_world(processes, [start("b", other, 1), start("b", other, 0)], "b", 2)
    check_world(processes, [a0, start("a", 1, 1)], "a", 2)


def test_our_own_launcher_under_another_is_the_one_that_counts(processes):
    job = processes.start_job(2, report, env=srun_task(1, 1) | {"NAME": "a"})
    assert check_world(processes, [job], "a", 2)["job"] is None
