"""Holds context managers open in tasks of their own, so that each can end at its own time."""

import logging
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import trio

from .._ungrouped import ungrouped

T = TypeVar("T")

logger = logging.getLogger("nexus_trio")


async def keep(
    nursery: trio.Nursery, manager: AbstractAsyncContextManager[T], until: trio.Event
) -> T:
    """Enter `manager` and return its value. Leave it, uncancelled, once `until` is set.

    What a transport raises after the entry must not end the rank. If that breaks a stream, the
    engine finds it out and fails the one peer.
    """

    @trio.lowlevel.enable_ki_protection
    async def hold(task_status: trio.TaskStatus[T]) -> None:
        entered = False
        try:
            with ungrouped():
                async with manager as value:
                    entered = True
                    task_status.started(value)
                    await until.wait()
        except Exception:
            if not entered:
                raise
            logger.debug("a transport has raised", exc_info=True)

    value: T = await nursery.start(hold)
    return value
