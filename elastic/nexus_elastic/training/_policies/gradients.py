"""`Sync`'s averaging: gradients are summed, and every rank makes the same update."""

import logging
from collections.abc import Sequence

import numpy as np

from nexus_trio import Communicator
from nexus_trio.lowlevel import Array

from .._models.replica import Replica
from .._options import Options
from .._progress import RoundReport
from .flat import Flat

logger = logging.getLogger("nexus_trio")


class GradientAverager:
    def __init__(self, replica: Replica, options: Options) -> None:
        self._replica = replica
        self._options = options
        self._numbers = {name: number for number, name in enumerate(replica.params)}
        # This rank's weighted sum is `_held` times `_scale`. So one batch costs no arithmetic.
        self._held: dict[str, Array] = {}
        self._scale = 1.0
        self._total = Flat({})
        self._is_first = False
        self._was_alone = False

    def absorb(self, weight: float) -> None:
        gradients = self._replica.take_gradients()
        if not self._held:
            self._held, self._scale = gradients, weight
            return
        with np.errstate(over="ignore", invalid="ignore"):
            for name, gradient in gradients.items():
                wide = np.float64 if gradient.itemsize > 4 else np.float32
                term = np.multiply(gradient, weight / self._scale, dtype=wide)
                self._held[name] = term + self._held[name] if name in self._held else term

    def seal(self) -> tuple[int, ...]:
        return tuple(self._numbers[name] for name in self._held)

    async def reduce(self, comm: Communicator, reports: Sequence[RoundReport]) -> float:
        # A parameter that no rank has used gets no gradient, as it would not in one process.
        numbers = sorted({number for each in reports for number in each.gradients})
        names = [self._replica.params[number] for number in numbers]
        if names != list(self._total.parts) or (self._was_alone and comm.size > 1):
            self._total = Flat({name: self._replica.read(name) for name in names}, comm)
        self._was_alone = comm.size == 1  # With no peer, it has no shared memory either.
        whole = sum(each.weight for each in reports)
        with np.errstate(over="ignore", invalid="ignore"):
            for name, part in self._total.parts.items():
                if name in self._held:
                    np.multiply(self._held[name], self._scale / whole, part, dtype=part.dtype)
                else:
                    part.fill(0)
        await self._total.sum(comm, bf16=self._options.bf16_wire)
        self._is_first = comm.rank == 0
        return 0.0

    def apply(self) -> None:
        self._held = {}
        if not self._total.parts:
            return
        skip = self._options.scaler is None and not self._total.is_finite()
        if skip and self._is_first:
            logger.warning("an update is skipped on all ranks, since its gradient is not finite")
        self._replica.put_gradients(self._total.parts)
        self._replica.update(skip=skip)

    def committed(self) -> dict[str, Array]:
        return {}

    def state_dict(self) -> dict[str, Array]:
        return {}

    def load_state_dict(self, state: dict[str, Array], model: dict[str, Array]) -> None:
        """Between two updates there is nothing to keep."""
