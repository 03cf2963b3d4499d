"""What a worker hands to its program."""

from typing import Any

import attrs


@attrs.frozen
class EpochPlan:
    """What the group has left of an `epoch`: `size` places of its order, after `offset`.

    `size` is None for `Shards` whose end has not been found yet.
    """

    epoch: int
    offset: int
    size: int | None


@attrs.frozen(eq=False)
class Batch:
    """`data` is on the model's device, and `indices` are those of its samples in the dataset.

    For `Shards` they count through the shards in this epoch's order.
    """

    data: Any
    indices: list[int]


@attrs.frozen
class RankTimes:
    """What one rank has done since the update before: its `samples`, and its seconds.

    Attributes:
        loading: It waited for its batches.
        computing: It had a batch in flight, or updated its model.
        waiting: It was in an average, a validation or a save, most of it waiting for others.
    """

    samples: int
    loading: float
    computing: float
    waiting: float


@attrs.frozen(kw_only=True)
class Update:
    """One update of the group's model: under `Cadence` and `Async`, one average.

    Attributes:
        epoch: The one that its samples belong to.
        step: `Worker.steps` after it.
        samples: How many the group has committed with it, over all epochs.
        loss: The weighted mean over all ranks' batches.
        grad_norm: Before clipping. Under `Cadence` and `Async`, the mean over the local updates.
        lr: The rate with which it was made, for each parameter group.
        skipped: Whether nothing was learnt from it.
        ranks: By rank.
    """

    epoch: int
    step: int
    samples: int
    loss: float
    grad_norm: float
    lr: tuple[float, ...]
    skipped: bool
    ranks: tuple[RankTimes, ...]


@attrs.frozen(kw_only=True)
class StepOutcome:
    """What came of a `Worker.step`.

    Attributes:
        averaged: Whether it took in the group's work.
        shutdown: Whether the loops are about to end early, for a stop request or a signal.
        update: The latest that it has taken in, if it has `averaged`.
    """

    averaged: bool
    shutdown: bool
    update: Update | None = None


@attrs.frozen(kw_only=True)
class ValidationResult:
    """The weighted means in `metrics`, after so many whole `epochs`, `steps` and `samples`."""

    epochs: int
    steps: int
    samples: int
    metrics: dict[str, float]


@attrs.frozen(kw_only=True, eq=False)
class TrainedState:
    """`params` and `buffers` are CPU copies by name: tensors for a PyTorch model, else arrays.

    Attributes:
        samples: How many the group has committed, over all epochs.
        complete: Whether the run is done, so that to start it again would train no further.
        stopped_early: Whether it is done because its validations have ceased to improve, or by
            ``request_stop(for_good=True)``.
        evaluations: What `evaluate` has returned, by epoch.
        validations: All, from the first.
        best: The best of them.
        skipped: How many updates were left out because their gradient was not finite.
        unreadable: The samples that were left out under `max_unreadable`.
    """

    params: dict[str, Any] = attrs.field(repr=False)
    buffers: dict[str, Any] = attrs.field(repr=False)
    samples: int
    complete: bool
    evaluations: dict[int, Any]
    stopped_early: bool = False
    validations: tuple[ValidationResult, ...] = attrs.field(default=(), repr=False)
    best: ValidationResult | None = None
    skipped: int = 0
    unreadable: tuple[int, ...] = ()
