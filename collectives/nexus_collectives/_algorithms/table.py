"""Which algorithm an all-reduce takes."""

import functools
import math
from typing import Any

import attrs
import numpy as np

from nexus_trio._internal import SCRATCH, Copy, Reduction, Region, Schedule, native
from nexus_trio.lowlevel import MAX_PAYLOAD, Network

from .._operators import Operator, resolve_reduction
from . import all_reduce
from .all_reduce import Algorithm
from .cache import cached
from .team import FEW_RANKS, Steps, Team, ranks_by_host

KiB = 1024

ALGORITHMS: dict[str, Algorithm] = {
    "recursive_doubling": all_reduce.recursive_doubling,
    "halving_doubling": all_reduce.halving_doubling,
    "ring": all_reduce.ring,
    "direct": all_reduce.direct,
    "ordered": all_reduce.ordered,
}

_SEND_NO_PARTIAL_RESULTS = (all_reduce.one_shot, all_reduce.direct, all_reduce.ordered)

_FEW = 8 * KiB  # Bytes of half-precision values that each rank can afford to convert by itself.
_DETOUR = 2**20  # Bytes for which it is not worth a step to learn where the other rank's array is.
_BLOCK = 16 * 2**20  # Bounds the float32 buffer that a half-precision array goes through.


@attrs.frozen(eq=False)
class Plan:
    """An all-reduce, as all its ranks see it.

    Attributes:
        alternative: What to do instead if any rank's array is on a GPU, or is worth lending. The
            ranks must then first ask each other.
    """

    signature: str
    network: Network
    dtype: np.dtype[Any]
    length: int
    algorithm: Algorithm
    reduction: Reduction
    alternative: "Plan | None" = None


@functools.lru_cache(maxsize=1024)
def make_plan(
    given: np.dtype[Any], shape: tuple[int, ...], op: Operator, name: str, network: Network
) -> Plan:
    dtype, length = native(given), math.prod(shape)
    reduction = resolve_reduction(op, dtype, len(network.hosts))
    nbytes = length * dtype.itemsize
    check_algorithm(name)
    if not reduction.commutes:
        algorithm: Algorithm = all_reduce.ordered
    elif name == "auto":
        algorithm = _choose(nbytes, network, reduction, widened=reduction.accumulator != dtype)
    elif name == "recursive_doubling":
        algorithm = _doubling(reduction)
    else:
        algorithm = ALGORITHMS[name]
    signature = f"all_reduce({dtype.name}{shape}, op={reduction.name}, algorithm={name})"
    plan = Plan(signature, network, dtype, length, algorithm, reduction)
    if algorithm is all_reduce.one_shot and nbytes > _DETOUR:
        # Both ranks compute all of it, so a GPU array would go to host memory and back. And both
        # overwrite what they send, so neither could lend it.
        return attrs.evolve(plan, alternative=attrs.evolve(plan, algorithm=all_reduce.direct))
    return plan


def check_algorithm(name: str) -> None:
    if name not in ("auto", *ALGORITHMS):
        raise ValueError(f"algorithm must be auto or one of {', '.join(ALGORITHMS)}, not {name!r}")


def _choose(nbytes: int, network: Network, reduction: Reduction, *, widened: bool) -> Algorithm:
    size = len(network.hosts)
    if (hosts := ranks_by_host(network)) is not None:
        leaders = Network(tuple(range(len(hosts))))
        between = _choose(min(nbytes, _BLOCK), leaders, reduction, widened=False)
        return functools.partial(all_reduce.two_levels, hosts, between)
    if (links := network.neighbours) is not None:
        bits = [1 << bit for bit in range(size.bit_length())]
        if all(r ^ bit in links[r] for r in range(size) for bit in bits if r ^ bit < size):
            return _doubling(reduction) if nbytes <= 64 * KiB else all_reduce.halving_doubling
        has_ring = all((rank + 1) % size in links[rank] for rank in range(size))
        return all_reduce.ring if has_ring and nbytes >= size * 64 * KiB else all_reduce.tree
    # The fewest steps come at a price: each rank does all the arithmetic, and converting is slow.
    if nbytes <= _FEW or not widened:
        sends_are_cheap = network.shares_memory and size <= FEW_RANKS
        if reduction.reproducible and (
            size == 2 or (sends_are_cheap and nbytes * size <= 2 * _FEW)
        ):
            return all_reduce.one_shot
        if nbytes <= (32 if sends_are_cheap else 64) * KiB:
            return _doubling(reduction)
    if size <= FEW_RANKS:
        return all_reduce.direct
    return all_reduce.halving_doubling if nbytes < size * MAX_PAYLOAD else all_reduce.ring


def _doubling(reduction: Reduction) -> Algorithm:
    """In `halving_doubling` only one rank computes each element."""
    return all_reduce.recursive_doubling if reduction.reproducible else all_reduce.halving_doubling


@cached
def all_reduce_schedule(plan: Plan, rank: int) -> Schedule:
    """On the source and the result, which may be one array."""
    source, result = (Region(buffer, 0, plan.length, plan.dtype) for buffer in (0, 1))
    return Schedule(_steps(plan, Team.of_all(plan.network, rank), source, result), plan.reduction)


def _steps(plan: Plan, team: Team, source: Region, result: Region) -> Steps:
    if team.size == 1:
        yield from map(Copy, result.chunks(), source.chunks())
        return
    dtype = plan.dtype if plan.algorithm in _SEND_NO_PARTIAL_RESULTS else plan.reduction.accumulator
    length = _BLOCK // dtype.itemsize
    for mine, total in zip(source.split(length), result.split(length), strict=True):
        if dtype == plan.dtype:
            yield from plan.algorithm(team, mine, total)
        else:
            wide = Region(SCRATCH, 0, mine.length, dtype)
            yield from map(Copy, wide.chunks(), mine.split(MAX_PAYLOAD // dtype.itemsize))
            yield from plan.algorithm(team, wide, wide)
            yield from map(Copy, total.split(MAX_PAYLOAD // dtype.itemsize), wide.chunks())
