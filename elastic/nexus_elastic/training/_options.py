"""The options of `open_worker` and `train`, checked."""

import os
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any, Literal

import attrs
from attrs.validators import optional

from nexus_trio import ConfigError

from ._checks import check_function, function, one_of, plain, positive, real, whole
from ._policy import Async, Cadence, Policy, Sync

PathLike = str | os.PathLike[str]


def to_path(value: PathLike) -> Path:
    if value == "":
        raise ValueError("a path cannot be empty: pass None for none")
    return Path(value).expanduser().absolute()


def _path(value: PathLike | None) -> Path | None:
    return None if value is None else to_path(value)


@attrs.frozen(kw_only=True, eq=False)
class Validation:
    """Held-out data that the ranks share among them, and what follows from the result.

    Args:
        dataset: Of any kind that can be trained on. It takes `collate_fn`, but not `transform`.
        metrics: ``metrics(model, data)`` returns the batch's mean loss, or a dict of means, or one
            of those and their weight. It runs in eval mode and without gradients.
        every: Steps between validations. By default there is one after each epoch.
        batch_size: By default, the least of the founders'.
        monitor: The metric that decides which is the best, and that a scheduler is given.
        mode: Whether its ``"min"`` or its ``"max"`` is the best.
        patience: The run stops after so many validations in a row without an improvement.
        min_delta: By how much the metric must improve to renew the patience.
    """

    dataset: Any = attrs.field(kw_only=False)
    metrics: Callable[[Any, Any], Any] = attrs.field(kw_only=False)
    every: int | None = attrs.field(default=None, converter=plain, validator=optional(whole(1)))
    batch_size: int | None = attrs.field(
        default=None, converter=plain, validator=optional(whole(1))
    )
    monitor: str = "loss"
    mode: Literal["min", "max"] = "min"
    patience: int | None = attrs.field(default=None, converter=plain, validator=optional(whole(1)))
    min_delta: float = attrs.field(
        default=0.0, converter=plain, validator=real(lambda value: value >= 0, "at least 0")
    )

    def __attrs_post_init__(self) -> None:
        check_function("metrics", self.metrics)
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}")


@attrs.frozen(kw_only=True)
class Options:
    batch_size: int = attrs.field(converter=plain, validator=whole(1))
    epochs: int | None = attrs.field(converter=plain, validator=optional(whole(0)))
    max_steps: int | None = attrs.field(converter=plain, validator=optional(whole(0)))
    seed: int = attrs.field(converter=plain, validator=whole(0))
    policy: Policy = attrs.field(validator=one_of(Sync, Cadence, Async))
    collate_fn: Callable[[list[Any]], Any] | None = attrs.field(validator=function)
    augment: int = attrs.field(converter=plain, validator=whole(1))
    transform: Callable[[Any, Any], Any] | None = attrs.field(validator=function)
    order: Any
    drop_last: bool = attrs.field(converter=bool)
    prefetch: int = attrs.field(converter=plain, validator=whole(0))
    num_workers: int = attrs.field(converter=plain, validator=whole(0))
    max_unreadable: int = attrs.field(converter=plain, validator=whole(0))
    max_grad_norm: float | None = attrs.field(converter=plain, validator=optional(positive))
    max_skips: int = attrs.field(converter=plain, validator=whole(0))
    scaler: Any
    scheduler: Any
    state: MutableMapping[Any, Any] | None
    on_update: Callable[[Any, Any], object] | None = attrs.field(validator=function)
    evaluate: Callable[[Any], Any] | None = attrs.field(validator=function)
    validation: Validation | None = attrs.field(validator=one_of(Validation, type(None)))
    bf16_wire: bool = attrs.field(converter=bool)
    save_path: Path | None = attrs.field(converter=_path)
    save_every: int | None = attrs.field(converter=plain, validator=optional(whole(1)))
    save_interval: float | None = attrs.field(converter=plain, validator=optional(positive))
    keep: int | None = attrs.field(converter=plain, validator=optional(whole(1)))
    progress: bool | None
    metrics_path: Path | None = attrs.field(converter=_path)
    timeline_path: Path | None = attrs.field(converter=_path)
    data_loader: Any = None  # The program's own, if these options stand for one.

    def __attrs_post_init__(self) -> None:
        if self.save_every and not self.save_path:
            raise ValueError("save_every needs a save_path")
        if self.seed >= 2**64:
            raise ValueError(f"seed must be below 2**64, but is {self.seed}")
        if not isinstance(self.state, MutableMapping | None):
            raise TypeError(
                f'state must be a dict, such as {{"ema": ema}}, not {type(self.state).__name__}'
            )
        if self.epochs is None and self.max_steps is None:
            object.__setattr__(self, "epochs", 1)

    def shared(self) -> dict[str, Any]:
        """Those on which all ranks must agree, apart from what sets the order of the samples."""
        names = ("epochs", "max_steps", "drop_last", "max_unreadable", "max_grad_norm", "max_skips")
        rules = ("every", "batch_size", "monitor", "mode", "patience", "min_delta")
        uses = ("scaler", "scheduler", "evaluate", "validation", "state", "on_update")
        return (
            {name: getattr(self, name) for name in (*names, "bf16_wire")}
            | {"policy": repr(self.policy)}
            | {f"use of {name}": getattr(self, name) is not None for name in uses}
            | {f"validation's {name}": getattr(self.validation, name, None) for name in rules}
        )


def check_equal(ours: dict[str, Any], theirs: dict[str, Any], whose: str, advice: str) -> None:
    for name in ours | theirs:
        if (own := ours.get(name, "missing")) != (other := theirs.get(name, "missing")):
            raise ConfigError(f"the {name} is {own} here, but {other} {whose}. {advice}")
