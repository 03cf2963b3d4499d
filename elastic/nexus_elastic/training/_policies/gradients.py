"""`Sync`'s averaging: gradients are summed, and every rank makes the same update."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from nexus_trio import Communicator
from nexus_trio.lowlevel import Array

from .._models.protocols import Model, Optimizer, is_sound
from .._progress import RoundReport
from .flat import Flat, add_up

# Elements that are weighted, summed and measured in one go, while they are in the cache.
_BUCKET = 2**19


class GradientAverager:
    def __init__(self, model: Model, optimizer: Optimizer, *, bf16: bool) -> None:
        self._model = model
        self._optimizer = optimizer
        self._bf16 = bf16
        self._numbers = {name: number for number, name in enumerate(model.params)}
        # This rank's weighted sum is `_held` times `_scale`. So one batch costs no arithmetic.
        self._held: dict[str, Array] = {}
        self._scale = 1.0
        self._total = Flat({})
        self._norm = 0.0
        self._was_alone = False

    def absorb(self, weight: float) -> None:
        gradients = self._model.take_gradients()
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
        names = [self._model.params[number] for number in numbers]
        if names != list(self._total.parts) or (self._was_alone and comm.size > 1):
            self._total = Flat({name: self._model.read(name) for name in names}, comm)
        self._was_alone = comm.size == 1  # With no peer, it has no shared memory either.
        whole, square = sum(each.weight for each in reports), 0.0
        for bucket in self._weigh(self._scale / whole if whole else 0):
            await add_up(comm, bucket, bf16=self._bf16)
            square += _square(bucket)
        self._norm = math.sqrt(square)
        return self._norm

    def _weigh(self, factor: float) -> Iterator[Array]:
        """Fill the total with this rank's terms, and yield each bucket as soon as it is full."""
        total, filled, yielded = self._total.array, 0, 0
        for name, part in self._total.parts.items():
            held = self._held[name].reshape(-1) if name in self._held else None
            for start in range(0, part.size, _BUCKET):
                piece = total[filled : filled + min(_BUCKET, part.size - start)]
                if held is None:
                    piece.fill(0)
                else:
                    with np.errstate(over="ignore", invalid="ignore"):
                        np.multiply(held[start : start + _BUCKET], factor, piece, dtype=piece.dtype)
                filled += piece.size
                if filled - yielded >= _BUCKET // 2 or filled == total.size:
                    yield total[yielded:filled]
                    yielded = filled

    def is_at_fault(self) -> bool:
        """Whether this rank's own gradients are unsound."""
        arrays = (each.astype(self._total.array.dtype).reshape(-1) for each in self._held.values())
        return not is_sound(math.sqrt(sum(map(_square, arrays))))

    def apply(self) -> float | None:
        self._held = {}
        if not self._total.parts:
            return None
        self._model.put_gradients(self._total.parts)
        return self._optimizer.update(self._norm)

    def discard(self) -> None:
        self._held = {}

    def committed(self) -> dict[str, Array]:
        return {}

    def state_dict(self) -> dict[str, Array]:
        return {}

    def load_state_dict(self, state: dict[str, Array], model: dict[str, Array]) -> None:
        """Between two updates there is nothing to keep."""


def _square(flat: Array) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        return float(flat @ flat)
