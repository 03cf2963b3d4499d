"""The copy of a state that is written while training goes on."""

from collections import defaultdict
from typing import Any

import numpy as np

from nexus_trio.lowlevel import Array

from .._nested import snapshot


class Staging:
    """Each copy takes over the arrays of the last, since new memory takes three times as long."""

    def __init__(self) -> None:
        self._arrays: list[Array] = []

    def copy(self, state: Any) -> Any:
        spare: dict[object, list[Array]] = defaultdict(list)
        while self._arrays:
            spare[self._arrays[-1].shape, self._arrays[-1].dtype].append(self._arrays.pop())

        def copy_array(array: Array) -> Array:
            fitting = spare[array.shape, array.dtype]
            self._arrays.append(fitting.pop() if fitting else np.empty(array.shape, array.dtype))
            np.copyto(self._arrays[-1], array)
            return self._arrays[-1]

        return snapshot(state, copy_array)
