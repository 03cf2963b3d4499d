"""Launchers between hosts, as docs/clusters.md describes them."""

import importlib.util
import re
import shlex
import shutil

import pytest

from nexus_collectives import all_gather_values
from nexus_trio import open_world
from support import KEY, ROOT
from support.docs_code import code_blocks
from support.hosts import PORT, succeed
from support.launchers import MPICH, OPEN_MPI, TORCHRUN, needs_mpich
from support.processes import finish


async def report():
    import socket

    async with open_world() as comm:
        names = await all_gather_values(comm, socket.gethostname())
        if comm.rank == 0:
            print(*names)


@pytest.fixture
def two_hosts(hosts):
    """They know each other's names. As on Debian, a host's own name leads to loopback."""
    places = hosts.add(2)
    for host in places:
        host.resolve({each.name: each.address for each in places} | {host.name: "127.0.1.1"})
    return places


@pytest.mark.parametrize("scheme", ["", "quic://"])
def test_the_recipe_for_three_machines_works_behind_its_firewall(hosts, processes, scheme):
    places = hosts.add(3)
    keys = [processes.folder / host.name for host in places]
    assert processes.command("keygen", env={"XDG_CONFIG_HOME": str(keys[0])}).returncode == 0
    for folder in keys[1:]:
        shutil.copytree(keys[0], folder)
    [firewall] = code_blocks("clusters.md", "nft")
    [recipe] = [block for block in code_blocks("clusters.md", "sh") if "--host-rank 2" in block]
    [listen] = re.findall(
        r"export NEXUS_TRIO_LISTEN=(\S+)", "".join(code_blocks("clusters.md", "sh"))
    )
    commands = [shlex.split(line, comments=True) for line in recipe.splitlines()]
    shutil.copy(processes.script(report), processes.folder / "train.py")
    launchers = []
    for host, folder, [_, *arguments] in zip(places, keys, commands, strict=True):
        host.resolve({"node0": places[0].address})
        host.nft(firewall)
        arguments[arguments.index("--rendezvous") + 1] = scheme + f"node0:{PORT}"
        env = {"XDG_CONFIG_HOME": str(folder), "NEXUS_TRIO_LISTEN": listen}
        env["NEXUS_TRIO_TRANSPORTS"] = "quic" if scheme else "shm,tcp"
        launchers.append(processes.start("-m", "nexus_trio", *arguments, env=env, under=host.under))
    assert succeed(launchers) == ["[0] host0 host0 host1 host1 host2 host2", "", ""]


def test_torchrun_spans_hosts(two_hosts, processes):
    script = processes.script(report)
    nodes = []
    for node, host in enumerate(two_hosts):
        where = [f"--master-addr={two_hosts[0].address}", f"--master-port={PORT}", "--nnodes=2"]
        share = [f"--node-rank={node}", f"--nproc-per-node={1 + node}"]
        nodes.append(processes.start(script, under=[*host.under, *TORCHRUN, *where, *share]))
    assert succeed(nodes) == ["host0 host1 host1", ""]


@pytest.mark.parametrize("kind", ["openmpi", pytest.param("mpich", marks=needs_mpich)])
def test_mpiexec_spans_hosts_when_it_is_given_a_rendezvous(two_hosts, processes, kind):
    first, second = two_hosts
    ssh = processes.folder / "ssh"  # A stand-in, which enters the second host.
    ssh.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nshift\n'
        f'exec {shlex.join(second.under)} sh -c "$*"\n'
    )
    ssh.chmod(0o755)
    places, variable = "host0:1,host1:2", "NEXUS_TRIO_RENDEZVOUS"
    mpiexec = {
        "openmpi": [*OPEN_MPI, "--mca", "plm_ssh_agent", ssh, "--host", places, "-x", variable],
        "mpich": [MPICH, "-launcher", "ssh", "-launcher-exec", ssh, "-hosts", places],
    }[kind]
    job = processes.start(
        processes.script(report),
        under=[*first.under, *mpiexec, "-n", "3"],
        env={variable: f"host0:{PORT}"},
    )
    assert succeed([job]) == ["host0 host1 host1"]


def test_hosts_that_are_named_like_an_indexed_jobs_pods_meet(hosts, processes):
    """A stand-in: the names and the variable that Kubernetes gives."""
    pods = hosts.add(2)
    names = {f"train-{i}.ranks.lab.svc.cluster.local": pod.address for i, pod in enumerate(pods)}
    script, ranks = processes.script(report), []
    for index, pod in enumerate(pods):
        pod.run("hostname", f"train-{index}")
        pod.resolve(names)
        env = {"JOB_COMPLETION_INDEX": str(index), "NEXUS_TRIO_SIZE": "2", "NEXUS_TRIO_KEY": KEY}
        ranks.append(processes.start(script, under=pod.under, env=env))
    assert succeed(ranks) == ["train-0 train-1", ""]


def test_the_tasks_of_srun_meet_though_task_0_is_on_the_last_node(two_hosts, processes):
    """A stand-in: the variables that `srun --distribution=arbitrary` sets."""
    step = {"JOB_ID": 81, "STEP_ID": 0, "LOCALID": 0, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2}
    step |= {"STEP_NODELIST": "host[0-1]", "DISTRIBUTION": "arbitrary"}
    script, tasks = processes.script(report), []
    for rank, host in enumerate(reversed(two_hosts)):
        env = {f"SLURM_{name}": str(value) for name, value in (step | {"PROCID": rank}).items()}
        tasks.append(processes.start(script, under=host.under, env=env))
    assert succeed(tasks) == ["host1 host0", ""]


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="`make test` installs Ray")
@pytest.mark.usefixtures("hosts")
@pytest.mark.exhaustive
def test_ray_actors_form_a_world(processes):
    """Ray sees only loopback, and its daemons end with their namespace."""
    sealed = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c"]
    sealed += ['PATH="$PATH:/usr/sbin" ip link set lo up && "$@"', "sh"]
    env = {"RAY_USAGE_STATS_ENABLED": "0", "HOME": str(processes.folder)}
    env["RAY_worker_niceness"] = "0"  # Or its workers starve beside other tests.
    result = finish(processes.start(ROOT / "examples" / "ray_actors.py", under=sealed, env=env))
    estimates = re.findall(r"rank \d: pi is about (\S+)", result.stdout)
    assert (result.returncode, len(estimates), len(set(estimates))) == (0, 4, 1), result.stderr
    assert float(estimates[0]) == pytest.approx(3.1416, abs=0.005)
