"""Which launcher counts.

Each launcher has a function that returns `None` unless its variables are set. A process inherits
the variables of every launcher above it, and the innermost counts. Schedulers start launchers and
not the reverse, and torchrun is started once for each host by any of the others. So the order is
fixed.
"""

from collections.abc import Callable, Iterable

from . import cloud, mpi, pytorch
from .mlx import mlx_launch
from .placement import Placement
from .ray import ray_train
from .slurm import srun
from .variables import are_set, raw

_ONE_PROCESS_PER_RANK = (
    ray_train,
    pytorch.torchrun,
    mlx_launch,
    mpi.horovodrun,
    mpi.open_mpi,
    mpi.hydra,
    mpi.mpirun_rsh,
    mpi.jsrun,
    mpi.flux,
    srun,
    mpi.process_manager,
)
_ONE_PROCESS_PER_HOST = (
    pytorch.kubeflow,
    pytorch.env_method,
    cloud.sagemaker,
    cloud.aws_batch,
    cloud.skypilot,
    cloud.kubernetes,
)


def detect_launcher() -> Placement | None:
    placement = _first(_ONE_PROCESS_PER_RANK)
    if placement is None:
        return _first(_ONE_PROCESS_PER_HOST)
    if _started_a_pytorch_launcher(placement):
        return pytorch.env_method() or placement
    return placement


def _first(launchers: Iterable[Callable[[], Placement | None]]) -> Placement | None:
    return next(filter(None, (launcher() for launcher in launchers)), None)


def _started_a_pytorch_launcher(placement: Placement) -> bool:
    """Whether RANK and WORLD_SIZE were set inside the launcher of `placement`, if they are set.

    They have no fixed place in the order. In `srun deepspeed` they are the inner ones. In a batch
    script that exports them and then calls srun, they are the outer ones, and give every task the
    same RANK. Inner ones describe another world than the launcher's, and either come with a
    LOCAL_RANK or belong to the children of its only process.
    """
    size = placement.size and placement.size.value
    return raw("WORLD_SIZE") != str(size) and (size == 1 or are_set("LOCAL_RANK"))
