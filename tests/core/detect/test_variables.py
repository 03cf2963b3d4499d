"""What `Config` makes of each launcher's variables. `test_launchers` runs real ones."""

import json
import re
import socket
import sys
from types import SimpleNamespace

import hypothesis
import pytest
from hypothesis import strategies

from nexus_collectives import all_reduce
from nexus_trio import Config, ConfigError, launch, open_world, run_local
from nexus_trio._addresses import split_address
from nexus_trio._config.detect import ancestors, cloud, rendezvous_for
from nexus_trio._config.settings import setting_sources

# Each is rank 3 of 4, and the second on the second of two hosts.
TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "none",
    "RANK": "3",
    "WORLD_SIZE": "4",
    "LOCAL_RANK": "1",
    "LOCAL_WORLD_SIZE": "2",
    "MASTER_ADDR": "first",
    "MASTER_PORT": "29500",
}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "PMIX_NAMESPACE": "prterun-first-77@1",
}
MPICH = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
SBATCH = {"SLURM_JOB_ID": "81", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "4"}
SRUN = SBATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "first,second",
}
OUTER_SRUN = SRUN | {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"}
INTEL_MPI = MPICH | {"I_MPI_HYDRA_UUID": "8a1a0000-9ec6"}
ENV_METHOD = {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "first", "MASTER_PORT": "23456"}
DEEPSPEED = ENV_METHOD | {"LOCAL_RANK": "1"}
RAY_TRAIN = DEEPSPEED | {"LOCAL_WORLD_SIZE": "2"}
POD = {"KUBERNETES_SERVICE_HOST": "api"}
TRAIN_JOB = POD | {
    "PET_NNODES": "4",
    "PET_NODE_RANK": "3",
    "PET_MASTER_ADDR": "first",
    "PET_MASTER_PORT": "23456",
}
MLX_NCCL = {
    "MLX_RANK": "3",
    "MLX_WORLD_SIZE": "4",
    "NCCL_HOST_IP": "10.0.0.1",
    "NCCL_PORT": "12345",
    "CUDA_VISIBLE_DEVICES": "1",
}
FLUX = {
    "FLUX_JOB_ID": "ƒ3ETxsR9H",
    "FLUX_TASK_RANK": "3",
    "FLUX_JOB_SIZE": "4",
    "FLUX_TASK_LOCAL_ID": "1",
    "FLUX_JOB_NNODES": "2",
}
PALS = {"PALS_APID": "a1", "PALS_RANKID": "3", "PALS_LOCAL_RANKID": "1", "PALS_LOCAL_SIZE": "2"}
PMIX = {"PMIX_RANK": "3", "PMIX_NAMESPACE": "prterun-first-77@1"}
SAGEMAKER = {"SM_HOSTS": '["algo-1","algo-2","algo-3","algo-4"]', "SM_CURRENT_HOST": "algo-4"}
SKYPILOT = {
    "SKYPILOT_NODE_RANK": "3",
    "SKYPILOT_NUM_NODES": "4",
    "SKYPILOT_NODE_IPS": "10.0.0.1\n10.0.0.2\n10.0.0.3\n10.0.0.4",
    "SKYPILOT_TASK_ID": "sky-1",
}
AWS_BATCH = {"AWS_BATCH_JOB_NODE_INDEX": "3", "AWS_BATCH_JOB_NUM_NODES": "4"}
MVAPICH, JSRUN, HOROVOD = (
    {f"{prefix}_{name}": value for name, value in [("RANK", "3"), ("SIZE", "4")]}
    | {f"{prefix}_LOCAL_RANK": "1", f"{prefix}_LOCAL_SIZE": "2"}
    | job
    for prefix, job in [
        ("MV2_COMM_WORLD", {"MPIRUN_ID": "77"}),
        ("JSM_NAMESPACE", {"LSB_JOBID": "81", "PMIX_NAMESPACE": "1"}),
        ("HOROVOD", {"HOROVOD_GLOO_RENDEZVOUS_PORT": "4000"}),
    ]
)
HOSTFILE = json.dumps([[f"10.0.0.{1 + rank // 2}:{5000 + rank}"] for rank in range(4)], indent=1)


@pytest.fixture
def under(monkeypatch):
    def under(variables, **more):
        for name, value in (variables | more).items():
            monkeypatch.setenv(name, value)

    return under


@pytest.fixture
def mlx(under, tmp_path):
    def mlx(data, rank=3):
        (tmp_path / "ring.json").write_bytes(data.encode() if isinstance(data, str) else data)
        under({"MLX_HOSTFILE": str(tmp_path / "ring.json"), "MLX_RANK": str(rank)})

    return mlx


@pytest.fixture
def pod(under, monkeypatch, tmp_path):
    def pod(index, host_name, hosts_line):
        (tmp_path / "hosts").write_text(f"# Managed.\n127.0.0.1\tlocalhost\n{hosts_line}\n")
        monkeypatch.setattr(cloud, "_HOSTS_FILE", tmp_path / "hosts")
        monkeypatch.setattr(socket, "gethostname", lambda: host_name)
        under({"JOB_COMPLETION_INDEX": str(index)})

    return pod


def place(**arguments):
    """The rank, the size and the host of the rendezvous."""
    config = Config(**arguments)
    if config.rendezvous is None:
        return config.rank, config.size, None
    [host] = {split_address(address)[0] for address in config.rendezvous.split(",")}
    return config.rank, config.size, host


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        (TORCHRUN, "first"),
        (TORCHRUN | {"MASTER_ADDR": "fd00::1"}, "fd00::1"),
        (TORCHRUN | {"MASTER_ADDR": "[fd00::1]"}, "fd00::1"),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "4"}, "127.0.0.1"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "127.0.0.1"),
        (SRUN, "first"),
        (SRUN | {"SLURM_STEP_NODELIST": "gpu[007-009,12],cpu[1-2]"}, "gpu007"),
        (SRUN | {"SLURM_STEP_NODELIST": "rack[1,3]-n[08-09]"}, "rack1-n08"),
        (SRUN | {"SLURM_STEP_NODELIST": "big-one,gpu[1-2]"}, "big-one"),
        (SRUN | {"SLURM_STEP_NUM_NODES": "1"}, "127.0.0.1"),
        (SRUN | {"PMI_RANK": "3", "PMI_SIZE": "4"}, "first"),  # srun --mpi=pmi2
        (SRUN | PALS, "first"),  # srun --mpi=cray_shasta
        (SRUN | PMIX | {"PMIX_NAMESPACE": "slurm.pmix.81.0"}, "first"),
        (INTEL_MPI | {"MPI_LOCALNRANKS": "4"}, "127.0.0.1"),
        (ENV_METHOD, "first"),
        (RAY_TRAIN | {"LOCAL_WORLD_SIZE": "4"}, "127.0.0.1"),
        (TRAIN_JOB | {"JOB_COMPLETION_INDEX": "3"}, "first"),
        (TRAIN_JOB | ENV_METHOD | {"WORLD_SIZE": "32"}, "first"),  # PyTorchJob, nprocPerNode: 8
        (MLX_NCCL, "10.0.0.1"),
        (FLUX | {"FLUX_JOB_NNODES": "1"}, "127.0.0.1"),
        (PALS | {"PMI_SIZE": "4", "PALS_LOCAL_SIZE": "4"}, "127.0.0.1"),
        (MVAPICH | {"MV2_COMM_WORLD_LOCAL_SIZE": "4"}, "127.0.0.1"),
        (JSRUN | {"JSM_NAMESPACE_LOCAL_SIZE": "4"}, "127.0.0.1"),
        (HOROVOD | {"HOROVOD_LOCAL_SIZE": "4"}, "127.0.0.1"),
        (SAGEMAKER, "algo-1"),
        (SKYPILOT, "10.0.0.1"),
    ],
)
def test_a_launcher_gives_the_rank_the_size_and_the_first_host(under, variables, host):
    under(variables)
    assert place() == (3, 4, host)


