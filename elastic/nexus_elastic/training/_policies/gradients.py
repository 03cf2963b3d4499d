"""`Sync`'s averaging: gradients are summed, and every rank makes the same update."""

import math
from collections.abc import Sequence

import numpy as np

from nexus_collectives import all_reduce
from nexus_trio import Communicator
from nexus_trio.lowlevel import Array

from .._models.protocols import Model, Optimizer, is_sound
from .._progress import RoundReport
from .flat import Flat, add_up

# On one host, so many elements are summed and measured in one go, while they are in the cache.
_BUCKET = 2**19


class GradientAverager:
    def __init__(self, model: Model, optimizer: Optimizer, *, bf16: bool) -> None:
        self._model = model
        self._optimizer = optimizer
        self._bf16 = bf16
        self._numbers = {name: number for number, name in enumerate(model.params)}
        # This rank's weighted sum is `_held` times `scale`. So one batch costs no arithmetic.
        self._held: dict[str, Array] = {}
        self.scale = 0.0
        self._own = Flat({})  # The same in one buffer, which an attempt that fails leaves whole.
        self._total = Flat({})
        self._norm = 0.0
        self._was_alone = False

    def absorb(self, weight: float) -> None:
        gradients = self._model.take_gradients()
        if not self._held:
            self._held, self.scale = gradients, weight
            self._model.offer_places({})
            return
        with np.errstate(over="ignore", invalid="ignore"):
            for name, gradient in gradients.items():
                wide = np.float64 if gradient.itemsize > 4 else np.float32
                term = np.multiply(gradient, weight / self.scale, dtype=wide)
                if (held := self._held.get(name)) is None:
                    self._held[name] = term
                elif self._is_in_place(name):
                    held += term
                else:
                    self._held[name] = term + held

    def _is_in_place(self, name: str) -> bool:
        return np.may_share_memory(self._held[name], self._own.array)

    def seal(self) -> tuple[int, ...]:
        self._model.offer_places({})
        return tuple(self._numbers[name] for name in self._held)

    async def reduce(self, comm: Communicator, reports: Sequence[RoundReport]) -> float:
        # A parameter that no rank has used gets no gradient, as it would not in one process.
        numbers = sorted({number for each in reports for number in each.gradients})
        self._gather([self._model.params[number] for number in numbers], comm)
        own, total = self._own.array, self._total.array
        whole, square = sum(each.weight for each in reports), 0.0
        is_mean = all(each.scale * comm.size == whole for each in reports)
        is_one_host = len({member.host for member in comm.members}) == 1
        length = _BUCKET if is_one_host else max(total.size, 1)
        # Two ranks would swap copies, which is slower where the result does not replace the terms.
        algorithm = "direct" if is_one_host and comm.size == 2 and total.size > length else "auto"
        for start in range(0, total.size, length):
            terms, bucket = own[start : start + length], total[start : start + length]
            if is_mean and not self._bf16:
                await all_reduce(comm, terms, "mean", out=bucket, algorithm=algorithm)
            else:
                with np.errstate(over="ignore", invalid="ignore"):
                    np.multiply(terms, self.scale / whole, bucket)
                await add_up(comm, bucket, bf16=self._bf16)
            square += _square(bucket)
        self._norm = math.sqrt(square)
        return self._norm

    def _gather(self, names: list[str], comm: Communicator) -> None:
        """Bring all that is held into `_own`."""
        if names != list(self._own.parts) or (self._was_alone and comm.size > 1):
            shapes = {name: self._model.read(name) for name in names}
            self._own, self._total = Flat(shapes, comm), Flat(shapes, comm)
        self._was_alone = comm.size == 1  # With no peer, it has no shared memory either.
        for name, part in self._own.parts.items():
            if name not in self._held:
                part.fill(0)
            elif not self._is_in_place(name):
                part[...] = self._held[name]
                self._held[name] = part

    def is_at_fault(self) -> bool:
        """Whether this rank's own gradients are unsound."""
        return not is_sound(math.sqrt(_square(self._own.array)))

    def apply(self) -> float | None:
        self.discard()
        if not self._total.parts:
            return None
        self._model.put_gradients(self._total.parts)
        norm = self._optimizer.update(self._norm)
        self._model.offer_places(self._own.parts)
        return norm

    def discard(self) -> None:
        self._held, self.scale = {}, 0.0

    def committed(self) -> dict[str, Array]:
        return {}

    def state_dict(self) -> dict[str, Array]:
        return {}

    def load_state_dict(self, state: dict[str, Array], model: dict[str, Array]) -> None:
        """Between two updates there is nothing to keep."""


def _square(flat: Array) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        return float(flat @ flat)
