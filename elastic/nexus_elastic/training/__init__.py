"""Data-parallel training that goes on while ranks die, join, or run at different speeds."""

from ._checkpoints.weights import load_weights
from ._data.cache import CachedDataset
from ._data.pool import SamplePool
from ._data.shards import Shards
from ._errors import Preempted, TrainingError
from ._opening import open_worker
from ._options import Validation
from ._policy import Async, Cadence, DiLoCo, SlowMo, Sync
from ._train import train
from ._values import (
    Batch,
    EpochPlan,
    RankTimes,
    StepOutcome,
    TrainedState,
    Update,
    ValidationResult,
)
from ._worker import Worker

__all__ = [
    "Async",
    "Batch",
    "CachedDataset",
    "Cadence",
    "DiLoCo",
    "EpochPlan",
    "Preempted",
    "RankTimes",
    "SamplePool",
    "Shards",
    "SlowMo",
    "StepOutcome",
    "Sync",
    "TrainedState",
    "TrainingError",
    "Update",
    "Validation",
    "ValidationResult",
    "Worker",
    "load_weights",
    "open_worker",
    "train",
]
