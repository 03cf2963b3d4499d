"""Launchers that set PyTorch's variables."""

from .ancestors import search_ancestors
from .placement import Fact, Placement
from .variables import Variables, are_set, raw, read_placement


def torchrun() -> Placement | None:
    if not are_set("TORCHELASTIC_RUN_ID"):
        return None
    read = Variables("torchrun")
    rank, local_size = read.number("RANK"), read.number("LOCAL_WORLD_SIZE")
    return Placement(
        launcher=read.launcher,
        rank=rank,
        size=read.number("WORLD_SIZE"),
        # With --virtual-local-rank, LOCAL_RANK is 0 in all. But a host's ranks are consecutive.
        local_rank=Fact(rank.value % max(1, local_size.value), rank.source),
        local_size=local_size,
        # The run's id may be "none", but torchrun's store holds the port. Nodes may differ in how
        # they spell MASTER_ADDR and in their count of restarts, so neither is part of the name.
        job=read.job_if_set("TORCHELASTIC_RUN_ID", "MASTER_PORT"),
        first_host=read.host_if_set("MASTER_ADDR"),
    )


def env_method() -> Placement | None:
    """Whatever has set the variables that `init_process_group("env://")` reads.

    Ray Train, DeepSpeed, Azure ML and many others do. The names are common ones, so WORLD_SIZE
    counts only beside two more of them.
    """
    if sum(map(are_set, ("RANK", "LOCAL_RANK", "MASTER_ADDR"))) < 2:
        return None
    read = Variables("a PyTorch launcher")
    if (size := read.number_if_set("WORLD_SIZE")) is None or size.value <= 1:
        return None
    return Placement(
        launcher=read.launcher,
        rank=read.number_if_set("RANK"),
        size=size,
        local_rank=read.number_if_set("LOCAL_RANK"),
        local_size=read.number_if_set("LOCAL_WORLD_SIZE"),
        job=_local_deepspeed_job() or read.job_if_set("MASTER_PORT"),
        first_host=read.host_if_set("MASTER_ADDR"),
    )


def _local_deepspeed_job() -> Fact[str] | None:
    """All runs have the same default port, and nothing holds it. So the launcher's pid is used."""
    on_one_host = raw("LOCAL_SIZE") == raw("WORLD_SIZE")
    pid = on_one_host and search_ancestors(r"(\d+) .* -m deepspeed\.launcher\.launch ")
    return Fact(f"DeepSpeed {pid}", "the pid of its launcher") if pid else None


def kubeflow() -> Placement | None:
    """A pod of a PyTorchJob or a TrainJob that runs the script itself, and not torchrun.

    PET_… are torchrun's options, and count pods. The WORLD_SIZE of a PyTorchJob will not do, since
    it counts the processes that torchrun would have started.
    """
    if not are_set("KUBERNETES_SERVICE_HOST", "PET_NNODES") or are_set("LOCAL_RANK"):
        return None
    least, _, most = raw("PET_NNODES").rpartition(":")
    if most == "1":
        return None
    if least or not are_set("PET_NODE_RANK"):  # An elastic job leaves the numbering to torchrun.
        return env_method() or Placement(launcher="Kubeflow", rank=None, size=None)
    return read_placement(
        "Kubeflow",
        rank="PET_NODE_RANK",
        size="PET_NNODES",
        job=("PET_MASTER_PORT",),
        first_host="PET_MASTER_ADDR",
    )
