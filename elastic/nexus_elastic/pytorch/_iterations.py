"""Follows the program through the body of its inner loop. This runs in the program's thread.

An iteration has a batch and one backward pass. When that returns, it is of one of two kinds:

- The group's gradient is complete. The program has it, and makes the update, which is committed
  when it comes for its next batch. In between the run cannot be saved, so signals wait.
- This rank has another batch to add first. The program has zeros. The steps of its optimizer and
  its scheduler do nothing, and whatever else it does to the run's state is taken back.
"""

import enum
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch

from nexus_trio._internal import Portal

from ..training import Batch, TrainingError, Worker
from ..training._checks import to_weight
from ..training._models.protocols import is_sound
from ..training._nested import leaves
from ..training._run import Run
from ._buckets import Buckets
from ._interrupts import Interrupts
from ._rounds import LoopRounds
from ._undo import Undo

logger = logging.getLogger("nexus_trio")


class Phase(enum.Enum):
    OUTSIDE = enum.auto()  # No batch is in flight.
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    ACCUMULATED = enum.auto()
    UPDATING = enum.auto()
    STEPPED = enum.auto()


class Iterations:
    """
    Args:
        end_if_told: Raises `Preempted` if a signal has ended the run.

    Attributes:
        updated: Whether the latest iteration has come to an update.
    """

    def __init__(
        self, portal: Portal[Worker], run: Run, optimizer: Any, end_if_told: Callable[[], None]
    ) -> None:
        self._worker = worker = portal.value
        assert isinstance(worker._rounds, LoopRounds)
        assert isinstance(run.averager, Buckets)
        self.phase = Phase.OUTSIDE
        self.updated = False
        self.interrupts = Interrupts()
        self.undo = Undo(run)
        self.backward_passes = 0
        self._portal = portal
        self._run = run
        self._rounds = worker._rounds
        self._buckets = run.averager
        self._optimizer = optimizer
        self._end_if_told = end_if_told
        self._batch = Batch(None, [])
        self._weight = 0.0
        self._graph_mark = 0  # Autograd's count of nodes, as the iteration began.
        self._skipped_nodes = range(0)  # Those made for batches since the last backward pass.
        self._position = 0, 0  # The epoch and the samples committed, as the iteration began.
        self._is_in_backward = False
        self._is_torn = False  # The optimizer has begun its step, and has not finished.
        self._failure: Exception | None = None  # It is raised again, should the program catch it.
        self._take_back: Callable[[], None] = lambda: None
        self._rates: dict[object, tuple[float, ...]] = {}  # At the first `step` of this update.
        self._has_scheduled = False  # In this iteration.
        self._schedules_updates: bool | None = None  # Or else epochs. None until it has been seen.

    def refuse(self, text: str) -> NoReturn:
        self._failure = TrainingError(text)
        raise self._failure

    # Batches

    def next_batch(self) -> Batch | None:
        self.end()
        batch = self._portal.call(self._worker.next_batch)
        self._end_if_told()
        if batch is not None:
            self._run.model.clear_gradients()
            self.undo.begin_iteration()
            self._graph_mark = torch.autograd._get_sequence_nr()
            self._position = self._rounds.epoch, self._run.progress.ledger.samples
            self.phase, self._batch, self.updated = Phase.FORWARD, batch, False
            self._weight = 0 if self._rounds.is_padding else len(batch.indices)
        return batch

    def peeked_batch(self) -> Batch | None:
        """One that the program has asked for, and has not trained on."""
        return self._batch if self.phase is Phase.FORWARD else None

    def weigh(self, weight: Any) -> None:
        if self.phase is not Phase.FORWARD:
            raise RuntimeError("call run.weigh in the loop over the loader, before backward")
        self._weight = 0 if self._rounds.is_padding else to_weight(weight, 0)

    def end(self) -> None:
        """The program has come to the end of its loop's body."""
        if self._failure is not None:
            raise self._failure
        self.undo.end_prologue()
        if self.phase is Phase.FORWARD:  # It has skipped the batch.
            self.phase = Phase.OUTSIDE
            self.undo.keep()
            first = self._skipped_nodes.start if self._skipped_nodes else self._graph_mark
            self._skipped_nodes = range(first, torch.autograd._get_sequence_nr())
            self._portal.call(self._worker.step, 0, weight=0)
        elif self.phase is Phase.ACCUMULATED:
            self._take_back()
        elif self.phase is Phase.UPDATING and self._is_sound and self._has_gradients:
            self.refuse(
                "an iteration has ended without optimizer.step(). To accumulate gradients, step in "
                "every iteration, and pass a larger global_batch to open_run. To skip an update, "
                "call optimizer.zero_grad() after backward."
            )
        elif self.phase is not Phase.OUTSIDE:
            self._commit()
        self.phase = Phase.OUTSIDE

    def _commit(self) -> None:
        self._schedules_updates = self._schedules_updates or self._has_scheduled
        self.phase = Phase.OUTSIDE
        self.undo.keep()
        self._portal.call(self._rounds.commit_update)
        self.interrupts.release()

    def leave(self, *, is_orderly: bool) -> None:
        """The program is leaving the run, perhaps from the middle of its loop's body."""
        run, phase = self._run, self.phase
        self._rounds.end_padding()
        self.undo.abandon_prologue()
        if phase is Phase.STEPPED and not self._is_torn and (is_orderly or self._is_update_whole):
            self._commit()
        elif phase in (Phase.ACCUMULATED, Phase.UPDATING):
            self._take_back()
        elif phase is Phase.STEPPED and self._rounds.saver.is_frozen:
            run.is_fit_to_save = True
        elif phase is Phase.STEPPED and run.options.save_path:
            logger.warning("the run ends in the middle of an update, so its last checkpoint stays")
        elif phase is not Phase.OUTSIDE and is_orderly:
            self._portal.call(self._rounds.drop_work)
        self.phase = Phase.OUTSIDE
        with suppress(KeyboardInterrupt):
            self.interrupts.release()

    @property
    def _is_update_whole(self) -> bool:
        """Whether the rest of the iteration would change nothing that is saved."""
        options = self._run.options
        is_scheduled = self._has_scheduled or self._schedules_updates is False
        return not options.state and (options.scheduler is None or is_scheduled)

    # The backward pass

    def around_backward(self, run: Callable[[], None], roots: Any) -> None:
        if self.phase is Phase.FORWARD and _reaches(roots, self._skipped_nodes):
            self.refuse(
                "this loss belongs to an earlier batch, which has been counted as skipped. Take "
                "the next batch only after backward and optimizer.step(). To load ahead, give the "
                "DataLoader workers."
            )
        self._is_in_backward = True
        try:
            run()
            if self.phase is Phase.BACKWARD:
                self._end_backward(roots)
        except BaseException as error:
            if self.phase is Phase.BACKWARD and self._failure is None:
                self._failure = TrainingError("a backward pass has failed, and cannot be undone")
                self._failure.__cause__ = error
            raise
        finally:
            self._is_in_backward = False

    def on_gradient(self, name: str) -> None:
        if self.phase is Phase.OUTSIDE:  # It is cleared before the next batch.
            return
        if self._failure is not None:
            raise self._failure
        if not self._is_in_backward:
            self.refuse("call loss.backward() in the thread that has called run.prepare")
        if self.phase is Phase.FORWARD:
            self.phase = Phase.BACKWARD
            self.backward_passes += 1
            self._skipped_nodes = range(0)
            if not self._rounds.is_padding:
                self._buckets.begin(self._weight)
                self._portal.soon(self._rounds.begin_step, self._weight)
        elif self.phase is not Phase.BACKWARD:
            self.refuse(
                "this is a second backward pass for one batch, but the gradients of the first have "
                "gone to the other ranks. Add the losses up, and call backward once."
            )
        self._buckets.take(name, self._weight)

    def _end_backward(self, roots: Any) -> None:
        tensors = [each.detach() for _, each in leaves(roots) if torch.is_tensor(each)]
        loss = sum(float(each.sum().real) for each in tensors) / self._run.optimizer.scale
        self._portal.call(self._worker.step, loss, weight=self._weight)
        self._has_scheduled = False
        if self._rounds.pending is not None:
            self.interrupts.hold()
        if self._rounds.is_terminated:
            self.phase = Phase.OUTSIDE
            self._end_if_told()
        self._begin_update() if self._rounds.pending else self._pass_over_update()

    def _begin_update(self) -> None:
        run, buffers = self._run, self._run.buffers
        before = buffers.committed, buffers.committed_extra

        def take_back() -> None:
            buffers.mend(*before)
            run.is_fit_to_save = True

        run.is_fit_to_save = False
        run.generators.seed("program's update", run.progress.ledger.samples)
        buffers.apply()
        self._buckets.lend_total()
        self.phase, self.updated, self._take_back = Phase.UPDATING, True, take_back

    def _pass_over_update(self) -> None:
        def take_back() -> None:
            self.undo.take_back()
            self._run.is_fit_to_save = True

        self._run.is_fit_to_save = False
        self.undo.pass_over_update()
        self._buckets.lend_zeros()
        self.phase, self._take_back = Phase.ACCUMULATED, take_back

    # The update

    @property
    def _is_sound(self) -> bool:
        assert self._rounds.pending is not None
        return is_sound(self._rounds.pending.exchange.measure)

    @property
    def _has_gradients(self) -> bool:
        params = (each for group in self._optimizer.param_groups for each in group["params"])
        return any(each.grad is not None and each.grad.any() for each in params)

    def around_step(self, step: Callable[[], Any]) -> Any:
        if self._failure is not None:
            raise self._failure
        if self.phase is Phase.OUTSIDE:
            raise TrainingError(
                "optimizer.step() would update this rank's model alone. Train in a loop over the "
                "loader that run.prepare has returned, once for each of run.epochs(n)."
            )
        if self.phase in (Phase.FORWARD, Phase.STEPPED):
            self.refuse("an iteration has one loss.backward(), and then one optimizer.step()")
        rates = self._run.optimizer.rates()
        if (first := self._rates.get(self._position, rates)) != rates:
            self.refuse(
                f"the learning rate has gone from {list(first)} to {list(rates)} "
                "within one update, which may take several iterations. Work it out from run.steps, "
                "or pass a scheduler to run.prepare."
            )
        self._rates = {self._position: rates}
        self._optimizer._opt_called = True  # Or a scheduler would warn of a step that is left out.
        if self.phase is Phase.ACCUMULATED:
            return None
        self.undo.note_step()
        self.phase, self._is_torn = Phase.STEPPED, True
        result = step() if self._is_sound else None
        self._is_torn = False
        return result

    def on_scheduler_step(self, scheduler: Any) -> None:
        """In an iteration without an update, the prepared one never gets this far."""
        is_ours = self.phase is Phase.ACCUMULATED and scheduler.optimizer is self._optimizer
        if is_ours and not any(x is scheduler for x in (self._run.options.state or {}).values()):
            self.refuse(
                f"this {type(scheduler).__name__} would run too fast, since an update may take "
                "several iterations. Pass it to run.prepare, or put it in `state`."
            )

    def may_schedule(self) -> bool:
        """The program calls ``scheduler.step`` inside an iteration."""
        if self.phase is Phase.FORWARD:
            self.refuse(
                "call scheduler.step() after optimizer.step(). Before backward, it is not known "
                "whether this iteration makes an update."
            )
        self._has_scheduled = self.updated
        return self.updated


def _reaches(roots: Any, numbers: range) -> bool:
    """Whether the graph behind `roots` has a node with one of these sequence numbers."""
    nodes: list[Any] = (
        [getattr(each, "grad_fn", None) for _, each in leaves(roots)] if numbers else []
    )
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            if node._sequence_nr() in numbers:
                return True
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
    return False
