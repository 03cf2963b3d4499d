"""What training needs of a model and of its optimizer, whichever library they come from."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from nexus_trio.lowlevel import Array

from .._errors import TrainingError

# The square of a larger gradient overflows float32, and would stop Adam for good.
_LARGEST_NORM = 1e19


class Model(Protocol):
    """One rank's model. Parameters and buffers go by name, as real host arrays.

    The names are the same whatever wraps the model, such as `torch.compile`.
    """

    @property
    def module(self) -> Any:
        """The program's own object."""

    @property
    def params(self) -> Sequence[str]: ...

    @property
    def buffers(self) -> Sequence[str]: ...

    @property
    def renormed(self) -> Sequence[str]:
        """The parameters that a forward pass changes, as that of an embedding with `max_norm`."""

    def read(self, name: str) -> Array:
        """It may share the model's memory. Do not write to it."""

    def write(self, name: str, value: Array) -> None: ...

    def export(self, names: Sequence[str]) -> dict[str, Any]:
        """Copies on the CPU, of the library's own type, and by the names that the program sees."""

    def read_extra(self) -> dict[str, Any]:
        """A copy of what its ``state_dict`` holds besides parameters and buffers."""

    def write_extra(self, extra: Mapping[str, Any]) -> None: ...

    def read_unsaved(self) -> dict[str, Array]:
        """Copies of the buffers that the model keeps out of checkpoints, and out of `buffers`."""

    def write_unsaved(self, values: Mapping[str, Array]) -> None:
        """One whose shape differs here is a cache, and is left alone."""

    def newcomers(self) -> list[str]:
        """What has come into its state since it was adapted."""

    def take_gradients(self) -> dict[str, Array]:
        """The caller owns them, and the model is left with none."""

    def put_gradients(self, gradients: Mapping[str, Array]) -> None:
        """Lend them until the end of `Optimizer.update`."""

    def clear_gradients(self) -> None: ...

    def evaluating(self) -> AbstractContextManager[object]: ...

    def collate(self, samples: list[Any]) -> Any: ...

    def place(self, data: Any) -> Any:
        """Move a batch to the model's device."""


class Optimizer(Protocol):
    """One rank's optimizer, with its scaler."""

    @property
    def scale(self) -> float:
        """By how much the scaler multiplies the loss."""

    def trainable(self) -> list[str]:
        """The parameters that it may change."""

    def backward(self, loss: Any) -> None: ...

    def update(self, norm: float | None = None) -> float:
        """Clip the gradients, step if their norm `is_sound`, clear them, and return the norm.

        The caller may know it already.
        """

    def reserved(self) -> AbstractContextManager[object]:
        """Within this, any step that does not come from `update` raises `second_step()`."""

    def rates(self) -> tuple[float, ...]: ...

    def set_rates(self, rates: Sequence[float]) -> None: ...

    def hyperparameters(self) -> dict[str, Any]:
        """The name of a rate ends in ``lr``."""

    def set_hyperparameters(self, values: Mapping[str, Any]) -> None:
        """Any that `values` lacks is removed."""

    def state_dict(self) -> dict[str, Any]:
        """It may share the optimizer's memory."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def is_sound(norm: float) -> bool:
    return norm < _LARGEST_NORM


def second_step() -> TrainingError:
    return TrainingError(
        "the program has called optimizer.step(), which would update this rank's model by itself. "
        "Remove the call: worker.step, and train, step the optimizer."
    )


def is_float(array: Array) -> bool:
    return array.dtype.kind not in "biu"
