"""Averages a model's float buffers, such as the statistics of batch norm.

Only those that a rank has changed travel. So a constant table costs no traffic, and keeps its bits.
"""

from collections.abc import Sequence

import numpy as np

from nexus_trio import Communicator
from nexus_trio.lowlevel import Array

from .._models.replica import Replica, is_float
from .._progress import RoundReport
from .flat import Flat


class BufferAverager:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._names = [name for name in replica.buffers if is_float(replica.read(name))]
        self._changed: dict[str, Array] = {}
        self._mean = Flat({})
        self.reset()

    def reset(self) -> None:
        self.committed = {name: self._replica.read(name).copy() for name in self._names}

    def seal(self) -> tuple[int, ...]:
        """Set this rank's values aside, and return the numbers of those that have changed."""
        self._changed = {}
        for name, before in self.committed.items():
            if (now := self._replica.read(name)).shape != before.shape:
                raise RuntimeError(
                    f"the buffer {name!r} has changed its shape from {before.shape} to "
                    f"{now.shape}, and cannot be averaged. Run one batch through the model first."
                )
            if not np.array_equal(now, before):
                self._changed[name] = now.copy()
        return tuple(number for number, name in enumerate(self._names) if name in self._changed)

    async def reduce(self, comm: Communicator, reports: Sequence[RoundReport]) -> None:
        numbers = sorted({number for each in reports if each.steps for number in each.buffers})
        own = self.committed | self._changed
        self._mean = Flat({self._names[number]: own[self._names[number]] for number in numbers})
        if numbers:
            if reports[comm.rank].steps:
                self._mean.fill(own)
            await self._mean.sum(comm, bf16=False)
            self._mean.array /= sum(1 for each in reports if each.steps)

    def apply(self) -> None:
        for name, mean in self._mean.parts.items():
            self.committed[name][...] = mean
            self._replica.write(name, self.committed[name])
