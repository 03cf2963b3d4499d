"""Lets an exception out of our nurseries as itself."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from ._errors import NexusError


@contextmanager
def ungrouped(*, deeply: bool = True) -> Iterator[None]:
    """Take an exception out of the groups that our own nurseries put around it.

    Several `NexusError`s at once are views of one failure, so the first stands for all. Unless
    `deeply`, only the outer group is ours, and any inside it is the user's.
    """
    try:
        yield
    except BaseExceptionGroup as group:
        leaves = list(leaves_of(group) if deeply else group.exceptions)
        # Whoever cancelled would take out the `Cancelled`s, and leave the group around the rest.
        leaves = [leaf for leaf in leaves if not isinstance(leaf, trio.Cancelled)] or leaves
        first, *others = leaves
        if others and not all(isinstance(leaf, NexusError) for leaf in leaves):
            raise
        raise first from first.__cause__


def without_cancellations(error: BaseException) -> BaseException | None:
    """What is left of an exception, or of a group, once each `trio.Cancelled` is taken out."""
    cancelled, rest = BaseExceptionGroup("", [error]).split(trio.Cancelled)
    if cancelled is None:
        return error
    return None if rest is None else rest.exceptions[0]


def leaves_of(error: BaseException) -> Iterator[BaseException]:
    """The exceptions in a group, at any depth, or else the one that is no group."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves_of(inner)
    else:
        yield error
