"""Sums the gradients bucket by bucket, while the backward pass is making the later ones.

The ranks must agree on the buckets before they know which parameters the pass will reach.
So they go by the last two updates. If that turns out wrong, or a gradient changes after it has been
sent, all is summed again. The bits are the same either way.
"""

import os
from collections.abc import Callable, Sequence

import numpy as np
import trio

from nexus_trio import Communicator

from ..training._models.protocols import Optimizer
from ..training._models.torch_model import TorchModel
from ..training._policies.gradients import GradientAverager
from ..training._policies.layout import PIECE, Bucket
from ..training._progress import RoundReport


class Buckets(GradientAverager):
    """The program's thread calls `begin`, `take` and the `lend` methods, and trio's the rest.

    Attributes:
        is_worth_streaming: It is the same on all ranks.
        comes_twice: A backward pass has made one gradient in several parts, as reentrant
            checkpoints do for a shared parameter.
        soon: Has trio's thread call a function.
    """

    _model: TorchModel
    soon: Callable[[Callable[[], None]], None]

    def __init__(self, model: TorchModel, optimizer: Optimizer, *, bf16: bool) -> None:
        super().__init__(model, optimizer, bf16=bf16)
        self.is_worth_streaming = sum(x.numel() for x in model.tensors.values()) > PIECE
        self.comes_twice = False
        self._taken: set[str] = set()  # In this backward pass.
        self._is_over = True  # That pass.
        self._reached: set[str] = set()  # By it, even if its weight is 0.
        self._awaited: Sequence[str] = ()  # The bucket for which trio waits.
        self._filled = trio.Event()
        self._is_steady = self._has_streamed = False
        self._loss_scale = 1.0

    # During a backward pass

    def begin(self, weight: float) -> None:
        self.scale = self.scale or weight
        self._taken, self._reached, self._is_over = set(), set(), False

    def take(self, name: str, weight: float) -> None:
        gradient = self._model.take_gradient(name)
        self._reached.add(name)
        if not weight:
            return
        self.comes_twice |= name in self._taken
        self._add(name, gradient, weight)
        self._taken.add(name)
        if name in self._awaited and self._taken.issuperset(self._awaited):
            self.soon(self._wake)

    def _wake(self) -> None:
        self._filled.set()
        self._filled = trio.Event()

    def absorb(self, weight: float) -> None:
        """`take` has done that."""

    # In an average

    def forecast(self, comm: Communicator) -> tuple[int, ...]:
        """The parameters that this rank is ready to stream."""
        names = self._layout.names
        is_ready = self._is_steady and not self.comes_twice and self._layout.suits(names, comm)
        is_ready &= not _is_crowded(comm)
        return tuple(self._numbers[name] for name in names) if is_ready else ()

    def seal(self) -> tuple[int, ...]:
        self._is_over = True
        self._wake()
        return super().seal()

    async def stream(self, comm: Communicator, forecasts: Sequence[RoundReport]) -> None:
        """It comes first in each attempt. With no `forecasts` nothing is sent."""
        layouts = {each.gradients for each in forecasts}
        has_weight = any(each.weight for each in forecasts)
        self._has_streamed = len(layouts) == 1 and () not in layouts and has_weight
        if self._has_streamed:
            await self._sum(comm, forecasts)

    async def _wait_for(self, bucket: Bucket) -> None:
        self._awaited = bucket.names
        while not (self._is_over or self._taken.issuperset(bucket.names)):
            await self._filled.wait()

    async def reduce(self, comm: Communicator, reports: Sequence[RoundReport]) -> float:
        is_steady = self._layout.suits(self._used_by(reports), comm)
        if not (is_steady and self._has_streamed) or any(each.came_twice for each in reports):
            await super().reduce(comm, reports)
        self._is_steady = is_steady
        return self._norm

    # After a backward pass

    def lend_zeros(self) -> None:
        """For an iteration that makes no update, whose code still expects gradients."""
        self._layout.total.array.fill(0)
        parts = self._layout.total.parts
        read = self._model.read
        zeros = {n: parts[n] if n in parts else np.zeros_like(read(n)) for n in self._reached}
        self._model.put_gradients(zeros)

    def lend_total(self) -> None:
        self._loss_scale = self._optimizer.scale
        self._model.put_gradients(self._layout.total.parts)

    def apply(self) -> float | None:
        """The program has made the update."""
        self.discard()
        self._model.clear_gradients()
        return self._norm / self._loss_scale if self._layout.total.parts else None


def _is_crowded(comm: Communicator) -> bool:
    """With one host and more ranks than cores, a bucket would wait for ranks that have no core."""
    hosts = {member.host for member in comm.members}
    return len(hosts) == 1 and comm.size > len(os.sched_getaffinity(0))
