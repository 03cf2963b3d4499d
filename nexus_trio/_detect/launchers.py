"""One function for each launcher. It returns `None` unless that launcher started this process."""

import hashlib
import os
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .._addresses import LOOPBACK
from .mlx_hostfile import read_hostfile
from .placement import Fact, Placement, Variables

_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # From here on: the batch script, salloc's shell and the like.
_HOSTS_FILE = Path("/etc/hosts")


def detect_launcher() -> Placement | None:
    """A process inherits the variables of every launcher above it, and the innermost counts.

    Schedulers start launchers and not the reverse, and torchrun is started once for each host by
    any of the others. So the order is fixed.
    """
    for detect in (_torchrun, _mlx, _open_mpi, _mpich, _srun, _kubernetes):
        if (placement := detect()) is not None:
            return placement
    return None


def _are_set(*names: str) -> bool:
    return all(os.environ.get(name, "").strip() for name in names)


def _loopback_if_all_here(here: Fact[int], size: Fact[int]) -> Fact[str] | None:
    return Fact(LOOPBACK, here.source) if here.value == size.value else None


def _ancestors() -> Iterator[str]:
    """The pid and the command line of each, from the parent up. Wrappers may come first."""
    pid = os.getppid()
    with suppress(OSError):
        while pid:
            command = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).replace("\0", " ")
            yield f"{pid} {command}"
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _search_ancestors(pattern: str) -> str | None:
    matches = (re.match(pattern, command) for command in _ancestors())
    return next((match[1] for match in matches if match), None)


def _torchrun() -> Placement | None:
    if not _are_set("TORCHELASTIC_RUN_ID"):
        return None
    read = Variables("torchrun")
    size, run, master = (
        read.number("WORLD_SIZE"),
        read.text("TORCHELASTIC_RUN_ID"),
        read.text("MASTER_ADDR"),
    )
    # The run's id may be "none", but torchrun's store holds the port. Nodes may differ in how they
    # spell MASTER_ADDR and in their count of restarts, so neither is part of the name.
    job = f"torchrun {run.value} {read.number('MASTER_PORT').value}"
    return Placement(
        launcher=read.launcher,
        rank=read.number("RANK"),
        size=size,
        local_rank=read.number("LOCAL_RANK").value,
        job=Fact(job, "TORCHELASTIC_RUN_ID, MASTER_PORT"),
        first_host=_loopback_if_all_here(read.number("LOCAL_WORLD_SIZE"), size)
        or Fact(master.value.strip("[]"), master.source),
    )


def _mlx() -> Placement | None:
    if not _are_set("MLX_HOSTFILE", "MLX_RANK"):
        return None
    read = Variables("MLX")
    rank, path = read.number("MLX_RANK"), read.text("MLX_HOSTFILE")
    addresses = read_hostfile(path.value)  # Their ports are for MLX's own ring.
    hosts = [host for host, _ in addresses] or [LOOPBACK]
    *before, mine = hosts[: rank.value + 1]
    digest = hashlib.sha256(repr(addresses).encode()).hexdigest()
    # Every `mlx.launch -n N` writes the same file, so the launcher's pid tells them apart.
    local = set(hosts) == {LOOPBACK} and _search_ancestors(r"(\d+) (?:\S+ )?\S*mlx\.launch ")
    return Placement(
        launcher=read.launcher,
        rank=rank,
        size=Fact(len(hosts), path.source),
        local_rank=before.count(mine),
        job=Fact(f"MLX {local or digest[:16]}", path.source),
        first_host=Fact(hosts[0], path.source),
    )


