"""Sorts out the objects that `prepare` is given, and makes training's `Run` of them."""

import logging
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from nexus_trio import ConfigError

from ..training._data.ledger import UNKNOWN
from ..training._learner import Learner
from ..training._options import Options
from ..training._run import Run
from ._adapters import LoopModel, LoopOptimizer, LoopSchedule
from ._buckets import Buckets
from ._loader import read_loader

_NEEDED = ("module", "optimizer", "DataLoader")
_LENGTHS = ("total_steps", "T_max", "total_iters")  # In the states of PyTorch's schedulers.

logger = logging.getLogger("nexus_trio")


class Parts:
    """`owner` is what `on_update` is given."""

    def __init__(self, objects: Sequence[Any], options: Options, owner: object) -> None:
        self._by_kind = found = _sort(objects)
        module, self.optimizer, self.loader = (found[kind] for kind in _NEEDED)
        dataset, loading = read_loader(self.loader)
        hook = options.on_update
        options = attrs.evolve(
            options,
            **loading,
            scaler=found.get("GradScaler"),
            scheduler=found.get("scheduler"),
            on_update=hook and (lambda _, update: hook(owner, update)),
        )
        model = LoopModel(module)
        model.pins_memory = self.loader.pin_memory
        optimizer = LoopOptimizer(self.optimizer, model, options)
        replicas = options.order and options.order.replicas
        self.schedule = LoopSchedule(optimizer, self.optimizer, options, replicas)
        self.schedule.steps_per_epoch = self.steps_per_epoch
        self.buckets = Buckets(model, optimizer, bf16=options.bf16_wire)
        self.params = model.tensors
        self.run = Run(Learner(model, optimizer, self.schedule, self.buckets), dataset, options)
        self.run.epochs = None

    def prepared(self, loader: object) -> tuple[Any, ...]:
        replaced = {"DataLoader": loader, "scheduler": self.schedule.scheduler}
        return tuple(replaced.get(kind, each) for kind, each in self._by_kind.items())

    def steps_per_epoch(self) -> int:
        if self.run.progress.ledger.size == UNKNOWN:
            raise TypeError("the length of a stream is not known before it has been read")
        return self.run.progress.steps_per_epoch

    def check_schedule(self, epochs: int | None) -> None:
        scheduler, state = self.schedule.scheduler, self.run.options.state or {}
        is_in_state = any(getattr(x, "optimizer", None) is self.optimizer for x in state.values())
        if scheduler is None:
            if hasattr(self.optimizer.step, "_wrapped_by_lr_sched") and not is_in_state:
                raise ConfigError(
                    "the optimizer has a scheduler that run.prepare has not been given, and that "
                    "would run too fast after a death. Pass it, or a function that makes it of the "
                    "number of updates in an epoch."
                )
        elif epochs and self.run.options.order and self.run.progress.round <= 1:
            assumed, actual = epochs * len(self.loader), epochs * self.steps_per_epoch()
            if assumed != actual and assumed in [getattr(scheduler, n, None) for n in _LENGTHS]:
                logger.warning(
                    "the scheduler is made for %s steps, but the ranks share each epoch and make "
                    "%s. Give run.prepare a function that makes it of the steps in an epoch.",
                    *(assumed, actual),
                )


def _sort(objects: Sequence[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for each in objects:
        if (kind := _kind_of(each)) in found:
            advice = {
                "module": "Put them in one ModuleDict, or in `state` any that is not trained.",
                "DataLoader": "Pass only the one for training, and use any other as it is.",
            }
            raise TypeError(f"run.prepare takes one {kind}, but has two. {advice.get(kind, '')}")
        found[kind] = each
    if missing := [kind for kind in _NEEDED if kind not in found]:
        raise TypeError(f"run.prepare needs the {' and the '.join(missing)} too")
    return found


def _kind_of(value: Any) -> str:
    if isinstance(value, torch.nn.Module):
        for each in value.modules():
            if isinstance(each, DistributedDataParallel | DataParallel):
                raise TypeError(
                    f"the run averages the gradients itself: remove the {type(each).__name__}"
                )
        return "module"
    if isinstance(value, torch.utils.data.DataLoader):
        return "DataLoader"
    if isinstance(value, torch.amp.GradScaler):
        return "GradScaler"
    if hasattr(value, "param_groups"):
        return "optimizer"
    if hasattr(value, "step") or callable(value):
        return "scheduler"
    raise TypeError(
        "run.prepare takes a module, an optimizer, a DataLoader, a scheduler and a GradScaler, "
        f"not a {type(value).__name__}"
    )
