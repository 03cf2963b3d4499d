"""The adapter for a `torch.nn.Module`."""

import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from typing import Any

import numpy as np
import torch

from nexus_trio.lowlevel import Array, as_array, check_value, to_tensor

from .._digest import digest
from .._nested import leaves, map_leaves, snapshot
from .names import unwrapped

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.
_WORTH_KEEPING, _LARGEST_BLOCK = 2**20, 2**25  # Bytes. glibc allows no larger threshold.


class TorchModel:
    def __init__(self, module: Any) -> None:
        self.module = module
        named = dict(module.named_parameters())  # Tied weights are there once.
        if any(map(torch.nn.parameter.is_lazy, named.values())):
            raise ValueError("the model has lazy parameters: run one batch through it first")
        self.tensors = {unwrapped(name): each for name, each in named.items()}
        self.params = list(self.tensors)
        self.device = next((each.device for each in named.values()), torch.device("cpu"))

        # A wrapper or a hook may rename an entry of the state, or else put a copy in its place.
        stored = module.state_dict(keep_vars=True)
        self._keys = {unwrapped(key): key for key in stored}
        stored_ids = set(map(id, stored.values()))
        buffers = {
            name: each
            for name, each in module.named_buffers()
            if id(each) in stored_ids or unwrapped(name) in self._keys
        }
        # A module may put a new tensor in a buffer's place, so it is looked up each time.
        self._owners = {
            unwrapped(name): (module.get_submodule(name.rpartition(".")[0]), name.split(".")[-1])
            for name in buffers
        }
        self.buffers = list(self._owners)
        self._shown = {unwrapped(name): name for name in (*named, *buffers)}

        known = set(map(id, (*named.values(), *buffers.values())))
        self._extra = [
            name
            for name, key in self._keys.items()
            if id(stored[key]) not in known and name not in self._shown
        ]
        limited = {
            id(each.weight)
            for each in module.modules()
            if isinstance(each, torch.nn.Embedding | torch.nn.EmbeddingBag) and each.max_norm
        }
        self._has_taken = False
        self.renormed = [name for name, each in self.tensors.items() if id(each) in limited]

    def _tensor(self, name: str) -> Any:
        return self.tensors[name] if name in self.tensors else getattr(*self._owners[name])

    def read(self, name: str) -> Array:
        return as_array(_real(self._tensor(name)).cpu())

    def write(self, name: str, value: Array) -> None:
        _real(self._tensor(name)).copy_(to_tensor(np.asarray(value)))

    def export(self, names: Sequence[str]) -> dict[str, Any]:
        return {self._shown[n]: self._tensor(n).detach().to("cpu", copy=True) for n in names}

    def read_extra(self) -> dict[str, Any]:
        stored = self.module.state_dict() if self._extra else {}
        return {name: _portable(name, stored[self._keys[name]]) for name in self._extra}

    def write_extra(self, extra: Mapping[str, Any]) -> None:
        """The model gets the rest of its state with it, since its hooks may count on that."""
        if extra and digest(extra) != digest(self.read_extra()):
            stored = self.module.state_dict()
            for name, value in extra.items():
                stored[self._keys[name]] = _with_constants(value, stored[self._keys[name]])
            self.module.load_state_dict(stored, strict=False)  # It may save more than it loads.

    def read_unsaved(self) -> dict[str, Array]:
        return {name: array for name, _, array in self._unsaved()}

    def write_unsaved(self, values: Mapping[str, Array]) -> None:
        for name, buffer, own in self._unsaved():
            value = values.get(name, own)
            if value.shape == own.shape and not np.array_equal(value, own):
                _real(buffer).copy_(to_tensor(value))

    def _unsaved(self) -> Iterator[tuple[str, Any, Array]]:
        for name, buffer in self.module.named_buffers():
            if unwrapped(name) not in self._owners and buffer.layout == torch.strided:
                with suppress(TypeError):  # Its dtype cannot travel.
                    # Of a copy, since a tensor that numpy has viewed can never be resized.
                    yield unwrapped(name), buffer, as_array(_real(buffer).to("cpu", copy=True))

    def newcomers(self) -> list[str]:
        return [key for key in self.module.state_dict() if unwrapped(key) not in self._keys]

    def take_gradients(self) -> dict[str, Array]:
        taken = {n: self.take_gradient(n) for n, x in self.tensors.items() if x.grad is not None}
        if not taken:
            raise RuntimeError("no parameter has a gradient: call loss.backward() before step")
        return taken

    def take_gradient(self, name: str) -> Array:
        if not self._has_taken:
            self._has_taken = True
            _keep_freed_memory(sum(x.nbytes for x in self.tensors.values() if x.is_cpu))
        param = self.tensors[name]
        gradient, param.grad = param.grad, None
        return as_array(_real(gradient.to_dense()).cpu())

    def put_gradients(self, gradients: Mapping[str, Array]) -> None:
        for name, array in gradients.items():
            param, gradient = self.tensors[name], to_tensor(array)
            if _fits(param, gradient):
                param.grad = gradient
            else:
                param.grad = torch.empty_like(param)
                _real(param.grad).copy_(gradient)

    def clear_gradients(self) -> None:
        for param in self.tensors.values():
            param.grad = None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.module.modules()]
        self.module.eval()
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
            return leaf.to(self.device) if hasattr(leaf, "to") else leaf

        return map_leaves(move, data)


def _keep_freed_memory(nbytes: int) -> None:
    """glibc would hand each step's gradients back to the kernel, and to fault them in anew doubles
    the time of a backward pass. Settings of the user's own stay."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None and not is_tuned and nbytes >= _WORTH_KEEPING:
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, min(2 * (nbytes + _LARGEST_BLOCK), 2**31 - 1))


def _is_constant(leaf: Any) -> bool:
    """Whether it is a part of the extra state that cannot travel, and that never changes."""
    is_quantized = isinstance(leaf, torch.Tensor) and leaf.is_quantized
    return is_quantized or isinstance(
        leaf, torch.dtype | torch.device | torch.qscheme | Enum | type
    )


def _portable(name: str, entry: Any) -> Any:
    try:
        check_value(
            portable := snapshot(map_leaves(lambda x: None if _is_constant(x) else x, entry))
        )
    except TypeError as error:
        raise TypeError(
            f"the model's {name} cannot be saved or sent to other ranks: {error}"
        ) from None
    return portable


def _with_constants(value: Any, own: Any) -> Any:
    constants = {path: leaf for path, leaf in leaves(own) if _is_constant(leaf)}
    paths = (path for path, _ in leaves(value))
    return map_leaves(lambda leaf: constants.get(next(paths), leaf), snapshot(value))


def _fits(param: Any, gradient: Any) -> bool:
    return bool(param.dtype == gradient.dtype and param.is_cpu and param.is_contiguous())


def _real(tensor: Any) -> Any:
    """A view outside autograd, with each complex number as two real ones."""
    tensor = tensor.detach()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
