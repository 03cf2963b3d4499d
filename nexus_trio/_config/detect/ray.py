"""Ray Train. Only its TorchTrainer sets variables, so the worker's context is asked."""

import sys

from .placement import Fact, Placement
from .pytorch import env_method


def ray_train() -> Placement | None:
    # A worker has imported it, and no other process should pay for that.
    if (get_context := getattr(sys.modules.get("ray.train"), "get_context", None)) is None:
        return None
    source = "ray.train.get_context()"
    try:
        context = get_context()
        size = context.get_world_size()
    except (RuntimeError, DeprecationWarning):  # Ray raises these in a driver, and in Ray Tune.
        return None
    if size == 1:
        return None
    return env_method() or Placement(
        launcher="Ray Train",
        rank=Fact(context.get_world_rank(), source),
        size=Fact(size, source),
        local_rank=Fact(context.get_local_rank(), source),
        local_size=Fact(context.get_local_world_size(), source),
        job=Fact(f"Ray Train {context.get_experiment_name()}", source),
    )
