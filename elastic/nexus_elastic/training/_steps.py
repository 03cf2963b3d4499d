"""Two kinds of elastic step that training takes between its rounds. Neither admits a joiner."""

from collections.abc import Awaitable, Callable
from typing import Any

import trio

from nexus_collectives import all_gather_values
from nexus_elastic import ElasticWorld
from nexus_trio import Communicator
from nexus_trio.lowlevel import ungrouped

_PULSE = 0.25  # Seconds.


async def gather(world: ElasticWorld, purpose: str, value: Any) -> list[Any]:
    """Every rank's `value`, by its rank in ``world.comm`` afterwards."""

    @trio.lowlevel.enable_ki_protection
    async def step(comm: Communicator) -> list[Any]:
        return await all_gather_values(comm, value)

    step.__name__ = step.__qualname__ = purpose  # For a report of a wait or a mismatch.
    return await world.step(step, admit=False)


async def wait_for_work(
    world: ElasticWorld,
    falls_to_me: Callable[[Communicator], bool],
    work: Callable[[], Awaitable[Any]],
) -> list[Any]:
    """Return the results of the ranks that have done it. If one dies, it may fall to another.

    Meanwhile the group takes one short step after another, so no timeout runs out.
    """
    results: list[Any] = []
    done: trio.Event | None = None

    async def run(event: trio.Event) -> None:
        results.append(await work())
        event.set()

    @trio.lowlevel.enable_ki_protection
    async def pulse(comm: Communicator) -> list[Any]:
        nonlocal done
        if done is None and falls_to_me(comm):
            nursery.start_soon(run, done := trio.Event())
        if done is not None:
            with trio.move_on_after(_PULSE):
                await done.wait()
        return await all_gather_values(comm, None if done is None else results[:])

    with ungrouped(deeply=False):
        async with trio.open_nursery() as nursery:
            while [] in (answers := await world.step(pulse, admit=False)):
                pass
    return [each[0] for each in answers if each]
