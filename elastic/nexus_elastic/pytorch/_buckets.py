"""Sums the gradients bucket by bucket, while the backward pass is making the later ones.

The ranks must agree on the buffer's layout before they know which parameters the pass will reach.
So they go by the last two updates. If that turns out wrong, or a gradient changes after it has been
sent, all is summed again. The bits are the same either way.
"""

from collections.abc import Callable, Sequence

import numpy as np
import trio

from nexus_trio import Communicator

from ..training._models.protocols import Optimizer
from ..training._models.torch_model import TorchModel, keep_freed_blocks
from ..training._policies.gradients import BUCKET, GradientAverager
from ..training._progress import RoundReport


class Buckets(GradientAverager):
    """The program's thread calls `begin`, `take` and the `lend` methods, and the loop's the rest.

    Attributes:
        is_worth_streaming: It is the same on all ranks.
        comes_twice: A backward pass has made one gradient in several parts, as reentrant
            checkpoints do for a shared parameter.
        soon: Has the loop's thread call a function.
    """

    _bucket_between_hosts = 4 * BUCKET
    _model: TorchModel
    soon: Callable[[Callable[[], None]], None]

    def __init__(self, model: TorchModel, optimizer: Optimizer, *, bf16: bool) -> None:
        super().__init__(model, optimizer, bf16=bf16)
        self.is_worth_streaming = sum(x.numel() for x in model.tensors.values()) > 2 * BUCKET
        self.comes_twice = False
        self._taken: set[str] = set()  # In this backward pass.
        self._awaited: list[str] = []  # The parts of `_own` up to the last that it has yet to fill.
        self._filled_from = 0
        self._filled = trio.Event()  # Further than before.
        self._is_steady = self._has_streamed = False
        self._loss_scale = 1.0
        keep_freed_blocks()

    # During a backward pass

    def begin(self, weight: float) -> None:
        self.scale = self.scale or weight
        self._taken, self._awaited = set(), list(self._own.parts)
        self._filled_from = self._own.array.size

    def take(self, name: str, weight: float) -> None:
        """The gradient is moved while it is in the cache, and its memory serves the next."""
        gradient = self._model.take_gradient(name)
        if not weight:
            return
        self.comes_twice |= name in self._taken
        self._taken.add(name)
        self._add(name, gradient, weight)
        if name in self._own.parts:
            self._put_in_place(name)
        before = self._filled_from
        while self._awaited and self._awaited[-1] in self._taken:
            self._filled_from -= self._own.parts[self._awaited.pop()].size
        if (self._filled_from - 1) // BUCKET < (before - 1) // BUCKET:
            self.soon(self._wake)

    def _wake(self) -> None:
        self._filled.set()
        self._filled = trio.Event()

    def absorb(self, weight: float) -> None:
        """`take` has done that."""

    # In an average

    def forecast(self) -> tuple[int, ...]:
        """The parameters that this rank is ready to stream."""
        names = self._own.parts if self._is_steady and not self.comes_twice else ()
        return tuple(self._numbers[name] for name in names)

    def seal(self) -> tuple[int, ...]:
        for name in self._own.parts.keys() - self._held.keys():
            self._put_in_place(name)
        self._filled_from = 0
        self._wake()
        return super().seal()

    async def stream(self, comm: Communicator, forecasts: Sequence[RoundReport]) -> None:
        """It comes first in each attempt. With no `forecasts` nothing is sent."""
        layouts = {each.gradients for each in forecasts}
        has_weight = any(each.weight for each in forecasts)
        self._has_streamed = len(layouts) == 1 and () not in layouts and has_weight
        if self._has_streamed:
            await self._sum(comm, forecasts)

    async def _wait_until_filled(self, start: int) -> None:
        while self._filled_from > start:
            await self._filled.wait()

    async def reduce(self, comm: Communicator, reports: Sequence[RoundReport]) -> float:
        is_steady = self._used_by(reports) == list(self._own.parts)
        if not (is_steady and self._has_streamed and all(each.has_streamed for each in reports)):
            await super().reduce(comm, reports)
        self._is_steady = is_steady
        return self._norm

    # After a backward pass

    def lend_zeros(self) -> None:
        """For an iteration that makes no update, whose code still expects gradients."""
        self._total.array.fill(0)
        parts = self._total.parts
        zeros = {n: parts[n] if n in parts else np.zeros_like(x) for n, x in self._held.items()}
        self._model.put_gradients(zeros)

    def lend_total(self) -> None:
        self._loss_scale = self._optimizer.scale
        self._model.put_gradients(self._total.parts)

    def apply(self) -> float | None:
        """The program has made the update."""
        self.discard()
        self._model.clear_gradients()
        return self._norm / self._loss_scale if self._total.parts else None
