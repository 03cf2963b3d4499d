"""How a run ends that has not succeeded."""

import signal
from collections.abc import Iterable

from nexus_trio import NexusError

from ._values import TrainedState


class TrainingError(NexusError):
    """The run cannot give a model that is right and saved. The text says why.

    `samples` are the indices of the samples at fault, if there are any.
    """

    __module__ = "nexus_elastic.training"

    def __init__(self, message: str, *, samples: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.samples = tuple(samples)


class Preempted(SystemExit):
    """A `signal` has ended this rank's part in the run, which is saved. `state` is its result.

    Unless it is caught, the process exits with 128 plus the signal's number, and no traceback.
    After ``nexus-trio drain`` it is raised as for SIGTERM, but the process exits with 0.
    """

    __module__ = "nexus_elastic.training"

    def __init__(self, number: int, state: TrainedState) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)
        self.state = state
        self._reason = f"it was sent {self.signal.name}"

    def __str__(self) -> str:
        return self._reason