ALONE = {
    "sbatch": SBATCH,
    "salloc": SRUN | {"SLURM_STEP_ID": str(0xFFFFFFFA)},
    "salloc from Slurm 26.05": SRUN | {"SLURM_STEP_ID": "-6"},
    "salloc with a default --mpi": SRUN | {"SLURM_STEP_ID": "-6", "PMIX_RANK": "0"},
    "common names": {"RANK": "1", "WORLD_SIZE": "2"},
    "exports for a later launcher": {"WORLD_SIZE": "8", "MASTER_ADDR": "a", "PET_NNODES": "2"},
    "an image's defaults": DEEPSPEED | {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "-1"},
    "one pod": TRAIN_JOB | {"PET_NNODES": "1", "PET_NODE_RANK": "0"},
    "one SageMaker host": {"SM_HOSTS": '["algo-1"]', "SM_CURRENT_HOST": "algo-1"},
    "one SkyPilot node": SKYPILOT | {"SKYPILOT_NUM_NODES": "1", "SKYPILOT_NODE_RANK": "0"},
    "a Slurm array": SBATCH | {"SLURM_ARRAY_TASK_ID": "3", "SLURM_ARRAY_TASK_COUNT": "4"},
    "an indexed Job without a subdomain": POD | {"JOB_COMPLETION_INDEX": "3"},
}


