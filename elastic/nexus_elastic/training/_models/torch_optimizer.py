"""The adapter for a PyTorch optimizer and its `GradScaler`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .._checks import check_methods
from .._nested import on_host, snapshot
from .._options import Options
from .protocols import is_sound, second_step
from .torch_model import TorchModel

_MEMBERS = ("params", "param_names")  # The keys of a group that are no hyperparameters.

logger = logging.getLogger("nexus_trio")


class TorchOptimizer:
    def __init__(self, optimizer: Any, model: TorchModel, options: Options) -> None:
        self._optimizer = optimizer
        self._model = model
        self._max_norm = options.max_grad_norm
        self._names = {id(param): name for name, param in model.tensors.items()}
        self._is_stepping = False
        if not self.trainable():
            raise ValueError("the optimizer has none of the model's parameters")
        self._scaler = options.scaler
        if self._scaler is not None:
            check_methods("scaler", self._scaler, "scale", "unscale_", "step", "update")
            # It starts on first use, and a rank may have to update before it has had a batch.
            self._scaler.scale(torch.zeros((), device=model.device))

    @property
    def _scales(self) -> bool:
        return self._scaler is not None and self._scaler.is_enabled()

    @property
    def scale(self) -> float:
        return float(self._scaler.get_scale()) if self._scales else 1.0

    def _members(self) -> list[list[str]]:
        """The names in each group."""
        try:
            return [[self._names[id(x)] for x in g["params"]] for g in self._optimizer.param_groups]
        except KeyError:
            raise ValueError(
                "the optimizer has parameters that are not the model's, and that would not be "
                "averaged. Put all in one module, and make the optimizer after moving it."
            ) from None

    def trainable(self) -> list[str]:
        held = {name for group in self._members() for name in group}
        return [n for n, param in self._model.tensors.items() if n in held and param.requires_grad]

    # Updates

    def backward(self, loss: Any) -> None:
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"loss_fn must return a tensor, not {type(loss).__name__}")
        (loss if self._scaler is None else self._scaler.scale(loss)).backward()

    def update(self, norm: float | None = None) -> float:
        if self._scales:
            self._scaler.unscale_(self._optimizer)
        if norm is None or self._scales:
            norm = self._norm()
        if is_sound(norm):
            if self._max_norm is not None:
                torch.nn.utils.clip_grad_norm_(self._model.tensors.values(), self._max_norm)
            self._step()
        if self._scales:
            self._scaler.update()  # It lowers its scale if it has seen an overflow.
        self._model.clear_gradients()
        return norm

    def _norm(self) -> float:
        norms = []
        for group in self._optimizer.param_groups:
            for gradient in (each.grad for each in group["params"] if each.grad is not None):
                values = gradient.coalesce().values() if gradient.is_sparse else gradient
                wide = torch.promote_types(values.dtype, torch.float32)
                norms.append(torch.linalg.vector_norm(values, dtype=wide).to(self._model.device))
        return float(torch.linalg.vector_norm(torch.stack(norms))) if norms else 0.0

    def _step(self) -> None:
        self._is_stepping = True
        try:
            self._scaler.step(self._optimizer) if self._scales else self._optimizer.step()
        finally:
            self._is_stepping = False

    @contextmanager
    def reserved(self) -> Iterator[None]:
        def refuse(*args: object) -> None:
            if not self._is_stepping:
                raise second_step()

        if hasattr(self._optimizer, "_optimizer_step_pre_hooks"):  # A wrapper may lack them.
            with self._optimizer.register_step_pre_hook(refuse):
                yield
        else:
            yield

    # Hyperparameters

    def rates(self) -> tuple[float, ...]:
        return tuple(float(group.get("lr") or 0) for group in self._optimizer.param_groups)

    def set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            _set(group, "lr", rate)

    def _groups(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for names, group in zip(self._members(), self._optimizer.param_groups, strict=True):
            yield _label(names), group

    def hyperparameters(self) -> dict[str, Any]:
        return {
            f"{label}/{key}": snapshot(value)
            for label, group in self._groups()
            for key, value in group.items()
            if key not in _MEMBERS
        }

    def set_hyperparameters(self, values: Mapping[str, Any]) -> None:
        groups = dict(self._groups())
        for name in self.hyperparameters().keys() | values.keys():
            label, _, key = name.rpartition("/")
            if name not in values:
                del groups[label][key]
            elif label in groups:
                _set(groups[label], key, values[name])

    # State

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": on_host(self._optimizer.state_dict()),
            "optimizer class": type(self._optimizer).__name__,
            "optimizer groups": self._members(),
            "scaler": None if self._scaler is None else self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, groups = state["optimizer"], state.get("optimizer groups")
        self._check_class(state.get("optimizer class"))
        if groups not in (None, self._members()):
            saved = self._rearranged(saved, groups)
        self._optimizer.load_state_dict(saved)
        if self._scaler is not None and state.get("scaler"):
            self._scaler.load_state_dict(state["scaler"])

    def _check_class(self, name: str | None) -> None:
        own = type(self._optimizer).__name__
        if name not in (None, own) and {name, own} != {"Adam", "AdamW"}:
            raise ValueError(f"the state is that of {name}, and this is {own}")

    def _rearranged(self, saved: dict[str, Any], groups: list[list[str]]) -> dict[str, Any]:
        """`saved`, which had these `groups`, for the groups that the optimizer has now."""
        own, members = self._optimizer.state_dict()["param_groups"], self._members()
        old, new = _numbers(groups, saved["param_groups"]), _numbers(members, own)
        states = {name: saved["state"][n] for name, n in old.items() if n in saved["state"]}
        if lost := sorted(states.keys() - new.keys()):
            logger.warning("the optimizer no longer has %s, so their state is dropped", lost[:5])
        by_label = {
            _label(names): group for names, group in zip(groups, saved["param_groups"], strict=True)
        }
        return saved | {
            "state": {new[name]: each for name, each in states.items() if name in new},
            "param_groups": [
                by_label.get(_label(names), group)
                | {key: group[key] for key in _MEMBERS if key in group}
                for names, group in zip(members, own, strict=True)
            ],
        }


def _label(names: list[str]) -> str:
    """What a parameter group goes by, whatever the order of the groups and of their members."""
    return min(names, default="")


def _numbers(members: list[list[str]], groups: list[dict[str, Any]]) -> dict[str, int]:
    """Those by which a ``state_dict`` knows the parameters."""
    return {
        name: number
        for names, group in zip(members, groups, strict=True)
        for name, number in zip(names, group["params"], strict=True)
    }


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):  # A compiled step holds on to it.
        group[key].fill_(float(value))
    else:
        group[key] = value
