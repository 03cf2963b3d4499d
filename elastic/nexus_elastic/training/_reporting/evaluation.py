"""Runs `evaluate` on one rank, and gives all ranks its result."""

from collections.abc import Callable
from typing import Any

import trio

from nexus_collectives import broadcast_value
from nexus_elastic import ElasticWorld
from nexus_trio import Communicator
from nexus_trio.lowlevel import check_value, ungrouped

from .._checkpoints.file_format import check_storable
from .._nested import map_leaves
from .._run import Run
from .._threads import in_thread

_PULSE = 0.25  # Seconds.


async def evaluate(world: ElasticWorld, run: Run, fn: Callable[[Any], Any]) -> Any:
    """Rank 0 does it, and if that dies, the next rank 0.

    Meanwhile the group takes one short step after another. So no timeout runs out, however long
    it takes.
    """
    results: list[Any] = []
    done: trio.Event | None = None

    def work() -> None:
        with run.averaged_model(), run.replica.evaluating():
            results.append(_plain(fn(run.replica.model)))

    async def watch(event: trio.Event) -> None:
        await in_thread(work)
        event.set()

    async def wait_for_evaluation(comm: Communicator) -> Any:
        nonlocal done
        if comm.rank == 0:
            if done is None:
                nursery.start_soon(watch, done := trio.Event())
            with trio.move_on_after(_PULSE):
                await done.wait()
        return await broadcast_value(comm, results[:])

    with ungrouped(deeply=False):
        async with trio.open_nursery() as nursery:
            while not (answer := await world.step(wait_for_evaluation, admit=False)):
                pass
    return answer[0]


def _plain(result: Any) -> Any:
    result = map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, result)
    try:
        check_value(result)
        check_storable({"result": result})
    except TypeError as error:
        raise TypeError(f"what evaluate returns goes to all ranks, but {error}") from None
    return result
