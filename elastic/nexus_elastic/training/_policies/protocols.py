"""What a run needs of a policy."""

from collections.abc import Sequence
from typing import Protocol

from nexus_trio import Communicator
from nexus_trio.lowlevel import Array

from .._progress import RoundReport


class Averager(Protocol):
    """A policy's arithmetic."""

    @property
    def scale(self) -> float:
        """As in `RoundReport`."""

    def absorb(self, weight: float) -> float | None:
        """Take in the gradients of one batch. If that updates the model, return their norm."""

    def set_aside(self) -> None:
        """Another batch follows before the average."""

    def seal(self) -> tuple[int, ...]:
        """Set this rank's contribution aside, and return `RoundReport.gradients`."""

    async def reduce(self, comm: Communicator, reports: Sequence[RoundReport]) -> float:
        """Average. It changes nothing, and so may be run again.

        Returns the norm of the group's gradient, or else the divergence of the parameters.
        """

    def is_at_fault(self) -> bool:
        """If that was not sound: whether this rank's contribution is a cause."""

    def apply(self) -> float | None:
        """Bring the result of `reduce` into the model. If it is a gradient, return its norm."""

    def discard(self) -> None:
        """The batches since the last average are not to count."""

    def committed(self) -> dict[str, Array]:
        """The group's value of each parameter in which the model may differ from it."""

    def state_dict(self) -> dict[str, Array]: ...

    def load_state_dict(self, state: dict[str, Array], model: dict[str, Array]) -> None:
        """What either lacks stays as it is."""
