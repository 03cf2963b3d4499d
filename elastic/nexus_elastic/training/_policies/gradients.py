"""`Sync`'s averaging: gradients are summed, and every rank makes the same update."""

import math
import sys
from collections.abc import Sequence

import numpy as np

from nexus_collectives import all_reduce
from nexus_trio import Communicator
from nexus_trio.lowlevel import Array

from .._models.protocols import Model, Optimizer, is_sound
from .._progress import RoundReport
from .flat import Flat, add_up

# On one host, so many elements are summed and measured in one go, while they are in the cache.
BUCKET = 2**19


class GradientAverager:
    _bucket_between_hosts = sys.maxsize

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
        for name, gradient in self._model.take_gradients().items():
            self._add(name, gradient, weight)
        self._model.offer_places({})

    def _add(self, name: str, gradient: Array, weight: float) -> None:
        self.scale = self.scale or weight
        held, wide = self._held.get(name), np.float64 if gradient.itemsize > 4 else np.float32
        with np.errstate(over="ignore", invalid="ignore"):
            if weight != self.scale:
                gradient = np.multiply(gradient, weight / self.scale, dtype=wide)
            if held is None:
                self._held[name] = gradient
            elif self._is_in_place(name):
                held += gradient
            else:
                self._held[name] = np.add(gradient, held, dtype=wide)

    def _is_in_place(self, name: str) -> bool:
        return np.may_share_memory(self._held[name], self._own.array)

    def seal(self) -> tuple[int, ...]:
        self._model.offer_places({})
        return tuple(self._numbers[name] for name in self._held)

    async def reduce(self, comm: Communicator, reports: Sequence[RoundReport]) -> float:
        self._gather(self._used_by(reports), comm)
        return await self._sum(comm, reports)

    def _used_by(self, reports: Sequence[RoundReport]) -> list[str]:
        """A parameter that no rank has used gets no gradient, as it would not in one process."""
        numbers = sorted({number for each in reports for number in each.gradients})
        return [self._model.params[number] for number in numbers]

    async def _sum(self, comm: Communicator, reports: Sequence[RoundReport]) -> float:
        """From `_own` into `_total`, in the order in which a backward pass fills that."""
        own, total = self._own.array, self._total.array
        whole, square = sum(each.weight for each in reports), 0.0
        is_mean = all(each.scale * comm.size == whole for each in reports)
        is_one_host = len({member.host for member in comm.members}) == 1
        length = BUCKET if is_one_host else self._bucket_between_hosts
        # Two ranks would swap copies, which is slower where the result does not replace the terms.
        algorithm = "direct" if is_one_host and comm.size == 2 and total.size > length else "auto"
        for start in reversed(range(0, total.size, length)):
            await self._wait_until_filled(start)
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

    async def _wait_until_filled(self, start: int) -> None:
        """Until `_own` is complete from there on, as here it always is."""

    def _gather(self, names: list[str], comm: Communicator) -> None:
        """Bring all that is held into `_own`."""
        if names != list(self._own.parts) or (self._was_alone and comm.size > 1):
            shapes = {name: self._model.read(name) for name in names}
            self._own, self._total = Flat(shapes, comm), Flat(shapes, comm)
        self._was_alone = comm.size == 1  # With no peer, it has no shared memory either.
        for name in self._own.parts:
            self._put_in_place(name)

    def _put_in_place(self, name: str) -> None:
        part = self._own.parts[name]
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
