"""Our errors, as a PyTorch script expects them."""

import functools
from collections.abc import Sequence

import torch.distributed as dist

from nexus_trio import CollectiveTimeout, NexusError, PeerFailed


def for_pytorch(error: BaseException, global_ranks: Sequence[int]) -> BaseException:
    """A `NexusError` that ``except RuntimeError`` catches too, and that speaks of groups."""
    if not isinstance(error, NexusError):
        return error
    lines = [str(error)]
    if isinstance(error, CollectiveTimeout):
        lines.append("Under torch.distributed, the limit is the timeout of the group or call.")
    if isinstance(error, PeerFailed) and error.kind == "left":
        lines.append(
            "Under torch.distributed: it has destroyed the group, or its script has ended."
        )
    if list(global_ranks) != list(range(len(global_ranks))):
        lines.append(f"This is the group of the global ranks {list(global_ranks)}.")
    ours: type = type(error)
    adapted = _backend_error(ours)("\n".join(lines))
    vars(adapted).update(vars(error))
    adapted.__cause__ = error.__cause__
    return adapted


@functools.cache
def _backend_error(ours: type[NexusError]) -> type[NexusError]:
    def reduce(error: NexusError) -> object:
        return ours, error.args, vars(error)  # Pickle could not find the new class by its name.

    namespace = {"__module__": ours.__module__, "__reduce__": reduce}
    return type(ours.__name__, (ours, dist.DistBackendError), namespace)
