"""The ``"nexus"`` backend of `torch.distributed`.

    group       the `ProcessGroup`: each of PyTorch's calls in terms of ours
    overloads   the short forms of its methods
    fit         what this PyTorch and this group must be like, and two adjustments to PyTorch
    tensors     operators, and the views and copies that make PyTorch's layouts fit ours
    aliases     the tensors and arrays that stand for the caller's
    work        one call on its way, and how its outcome reaches threads and futures
    callbacks   the threads in which futures' callbacks run
    world       the thread in which the event loop runs, from its start to the process's exit
    channel     one group's part of a world
    meeting     how ranks find each other through PyTorch's store
    errors      our errors, as a PyTorch script expects them
    streams     the order between a call and the caller's CUDA stream

Every `import torch` runs this file, so it imports nothing until a group is made.
"""

import warnings
from typing import Any

NAME = "nexus"
DEVICES = ["cpu", "cuda"]  # Without a GPU, the first group takes the second out.


def register() -> None:
    """The entry point in ``torch.backends``. An exception from it would break `import torch`."""
    try:
        import torch.distributed as dist

        if dist.is_available():
            dist.Backend.register_backend(NAME, _create, extended_api=True, devices=DEVICES)
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    except Exception as error:
        warnings.warn(f"the {NAME!r} backend does not fit this PyTorch: {error!r}", stacklevel=1)


class _Plugins(dict[str, object]):
    """PyTorch's table of plugins, without ours in its `keys`.

    If that lists any plugin, ``init_process_group("cpu:gloo")`` leaves its group without a default
    backend. Installing this package must not change programs that do not use it.
    """

    def keys(self) -> Any:
        return dict.fromkeys(name for name in self if name != NAME.upper()).keys()


def _create(options: Any, backend_options: object) -> object:
    from .fit import check_fit

    check_fit()
    from .group import open_group

    return open_group(options)