@pytest.mark.parametrize("variables", ALONE.values(), ids=ALONE)
async def test_a_shell_a_batch_script_or_a_sweep_is_a_world_of_one(under, variables):
    under(variables)
    assert place() == (None, None, None)
    async with open_world() as comm:
        assert comm.size == 1


def hosts_to_try():
    """In the order in which ranks try them."""
    addresses = Config().rendezvous.split(",")
    return list(dict.fromkeys(split_address(address)[0] for address in addresses))


@pytest.mark.parametrize("kind", ["HET", "PACK"])
@pytest.mark.parametrize(
    ("step", "host"), [("n[08-11],z", "z"), ("n[08-11]", "n10"), ("n[08-09,11]", "n11")]
)
def test_a_heterogeneous_job_meets_in_its_steps_lowest_component(under, kind, step, host):
    components = enumerate(["z", "n[10-11]", "n[08-09]"])
    under({f"SLURM_JOB_NODELIST_{kind}_GROUP_{i}": nodes for i, nodes in components})
    under(SRUN, SLURM_STEP_NODELIST=step)
    assert hosts_to_try()[0] == host


@pytest.mark.parametrize(("step", "distribution"), [("0+1", "cyclic"), ("0", "arbitrary")])
def test_ranks_try_each_node_if_slurm_hides_task_0(under, monkeypatch, step, distribution):
    monkeypatch.setattr(ancestors, "_ancestors", lambda: [f"8 slurmstepd: [81.{step}] "])
    under(SRUN, SLURM_STEP_NODELIST="a,r[1-2]n[09-10]", SLURM_DISTRIBUTION=distribution)
    assert hosts_to_try() == ["a", "r1n09", "r1n10", "r2n09", "r2n10"]
    under({"SLURM_STEP_NODELIST": "n[1-500]"})
    assert hosts_to_try() == [f"n{i}" for i in range(1, 9)]


@pytest.mark.parametrize(("step", "rank"), [("batch", None), ("0", 3)])
def test_a_batch_script_ignores_the_step_that_submitted_it(under, monkeypatch, step, rank):
    monkeypatch.setattr(ancestors, "_ancestors", lambda: ["9 sh ", f"8 slurmstepd: [82.{step}] "])
    under(SRUN)
    assert Config().rank == rank


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        (TORCHRUN, "torchrun"),
        (OPEN_MPI, "Open MPI"),
        (MPICH, "MPICH"),
        (FLUX, "Flux"),
        (HOROVOD, "Horovod"),
        (DEEPSPEED, "a PyTorch launcher"),
    ],
)
def test_the_innermost_launcher_counts(under, variables, name):
    under(OUTER_SRUN | variables, JOB_COMPLETION_INDEX="0")
    assert place()[:2] == (3, 4)
    assert setting_sources()["rank"].startswith(name)


@pytest.mark.parametrize(
    "exports",
    [
        DEEPSPEED | {"RANK": "0", "LOCAL_RANK": "0"},
        DEEPSPEED | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"},
        ENV_METHOD | {"RANK": "0", "WORLD_SIZE": "16"},
        ENV_METHOD | {"RANK": "$SLURM_PROCID"},
    ],
)
def test_what_a_batch_script_exports_for_pytorch_does_not_hide_srun(under, exports):
    under(SRUN | exports)
    assert (place(), Config().job) == ((3, 4, "first"), "Slurm 81.0")


@pytest.mark.parametrize("variables", [ENV_METHOD, PMIX])
def test_ranks_that_the_only_task_of_srun_has_started_are_not_alone(under, variables):
    under(OUTER_SRUN | variables, SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="1")
    assert Config().rank == 3


def test_arguments_beat_variables_which_beat_the_launcher(under):
    under(TORCHRUN)
    assert setting_sources()["size"] == "torchrun (WORLD_SIZE)"
    assert setting_sources()["rendezvous"] == "torchrun (MASTER_ADDR)"
    under({"NEXUS_TRIO_RENDEZVOUS": "variable:1"})
    assert (place(), place(rendezvous="argument:1")) == ((3, 4, "variable"), (3, 4, "argument"))
    assert setting_sources()["rendezvous"] == "NEXUS_TRIO_RENDEZVOUS"
    assert setting_sources()["rank"] == "torchrun (RANK)"


