"""Runs `evaluate` on rank 0, or if that dies on the next, and gives all ranks its result."""

from typing import Any

from nexus_elastic import ElasticWorld
from nexus_trio.lowlevel import check_value

from .._nested import map_leaves
from .._run import Run
from .._steps import wait_for_work
from .._threads import in_thread
from .saving import Saver


async def evaluate(world: ElasticWorld, run: Run, saver: Saver) -> Any:
    def work() -> Any:
        assert run.options.evaluate is not None
        run.generators.seed("evaluate", run.progress.ledger.epoch)
        with run.averaged_model(), run.buffers.unchanged(), run.model.evaluating():
            return _plain(run.options.evaluate(run.model.module))

    async def work_in_thread() -> Any:
        async with saver.frozen():
            return await in_thread(work)

    return (await wait_for_work(world, lambda comm: comm.rank == 0, work_in_thread))[0]


def _plain(result: Any) -> Any:
    result = map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, result)
    try:
        check_value(result)
    except TypeError as error:
        raise TypeError(f"what evaluate returns goes to all ranks, but {error}") from None
    return result
