"""Runs `evaluate` on rank 0, or if that dies on the next, and gives all ranks its result."""

from functools import partial
from typing import Any

from nexus_elastic import ElasticWorld
from nexus_trio.lowlevel import check_value

from .._nested import map_leaves
from .._run import Run
from .._threads import in_thread
from .pulse import wait_for_work


async def evaluate(world: ElasticWorld, run: Run) -> Any:
    def work() -> Any:
        assert run.options.evaluate is not None
        run.generators.seed("evaluate", run.progress.ledger.epoch)
        with run.averaged_model(), run.buffers.unchanged(), run.model.evaluating():
            return _plain(run.options.evaluate(run.model.module))

    return (await wait_for_work(world, lambda comm: comm.rank == 0, partial(in_thread, work)))[0]


def _plain(result: Any) -> Any:
    result = map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, result)
    try:
        check_value(result)
    except TypeError as error:
        raise TypeError(f"what evaluate returns goes to all ranks, but {error}") from None
    return result
