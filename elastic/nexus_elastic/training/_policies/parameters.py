"""The local policies' averaging: ranks update by themselves, and their parameters are averaged.

What travels is each rank's difference from the last average. So a parameter that nobody has
changed keeps its bits, and `bf16_wire` rounds the small steps and not the weights.
"""

from collections.abc import Sequence

import numpy as np

from nexus_collectives import all_reduce
from nexus_trio import Communicator
from nexus_trio.lowlevel import Array

from .._models.protocols import Model, Optimizer, is_sound
from .._policy import Async, Local
from .._progress import RoundReport
from .flat import Flat, add_up


def weights(steps: Sequence[int], gamma: float) -> list[float]:
    """They add up to 1, and an idle rank weighs nothing."""
    most = max(steps)
    powers = [(each / most) ** gamma if each else 0.0 for each in steps]
    whole = sum(powers)
    return [each / whole for each in powers]


class ParameterAverager:
    scale = 0.0

    def __init__(self, model: Model, optimizer: Optimizer, policy: Local, *, bf16: bool) -> None:
        self._model = model
        self._optimizer = optimizer
        self._policy = policy
        self._bf16 = bf16
        self._names = optimizer.trainable()
        shapes = self._read()
        self._previous = Flat(shapes).fill(shapes)  # The last average, after the outer optimizer.
        self._sent = Flat(shapes)
        self._shift = Flat(shapes)  # From `_previous` to the average.
        self._velocity = Flat(shapes if policy.outer else {})

    def _read(self) -> dict[str, Array]:
        return {name: self._model.read(name) for name in self._names}

    def absorb(self, weight: float) -> float:
        return self._optimizer.update()

    def set_aside(self) -> None:
        """It holds no gradient."""

    def seal(self) -> tuple[int, ...]:
        if not set(self._optimizer.trainable()).issubset(self._names):
            raise RuntimeError(
                f"a parameter has become trainable, and {type(self._policy).__name__} would not "
                "average it. Open a new worker for the next phase, or use Sync."
            )
        self._sent.fill(self._read())
        return ()

    async def reduce(self, comm: Communicator, reports: Sequence[RoundReport]) -> float:
        sent, previous, shift = self._sent.array, self._previous.array, self._shift.array
        weight = weights([each.steps for each in reports], self._policy.gamma)[comm.rank]
        with np.errstate(over="ignore", invalid="ignore"):
            np.subtract(sent, previous, out=shift)
            shift *= weight
        await add_up(comm, shift, bf16=self._bf16)
        with np.errstate(over="ignore", invalid="ignore"):
            average = previous + shift
            norm = np.linalg.norm(average)
            distance = np.linalg.norm(np.subtract(sent, average, out=average))
            divergence = float(distance / norm if weight and norm else 0)
        # It is reduced, since ranks on unlike processors might round their norms differently.
        return float(await all_reduce(comm, divergence, "max"))

    def is_at_fault(self) -> bool:
        with np.errstate(over="ignore", invalid="ignore"):
            return not is_sound(float(np.linalg.norm(self._sent.array)))

    def apply(self) -> None:
        previous, shift = self._previous.array, self._shift.array
        if (outer := self._policy.outer) is None:
            previous += shift
        else:
            gradient, velocity = np.negative(shift, out=shift), self._velocity.array
            velocity *= outer.momentum
            velocity += gradient
            previous -= outer.lr * outer._direction(gradient, velocity)
        for name, average in self._previous.parts.items():
            if isinstance(self._policy, Async):
                pull = self._policy.alpha * (average - self._sent.parts[name])
                self._model.write(name, self._model.read(name) + pull)
            else:
                self._model.write(name, average)

    def discard(self) -> None:
        """The steps have been taken, and go into the next average."""

    def committed(self) -> dict[str, Array]:
        return self._previous.parts

    def state_dict(self) -> dict[str, Array]:
        return self._velocity.parts

    def load_state_dict(self, state: dict[str, Array], model: dict[str, Array]) -> None:
        for flat, values in ((self._previous, model), (self._velocity, state)):
            for name in flat.parts.keys() & values.keys():
                flat.parts[name][...] = values[name]
