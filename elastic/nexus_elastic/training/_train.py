"""`train`: the managed tier."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from nexus_trio import PeerFailed

from ._checks import check_function
from ._opening import open_worker
from ._policy import Async
from ._threads import in_thread
from ._values import StepOutcome, TrainedState
from ._worker import Worker


async def train(
    model: Any,
    optimizer: Any,
    dataset: Any,
    loss_fn: Callable[[Any, Any], Any],
    *,
    on_step: Callable[[Worker, StepOutcome], object] | None = None,
    **options: Any,
) -> TrainedState:
    """Run the loop of `open_worker`, whose options this takes.

    In a replacement that comes when the job has gone on to a later run, this trains nothing. It
    loads the model that its own run ended with, and returns that run's result.

    Args:
        loss_fn: ``loss_fn(model, batch.data)`` returns the batch's mean loss, or that and the
            `weight` for `Worker.step`. For a numpy model it also fills ``model.grads``.
        on_step: ``on_step(worker, outcome)`` is called after each step.
    """
    check_function("loss_fn", loss_fn)
    if on_step is not None:
        check_function("on_step", on_step)
    overlaps = isinstance(options.get("policy"), Async)
    async with AsyncExitStack() as stack:
        try:
            opening = open_worker(model, optimizer, dataset, **options)
            worker = await stack.enter_async_context(opening)
        except PeerFailed as error:
            if isinstance(result := getattr(error, "_result", None), TrainedState):
                return result
            raise

        def compute(data: Any) -> tuple[Any, Any]:
            result = loss_fn(model, data)
            loss, weight = result if isinstance(result, tuple) else (result, None)
            worker._run.optimizer.backward(loss)
            return loss, weight

        while await worker.next_plan():
            while batch := await worker.next_batch():
                data = batch.data
                loss, weight = await in_thread(compute, data) if overlaps else compute(data)
                outcome = await worker.step(loss, weight=weight)
                if on_step is not None:
                    on_step(worker, outcome)
        return await worker.finish()
