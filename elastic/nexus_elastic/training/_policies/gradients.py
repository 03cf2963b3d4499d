"""`Sync`'s averaging: gradients are summed, and every rank makes the same update."""

import math
from collections.abc import Sequence

import numpy as np

from nexus_collectives import all_reduce
from nexus_trio import Communicator
from nexus_trio.lowlevel import Array

from .._models.protocols import Model, Optimizer, is_sound
from .._progress import RoundReport
from .flat import add_up
from .layout import PIECE, Bucket, Layout


class GradientAverager:
    def __init__(self, model: Model, optimizer: Optimizer, *, bf16: bool) -> None:
        self._model = model
        self._optimizer = optimizer
        self._bf16 = bf16
        self._numbers = {name: number for number, name in enumerate(model.params)}
        # This rank's weighted sum is `_held` times `scale`. So one batch costs no arithmetic. An
        # attempt at a sum only reads it, and so can be made again.
        self._held: dict[str, Array] = {}
        self._sums: set[str] = set()  # Those of `_held` that were made here, and may be written to.
        self.scale = 0.0
        self._layout = Layout({}, None)
        self._norm = 0.0

    def absorb(self, weight: float) -> None:
        for name, gradient in self._model.take_gradients().items():
            self._add(name, gradient, weight)

    def _add(self, name: str, gradient: Array, weight: float) -> None:
        self.scale = self.scale or weight
        if name not in self._held and weight == self.scale:
            self._held[name] = gradient
            return
        wide = _wide(gradient)
        with np.errstate(over="ignore", invalid="ignore"):
            if weight != self.scale:
                gradient = np.multiply(gradient, weight / self.scale, dtype=wide)
            if (held := self._held.get(name)) is not None:
                out = held if name in self._sums else np.empty(held.shape, wide)
                gradient = np.add(gradient, held, out, dtype=wide)
                self._sums.add(name)
        self._held[name] = gradient

    def set_aside(self) -> None:
        """A gradient may be a view of memory that the next backward pass writes to."""
        for name in self._held.keys() - self._sums:
            self._held[name] = self._held[name].astype(_wide(self._held[name]))
            self._sums.add(name)

    def seal(self) -> tuple[int, ...]:
        return tuple(self._numbers[name] for name in self._held)

    async def reduce(self, comm: Communicator, reports: Sequence[RoundReport]) -> float:
        if not self._layout.suits(names := self._used_by(reports), comm):
            self._layout = Layout({name: self._model.read(name) for name in names}, comm)
        return await self._sum(comm, reports)

    def _used_by(self, reports: Sequence[RoundReport]) -> list[str]:
        """A parameter that no rank has used gets no gradient, as it would not in one process."""
        numbers = sorted({number for each in reports for number in each.gradients})
        return [self._model.params[number] for number in numbers]

    async def _sum(self, comm: Communicator, reports: Sequence[RoundReport]) -> float:
        whole, square = sum(each.weight for each in reports), 0.0
        is_mean = all(each.scale * comm.size == whole for each in reports) and not self._bf16
        # The totals are the same on all ranks. So if they are large, each measures only a part.
        is_large = self._layout.total.array.size > PIECE
        part, parts = (comm.rank, comm.size) if is_large else (0, 1)
        for bucket in self._layout.buckets:
            await self._wait_for(bucket)
            for terms, total, algorithm in self._layout.pieces(bucket, self._held):
                if is_mean:
                    await all_reduce(comm, terms, "mean", out=total, algorithm=algorithm)
                else:
                    with np.errstate(over="ignore", invalid="ignore"):
                        np.multiply(terms, self.scale / whole, total)
                    await add_up(comm, total, bf16=self._bf16)
                square += _square(
                    total[total.size * part // parts : total.size * (part + 1) // parts]
                )
        self._norm = math.sqrt(await all_reduce(comm, square) if parts > 1 else square)
        return self._norm

    async def _wait_for(self, bucket: Bucket) -> None:
        """Until this rank has its gradients, as here it always has."""

    def is_at_fault(self) -> bool:
        """Whether this rank's own gradients are unsound."""
        dtype = self._layout.total.array.dtype
        squares = (_square(each.astype(dtype).reshape(-1)) for each in self._held.values())
        return not is_sound(math.sqrt(sum(squares)))

    def apply(self) -> float | None:
        self.discard()
        if not self._layout.total.parts:
            return None
        self._model.put_gradients(self._layout.total.parts)
        return self._optimizer.update(self._norm)

    def discard(self) -> None:
        self._held, self._sums, self.scale = {}, set(), 0.0

    def committed(self) -> dict[str, Array]:
        return {}

    def state_dict(self) -> dict[str, Array]:
        return {}

    def load_state_dict(self, state: dict[str, Array], model: dict[str, Array]) -> None:
        """Between two updates there is nothing to keep."""


def _wide(gradient: Array) -> type:
    return np.float64 if gradient.itemsize > 4 else np.float32


def _square(flat: Array) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        return float(flat @ flat)
