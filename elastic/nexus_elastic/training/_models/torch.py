"""The `Replica` of a `torch.nn.Module`. It is the one module of training that imports PyTorch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from nexus_trio.lowlevel import Array, as_array, to_tensor

from .._checks import check_methods
from .._nested import map_leaves
from .._options import Options


class TorchReplica:
    def __init__(self, model: Any, optimizer: Any, options: Options) -> None:
        check_methods("optimizer", optimizer, "step", "state_dict", "load_state_dict")
        self.model = model
        self._optimizer = optimizer
        self._max_norm = options.max_grad_norm
        self._params = dict(model.named_parameters())  # Tied weights are there once.
        if any(map(torch.nn.parameter.is_lazy, self._params.values())):
            raise ValueError("the model has lazy parameters: run one batch through it first")
        stored = model.state_dict()
        # A module may put a new tensor in a buffer's place, so it is looked up each time.
        self._buffers = {
            name: (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name, _ in model.named_buffers()
            if name in stored
        }
        self.params = list(self._params)
        self.buffers = list(self._buffers)
        if not self.trainable():
            raise ValueError("the optimizer has none of the model's parameters")
        self._device = next(iter(self._params.values())).device
        self._scaler = options.scaler
        if self._scaler is not None:
            check_methods("scaler", self._scaler, "scale", "unscale_", "step", "update")
            # It starts on first use, and a rank may have to update before it has had a batch.
            self._scaler.scale(torch.zeros((), device=self._device))

    def trainable(self) -> list[str]:
        held = {id(each) for group in self._optimizer.param_groups for each in group["params"]}
        names = [name for name, each in self._params.items() if id(each) in held]
        if len(names) < len(held):
            raise ValueError(
                "the optimizer has parameters that are not the model's, and that would not be "
                "averaged. Put all in one module, and make the optimizer after moving it."
            )
        return [name for name in names if self._params[name].requires_grad]

    def _tensor(self, name: str) -> Any:
        return self._params[name] if name in self._params else getattr(*self._buffers[name])

    def read(self, name: str) -> Array:
        return as_array(_real(self._tensor(name)).cpu())

    def write(self, name: str, value: Array) -> None:
        _real(self._tensor(name)).copy_(to_tensor(np.asarray(value)))

    def export(self, name: str) -> Any:
        return self._tensor(name).detach().to("cpu", copy=True)

    def read_unsaved(self) -> dict[str, Array]:
        unsaved = {}
        for name, buffer in self.model.named_buffers():
            if name not in self._buffers and buffer.layout == torch.strided:
                with suppress(TypeError):  # Its dtype cannot travel.
                    unsaved[name] = as_array(_real(buffer).to("cpu", copy=True))
        return unsaved

    def write_unsaved(self, values: Mapping[str, Array]) -> None:
        for name, own in self.read_unsaved().items():
            value = values.get(name, own)
            if value.shape == own.shape and not np.array_equal(value, own):
                _real(self.model.get_buffer(name)).copy_(to_tensor(value))

    def backward(self, loss: Any) -> None:
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"loss_fn must return a tensor, not {type(loss).__name__}")
        (loss if self._scaler is None else self._scaler.scale(loss)).backward()

    def take_gradients(self) -> dict[str, Array]:
        taken = {}
        for name, param in self._params.items():
            if (gradient := param.grad) is not None:
                taken[name] = as_array(_real(gradient.to_dense()).cpu())
                param.grad = None
        if not taken:
            raise RuntimeError("no parameter has a gradient: call loss.backward() before step")
        return taken

    def put_gradients(self, gradients: Mapping[str, Array]) -> None:
        for name, array in gradients.items():
            param, gradient = self._params[name], to_tensor(array)
            if param.dtype == gradient.dtype and param.is_cpu and param.is_contiguous():
                param.grad = gradient
            else:
                param.grad = torch.empty_like(param)
                _real(param.grad).copy_(gradient)

    def clear_gradients(self) -> None:
        for param in self._params.values():
            param.grad = None

    def update(self, *, skip: bool = False) -> None:
        if self._scaler is not None and self._scaler.is_enabled():
            self._scaler.unscale_(self._optimizer)
            self._clip()
            self._scaler.step(self._optimizer)  # It skips by itself, and lowers its scale.
            self._scaler.update()
        elif not skip:
            self._clip()
            self._optimizer.step()
        self.clear_gradients()

    def _clip(self) -> None:
        if self._max_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._params.values(), self._max_norm)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes:
                module.training = mode

    def collate(self, samples: list[Any]) -> Any:
        return torch.utils.data.default_collate(samples)

    def place(self, data: Any) -> Any:
        def move(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
                leaf = torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
            return leaf.to(self._device) if hasattr(leaf, "to") else leaf

        return map_leaves(move, data)

    def state_dict(self) -> dict[str, Any]:
        state = {"optimizer": self._optimizer.state_dict()}
        if self._scaler is not None:
            state["scaler"] = self._scaler.state_dict()
        on_host: dict[str, Any] = map_leaves(_on_host, state)
        return on_host

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        if self._scaler is not None and state.get("scaler"):
            self._scaler.load_state_dict(state["scaler"])


def _real(tensor: Any) -> Any:
    """A view outside autograd, with each complex number as two real ones."""
    tensor = tensor.detach()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _on_host(leaf: Any) -> Any:
    return leaf.to_dense().cpu() if isinstance(leaf, torch.Tensor) else leaf
