"""What training needs of a model and its optimizer, whichever library they come from."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from nexus_trio.lowlevel import Array

from .._options import Options


class Replica(Protocol):
    """One rank's model and optimizer. Parameters and buffers go by name, as real host arrays."""

    @property
    def model(self) -> Any: ...

    @property
    def params(self) -> Sequence[str]: ...

    @property
    def buffers(self) -> Sequence[str]: ...

    def trainable(self) -> list[str]:
        """The parameters that the optimizer may change."""

    def read(self, name: str) -> Array:
        """It may share the model's memory. Do not write to it."""

    def write(self, name: str, value: Array) -> None: ...

    def export(self, name: str) -> Any:
        """A copy on the CPU, of the library's own type."""

    def read_unsaved(self) -> dict[str, Array]:
        """Copies of the buffers that the model keeps out of checkpoints, and out of `buffers`."""

    def write_unsaved(self, values: Mapping[str, Array]) -> None:
        """One whose shape differs here is a cache, and is left alone."""

    def backward(self, loss: Any) -> None: ...

    def take_gradients(self) -> dict[str, Array]:
        """The caller owns them, and the model is left with none."""

    def put_gradients(self, gradients: Mapping[str, Array]) -> None:
        """Lend them until the end of `update`."""

    def clear_gradients(self) -> None: ...

    def update(self, *, skip: bool = False) -> None:
        """Clip the gradients, step the optimizer unless `skip`, and clear the gradients."""

    def evaluating(self) -> AbstractContextManager[object]: ...

    def collate(self, samples: list[Any]) -> Any: ...

    def place(self, data: Any) -> Any:
        """Move a batch to the model's device."""

    def state_dict(self) -> dict[str, Any]:
        """That of the optimizer, as a message."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def make_replica(model: Any, optimizer: Any, options: Options) -> Replica:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module):
        from .torch import TorchReplica

        return TorchReplica(model, optimizer, options)
    from .numpy import NumpyReplica

    return NumpyReplica(model, optimizer, options)


def is_float(array: Array) -> bool:
    return array.dtype.kind not in "biu"
