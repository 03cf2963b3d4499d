"""The random generators that a program draws from: the global ones, and those in its `state`.

They are seeded anew for each piece of work, from what the work is: the batch at a place of an
epoch, say. So ranks draw different numbers, and a batch draws the same ones whoever trains on it,
before or after a resume. All that has to be kept is their *entropy*, a hash of each one's state as
rank 0's script had left it.
"""

import random
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from nexus_trio._internal import is_instance
from nexus_trio.lowlevel import is_simulated

from .._digest import digest


class _Generator(NamedTuple):
    original: Any
    seed: Callable[[int], object]
    state: Callable[[], Any]
    restore: Callable[[Any], object]


def _adapt(value: Any) -> _Generator | None:
    if value is random or type(value) is random.Random:
        return _Generator(
            value,
            value.seed,
            lambda: np.array(value.getstate()[1]),
            lambda words: value.setstate((random.Random.VERSION, tuple(words.tolist()), None)),
        )
    if value is np.random or isinstance(value, np.random.RandomState):
        return _Generator(
            value,
            lambda seed: value.seed(seed % 2**32),
            lambda: value.get_state(False),
            value.set_state,
        )
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        restore = partial(setattr, bits, "state")
        return _Generator(
            value, lambda seed: restore(type(bits)(seed).state), lambda: bits.state, restore
        )
    if is_instance(value, "torch", "Generator"):
        return _Generator(value, value.manual_seed, value.get_state, value.set_state)
    return None


def is_generator(value: Any) -> bool:
    return _adapt(value) is not None


class Generators:
    def __init__(self, found: Iterable[tuple[str, Any]]) -> None:
        self._all = [(name, adapted) for name, value in found if (adapted := _adapt(value))]
        # A simulation must repeat, and its ranks share the global ones.
        states = {name: None if is_simulated() else each.state() for name, each in self._all}
        self._own = {name: digest((name, state)) for name, state in states.items()}
        self.entropy = dict(self._own)

    @classmethod
    def of_program(cls, state: Mapping[Any, Any] | None) -> "Generators":
        found: list[tuple[str, Any]] = [("python", random), ("numpy", np.random)]
        if (torch := sys.modules.get("torch")) is not None:
            found.append(("torch", torch.default_generator))
            if torch.cuda.is_initialized():  # Under one name, since ranks have different GPUs.
                found += [("cuda", each) for each in torch.cuda.default_generators]
        return cls(found + [(f"state/{key}", value) for key, value in (state or {}).items()])

    def apart_from(self, values: Iterable[Any]) -> "Generators":
        """The generators among `values` that are none of these."""
        known = {id(each.original) for _, each in self._all}
        return Generators((str(n), x) for n, x in enumerate(values) if id(x) not in known)

    def seed(self, *work: object) -> None:
        self._seed(self.entropy, work)

    def seed_without_entropy(self, *work: object) -> None:
        """For what may be needed before the ranks have agreed on that."""
        self._seed({name: name.encode() for name in self._own}, work)

    def _seed(self, entropy: Mapping[str, bytes], work: tuple[object, ...]) -> None:
        label = repr(work).encode()
        for name, generator in self._all:
            generator.seed(xxhash.xxh3_64_intdigest(entropy[name] + label))

    def position(self) -> bytes:
        """It changes when anything draws a number."""
        return digest(self.states())

    def states(self) -> list[Any]:
        return [each.state() for _, each in self._all]

    def restore(self, states: list[Any]) -> None:
        for (_, generator), state in zip(self._all, states, strict=True):
            generator.restore(state)

    def hand_back(self) -> None:
        """Leave them alike on the ranks that had them alike, and different on the others."""
        self._seed(self._own, ("after",))
