"""The options of `open_worker` and `train`, checked."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
from attrs.validators import optional

from nexus_trio import ConfigError

from ._checks import function, one_of, plain, positive, whole
from ._policy import Async, Cadence, Policy, Sync

PathLike = str | os.PathLike[str]


def _path(value: PathLike | None) -> Path | None:
    if value == "":
        raise ValueError("a path cannot be empty: pass None for none")
    return None if value is None else Path(value).expanduser().absolute()


@attrs.frozen(kw_only=True)
class Options:
    batch_size: int = attrs.field(converter=plain, validator=whole(1))
    epochs: int = attrs.field(converter=plain, validator=whole(0))
    seed: int = attrs.field(converter=plain, validator=whole(0))
    policy: Policy = attrs.field(validator=one_of(Sync, Cadence, Async))
    collate_fn: Callable[[list[Any]], Any] | None = attrs.field(validator=function)
    augment: int = attrs.field(converter=plain, validator=whole(1))
    transform: Callable[[Any, Any], Any] | None = attrs.field(validator=function)
    prefetch: int = attrs.field(converter=plain, validator=whole(0))
    max_grad_norm: float | None = attrs.field(converter=plain, validator=optional(positive))
    scaler: Any
    scheduler: Any
    evaluate: Callable[[Any], Any] | None = attrs.field(validator=function)
    bf16_wire: bool = attrs.field(converter=bool)
    save_path: Path | None = attrs.field(converter=_path)
    save_every: int | None = attrs.field(converter=plain, validator=optional(whole(1)))
    progress: bool | None
    metrics_path: Path | None = attrs.field(converter=_path)
    timeline_path: Path | None = attrs.field(converter=_path)

    def __attrs_post_init__(self) -> None:
        if self.save_every and not self.save_path:
            raise ValueError("save_every needs a save_path")
        if self.seed >= 2**64:
            raise ValueError(f"seed must be below 2**64, but is {self.seed}")

    def shared(self, dataset_size: int) -> dict[str, Any]:
        """Those on which all ranks must agree."""
        return {
            "seed": self.seed,
            "dataset size": dataset_size,
            "augment": self.augment,
            "epochs": self.epochs,
            "policy": repr(self.policy),
            "max_grad_norm": self.max_grad_norm,
            "bf16_wire": self.bf16_wire,
        } | {
            f"use of {name}": getattr(self, name) is not None
            for name in ("scaler", "scheduler", "evaluate")
        }


def check_equal(ours: dict[str, Any], theirs: dict[str, Any], whose: str, advice: str) -> None:
    for name in ours | theirs:
        if (own := ours.get(name, "missing")) != (other := theirs.get(name, "missing")):
            raise ConfigError(f"the {name} is {own} here, but {other} {whose}. {advice}")
