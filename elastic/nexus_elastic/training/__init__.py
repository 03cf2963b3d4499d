"""Data-parallel training that goes on while ranks die, join, or run at different speeds."""

from ._data.cache import CachedDataset
from ._policy import Async, Cadence, DiLoCo, SlowMo, Sync
from ._train import train
from ._values import Batch, EpochPlan, StepOutcome, TrainedState
from ._worker import Worker, open_worker

__all__ = [
    "Async",
    "Batch",
    "CachedDataset",
    "Cadence",
    "DiLoCo",
    "EpochPlan",
    "SlowMo",
    "StepOutcome",
    "Sync",
    "TrainedState",
    "Worker",
    "open_worker",
    "train",
]