def test_detection_can_be_turned_off(under):
    under(SRUN, NEXUS_TRIO_DETECT="0")
    assert (place(size=4), setting_sources()["rank"]) == ((None, 4, None), "default")
    assert place(detect=True) == (3, 4, "first")


def test_settings_that_describe_another_world_take_nothing_from_the_launcher(under):
    under(SRUN)
    assert place(size=1) == (None, 1, None)
    assert place(size=9, rendezvous="other:1") == (None, 9, "other")
    under({"NEXUS_TRIO_RENDEZVOUS": "other:1", "NEXUS_TRIO_RANK": "0"})
    assert (place(), Config().job, setting_sources()["size"]) == (
        (0, None, "other"),
        None,
        "default",
    )


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        (TORCHRUN, "TORCHELASTIC_RUN_ID"),
        (TORCHRUN, "MASTER_PORT"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "PMIX_NAMESPACE"),
        (INTEL_MPI | {"MPI_LOCALNRANKS": "4"}, "I_MPI_HYDRA_UUID"),
        (ENV_METHOD, "MASTER_PORT"),
        (MLX_NCCL, "NCCL_PORT"),
        (FLUX | {"FLUX_JOB_NNODES": "1"}, "FLUX_JOB_ID"),
        (SRUN, "SLURM_JOB_ID"),
        (SRUN, "SLURM_STEP_ID"),
        (SRUN, "NEXUS_TRIO_JOB"),
    ],
)
def test_another_job_has_another_name_and_other_ports(under, variables, name):
    under(variables)
    one = Config()
    under({name: "5"})
    assert one.job != Config().job
    assert one.rendezvous != Config().rendezvous


def test_torchruns_nodes_agree_though_they_spell_the_master_and_count_restarts_differently(under):
    under(TORCHRUN)
    job = Config().job
    under({"MASTER_ADDR": "first.example", "TORCHELASTIC_RESTART_COUNT": "2"})
    assert Config().job == job


@hypothesis.given(strategies.text())
def test_a_job_has_four_different_ports_in_the_documented_range(job):
    ports = {split_address(address)[1] for address in rendezvous_for(job, "host").split(",")}
    assert len(ports) == 4
    assert all(28000 <= port <= 28999 for port in ports)


VIRTUAL_LOCAL_RANK = TORCHRUN | {"LOCAL_RANK": "0"}


@pytest.mark.parametrize(
    "variables",
    [TORCHRUN, VIRTUAL_LOCAL_RANK, OPEN_MPI, MPICH, SRUN, RAY_TRAIN, MLX_NCCL, FLUX, PALS, JSRUN],
)
def test_ranks_that_inherit_one_fixed_port_take_consecutive_ones(under, variables):
    under(variables, NEXUS_TRIO_LISTEN="0.0.0.0:7000", NEXUS_TRIO_ADVERTISE="a:8000, b,")
    assert (Config().listen, Config().advertise) == ("0.0.0.0:7001", "a:8001,b")
    assert Config(listen="0.0.0.0:9000").listen == "0.0.0.0:9000"


INCOMPLETE = [
    ("Open MPI", OPEN_MPI, []),
    ("MPICH", MPICH, []),
    ("Intel MPI", INTEL_MPI, []),
    ("MVAPICH", MVAPICH, []),
    ("jsrun", JSRUN, []),
    ("Horovod", HOROVOD, []),
    ("Flux", FLUX, []),
    ("AWS Batch", AWS_BATCH, []),
    ("MLX", {"MLX_RANK": "3", "MLX_WORLD_SIZE": "4"}, []),
    ("a PyTorch launcher", {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}, []),
    ("a PMI launcher", {"PMI_RANK": "3", "PMI_SIZE": "4"}, []),
    # Rank 0 cannot tell from these that there are others, and must not take itself to be alone.
    ("MPICH", {"PMI_ID": "0", "PMI_PORT": "first:1", "MPI_LOCALNRANKS": "2"}, ["size"]),
    ("a PMIx launcher", PMIX | {"PMIX_RANK": "0"}, ["size"]),
    ("PALS", PALS | {"PALS_RANKID": "0"}, ["size"]),
    ("aprun", {"ALPS_APP_PE": "0"}, ["size"]),
    ("a PyTorch launcher", DEEPSPEED | {"RANK": ""}, ["size", "rank"]),
    ("Kubeflow", POD | {"PET_NNODES": "2:4"}, ["size", "rank"]),
]


