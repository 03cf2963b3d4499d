"""The `Replica` of a model whose parameters are plain numpy arrays."""

import math
from collections.abc import Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from nexus_trio.lowlevel import Array

from .._checks import check_methods
from .._nested import stack
from .._options import Options

_PROTOCOL = (
    "model must be a torch.nn.Module, or have the dicts `params` and `grads`, and optionally "
    "`buffers`, from names to numpy arrays"
)


class NumpyReplica:
    def __init__(self, model: Any, optimizer: Any, options: Options) -> None:
        if not all(
            isinstance(getattr(model, n, None), MutableMapping) for n in ("params", "grads")
        ):
            raise TypeError(f"{_PROTOCOL}. It is a {type(model).__name__}.")
        check_methods("optimizer", optimizer, "step", "state_dict", "load_state_dict")
        if options.scaler is not None:
            raise TypeError("a scaler needs a PyTorch model")
        self.model = model
        self.params = list(model.params)
        self.buffers = list(getattr(model, "buffers", ()))
        self._optimizer = optimizer
        self._max_norm = options.max_grad_norm
        if both := set(self.params).intersection(self.buffers):
            raise ValueError(f"{min(both)!r} is both a parameter and a buffer")
        for name in self.params + self.buffers:
            array = self.read(name)
            if not (isinstance(name, str) and isinstance(array, np.ndarray)):
                raise TypeError(f"{_PROTOCOL}, but {name!r} is a {type(array).__name__}")
            if array.dtype.kind not in ("f" if name in model.params else "fbiu"):
                raise TypeError(f"{name!r} cannot be trained or averaged: it is {array.dtype}")

    def trainable(self) -> list[str]:
        return list(self.model.params)

    def read(self, name: str) -> Array:
        array: Array = (self.model.params if name in self.model.params else self.model.buffers)[
            name
        ]
        return array

    def write(self, name: str, value: Array) -> None:
        self.read(name)[...] = value

    def export(self, name: str) -> Array:
        return self.read(name).copy()

    def read_unsaved(self) -> dict[str, Array]:
        return {}

    def write_unsaved(self, values: Mapping[str, Array]) -> None:
        """All of its buffers are saved."""

    def backward(self, loss: Any) -> None:
        """The function that gave the loss has filled `grads`."""

    def take_gradients(self) -> dict[str, Array]:
        taken = {}
        for name, param in self.model.params.items():
            if (gradient := self.model.grads.get(name)) is None:
                raise ValueError(f"model.grads has nothing for the parameter {name!r}")
            if np.shape(gradient) != param.shape:
                raise ValueError(
                    f"the parameter {name!r} has the shape {param.shape}, but its gradient has "
                    f"{np.shape(gradient)}"
                )
            taken[name] = np.array(gradient, param.dtype)  # The model may use its arrays again.
        self.clear_gradients()
        return taken

    def put_gradients(self, gradients: Mapping[str, Array]) -> None:
        for name, gradient in gradients.items():
            self.model.grads[name] = gradient.astype(self.read(name).dtype)

    def clear_gradients(self) -> None:
        self.model.grads.update({n: np.zeros_like(each) for n, each in self.model.params.items()})

    def update(self, *, skip: bool = False) -> None:
        if not skip:
            self._clip()
            self._optimizer.step()
        self.clear_gradients()

    def _clip(self) -> None:
        if self._max_norm is None:
            return
        grads = self.model.grads
        norm = math.sqrt(sum(np.square(each, dtype=np.float64).sum() for each in grads.values()))
        if norm > self._max_norm:
            grads.update({name: each * (self._max_norm / norm) for name, each in grads.items()})

    def evaluating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def collate(self, samples: list[Any]) -> Any:
        return stack(samples)

    def place(self, data: Any) -> Any:
        return data

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
