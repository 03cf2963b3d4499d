"""What a worker hands to its program."""

from typing import Any

import attrs


@attrs.frozen
class EpochPlan:
    """What the group has left of an `epoch`: `size` places of its permutation, after `offset`."""

    epoch: int
    offset: int
    size: int


@attrs.frozen(eq=False)
class Batch:
    """`data` is on the model's device, and `indices` are those of its samples in the dataset."""

    data: Any
    indices: list[int]


@attrs.frozen(kw_only=True)
class StepOutcome:
    """`averaged` is whether this step took in the group's work, and `shutdown` whether the loops
    are about to end early: a stop was requested, or SIGTERM has come."""

    averaged: bool
    shutdown: bool


@attrs.frozen(kw_only=True, eq=False)
class TrainedState:
    """`params` and `buffers` are CPU copies by name: tensors for a PyTorch model, else arrays.

    Attributes:
        samples: How many the group has committed, over all epochs.
        complete: Whether that is all of them. It is False after a stop or SIGTERM.
        evaluations: What `evaluate` has returned, by epoch.
    """

    params: dict[str, Any] = attrs.field(repr=False)
    buffers: dict[str, Any] = attrs.field(repr=False)
    samples: int
    complete: bool
    evaluations: dict[int, Any]
