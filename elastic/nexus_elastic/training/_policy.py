"""The policies and the outer optimizers, as the values that a program chooses."""

from typing import TypeAlias

import attrs
from attrs.validators import optional

from nexus_trio.lowlevel import Array

from ._checks import one_of, plain, positive, real, whole

_below_one = real(lambda value: 0 <= value < 1, "at least 0 and below 1")


@attrs.frozen(kw_only=True)
class SlowMo:
    """An outer optimizer with the step size `lr` and a `momentum`.

    With ``g = previous - average`` and ``v = momentum * v + g``: ``previous - lr * v``.
    """

    lr: float = attrs.field(default=1.0, converter=plain, validator=positive)
    momentum: float = attrs.field(default=0.5, converter=plain, validator=_below_one)

    def _direction(self, gradient: Array, velocity: Array) -> Array:
        return velocity


@attrs.frozen(kw_only=True)
class DiLoCo:
    """As `SlowMo`, with the step size `lr` and Nesterov's `momentum`.

    The result is ``previous - lr * (momentum * v + g)``.
    """

    lr: float = attrs.field(default=0.7, converter=plain, validator=positive)
    momentum: float = attrs.field(default=0.9, converter=plain, validator=_below_one)

    def _direction(self, gradient: Array, velocity: Array) -> Array:
        return self.momentum * velocity + gradient


@attrs.frozen
class Sync:
    """Average the gradients at every step.

    Args:
        global_batch: The samples in every update but an epoch's last, whatever the membership.
            Without it, an update has one batch from each rank.
    """

    global_batch: int | None = attrs.field(
        default=None, converter=plain, validator=optional(whole(1))
    )


@attrs.frozen
class Steady(Sync):
    """Without a `global_batch`, it keeps to the sum of the founders' batch sizes."""


@attrs.frozen(kw_only=True)
class Local:
    """What the policies that take local steps have in common."""

    anchor: int = attrs.field(default=10, converter=plain, validator=whole(1))
    gamma: float = attrs.field(
        default=1.0, converter=plain, validator=real(lambda value: value >= 0, "at least 0")
    )
    outer: SlowMo | DiLoCo | None = attrs.field(
        default=None, validator=one_of(SlowMo, DiLoCo, type(None))
    )


@attrs.frozen
class Cadence(Local):
    """Take local steps, more of them on faster ranks, and then average the parameters.

    Args:
        anchor: The slowest rank's steps between averages, at first. It is tuned as the run goes.
        gamma: A rank that has taken n steps weighs ``n ** gamma``.
        outer: An optimizer that follows the average.
    """

    anchor: int = attrs.field(default=10, converter=plain, validator=whole(1))


@attrs.frozen
class Async(Local):
    """As `Cadence` in `anchor`, `gamma` and `outer`, but it trains on while the average is sent.

    Args:
        alpha: How far a rank then moves: ``W += alpha * (average - W_sent)``.
    """

    alpha: float = attrs.field(
        default=0.5,
        converter=plain,
        validator=real(lambda value: 0 < value <= 1, "above 0 and at most 1"),
    )


Policy: TypeAlias = Sync | Cadence | Async


def has_global_batch(policy: Policy) -> bool:
    """Whether every update is one step of the schedule, whatever the membership."""
    return isinstance(policy, Sync) and (bool(policy.global_batch) or isinstance(policy, Steady))
