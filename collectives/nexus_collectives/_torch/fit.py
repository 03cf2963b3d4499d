"""What this PyTorch and a new group must be like, and two adjustments to PyTorch."""

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist

from . import DEVICES, NAME

OLDEST = "2.13"


def check_fit() -> None:
    if torch.__version__ < OLDEST:  # It compares as a version does.
        raise RuntimeError(
            f"the {NAME!r} backend needs PyTorch {OLDEST} or later, and this is {torch.__version__}"
        )
    wanted = _backends_by_device()
    if set(wanted.values()) - {NAME}:
        raise ValueError(
            f"a group cannot mix {NAME!r} with another backend, as in {wanted}. Use {NAME!r} "
            "alone, and make a second group for the other: new_group(backend=...)."
        )
    _adjust()


def _backends_by_device() -> dict[str, str]:
    """PyTorch would put our group in the place of the mixed one, and tells no plugin of it."""
    frame = inspect.currentframe()
    while frame is not None:
        is_pytorchs = frame.f_globals is vars(dist.distributed_c10d)
        if is_pytorchs and (config := frame.f_locals.get("backend_config")) is not None:
            return {device: str(name) for device, name in config.device_backend_map.items()}
        frame = frame.f_back
    return {}


@functools.cache
def _adjust() -> None:
    if not torch.cuda.device_count():  # Or `ShardedTensor` would put its buffers on a GPU.
        DEVICES.remove("cuda")

    from .work import Work

    # DDP's `join` gives its reducer a `Work`, and keeps no reference to it.
    original = dist.Reducer._set_forward_pass_work_handle

    def set_handle(reducer: Any, work: Any, *args: Any) -> Any:
        return original(reducer, work.in_cpp() if isinstance(work, Work) else work, *args)

    dist.Reducer._set_forward_pass_work_handle = set_handle
