"""Launchers in the manner of mpiexec. None of them says which host has rank 0."""

import attrs

from ..._addresses import LOOPBACK
from .ancestors import search_ancestors
from .placement import Fact, Placement
from .variables import are_set, raw, read_placement


def open_mpi() -> Placement | None:
    placement = _read_family("Open MPI", "OMPI_COMM_WORLD", job=("PMIX_NAMESPACE",))
    if placement is None:  # Its runtime, PRRTE, also has launchers of its own.
        return _pmix() if raw("PMIX_NAMESPACE").startswith("prte") else None
    job, size, here = placement.job, placement.size, placement.local_size
    if job and size and here and here.value == size.value:
        # The namespace is made from a host name and a pid, which containers on one network may
        # share. The address of the PMIx server tells those apart, but each host has its own server.
        server = raw("PMIX_SERVER_URI2").partition(";")[2]
        return attrs.evolve(placement, job=Fact(f"{job.value} {server}".strip(), job.source))
    return placement


def hydra() -> Placement | None:
    """The mpiexec of MPICH, Intel MPI and MVAPICH. Others set PMI_RANK, but not its local count."""
    if not are_set("MPI_LOCALNRANKS"):
        return None
    placement = read_placement(
        "Intel MPI" if are_set("I_MPI_HYDRA_UUID") else "MPICH",
        rank=_pmi_rank(),
        size="PMI_SIZE",
        local_rank="MPI_LOCALRANKID",
        local_size="MPI_LOCALNRANKS",
        job=("I_MPI_HYDRA_UUID",),
    )
    # Outside Intel MPI no variable names the job, but each proxy is told where mpiexec listens.
    if placement and (control := search_ancestors(r".*hydra_pmi_proxy .*--control-port (\S+)")):
        return attrs.evolve(placement, job=Fact(f"MPICH {control}", "its proxy's --control-port"))
    return placement


def mpirun_rsh() -> Placement | None:
    return _read_family("MVAPICH", "MV2_COMM_WORLD", job=("MPIRUN_ID",))


def jsrun() -> Placement | None:
    return _read_family("jsrun", "JSM_NAMESPACE", job=("LSB_JOBID", "PMIX_NAMESPACE"))


def horovodrun() -> Placement | None:
    return _read_family("Horovod", "HOROVOD", job=("HOROVOD_GLOO_RENDEZVOUS_PORT",))


def flux() -> Placement | None:
    """Flux unsets these for a batch script, and for the shell of `flux alloc`."""
    placement = read_placement(
        "Flux",
        rank="FLUX_TASK_RANK",
        size="FLUX_JOB_SIZE",
        local_rank="FLUX_TASK_LOCAL_ID",
        job=("FLUX_JOB_ID",),
    )
    if placement and raw("FLUX_JOB_NNODES") == "1":
        return attrs.evolve(placement, first_host=Fact(LOOPBACK, "FLUX_JOB_NNODES"))
    return placement


def process_manager() -> Placement | None:
    """Any other launcher that an MPI library could run under."""
    if are_set("SLURM_STEP_ID"):  # Then they come from `srun --mpi`, and Slurm's own say more.
        return None
    return (
        read_placement(
            "PALS",
            rank="PALS_RANKID",
            size="PMI_SIZE",
            local_rank="PALS_LOCAL_RANKID",
            local_size="PALS_LOCAL_SIZE",
            job=("PALS_APID",),
        )
        or read_placement("aprun", rank="ALPS_APP_PE")
        or read_placement("a PMI launcher", rank=_pmi_rank(), size="PMI_SIZE")
        or _pmix()
    )


def _pmi_rank() -> str:
    """The variable's name. It is another where ranks reach the launcher by a port, not a pipe."""
    return "PMI_ID" if are_set("PMI_ID", "PMI_PORT") else "PMI_RANK"


def _pmix() -> Placement | None:
    return read_placement("a PMIx launcher", rank="PMIX_RANK", job=("PMIX_NAMESPACE",))


def _read_family(launcher: str, prefix: str, *, job: tuple[str, ...]) -> Placement | None:
    return read_placement(
        launcher,
        rank=f"{prefix}_RANK",
        size=f"{prefix}_SIZE",
        local_rank=f"{prefix}_LOCAL_RANK",
        local_size=f"{prefix}_LOCAL_SIZE",
        job=job,
    )