@pytest.mark.parametrize(("name", "variables", "missing"), INCOMPLETE)
async def test_a_launcher_that_says_too_little_is_named_with_what_to_set(
    under, name, variables, missing
):
    under(variables)
    with pytest.raises(ConfigError, match=f"^{name} has started this process") as caught:
        async with open_world():
            pass
    asked = re.findall(r"set NEXUS_TRIO_(\w+) to|and NEXUS_TRIO_(\w+) to", str(caught.value))
    assert ["".join(each).lower() for each in asked] == ["rendezvous", *missing]

    given = {field: {"size": 4, "rank": 3}[field] for field in missing}
    assert place(rendezvous="first:29400", **given) in [(0, 4, "first"), (3, 4, "first")]
    async with open_world(Config(size=1)) as comm:
        assert comm.size == 1


def test_ranks_that_are_given_the_size_of_their_host_meet_on_loopback(under):
    under(PALS, PALS_LOCAL_SIZE="4")
    assert place(size=4) == (3, 4, "127.0.0.1")


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"RANK": "three"}, "torchrun, but RANK = 'three' is not a whole number"),
        ({"WORLD_SIZE": ""}, "torchrun, but WORLD_SIZE is not set"),
        ({"RANK": "4"}, "RANK gives rank 4, but WORLD_SIZE gives a world of size 4"),
        ({"MASTER_ADDR": "a b"}, "MASTER_ADDR gives 'a b'.*Set NEXUS_TRIO_RENDEZVOUS"),
    ],
)
def test_a_launchers_bad_variable_is_named_and_can_be_set_aside(under, change, text):
    under(TORCHRUN | change)
    with pytest.raises(ConfigError, match=text):
        Config()
    assert setting_sources()["timeout"] == "default"
    assert place(size=1) == (None, 1, None)


@pytest.mark.parametrize("variables", [TORCHRUN, OPEN_MPI, SRUN, PMIX])
@pytest.mark.parametrize("n", [2, 4])
async def test_run_local_works_inside_a_job(under, variables, n):
    under(variables, NEXUS_TRIO_LISTEN="0.0.0.0:7000")
    assert await run_local(n, all_reduce, 1) == [n] * n


def test_launch_works_inside_a_job(under, free_address):
    under(OUTER_SRUN, NEXUS_TRIO_LISTEN="0.0.0.0:7000", NEXUS_TRIO_RENDEZVOUS=free_address)
    assert launch(2, "nexus_collectives:all_reduce", 1) == [2, 2]


def test_doctor_shows_what_the_launcher_has_said(processes):
    report = processes.command("doctor", "--transports=tcp", env=SRUN).stdout
    for line in (
        r"rendezvous +first:28\d+,\S+ +Slurm \(SLURM_STEP_NODELIST\)",
        r"job +Slurm 81\.0 +Slurm \(SLURM_JOB_ID, SLURM_STEP_ID\)",
        r"size +4 +Slurm \(SLURM_STEP_NUM_TASKS\)",
        r"rank +3 +Slurm \(SLURM_PROCID\)",
    ):
        assert re.search(line, report), report


FULL_NAME = "train-7-2.ranks.lab.svc.cluster.local"


@pytest.mark.parametrize("host_name", ["train-7-2", FULL_NAME])
def test_an_indexed_job_meets_at_its_first_pod(pod, host_name):
    pod(2, host_name, f"10.1.2.3\t{FULL_NAME}\ttrain-7-2")
    assert place(size=3) == (2, 3, "train-7-0.ranks.lab.svc.cluster.local")


async def test_the_first_pod_asks_for_the_size(pod):
    pod(0, "train-0", "127.0.0.1\ttrain-0.ranks\ttrain-0")
    with pytest.raises(ConfigError, match="needs NEXUS_TRIO_SIZE"):
        async with open_world(Config(rendezvous=rendezvous_for("pods", "127.0.0.1"))):
            pass


async def test_pods_without_a_subdomain_are_independent_unless_they_are_given_a_size(pod):
    pod(2, "sweep-2", "10.1.2.3\tsweep-2")
    assert place() == (None, None, None)
    with pytest.raises(ConfigError, match="set NEXUS_TRIO_RENDEZVOUS"):
        async with open_world(Config(size=3)):
            pass


