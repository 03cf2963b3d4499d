"""The adapters for a model whose parameters are plain numpy arrays, and for its optimizer."""

import math
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from numbers import Real
from typing import Any

import numpy as np

from nexus_trio.lowlevel import Array

from .._nested import stack
from .._options import Options
from .protocols import is_sound, second_step

_PROTOCOL = (
    "model must be a torch.nn.Module, or have the dicts `params` and `grads`, and optionally "
    "`buffers`, from names to numpy arrays"
)


class NumpyModel:
    renormed = ()

    def __init__(self, module: Any) -> None:
        if not all(
            isinstance(getattr(module, name, None), MutableMapping) for name in ("params", "grads")
        ):
            raise TypeError(f"{_PROTOCOL}. It is a {type(module).__name__}.")
        self.module = module
        self.params = list(module.params)
        self.buffers = list(getattr(module, "buffers", ()))
        if both := set(self.params).intersection(self.buffers):
            raise ValueError(f"{min(both)!r} is both a parameter and a buffer")
        for name in self.params + self.buffers:
            array = self.read(name)
            if not (isinstance(name, str) and isinstance(array, np.ndarray)):
                raise TypeError(f"{_PROTOCOL}, but {name!r} is a {type(array).__name__}")
            if array.dtype.kind not in ("f" if name in module.params else "fbiu"):
                raise TypeError(f"{name!r} cannot be trained or averaged: it is {array.dtype}")

    def read(self, name: str) -> Array:
        arrays = self.module.params if name in self.module.params else self.module.buffers
        array: Array = arrays[name]
        return array

    def write(self, name: str, value: Array) -> None:
        self.read(name)[...] = value

    def export(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: self.read(name).copy() for name in names}

    def read_extra(self) -> dict[str, Any]:
        return {}

    def write_extra(self, extra: Mapping[str, Any]) -> None:
        """It has only arrays."""

    def read_unsaved(self) -> dict[str, Array]:
        return {}

    def write_unsaved(self, values: Mapping[str, Array]) -> None:
        """All of its buffers are saved."""

    def newcomers(self) -> list[str]:
        names = {*self.module.params, *getattr(self.module, "buffers", ())}
        return sorted(names.difference(self.params, self.buffers))

    def take_gradients(self) -> dict[str, Array]:
        taken = {}
        for name, param in self.module.params.items():
            if (gradient := self.module.grads.get(name)) is None:
                raise ValueError(f"model.grads has nothing for the parameter {name!r}")
            if np.shape(gradient) != param.shape:
                raise ValueError(
                    f"the parameter {name!r} has the shape {param.shape}, but its gradient has "
                    f"{np.shape(gradient)}"
                )
            with np.errstate(over="ignore"):
                taken[name] = np.array(gradient, param.dtype)  # The model may use its own again.
        self.clear_gradients()
        return taken

    def put_gradients(self, gradients: Mapping[str, Array]) -> None:
        for name, gradient in gradients.items():
            self.module.grads[name] = gradient.astype(self.read(name).dtype)

    def clear_gradients(self) -> None:
        self.module.grads.update({n: np.zeros_like(x) for n, x in self.module.params.items()})

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        yield
        self.clear_gradients()  # A function that gives the loss fills them too.

    def collate(self, samples: list[Any]) -> Any:
        return stack(samples)

    def place(self, data: Any) -> Any:
        return data


class NumpyOptimizer:
    """Its hyperparameters are the numbers at the top of its state. Its rate is its ``lr``."""

    scale = 1.0

    def __init__(self, optimizer: Any, model: NumpyModel, options: Options) -> None:
        if options.scaler is not None:
            raise TypeError("a scaler needs a PyTorch model")
        self._optimizer = optimizer
        self._step = optimizer.step
        self._model = model
        self._max_norm = options.max_grad_norm

    def trainable(self) -> list[str]:
        return list(self._model.module.params)

    def backward(self, loss: Any) -> None:
        """The function that gave the loss has filled `grads`."""

    def update(self, norm: float | None = None) -> float:
        grads, limit = self._model.module.grads, self._max_norm
        if norm is None or limit is not None:  # All ranks must clip by the same bits.
            with np.errstate(over="ignore"):
                norm = math.sqrt(sum(np.square(x, dtype=np.float64).sum() for x in grads.values()))
        if is_sound(norm):
            if limit is not None and norm > limit:
                grads.update({name: each * (limit / norm) for name, each in grads.items()})
            self._step()
        self._model.clear_gradients()
        return norm

    @contextmanager
    def reserved(self) -> Iterator[None]:
        def refuse(*args: object, **keywords: object) -> None:
            raise second_step()

        attributes = getattr(self._optimizer, "__dict__", {})
        former = attributes.get("step")
        attributes["step"] = refuse
        try:
            yield
        finally:
            attributes.pop("step", None)
            attributes.update({"step": former} if former else {})

    def rates(self) -> tuple[float, ...]:
        rate = getattr(self._optimizer, "lr", None)
        return (float(rate),) if isinstance(rate, Real) else ()

    def set_rates(self, rates: Sequence[float]) -> None:
        with suppress(AttributeError):  # It follows from the optimizer's state.
            (self._optimizer.lr,) = rates

    def hyperparameters(self) -> dict[str, Any]:
        state = self._optimizer.state_dict()
        entries = state.items() if isinstance(state, Mapping) else ()
        return {key: x for key, x in entries if isinstance(key, str) and isinstance(x, Real)}

    def set_hyperparameters(self, values: Mapping[str, Any]) -> None:
        if values != self.hyperparameters():
            self._optimizer.load_state_dict({**self._optimizer.state_dict(), **values})

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