def _open_mpi() -> Placement | None:
    if not _are_set("OMPI_COMM_WORLD_RANK"):
        return None
    read = Variables("Open MPI")
    size = read.number("OMPI_COMM_WORLD_SIZE")
    first_host = _loopback_if_all_here(read.number("OMPI_COMM_WORLD_LOCAL_SIZE"), size)
    job = None
    if _are_set("PMIX_NAMESPACE"):
        # It is made from a host name and a pid, which containers on one network may share. The
        # address of the PMIx server tells those apart, but each host has a server of its own.
        server = os.environ.get("PMIX_SERVER_URI2", "").partition(";")[2] if first_host else ""
        job = Fact(f"Open MPI {os.environ['PMIX_NAMESPACE']} {server}".strip(), "PMIX_NAMESPACE")
    return Placement(
        launcher=read.launcher,
        rank=read.number("OMPI_COMM_WORLD_RANK"),
        size=size,
        local_rank=read.number("OMPI_COMM_WORLD_LOCAL_RANK").value,
        job=job,
        first_host=first_host,
    )


def _mpich() -> Placement | None:
    # `srun --mpi=pmi2` sets PMI_RANK too. Only MPICH's mpiexec, Hydra, sets the local count.
    hydra = _are_set("MPI_LOCALNRANKS")
    if not _are_set("PMI_RANK") or (_are_set("SLURM_STEP_ID") and not hydra):
        return None
    read = Variables("MPICH")
    size = read.number("PMI_SIZE")
    # No variable names the job, but every host's proxy is told where mpiexec listens.
    control = _search_ancestors(r".*hydra_pmi_proxy .*--control-port (\S+)")
    return Placement(
        launcher=read.launcher,
        rank=read.number("PMI_RANK"),
        size=size,
        local_rank=read.number("MPI_LOCALRANKID").value if hydra else 0,
        job=Fact(f"MPICH {control}", "its proxy's --control-port") if control else None,
        first_host=_loopback_if_all_here(read.number("MPI_LOCALNRANKS"), size) if hydra else None,
    )


def _srun() -> Placement | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is one process.
    if not _are_set("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"):
        return None
    read = Variables("Slurm")
    if (step := read.number("SLURM_STEP_ID").value) >= _SLURM_SPECIAL_STEPS:
        return None
    # One that was submitted from inside a step has even inherited that step's variables.
    if _search_ancestors(r"\d+ slurmstepd: \[\d+\.(\w+)") == "batch":
        return None
    nodes, count = read.text("SLURM_STEP_NODELIST"), read.number("SLURM_STEP_NUM_NODES")
    # The first of "rack[1-2]node[07-12,15],login" is "rack1node07".
    first = re.sub(r"\[([^\],-]*)[^\]]*\]", r"\1", nodes.value).split(",")[0]
    return Placement(
        launcher=read.launcher,
        rank=read.number("SLURM_PROCID"),
        size=read.number("SLURM_STEP_NUM_TASKS"),
        local_rank=read.number("SLURM_LOCALID").value,
        job=Fact(f"Slurm {read.text('SLURM_JOB_ID').value}.{step}", "SLURM_JOB_ID, SLURM_STEP_ID"),
        first_host=Fact(LOOPBACK, count.source) if count.value == 1 else Fact(first, nodes.source),
    )


def _kubernetes() -> Placement | None:
    """The pods of an indexed Job are named JOB-INDEX.SUBDOMAIN.…, if it has a subdomain."""
    if not _are_set("JOB_COMPLETION_INDEX"):
        return None
    read = Variables("Kubernetes")
    rank = read.number("JOB_COMPLETION_INDEX")
    name = re.fullmatch(rf"([^.]+)-{rank.value}\.(.+)", _full_host_name())
    first = f"{name[1]}-0.{name[2]}" if name else None
    return Placement(
        launcher=read.launcher,
        rank=rank,
        size=None,
        job=Fact(f"Kubernetes {first}", "the pod's host name") if first else None,
        first_host=Fact(first, "the pod's host name") if first else None,
    )


def _full_host_name() -> str:
    """The kubelet writes it to the hosts file. `socket.getfqdn` might block on DNS."""
    name = socket.gethostname()
    with suppress(OSError):
        for line in _HOSTS_FILE.read_text(errors="replace").splitlines():
            for alias in line.partition("#")[0].split()[1:]:
                if alias.startswith(f"{name}."):
                    return alias
    return name