@pytest.mark.parametrize(
    "data",
    [
        HOSTFILE,
        HOSTFILE.replace("\n", "\r\n").encode("utf-8-sig"),
        HOSTFILE.encode("utf-16"),
        HOSTFILE.replace('"10', '" 10').replace(':5000"', ':5000", "10.9.9.9:1"'),
        json.dumps([entry[0] for entry in json.loads(HOSTFILE)]),
    ],
    ids=["plain", "windows", "utf-16", "spaces and a second address", "flat"],
)
def test_mlxs_host_file_is_read_however_it_was_saved(mlx, data):
    mlx(HOSTFILE, rank=0)
    job = Config().job
    mlx(data)
    assert (place(), Config().job) == ((3, 4, "10.0.0.1"), job)
    assert Config(job="x").rendezvous == rendezvous_for("x", "10.0.0.1")


def test_two_local_runs_of_mlx_launch_are_two_jobs(mlx, monkeypatch):
    def job(pid):
        above = ["9 /bin/bash -c script ", f"{pid} /env/bin/python /env/bin/mlx.launch -n 2 a.py "]
        monkeypatch.setattr(ancestors, "_ancestors", lambda: above)
        return Config().job

    mlx('[["127.0.0.1:32323"], ["127.0.0.1:32324"]]', rank=1)
    assert job(7) != job(8)
    mlx(HOSTFILE)  # Other hosts do not see the launcher.
    assert job(7) == job(8)


@pytest.mark.parametrize(
    ("variables", "command", "one_host"),
    [
        (MLX_NCCL, "python mlx.launch -n 4 a.py", {"NCCL_HOST_IP": "127.0.0.1"}),
        (DEEPSPEED, "python -u -m deepspeed.launcher.launch a.py", {"LOCAL_SIZE": "4"}),
    ],
    ids=["mlx", "deepspeed"],
)
def test_two_local_runs_on_a_launchers_default_port_are_two_jobs(
    under, monkeypatch, variables, command, one_host
):
    def job(pid):
        monkeypatch.setattr(ancestors, "_ancestors", lambda: [f"{pid} {command} "])
        return Config().job

    under(variables)
    assert job(7) == job(8)  # On several hosts, each has a launcher of its own.
    under(one_host)
    assert job(7) != job(8)


def test_mlxs_jaccl_has_a_rank_for_each_row_of_devices(under, tmp_path):
    (devices := tmp_path / "devices.json").write_text(json.dumps([[None, "rdma_en2"]] * 4))
    under({"MLX_RANK": "3"}, MLX_IBV_DEVICES=str(devices), MLX_JACCL_COORDINATOR="10.0.0.1:32323")
    assert place() == (3, 4, "10.0.0.1")


def test_a_worker_of_ray_train_is_a_rank_without_variables_and_its_driver_is_none(monkeypatch):
    """A stand-in for the module."""
    answers = {"world_rank": 3, "world_size": 4, "local_rank": 3, "local_world_size": 4}
    getters = {f"get_{name}": value.__int__ for name, value in answers.items()}
    context = SimpleNamespace(get_experiment_name=lambda: "run", **getters)
    monkeypatch.setitem(sys.modules, "ray.train", SimpleNamespace(get_context=lambda: context))
    assert place() == (3, 4, "127.0.0.1")

    def outside_a_worker():
        raise RuntimeError

    sys.modules["ray.train"].get_context = outside_a_worker
    assert place() == (None, None, None)


def test_mlxs_empty_host_file_is_a_world_of_one(mlx):
    mlx("\n", rank=0)
    assert place() == (0, 1, None)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ('[["10.0.0.1:1"],]', "line 1 column"),
        ('[{"ssh": "a", "ips": ["10.0.0.1"]}]', 'rank 0 has {"ssh"'),
        ('[["10.0.0.1:1"], []]', r"rank 1 has \[\]"),
        ('{"hosts": []}', "does not hold a list"),
        ("[" * 100_000, "recursion"),
        (b"\xff\xff\xff\xff", "decode"),
        ('[["10.0.0.1:1"]]', "MLX_RANK gives rank 3"),
    ],
    ids=range(7),
)
def test_a_bad_mlx_host_file_is_explained(mlx, data, text):
    mlx(data)
    with pytest.raises(ConfigError, match=text) as caught:
        Config()
    assert "MLX_HOSTFILE" in str(caught.value)
