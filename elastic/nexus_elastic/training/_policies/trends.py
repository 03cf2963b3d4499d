"""How each buffer is to be merged, as far as its name and its behaviour tell.

A running maximum must not be averaged, but to look at it is any float array. What sets it apart is
that it only ever rises, and that it *pauses*: a batch leaves an element as it is which an earlier
one has moved. A running mean that is still rising never pauses. Until a buffer has shown which it
is, it is averaged, and its *record* is kept on the side. So nothing is lost by the wait.
"""

import enum
import re
from typing import Any, Literal

import numpy as np

from nexus_trio.lowlevel import Array

from .._models.protocols import is_float

Extreme = Literal["min", "max"]

_MEAN_WORDS = {"mean", "var", "variance", "std", "avg", "average", "ema"}
_EXTREME_WORDS = {"min", "max", "amin", "amax", "absmax", "minimum", "maximum"}


class Move(enum.IntFlag):
    ROSE = 1
    FELL = 2
    PAUSED = 4


_BOTH = Move.ROSE | Move.FELL


class Trend:
    """What the whole group knows of one buffer. It is the same on all ranks."""

    def __init__(self, name: str, value: Array) -> None:
        words = set(re.split("[^a-z]+", name.rpartition(".")[2].lower()))
        self.moves = Move(0)
        self.first: Array | None = None  # While it is in doubt: its value before it moved.
        self.record: Array | None = None
        if not is_float(value) or words & _EXTREME_WORDS or np.isinf(value).any():
            self.moves = Move.PAUSED  # A count, too, is merged by its extreme.
        elif words & _MEAN_WORDS:
            self.moves = _BOTH

    def observe(self, before: Array, after: Array) -> Move:
        """What one batch has shown."""
        moves = Move(0)
        if _BOTH not in self.moves:
            if after is not before:
                moves |= Move.ROSE if (after > before).any() else 0
                moves |= Move.FELL if (after < before).any() else 0
            if self.first is not None and ((after == before) & (after != self.first)).any():
                moves |= Move.PAUSED
        return moves

    def direction(self, moves: int) -> Extreme | None:
        """The one way that it has gone, with the `moves` that the ranks have just reported."""
        ways = (self.moves | moves) & _BOTH
        return "max" if ways == Move.ROSE else "min" if ways == Move.FELL else None

    def is_extreme(self, moves: int) -> bool:
        return self.direction(moves) is not None and Move.PAUSED in self.moves | moves

    def learn(self, moves: int, former: Array, extreme: Array | None) -> None:
        is_in_doubt = extreme is not None and not self.is_extreme(moves)
        self.moves |= moves
        self.first = (former if self.first is None else self.first) if is_in_doubt else None
        self.record = extreme if is_in_doubt else None

    def state(self) -> list[Any]:
        return [int(self.moves), self.first, self.record]

    def load(self, state: list[Any]) -> None:
        self.moves, self.first, self.record = Move(state[0]), state[1], state[2]


def further(direction: Extreme, one: Array, other: Array | None) -> Array:
    choose = np.maximum if direction == "max" else np.minimum
    return np.array(one if other is None else choose(one, other))
